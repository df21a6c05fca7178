from fp8mm._base.problem cimport GemmProblem
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status


cdef bint has_few_scores(const GemmProblem* problem) noexcept nogil
cdef size_t selection_bytes(const GemmProblem* problem, bint is_fused) noexcept nogil
cdef Status launch_selection(
    Device* device, const GemmProblem* problem, bint is_fused, char* scratch, CUstream stream
) noexcept nogil
