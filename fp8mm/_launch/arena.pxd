# Scratch memory. A plan reserves the places in it, and a launcher then opens one arena for all of them.

from fp8mm._base.tensor cimport ceil_div
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device, allocate, release
from fp8mm._cuda.loader cimport Status, first_failure, success


cdef enum:
    SCRATCH_ALIGNMENT = 256


cdef struct Arena:
    char* memory
    bint is_pooled


cdef inline char* any_scratch() noexcept nogil:
    """Stands for memory that is not allocated yet. Planning looks only at the alignment of an address."""
    return <char*><size_t>SCRATCH_ALIGNMENT


cdef inline size_t reserve(size_t* total, size_t size) noexcept nogil:
    """Adds this many bytes to the total, and returns their offset."""
    cdef size_t offset = total[0]
    total[0] += ceil_div(size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    return offset


cdef inline Status open_arena(Arena* arena, Device* device, size_t size, void* lent, CUstream stream) noexcept nogil:
    """Lent memory must be aligned, and stay valid in stream order. If it is NULL, the device's pool serves."""
    arena.memory, arena.is_pooled = <char*>lent, lent == NULL and size > 0
    return allocate(device, size, stream, <void**>&arena.memory) if arena.is_pooled else success()


cdef inline Status close_arena(const Arena* arena, Device* device, Status outcome, CUstream stream) noexcept nogil:
    """It must follow open_arena even if that failed. Returns the first failure."""
    return first_failure(outcome, release(device, arena.memory, stream)) if arena.is_pooled else outcome
