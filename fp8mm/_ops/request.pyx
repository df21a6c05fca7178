"""Turns a request that has passed the checks into a problem."""

from fp8mm._base.operands cimport (
    DOWN, PER_COLUMN, PER_GROUP, PER_ROW, RIGHT, SCALE_DOWN, SINGLE, ShapeClass, follows_rows
)
from fp8mm._base.problem cimport SCALE_BLOCK, Addition
from fp8mm._base.tensor cimport broadcast, ceil_div, dense_like, insert_axis, raise_rank, remove_axis, swap_axes


cdef inline void repeat_for_groups(Tensor* matrix, int64_t groups) noexcept nogil:
    insert_axis(matrix, 0)
    matrix.shape[0] = groups


cdef Tensor stacked(const Request* request, int role) noexcept nogil:
    cdef Tensor tensor = request.views[role].tensor
    if grouping_of(request) == ALONG_K:
        repeat_for_groups(&tensor, group_count(request))
    return tensor


cdef Tensor result_layout(const Request* request, DType dtype) noexcept nogil:
    cdef Tensor model = stacked(request, A)
    cdef const Tensor* b = &request.views[B].tensor
    cdef int matrix_axes = min(model.rank, 2), back
    if request.entry == MOE:
        return dense_like(&model, dtype)
    model.shape[model.rank - 1] = request.options.best or column_count(request) >> request.options.gated
    if b.rank == 1:
        model.rank -= 1
    elif grouping_of(request) == ALONG_N:
        remove_axis(&model, 0)
    elif not is_plain(request):
        raise_rank(&model, b.rank - 2 + matrix_axes)
        for back in range(1, b.rank - 1):
            if b.shape[b.rank - 2 - back] != 1:
                model.shape[model.rank - matrix_axes - back] = b.shape[b.rank - 2 - back]
    return dense_like(&model, dtype)


cdef inline bint lacks_group_axis(const GemmProblem* problem, const Request* request, int role) noexcept nogil:
    """Along K and N, whether an operand has the shape of a dense product's where the problem holds a stack."""
    cdef const Tensor* source = &request.views[role].tensor
    cdef ShapeClass shape_class = operand(role).shape
    if shape_class == PER_COLUMN:
        return source.rank == 1
    if problem.grouping == ALONG_K and shape_class == PER_ROW:
        return source.rank == 1 or source.rank == 2 and source.shape[1] == 1 != problem.operands[A].shape[1]
    return role == B or (role == A and problem.grouping == ALONG_K)


cdef inline const Tensor* weight_for(const GemmProblem* problem, int role) noexcept nogil:
    """Returns the weight that a scale or the bias goes with."""
    return &problem.operands[DOWN if role == SCALE_DOWN else B]


cdef inline void fill_operand(GemmProblem* problem, const Request* request, int role) noexcept nogil:
    """Gives an operand the form of its shape class. Those of a and the weights must be filled in first."""
    cdef const Tensor* source = &request.views[role].tensor
    cdef Tensor* target = &problem.operands[role]
    cdef const Tensor* a = &problem.operands[A]
    cdef ShapeClass shape_class = operand(role).shape
    cdef int64_t[3] shape = [problem.groups, 1, weight_for(problem, role).shape[1] if shape_class == PER_COLUMN else 1]
    cdef Tensor repeated
    if problem.grouping in (ALONG_K, ALONG_N) and lacks_group_axis(problem, request, role):
        repeated = source[0]
        repeat_for_groups(&repeated, problem.groups)
        source = &repeated
    if shape_class == PER_ROW:
        broadcast(target, source, a.shape, a.rank)
        target.shape[a.rank - 1] = 1
    elif shape_class in (PER_COLUMN, PER_GROUP):
        broadcast(target, source, shape, 3)
        if problem.grouping == DENSE:
            target.strides[2] = target.strides[0] + target.strides[1]  # The source has at most one long axis.
            target.strides[0] = 0
        else:
            target.strides[2] += target.strides[1]
        target.strides[1] = 0
    else:
        target[0] = source[0]
        if shape_class == SINGLE:
            target.rank = 0
        elif shape_class == RIGHT and not request.b_is_transposed:
            swap_axes(target, target.rank - 2, target.rank - 1)
        raise_rank(target, 2 if follows_rows(role) else 3)


cdef inline void fill_block_scale(GemmProblem* problem, const Request* request, int role, int width) noexcept nogil:
    """`width` columns of the weight share a scale."""
    cdef const Tensor* a = &problem.operands[A]
    cdef Tensor* target = &problem.operands[role]
    cdef Tensor grid = request.views[role].tensor
    cdef int64_t blocks = ceil_div(weight_for(problem, role).shape[2], SCALE_BLOCK)
    cdef int64_t[3] shape = [problem.groups, blocks, ceil_div(weight_for(problem, role).shape[1], width)]
    if role == SCALE_A:
        raise_rank(&grid, a.rank)
        broadcast(target, &grid, a.shape, a.rank)
        target.shape[a.rank - 1] = blocks
        return
    raise_rank(&grid, 3)
    if request.b_is_transposed:
        swap_axes(&grid, 1, 2)
    broadcast(target, &grid, shape, 3)


cdef void fill_gemm(GemmProblem* problem, const Request* request) noexcept nogil:
    cdef int role
    problem.grouping, problem.groups = grouping_of(request), group_count(request)
    problem.options, problem.addition = request.options, Addition(NULL, NULL)
    problem.given, problem.block_columns = 0, request.block_columns
    problem.down_block_columns = request.down_block_columns if request.entry == MOE else 0
    for role in range(role_count(request.entry)):
        if takes_part(request, role):
            problem.given |= 1 << role
            if request.block_columns and role in (SCALE_A, SCALE_B):
                fill_block_scale(problem, request, role, request.block_columns)
            elif role == SCALE_DOWN and request.down_block_columns:
                fill_block_scale(problem, request, role, request.down_block_columns)
            else:
                fill_operand(problem, request, role)
