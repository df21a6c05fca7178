# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Makes views, the one description of an array that the rest of the package reads."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SetItem
from libc.stdint cimport int64_t, uintptr_t
from libc.stdio cimport snprintf

from fp8mm._arrays cimport dlpack as dl
from fp8mm._base.tensor cimport BFLOAT16, MAX_RANK, OTHER_DTYPE, element_bytes, element_count, make_dense

import sys
from types import SimpleNamespace

# These three are in the order of DType.
cdef tuple DTYPE_NAMES = (
    "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64", "uint8", "int32", "int64"
)
cdef int[9] DLPACK_CODES = [
    dl.DL_E4M3FN, dl.DL_E5M2, dl.DL_BFLOAT, dl.DL_FLOAT, dl.DL_FLOAT, dl.DL_FLOAT, dl.DL_UINT, dl.DL_INT, dl.DL_INT
]
cdef list numpy_dtypes = [None] * len(DTYPE_NAMES)

cdef dict OTHER_DLPACK_NAMES = {
    0: "int{}", 1: "uint{}", 2: "float{}", 5: "complex{}", 6: "bool", 7: "float8_e3m4", 8: "float8_e4m3",
    9: "float8_e4m3b11fnuz", 11: "float8_e4m3fnuz", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu", 17: "float4_e2m1fn",
}

# This holds only spellings of the types above, so it stays small.
cdef dict known_dtypes = {}
# Programs pass the same out_dtype again and again, and hashing it takes longer than checking it.
cdef object last_dtype = None
cdef DType last_code = OTHER_DTYPE


cdef str dtype_name(DType dtype):
    return DTYPE_NAMES[<int>dtype]


cdef str spelling(object dtype):
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


cdef DType dtype_code(object dtype) except? OTHER_DTYPE:
    """Recognizes a type's name or any framework's dtype."""
    global last_dtype, last_code
    if dtype is last_dtype:
        return last_code
    try:
        code = known_dtypes.get(dtype)
    except TypeError:
        return OTHER_DTYPE
    if code is None:
        name = spelling(dtype)
        if name not in DTYPE_NAMES:
            return OTHER_DTYPE
        code = known_dtypes[dtype] = DTYPE_NAMES.index(name)
    last_code, last_dtype = <DType><int>code, dtype
    return <DType><int>code


cdef bint is_number(object value) except -1:
    """Whether this is a real Python or NumPy scalar, which is passed by value."""
    if isinstance(value, (float, int)):
        return not isinstance(value, bool)
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic):
        return False
    return value.dtype.kind in "fiu" or dtype_code(value.dtype) == BFLOAT16


cdef object numpy_dtype(DType dtype):
    if numpy_dtypes[<int>dtype] is None:
        # Imported on first use: they are slow to load, and calls on GPU tensors need neither.
        import ml_dtypes
        import numpy

        name = dtype_name(dtype)
        numpy_dtypes[<int>dtype] = numpy.dtype(getattr(ml_dtypes, name, name))
    return numpy_dtypes[<int>dtype]


cdef DLDataType dlpack_dtype(DType dtype) noexcept:
    return DLDataType(DLPACK_CODES[<int>dtype], 8 * element_bytes(dtype), 1)


cdef str view_dtype_name(const View* view):
    if view.tensor.dtype == OTHER_DTYPE or (view.tensor.dtype == DType.UINT8 and view.other_dtype[0]):
        return <const char*>view.other_dtype
    return dtype_name(view.tensor.dtype)


cdef str place_name(int ordinal):
    return "cpu" if ordinal == HOST else f"cuda:{ordinal}"


cdef tuple tuple_of(const int64_t* values, int count, int unit):
    """Every result needs two of these, and a comprehension would build a list first."""
    cdef tuple items = PyTuple_New(count)
    cdef int index
    for index in range(count):
        item = <object>(values[index] * unit)
        Py_INCREF(item)  # The tuple takes this reference.
        PyTuple_SetItem(items, index, item)
    return items


cdef tuple shape_of(const Tensor* tensor):
    return tuple_of(tensor.shape, tensor.rank, 1)


cdef tuple strides_of(const Tensor* tensor, int unit):
    return tuple_of(tensor.strides, tensor.rank, unit)


cdef object as_numpy(const Tensor* tensor):
    """Returns a NumPy array over the tensor's memory, which the caller keeps alive."""
    import numpy

    cdef int size = element_bytes(tensor.dtype)
    if element_count(tensor) == 0:
        return numpy.empty(shape_of(tensor), numpy_dtype(tensor.dtype))
    if tensor.data == NULL:
        return numpy.broadcast_to(numpy.float32(tensor.value), shape_of(tensor))
    interface = {
        "version": 3,
        "data": (<uintptr_t>tensor.data, False),
        "typestr": f"=u{size}",
        "shape": shape_of(tensor),
        "strides": strides_of(tensor, size),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface)).view(numpy_dtype(tensor.dtype))


