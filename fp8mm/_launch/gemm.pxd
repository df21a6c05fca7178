from fp8mm._base.params cimport Choice, Shortlist, Store
from fp8mm._base.problem cimport GemmProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status
from fp8mm._planner.choice cimport GemmShape

cdef GemmShape shape_of(const GemmProblem* problem, bint is_fused) noexcept nogil
cdef Store pick_store(const GemmProblem* problem, const Tensor* out, const Choice* choice) noexcept nogil
# TMA must be able to address b, and a unless the variant is fused. The rows of every operand must be evenly spaced, and
# each half of a gated b must be a multiple of GATE_RUN rows. A selecting variant writes to the shortlist, not to OUT.
cdef Status launch_gemm_kernel(
    Device* device, const GemmProblem* problem, const Choice* choice, CUstream stream, const Shortlist* shortlist=*
) noexcept nogil
