# An array as a C struct, and arithmetic on its shape and strides.

from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport llabs


cdef extern from "enums.h":
    ctypedef enum DType:
        E4M3
        E5M2
        BFLOAT16
        FLOAT16
        FLOAT32
        FLOAT64
        UINT8
        INT32
        INT64
        OTHER_DTYPE

    int element_bytes(DType dtype) nogil

    enum:
        MAX_RANK


cdef struct Tensor:
    char* data  # This is NULL for a constant, and for a result that is not allocated yet.
    float value  # Every element of a constant has this value.
    DType dtype
    int rank
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]  # These count elements, and may be zero or negative.


cdef enum:
    PITCH_BYTES = 16  # TMA reads rows in place when their pitch is a multiple of this.


cdef inline bint is_fp8(DType dtype) noexcept nogil:
    return dtype in (E4M3, E5M2)


cdef inline int64_t ceil_div(int64_t value, int64_t divisor) noexcept nogil:
    return (value + divisor - 1) // divisor


cdef inline int64_t leading_count(const Tensor* tensor, int axes) noexcept nogil:
    """Multiplies the first extents. The product saturates, since a broadcast view can claim any size."""
    cdef int64_t count = 1
    cdef int axis
    for axis in range(axes):
        if tensor.shape[axis] == 0:
            return 0
        if (count | tensor.shape[axis]) >> 31 and count > INT64_MAX // tensor.shape[axis]:
            count = INT64_MAX
        else:
            count *= tensor.shape[axis]
    return count


cdef inline int64_t element_count(const Tensor* tensor) noexcept nogil:
    return leading_count(tensor, tensor.rank)


cdef inline bint extents_match(const Tensor* first, const Tensor* second, int axes) noexcept nogil:
    cdef int axis
    for axis in range(axes):
        if first.shape[axis] != second.shape[axis]:
            return False
    return True


cdef inline bint extents_broadcast(const Tensor* source, const Tensor* target, int axes) noexcept nogil:
    cdef int axis
    for axis in range(axes):
        if source.shape[axis] != 1 and source.shape[axis] != target.shape[axis]:
            return False
    return True


cdef inline bint strides_match(const Tensor* first, const Tensor* second) noexcept nogil:
    cdef int axis
    for axis in range(first.rank):
        if first.shape[axis] > 1 and first.strides[axis] != second.strides[axis]:
            return False
    return True


cdef inline bint is_same_array(const Tensor* first, const Tensor* second) noexcept nogil:
    return (
        first.data == second.data and first.dtype == second.dtype and first.rank == second.rank
        and extents_match(first, second, first.rank) and strides_match(first, second)
    )


cdef inline int64_t padded_pitch(int64_t row_bytes) noexcept nogil:
    return ceil_div(max(row_bytes, 1), PITCH_BYTES) * PITCH_BYTES


cdef inline void make_dense(Tensor* tensor) noexcept nogil:
    cdef int64_t stride = 1
    cdef int axis
    for axis in range(tensor.rank - 1, -1, -1):
        tensor.strides[axis] = stride
        stride *= max(tensor.shape[axis], 1)


cdef inline Tensor dense_like(const Tensor* model, DType dtype) noexcept nogil:
    cdef Tensor layout = model[0]
    layout.data = NULL
    layout.dtype = dtype
    make_dense(&layout)
    return layout


cdef inline bint is_dense(const Tensor* tensor) noexcept nogil:
    cdef Tensor dense = tensor[0]
    make_dense(&dense)
    return strides_match(tensor, &dense)


cdef inline void swap_axes(Tensor* tensor, int first, int second) noexcept nogil:
    tensor.shape[first], tensor.shape[second] = tensor.shape[second], tensor.shape[first]
    tensor.strides[first], tensor.strides[second] = tensor.strides[second], tensor.strides[first]


cdef inline void move_axis_last(Tensor* tensor, int axis) noexcept nogil:
    cdef int position
    for position in range(axis, tensor.rank - 1):
        swap_axes(tensor, position, position + 1)


cdef inline void insert_axis(Tensor* tensor, int position) noexcept nogil:
    """Adds an axis of size 1."""
    cdef int axis
    tensor.shape[tensor.rank] = 1
    tensor.strides[tensor.rank] = 0
    for axis in range(tensor.rank, position, -1):
        swap_axes(tensor, axis, axis - 1)
    tensor.rank += 1


cdef inline void remove_axis(Tensor* tensor, int axis) noexcept nogil:
    move_axis_last(tensor, axis)
    tensor.rank -= 1


cdef inline void raise_rank(Tensor* tensor, int rank) noexcept nogil:
    """Adds leading axes of size 1."""
    while tensor.rank < rank:
        insert_axis(tensor, 0)


cdef inline void broadcast(Tensor* target, const Tensor* source, const int64_t* shape, int rank) noexcept nogil:
    """Spreads the source over a shape whose first axes line up with its own."""
    cdef int axis
    target.data, target.value, target.dtype, target.rank = source.data, source.value, source.dtype, rank
    for axis in range(rank):
        target.shape[axis] = shape[axis]
        target.strides[axis] = source.strides[axis] if axis < source.rank and source.shape[axis] != 1 else 0


cdef inline int axes_by_stride(const Tensor* tensor, int* axes) noexcept nogil:
    """Lists the axes longer than 1, fastest first, and returns how many there are."""
    cdef int count = 0, axis, position
    for axis in range(tensor.rank - 1, -1, -1):
        if tensor.shape[axis] > 1:
            position = count
            while position and llabs(tensor.strides[axes[position - 1]]) > llabs(tensor.strides[axis]):
                axes[position] = axes[position - 1]
                position -= 1
            axes[position] = axis
            count += 1
    return count


cdef struct Span:
    int64_t start  # This counts bytes from the first element, and is zero or negative.
    int64_t size


cdef inline Span span_of(const Tensor* tensor) noexcept nogil:
    """Returns the smallest range of memory that holds every element."""
    cdef int64_t low = 0, high = 1, reach
    cdef int axis
    for axis in range(tensor.rank):
        if tensor.shape[axis] == 0:
            return Span(0, 0)
        reach = (tensor.shape[axis] - 1) * tensor.strides[axis]
        if reach < 0:
            low += reach
        else:
            high += reach
    return Span(low * element_bytes(tensor.dtype), (high - low) * element_bytes(tensor.dtype))
