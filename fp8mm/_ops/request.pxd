# A product, or a mixture of experts, as the caller put it.

from libc.stdint cimport int64_t

from fp8mm._arrays.views cimport ABSENT, View
from fp8mm._base.operands cimport (
    INDICES, LINEAR_ONLY, OFFSETS, OPERAND_COUNT, OPTIONAL, OUT, REQUIRED, ROLE_COUNT, SCALE_A, SCALE_B, A, B, operand
)
from fp8mm._base.problem cimport ALONG_K, ALONG_M, ALONG_N, BATCHED, DENSE, GemmOptions, GemmProblem, Grouping
from fp8mm._base.tensor cimport DType, Tensor
from fp8mm._ops.blocks cimport Block


# Which function was called. That decides what the operands are named, and which of them may be left out.
cdef enum Entry:
    MATMUL
    GROUPED_MATMUL
    LINEAR
    MOE


# What a Quantized says of its data. Bare arrays say nothing.
cdef struct Packing:
    bint is_known
    DType format
    Block block


cdef struct Request:
    Entry entry
    bint b_is_transposed  # The last two axes of b are [N, K], as checkpoints store weights, and not [K, N].
    View views[OPERAND_COUNT]  # Only the first role_count(entry) are filled in.
    Packing packings[2]  # These belong to A and B.
    Packing down_packing
    GemmOptions options
    int block_columns  # This is as in GemmProblem. A block scale_b has its last two axes in the same order as b.
    int down_block_columns


cdef inline int role_count(Entry entry) noexcept nogil:
    return <int>OPERAND_COUNT if entry == MOE else <int>ROLE_COUNT


cdef inline const char* name_of(Entry entry, int role) noexcept nogil:
    if entry == MOE:
        return operand(role).name_in_moe
    return operand(role).name_in_linear if entry == LINEAR else operand(role).name


cdef inline bint takes(Entry entry, int role) noexcept nogil:
    if entry == MOE:
        return name_of(MOE, role) != NULL
    if role == OFFSETS:
        return entry == GROUPED_MATMUL
    return entry == LINEAR or not operand(role).traits & LINEAR_ONLY


cdef inline int traits_of(Entry entry, int role) noexcept nogil:
    if role == SCALE_A or (role == SCALE_B and entry != MOE):  # The checks decide whether the operand needs one.
        return operand(role).traits | OPTIONAL
    return REQUIRED if entry == GROUPED_MATMUL and role == OFFSETS else operand(role).traits


cdef inline bint is_given(const Request* request, int role) noexcept nogil:
    return request.views[role].form != ABSENT


cdef inline bint takes_part(const Request* request, int role) noexcept nogil:
    """Whether the problem has the operand. A result is there even if the caller gave no array for it."""
    if role == INDICES:
        return request.options.best != 0
    return role == OUT or is_given(request, role)


cdef inline int64_t column_count(const Request* request) noexcept nogil:
    cdef const Tensor* b = &request.views[B].tensor
    return 1 if b.rank == 1 else b.shape[b.rank - 1 - request.b_is_transposed]


cdef inline int depth_axis(const Request* request, int role) noexcept nogil:
    """Returns which axis of A or B is K."""
    cdef int last = request.views[role].tensor.rank - 1
    return last if role == A or request.b_is_transposed else max(last - 1, 0)


cdef inline bint is_plain(const Request* request) noexcept nogil:
    """Whether the shapes are those of a GemmProblem. batches.pyx turns all others into these."""
    cdef const Tensor* a = &request.views[A].tensor
    cdef const Tensor* b = &request.views[B].tensor
    if b.rank == 2 or is_given(request, OFFSETS) or request.entry == MOE:
        return True
    return a.rank == b.rank == 3 and a.shape[0] == b.shape[0] and not request.options.best


cdef inline Grouping grouping_of(const Request* request) noexcept nogil:
    """The request must be plain. With offsets, the operand that has a matrix for each group names the ragged axis."""
    if request.views[B].tensor.rank == 3:
        return ALONG_M if is_given(request, OFFSETS) or request.entry == MOE else BATCHED
    if not is_given(request, OFFSETS):
        return DENSE
    return ALONG_N if request.views[A].tensor.rank == 3 else ALONG_K


cdef inline int64_t group_count(const Request* request) noexcept nogil:
    if grouping_of(request) == DENSE:
        return 1
    return request.views[OFFSETS if is_given(request, OFFSETS) else B].tensor.shape[0]


# Returns A or B. Along K, it has a first axis that repeats it for each group, as its scale and the bias may.
cdef Tensor stacked(const Request* request, int role) noexcept nogil
cdef Tensor result_layout(const Request* request, DType dtype) noexcept nogil
# The request must be plain. The views of the results must describe them, even if the caller gave no `out`.
cdef void fill_gemm(GemmProblem* problem, const Request* request) noexcept nogil
