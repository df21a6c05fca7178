# These follow the rules in staging.pxd.

from fp8mm._base.problem cimport GemmProblem
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status
from fp8mm._launch.detours cimport Detours
from fp8mm._launch.staging cimport GemmPlan


cdef struct MoePlan:
    size_t scratch_bytes
    Detours detours  # These are for the arrays that follow the tokens. The products look after the weights.
    # These are offsets in scratch memory. MoeParams describes most of the arrays.
    size_t rows, offsets, lower_ids, codes, scales, hidden, results
    size_t product_scratch  # The two products use this in turn.
    GemmPlan products[2]  # These come last, since planning clears them.


cdef size_t moe_scratch_bytes(const GemmProblem* problem) noexcept nogil
cdef Status plan_moe(Device* device, const GemmProblem* problem, MoePlan* plan, CUstream stream) noexcept nogil
cdef Status launch_moe(
    Device* device, const GemmProblem* problem, const MoePlan* plan, void* scratch, CUstream stream
) noexcept nogil
