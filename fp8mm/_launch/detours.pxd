from fp8mm._base.operands cimport OPERAND_COUNT
from fp8mm._base.problem cimport GemmProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status


# The operands that kernels cannot use where they are, and their places in scratch memory.
cdef struct Detours:
    unsigned roles  # This has a bit for each. The entries of the other roles are not filled in.
    const char* reasons[OPERAND_COUNT]
    size_t offsets[OPERAND_COUNT]


cdef inline bint has_detour(const Detours* detours, int role) noexcept nogil:
    return detours.roles >> role & 1


# Returns a reason if the operand's rows are not evenly spaced, and otherwise NULL.
cdef const char* why_uneven(const GemmProblem* problem, int role) noexcept nogil
# Lays out what takes an operand's place. It has no address.
cdef Tensor staged_layout(const GemmProblem* problem, int role) noexcept nogil
cdef void add_detour(
    Detours* detours, const GemmProblem* problem, int role, const char* reason, size_t* scratch_bytes
) noexcept nogil
# Points the problem at the places, and copies the inputs there.
cdef Status take_detours(
    Device* device, GemmProblem* problem, const Detours* detours, char* scratch, CUstream stream
) noexcept nogil
# Copies the results of the staged problem to where the given one has them.
cdef Status return_results(
    Device* device, const GemmProblem* staged, const GemmProblem* given, const Detours* detours, CUstream stream
) noexcept nogil
