from fp8mm._arrays.dlpack cimport DLDataType, DLManagedTensor, DLManagedTensorVersioned, DLTensor
from fp8mm._base.tensor cimport FLOAT32, DType, Tensor


cdef enum:
    HOST = -1  # This takes the place of a device ordinal.
    DTYPE_NAME_BYTES = 32


cdef enum Form:
    ABSENT
    NUMBER
    ARRAY


# This describes one argument as the caller gave it. It owns nothing.
cdef struct View:
    const char* name
    Form form
    Tensor tensor  # A number is a float32 constant of rank 0.
    int ordinal
    bint is_output
    bint writable
    char other_dtype[DTYPE_NAME_BYTES]  # This names the type if it is OTHER_DTYPE, or is only read as UINT8.
    Tensor wide  # If `tensor` is the float32 copy of float64, this is the original. Otherwise it has no address.


cdef inline void clear_view(View* view, const char* name, bint is_output) noexcept nogil:
    view.name = name
    view.form = ABSENT
    view.tensor.data = view.wide.data = NULL
    view.other_dtype[0] = 0
    view.tensor.value = 0
    view.tensor.dtype = FLOAT32
    view.tensor.rank = 0
    view.ordinal = HOST
    view.is_output = is_output
    view.writable = True


cdef class Loan:
    cdef DLManagedTensor* legacy
    cdef DLManagedTensorVersioned* versioned
    cdef object producer


cdef str dtype_name(DType dtype)
cdef DType dtype_code(object dtype) except? DType.OTHER_DTYPE
cdef bint is_number(object value) except -1
cdef object numpy_dtype(DType dtype)
cdef DLDataType dlpack_dtype(DType dtype) noexcept
cdef str view_dtype_name(const View* view)
cdef str place_name(int ordinal)
cdef tuple shape_of(const Tensor* tensor)
cdef tuple strides_of(const Tensor* tensor, int unit)
cdef object as_numpy(const Tensor* tensor)

cdef int view_layout(View* view, object dtype, object shape, object strides) except -1
cdef int view_dltensor(View* view, const DLTensor* source) except -1
cdef Loan view_capsule(View* view, object capsule, object producer)