cdef int refuse_rank(const View* view, Py_ssize_t rank) except -1:
    raise ValueError(f"{view.name} has {rank} dimensions; at most {MAX_RANK} are supported. Reshape it.")


cdef inline int set_rank(View* view, Py_ssize_t rank) except -1:
    if not 0 <= rank <= MAX_RANK:
        return refuse_rank(view, rank)
    view.form = ARRAY
    view.tensor.rank = rank
    return 0


cdef int set_other_dtype(View* view, str name) except -1:
    encoded = name.encode("ascii", "replace")
    snprintf(view.other_dtype, DTYPE_NAME_BYTES, b"%s", <const char*>encoded)
    view.tensor.dtype = OTHER_DTYPE
    return 0


cdef int view_layout(View* view, object dtype, object shape, object strides) except -1:
    """Fills in all but the address and the device. Strides count elements; None stands for a dense array."""
    cdef int axis
    set_rank(view, len(shape))
    view.tensor.dtype = dtype_code(dtype)
    if view.tensor.dtype == OTHER_DTYPE:
        set_other_dtype(view, spelling(dtype))
    for axis in range(view.tensor.rank):
        view.tensor.shape[axis] = shape[axis]
        if strides is not None:
            view.tensor.strides[axis] = strides[axis]
    if strides is None:
        make_dense(&view.tensor)
    return 0


cdef inline DType dlpack_code(DLDataType dtype) noexcept:
    cdef int index
    for index in range(<int>OTHER_DTYPE):
        if dtype.code == DLPACK_CODES[index] and dtype.bits == 8 * element_bytes(<DType>index) and dtype.lanes == 1:
            return <DType>index
    return OTHER_DTYPE


cdef int name_dlpack_dtype(View* view, DLDataType dtype) except -1:
    name = OTHER_DLPACK_NAMES.get(dtype.code, f"DLPack type {dtype.code}").format(dtype.bits)
    return set_other_dtype(view, name if dtype.lanes == 1 else f"{name}_x{dtype.lanes}")


cdef int view_dltensor(View* view, const DLTensor* source) except -1:
    cdef int axis
    if source.device_type == dl.DL_CUDA or source.device_type == dl.DL_CUDA_MANAGED:
        view.ordinal = source.device_id
    elif source.device_type == dl.DL_CPU or source.device_type == dl.DL_CUDA_HOST:
        view.ordinal = HOST
    else:
        raise TypeError(
            f"{view.name} is on a device of DLPack type {source.device_type}; it must be on the CPU or a CUDA GPU. "
            "Move it to one."
        )
    set_rank(view, source.ndim)
    view.tensor.dtype = dlpack_code(source.dtype)
    if view.tensor.dtype == OTHER_DTYPE:
        name_dlpack_dtype(view, source.dtype)
    view.tensor.data = source.data + source.byte_offset
    for axis in range(source.ndim):
        view.tensor.shape[axis] = source.shape[axis]
        if source.strides != NULL:
            view.tensor.strides[axis] = source.strides[axis]
    if source.strides == NULL:
        make_dense(&view.tensor)
    return 0


cdef class Loan:
    """This holds memory that was lent through DLPack, and gives it back when it dies."""

    def __dealloc__(self):
        if self.legacy != NULL and self.legacy.deleter != NULL:
            self.legacy.deleter(self.legacy)
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)


cdef Loan view_capsule(View* view, object capsule, object producer):
    cdef Loan loan = Loan.__new__(Loan)
    loan.producer = producer
    if PyCapsule_IsValid(capsule, b"dltensor"):
        loan.legacy = <DLManagedTensor*>PyCapsule_GetPointer(capsule, b"dltensor")
        PyCapsule_SetName(capsule, b"used_dltensor")
        view_dltensor(view, &loan.legacy.tensor)
        return loan
    if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        loan.versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        PyCapsule_SetName(capsule, b"used_dltensor_versioned")
        if loan.versioned.major == dl.DL_MAJOR_VERSION:
            view_dltensor(view, &loan.versioned.tensor)
            # Writing to a copy would lose the result.
            view.writable = not loan.versioned.flags & (dl.DL_READ_ONLY | dl.DL_COPIED)
            return loan
    raise TypeError(f"{view.name}.__dlpack__() returned {capsule!r}; it must be an unused DLPack 0.x or 1.x capsule.")
