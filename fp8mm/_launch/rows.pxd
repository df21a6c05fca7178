# Tensors as the kernels see them: rows at one pitch, and their place in scratch memory.

from libc.stdint cimport int64_t, uintptr_t

from fp8mm._base.operands cimport PER_RESULT, A, B, follows_rows, operand
from fp8mm._base.params cimport GATE_RUN, OperandParams
from fp8mm._base.problem cimport ALONG_K, ALONG_N, BATCHED, GemmProblem
from fp8mm._base.tensor cimport PITCH_BYTES, Tensor, ceil_div, element_bytes, leading_count


cdef enum:
    LINE_BYTES = 128


cdef inline bint merge_axes(const Tensor* tensor, int first, int end, int64_t* stride) noexcept nogil:
    """Whether the axes from `first` to before `end` act as one, and its stride in bytes: 0 if it has one element."""
    cdef int64_t count = 1, step = 0
    cdef int axis
    for axis in range(end - 1, first - 1, -1):
        if tensor.shape[axis] == 1:
            continue
        if count == 1:
            step = tensor.strides[axis]
        elif tensor.strides[axis] != step * count:
            return False
        count *= tensor.shape[axis]
    stride[0] = step * element_bytes(tensor.dtype)
    return True


cdef inline int64_t row_count(const Tensor* tensor) noexcept nogil:
    return leading_count(tensor, tensor.rank - 1)


cdef inline int64_t row_length(const Tensor* tensor) noexcept nogil:
    return tensor.shape[tensor.rank - 1]


cdef inline bint has_contiguous_rows(const Tensor* tensor) noexcept nogil:
    return row_length(tensor) == 1 or tensor.strides[tensor.rank - 1] == 1


cdef inline bint has_aligned_rows(const Tensor* tensor, int alignment) noexcept nogil:
    """Whether every row is contiguous and starts at a multiple of `alignment` bytes."""
    cdef uintptr_t bits = <uintptr_t>tensor.data
    cdef int axis
    for axis in range(tensor.rank - 1):
        if tensor.shape[axis] > 1:
            bits |= tensor.strides[axis] * element_bytes(tensor.dtype)
    return has_contiguous_rows(tensor) and bits % alignment == 0


cdef inline Tensor packed_like(const Tensor* model, char* data) noexcept nogil:
    """Long rows start on cache lines, so that a stage's share of a row is one line and not two."""
    cdef Tensor packed = model[0]
    cdef int64_t row_bytes = row_length(model) * element_bytes(model.dtype)
    cdef int64_t alignment = PITCH_BYTES if row_bytes < 8 * LINE_BYTES else LINE_BYTES
    cdef int64_t stride = ceil_div(max(row_bytes, 1), alignment) * alignment // element_bytes(model.dtype)
    cdef int axis
    packed.data = data
    packed.strides[model.rank - 1] = 1
    for axis in range(model.rank - 2, -1, -1):
        packed.strides[axis] = stride
        stride *= model.shape[axis]
    return packed


cdef inline int64_t packed_bytes(const Tensor* packed) noexcept nogil:
    """Returns the size of a row-major layout, with the padding of its last row."""
    return packed.shape[0] * packed.strides[0] * element_bytes(packed.dtype)


# Strides are in bytes, and 0 where there is only one row or matrix.
cdef struct Matrices:
    int64_t count, rows, matrix_stride, row_stride


cdef inline bint find_matrices(const Tensor* tensor, int matrix_axes, Matrices* found) noexcept nogil:
    """Reads a tensor as a stack of matrices, if its rows are evenly spaced. `matrix_axes` is 1 for a stack, else 0."""
    cdef int64_t size = element_bytes(tensor.dtype), count = tensor.shape[0] if matrix_axes else 1
    cdef int axis
    if tensor.rank == matrix_axes + 2:  # This is the usual case, and it has no axes to merge.
        found.count, found.matrix_stride = count, tensor.strides[0] * size if count != 1 else 0
        found.rows = tensor.shape[matrix_axes]
        found.row_stride = tensor.strides[matrix_axes] * size if found.rows != 1 else 0
        return True
    found[0] = Matrices(count, 1, 0, 0)
    for axis in range(matrix_axes, tensor.rank - 1):
        found.rows *= tensor.shape[axis]
    merge_axes(tensor, 0, matrix_axes, &found.matrix_stride)
    return merge_axes(tensor, matrix_axes, tensor.rank - 1, &found.row_stride)


cdef inline int matrix_axes_of(const GemmProblem* problem, int role) noexcept nogil:
    if problem.grouping == ALONG_N:
        return operand(role).shape != PER_RESULT
    return problem.grouping in (BATCHED, ALONG_K) or not follows_rows(role)


cdef inline OperandParams operand_params(const Tensor* tensor, int matrix_axes) noexcept nogil:
    """The tensor's rows must be evenly spaced."""
    cdef Matrices matrices
    cdef int64_t column_stride = 0
    find_matrices(tensor, matrix_axes, &matrices)
    merge_axes(tensor, tensor.rank - 1, tensor.rank, &column_stride)
    return OperandParams(
        tensor.data, matrices.matrix_stride, matrices.row_stride, column_stride, tensor.value, tensor.dtype
    )


cdef inline bint is_stack(const GemmProblem* problem, int role) noexcept nogil:
    """Whether the operand is a or b, with a matrix for each group."""
    return role == B or (role == A and problem.grouping == BATCHED)


cdef inline Tensor distinct_matrices(const GemmProblem* problem, int role) noexcept nogil:
    """A matrix of a or b that the whole batch shares is quantized or repacked once."""
    cdef Tensor tensor = problem.operands[role]
    if is_stack(problem, role) and tensor.strides[0] == 0:
        tensor.shape[0] = 1
    return tensor


cdef inline int64_t tiled_columns(const GemmProblem* problem) noexcept nogil:
    """Returns N as the tiles cover it. Each half of a gated weight is padded to whole runs."""
    cdef int64_t columns = problem.operands[B].shape[1]
    return 2 * GATE_RUN * ceil_div(columns, 2 * GATE_RUN) if problem.options.gated else columns
