# Each launcher loads the kernels on first use, enters the context itself, and launches nothing for an empty result.
# Scratch is device memory, aligned to 256 bytes, that stays valid in stream order. Given NULL, a launcher takes it
# from the device's pool.

from fp8mm._choice cimport Choice
from fp8mm._cuda cimport CUstream
from fp8mm._device cimport Device
from fp8mm._driver cimport Status
from fp8mm._problem cimport GemmProblem


# An array that goes through scratch memory.
cdef struct Detour:
    const char* reason  # NULL if it is used in place
    size_t offset


cdef struct GemmPlan:
    size_t scratch_bytes
    bint is_empty
    bint is_fused  # the GEMM kernel quantizes a itself
    Choice choice
    Detour a, b, scale_a, out
    size_t quantize_offset  # of the scratch that quantizing a needs for itself


cdef Status plan_gemm(Device* device, const GemmProblem* problem, GemmPlan* plan) noexcept nogil
cdef Status launch_gemm(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, void* scratch, CUstream stream
) noexcept nogil
cdef object describe_gemm(const GemmProblem* problem, const GemmPlan* plan, int ordinal)
