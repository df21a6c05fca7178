"""Turns the shapes of numpy.matmul into those that a kernel takes: one matrix as b, or one axis of batches.

Nothing is copied. Where the batch axes cannot be merged into one, the product runs in several parts.
"""

from fp8mm._base.operands cimport (
    OUT, PER_COLUMN, PER_RESULT, PER_ROW, RIGHT, ROLE_COUNT, SINGLE, A, B, ShapeClass, follows_rows, operand
)
from fp8mm._base.tensor cimport (
    Tensor, element_bytes, element_count, insert_axis, leading_count, raise_rank, remove_axis, swap_axes
)
from fp8mm._ops.request cimport fill_gemm, is_plain, takes_part


# The operands that have batch axes. Each has the form [..., rows, columns], with the same number of them.
cdef struct Stacks:
    int count
    int roles[ROLE_COUNT]
    Tensor* tensors[ROLE_COUNT]


cdef inline Stacks stacks_of(Request* request) noexcept nogil:
    cdef Stacks stacks
    cdef int role
    stacks.count = 0
    for role in range(ROLE_COUNT):
        if takes_part(request, role) and operand(role).shape != SINGLE:
            stacks.roles[stacks.count], stacks.tensors[stacks.count] = role, &request.views[role].tensor
            stacks.count += 1
    return stacks


cdef inline void make_matrices(Request* request, int role, int a_rank, int b_rank) noexcept nogil:
    """Adds the axes of rows and columns that an operand's shape leaves out, and then any batch axes."""
    cdef Tensor* tensor = &request.views[role].tensor
    cdef ShapeClass shape = operand(role).shape
    if shape == PER_RESULT:
        if b_rank == 1:
            insert_axis(tensor, tensor.rank)
        if a_rank == 1:
            insert_axis(tensor, tensor.rank - 1)
    elif shape in (PER_ROW, PER_COLUMN) and element_count(tensor) == 1:
        tensor.rank = 0
    elif shape == PER_ROW and tensor.rank < a_rank:
        insert_axis(tensor, tensor.rank)
    elif shape == PER_COLUMN and tensor.rank < b_rank:
        insert_axis(tensor, tensor.rank - 1)
    elif shape in (RIGHT, PER_COLUMN) and b_rank == 1 and not request.b_is_transposed:
        insert_axis(tensor, tensor.rank)
    raise_rank(tensor, max(a_rank, b_rank, 2))


cdef inline void broadcast_batches(const Stacks* stacks, const Tensor* out) noexcept nogil:
    cdef int index, axis
    for index in range(stacks.count):
        for axis in range(out.rank - 2):
            if stacks.tensors[index].shape[axis] == 1:
                stacks.tensors[index].shape[axis], stacks.tensors[index].strides[axis] = out.shape[axis], 0


cdef inline bint merges_with_next(const Stacks* stacks, int axis) noexcept nogil:
    cdef const Tensor* tensor = stacks.tensors[0]
    cdef int index
    if tensor.shape[axis] == 1 or tensor.shape[axis + 1] == 1:
        return True
    for index in range(stacks.count):
        tensor = stacks.tensors[index]
        if tensor.strides[axis] != tensor.strides[axis + 1] * tensor.shape[axis + 1]:
            return False
    return True


cdef inline void merge_with_next(const Stacks* stacks, int axis) noexcept nogil:
    cdef Tensor* tensor
    cdef int index
    for index in range(stacks.count):
        tensor = stacks.tensors[index]
        if tensor.shape[axis + 1] != 1:
            tensor.shape[axis] *= tensor.shape[axis + 1]
            tensor.strides[axis] = tensor.strides[axis + 1]
        remove_axis(tensor, axis + 1)


cdef inline int part_rank(const Request* request) noexcept nogil:
    """A kernel walks one axis of batches, unless it keeps only the best results."""
    return 2 if request.options.best else 3


cdef int64_t split_batches(Request* request) noexcept nogil:
    if is_plain(request):
        return 1
    cdef Stacks stacks = stacks_of(request)
    cdef const Tensor* b = &request.views[B].tensor
    cdef const Tensor* out = &request.views[OUT].tensor
    cdef int a_rank = request.views[A].tensor.rank, b_rank = b.rank, index, axis, longest = 0
    for index in range(stacks.count):
        make_matrices(request, stacks.roles[index], a_rank, b_rank)
    # If there is one matrix in b, the batches of a are only more rows. If there is no result, no part is run.
    if leading_count(b, b.rank - 2) == 1 or element_count(out) == 0:
        for index in range(stacks.count):
            while not follows_rows(stacks.roles[index]) and stacks.tensors[index].rank > 2:
                remove_axis(stacks.tensors[index], 0)
        return element_count(out) > 0
    broadcast_batches(&stacks, out)
    for axis in range(out.rank - 4, -1, -1):
        if merges_with_next(&stacks, axis):
            merge_with_next(&stacks, axis)
    for axis in range(out.rank - 2):
        if out.shape[axis] > out.shape[longest]:
            longest = axis
    for index in range(stacks.count):
        swap_axes(stacks.tensors[index], longest, out.rank - 3)
    return leading_count(out, out.rank - part_rank(request))


cdef inline void narrow_to_part(Request* request, int64_t part) noexcept nogil:
    """Indexes the batch axes that the kernel does not walk."""
    cdef Stacks stacks = stacks_of(request)
    cdef Tensor* tensor
    cdef int64_t rest
    cdef int index
    for index in range(stacks.count):
        tensor, rest = stacks.tensors[index], part
        while tensor.rank > part_rank(request):
            tensor.data += rest % tensor.shape[0] * tensor.strides[0] * element_bytes(tensor.dtype)
            rest //= tensor.shape[0]
            remove_axis(tensor, 0)


cdef void fill_part(GemmProblem* problem, const Request* request, int64_t part) noexcept nogil:
    cdef Request narrowed
    if is_plain(request):
        fill_gemm(problem, request)
    else:
        narrowed = request[0]
        narrow_to_part(&narrowed, part)
        fill_gemm(problem, &narrowed)
