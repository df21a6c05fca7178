# Each launcher loads the kernels on first use, enters the context itself, and launches nothing for an empty result.
# Its `scratch` is memory that the caller lends to its arena, or NULL.

from fp8mm._base.params cimport Choice
from fp8mm._base.problem cimport GemmProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status
from fp8mm._launch.detours cimport Detours
from fp8mm._launch.groups cimport Padding


# What a floating operand becomes before the GEMM.
cdef struct Quantization:
    Tensor codes, scales  # These have the forms of the operand and of its scale, and no address.
    size_t codes_offset, scales_offset


cdef struct GemmPlan:
    size_t scratch_bytes
    bint is_empty
    bint is_fused  # The GEMM kernel quantizes a itself.
    bint is_quantized[2]  # A separate kernel quantizes A, or B.
    bint shares_codes  # B takes the codes and the scales of A.
    Choice choice
    Detours detours  # These follow quantization.
    size_t quantize_offset  # Quantizing needs scratch memory of its own, which starts here.
    size_t sums_offset  # The sums of the slices of K start here, or what a selection keeps of its scores.
    # These two come last, since most calls have no use for them and leave them as they are.
    Quantization quantizations[2]
    Padding padding


# This is enough on any device, so a program can set memory aside before it has seen one.
cdef size_t gemm_scratch_bytes(const GemmProblem* problem) noexcept nogil
cdef Status plan_gemm(Device* device, const GemmProblem* problem, GemmPlan* plan, CUstream stream) noexcept nogil
cdef Status launch_gemm(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, void* scratch, CUstream stream
) noexcept nogil
cdef object describe_gemm(const GemmProblem* problem, const GemmPlan* plan, int ordinal)
