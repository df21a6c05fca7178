# Tensors as the kernels see them: rows at one pitch, and their place in scratch memory.

from libc.stdint cimport int64_t, uintptr_t

from fp8mm._params cimport FactorParams
from fp8mm._problem cimport FLOAT32, DType, Factor, Tensor, element_bytes
from fp8mm._tensor cimport leading_count, padded_pitch


cdef enum:
    SCRATCH_ALIGNMENT = 256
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


cdef inline int64_t scratch_pitch(const Tensor* model, DType dtype) noexcept nogil:
    """Long rows start on cache lines, so that a stage's share of a row is one line, not two."""
    cdef int64_t size = row_length(model) * element_bytes(dtype)
    return padded_pitch(size) if size < 8 * LINE_BYTES else (size + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES


cdef inline size_t scratch_size(int64_t size) noexcept nogil:
    return (size + SCRATCH_ALIGNMENT - 1) // SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT


cdef inline size_t packed_size(const Tensor* model, DType dtype) noexcept nogil:
    return scratch_size(row_count(model) * scratch_pitch(model, dtype))


cdef inline Tensor packed_like(const Tensor* model, DType dtype, char* data) noexcept nogil:
    cdef Tensor packed = model[0]
    cdef int64_t stride = scratch_pitch(model, dtype) // element_bytes(dtype)
    cdef int axis
    packed.data = data
    packed.dtype = dtype
    packed.strides[model.rank - 1] = 1
    for axis in range(model.rank - 2, -1, -1):
        packed.strides[axis] = stride
        stride *= model.shape[axis]
    return packed


cdef inline FactorParams constant_factor(float value) noexcept nogil:
    return FactorParams(NULL, 0, 0, value, FLOAT32)


cdef inline FactorParams scalar_factor(const Factor* factor) noexcept nogil:
    if factor.tensor.data == NULL:
        return constant_factor(factor.value)
    return FactorParams(factor.tensor.data, 0, 0, 0, factor.tensor.dtype)
