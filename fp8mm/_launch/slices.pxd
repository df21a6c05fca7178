from fp8mm._base.params cimport Choice
from fp8mm._base.problem cimport GemmProblem
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status
from fp8mm._planner.choice cimport GemmShape

cdef size_t slice_sum_bytes(const GemmProblem* problem, int slices) noexcept nogil
# The problem must suit launch_gemm_kernel, and `sums` must have room for slice_sum_bytes.
cdef size_t most_slice_sum_bytes(const GemmProblem* problem, const GemmShape* shape) noexcept nogil
cdef Status launch_slices(
    Device* device, const GemmProblem* problem, const Choice* choice, char* sums, CUstream stream
) noexcept nogil
