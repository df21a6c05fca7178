"""Defines a GPU array for callers who have no framework."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free

from fp8mm._arrays cimport dlpack as dl
from fp8mm._arrays.storage cimport allocate_storage, download, upload
from fp8mm._arrays.streams cimport Fence, is_capturing, legacy_stream_is_barred, parse_stream, record_fence
from fp8mm._arrays.views cimport (
    View, clear_view, dlpack_dtype, dtype_name, numpy_dtype, place_name, shape_of, strides_of, view_layout
)
from fp8mm._base.tensor cimport (
    BFLOAT16, broadcast, element_bytes, element_count, is_dense, is_fp8, make_dense, swap_axes
)
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.contexts cimport device_for_stream
from fp8mm._cuda.devices cimport LEGACY_STREAM, Device
from fp8mm._cuda.loader cimport Status, raise_for
from fp8mm._launch.walk cimport launch_gather


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    # A capsule's destructor gets an object that is already dying, so these take it without counting references.
    object PyCapsule_New(void* pointer, const char* name, void (*destructor)(PyObject*) noexcept)
    bint PyCapsule_IsValid(PyObject* capsule, const char* name)
    void* PyCapsule_GetPointer(PyObject* capsule, const char* name)


cdef void end_export(void* managed, void* owner) noexcept nogil:
    # Consumers call this from any thread, even after the interpreter has gone.
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>owner)
    free(managed)


cdef void delete_legacy(dl.DLManagedTensor* managed) noexcept nogil:
    end_export(managed, managed.owner)


cdef void delete_versioned(dl.DLManagedTensorVersioned* managed) noexcept nogil:
    end_export(managed, managed.owner)


cdef void delete_if_unused(PyObject* capsule) noexcept:
    if PyCapsule_IsValid(capsule, b"dltensor"):
        delete_legacy(<dl.DLManagedTensor*>PyCapsule_GetPointer(capsule, b"dltensor"))
    elif PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        delete_versioned(<dl.DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned"))


cdef object export(DeviceArray array, bint versioned):
    cdef dl.DLTensor tensor
    tensor.data = array.tensor.data
    tensor.device_type = dl.DL_CUDA
    tensor.device_id = array.storage.device.ordinal
    tensor.ndim = array.tensor.rank
    tensor.dtype = dlpack_dtype(array.tensor.dtype)
    tensor.shape = array.tensor.shape
    tensor.strides = array.tensor.strides
    tensor.byte_offset = 0
    cdef void* managed = calloc(1, sizeof(dl.DLManagedTensorVersioned))
    if managed == NULL:
        raise MemoryError
    Py_INCREF(array)
    if not versioned:
        (<dl.DLManagedTensor*>managed)[0] = dl.DLManagedTensor(tensor, <void*>array, delete_legacy)
        return PyCapsule_New(managed, b"dltensor", delete_if_unused)
    (<dl.DLManagedTensorVersioned*>managed)[0] = dl.DLManagedTensorVersioned(
        major=dl.DL_MAJOR_VERSION,
        minor=dl.DL_MINOR_VERSION,
        owner=<void*>array,
        deleter=delete_versioned,
        flags=0 if array.writable else dl.DL_READ_ONLY,
        tensor=tensor,
    )
    return PyCapsule_New(managed, b"dltensor_versioned", delete_if_unused)


@cython.final
@cython.auto_pickle(False)
cdef class DeviceArray:
    """An array in GPU memory. `fp8mm.to_device` makes one, and any framework's `from_dlpack` takes one.

    As in NumPy, slices give a view. Arrays of indices and masks give a copy, which is made on the GPU.
    """

    def __cinit__(self, storage=None, *_args, **_keywords):
        if not isinstance(storage, Storage):
            raise TypeError("A DeviceArray is not built directly. Use fp8mm.to_device.")
        self.storage = storage

    @property
    def shape(self):
        return shape_of(&self.tensor)

    @property
    def strides(self):
        """These count bytes, as in NumPy."""
        return strides_of(&self.tensor, element_bytes(self.tensor.dtype))

    @property
    def ndim(self):
        return self.tensor.rank

    @property
    def size(self):
        return element_count(&self.tensor)

    @property
    def nbytes(self):
        return element_count(&self.tensor) * element_bytes(self.tensor.dtype)

    @property
    def dtype(self):
        return numpy_dtype(self.tensor.dtype)

    @property
    def device(self):
        return place_name(self.storage.device.ordinal)

    @property
    def T(self):
        """This is a view with the axes reversed."""
        cdef DeviceArray view = wrap(self.storage, &self.tensor, self.writable)
        cdef int axis
        for axis in range(self.tensor.rank // 2):
            swap_axes(&view.tensor, axis, self.tensor.rank - 1 - axis)
        return view

    @property
    def mT(self):
        """This is a view with the last two axes swapped."""
        if self.tensor.rank < 2:
            raise ValueError(f"The array has shape {self.shape}; mT needs at least two dimensions.")
        cdef DeviceArray view = wrap(self.storage, &self.tensor, self.writable)
        swap_axes(&view.tensor, self.tensor.rank - 2, self.tensor.rank - 1)
        return view

    def __len__(self):
        if self.tensor.rank == 0:
            raise TypeError("The array has no axes, and so no length.")
        return self.tensor.shape[0]

    def __getitem__(self, index):
        from fp8mm._arrays.locating import locate  # It imports NumPy, which is slow.

        start, shape, strides, offsets = locate(self, index)
        cdef Tensor source = layout_of(self.dtype, shape, strides)
        source.data = self.tensor.data + <int64_t>start
        cdef DeviceArray view = wrap(self.storage, &source, self.writable)
        if offsets is None:
            return view
        result = empty_beside(self, shape, self.dtype)
        copy_into(result, view, upload_beside(self, offsets))
        return result

    def numpy(self):
        """Waits for the array's contents, and copies them to the host."""
        import numpy

        result = numpy.empty(self.shape, self.dtype)
        cdef Tensor target = self.tensor
        target.data = <char*><uintptr_t>result.ctypes.data
        make_dense(&target)
        cdef Device* device = device_for_stream(self.storage.device, NULL)
        self.storage.prepare(device, NULL, False)
        download(device, &self.tensor, &target, NULL)
        return result

    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("copy is False, but a DeviceArray reaches the host only by a copy.")
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=False)

    def __jax_array__(self):
        """Without this, JAX would take the interface below, which fails on its CPU backend and for padded rows."""
        return self.numpy()

    @property
    def __cuda_array_interface__(self):
        if is_fp8(self.tensor.dtype) or self.tensor.dtype == BFLOAT16:
            raise AttributeError(f"__cuda_array_interface__ cannot describe {self.dtype}. Use from_dlpack.")
        cdef Device* device = device_for_stream(self.storage.device, NULL)
        cdef bint is_ordered = not legacy_stream_is_barred(device)  # A capture's inputs are the caller's to have ready.
        if is_ordered:
            self.storage.prepare(device, NULL, self.writable)
        return {
            "version": 3,
            "data": (<uintptr_t>self.tensor.data if self.size else 0, not self.writable),
            "typestr": self.dtype.str,
            "shape": self.shape,
            "strides": None if is_dense(&self.tensor) else self.strides,
            "stream": <int>LEGACY_STREAM if is_ordered else None,
        }

    def __dlpack_device__(self):
        return dl.DL_CUDA, self.storage.device.ordinal

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        cdef CUstream consumer
        cdef Device* device
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"A DeviceArray is exported in place, on {self.device}. For a host copy call .numpy().")
        if stream != dl.DL_NO_ORDERING:
            consumer = NULL if stream is None else <CUstream>parse_stream(stream)
            device = device_for_stream(self.storage.device, consumer)
            if not is_capturing(device, consumer):
                self.storage.prepare(device, consumer, self.writable)
        return export(self, max_version is not None and max_version[0] >= dl.DL_MAJOR_VERSION)

    def __repr__(self):
        return f"DeviceArray(shape={self.shape}, dtype={dtype_name(self.tensor.dtype)}, device={self.device!r})"


cdef DeviceArray wrap(Storage storage, const Tensor* tensor, bint writable):
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray, storage)
    array.tensor = tensor[0]
    array.writable = writable
    return array


cdef Tensor layout_of(object dtype, object shape, object strides) except *:
    cdef View view
    clear_view(&view, "The selection", False)
    view_layout(&view, dtype, shape, strides)
    return view.tensor


cdef Device* device_for_copies(DeviceArray array) except NULL:
    cdef Device* device = device_for_stream(array.storage.device, NULL)
    if legacy_stream_is_barred(device):
        raise ValueError("A stream is being captured, and a graph cannot hold a DeviceArray's copy. Make it before.")
    return device


def empty_beside(DeviceArray like, shape, dtype):
    """Returns a dense array on the same GPU."""
    import numpy

    cdef Tensor layout = layout_of(numpy.dtype(dtype), shape, None)
    return wrap(allocate_storage(device_for_copies(like), &layout, NULL), &layout, True)


def upload_beside(DeviceArray like, array):
    """Returns a copy of a NumPy array on the same GPU."""
    array = array.copy("C")
    cdef DeviceArray result = empty_beside(like, array.shape, array.dtype)
    cdef Tensor source = result.tensor
    source.data = <char*><uintptr_t>array.ctypes.data
    upload(device_for_copies(like), &source, &result.tensor, NULL)
    return result


def copy_into(DeviceArray target, DeviceArray source, DeviceArray offsets=None):
    """The source, and any offsets in bytes from its elements, have the target's rank or none, and broadcast to it."""
    cdef Device* device = device_for_copies(target)
    cdef Tensor spread, spread_offsets
    cdef const Tensor* gathered = NULL
    cdef Status status
    if source.storage.device != target.storage.device:
        raise ValueError(f"Arrays are on {source.device} and on {target.device}; all must be on one device.")
    broadcast(&spread, &source.tensor, target.tensor.shape, target.tensor.rank)
    if offsets is not None:
        broadcast(&spread_offsets, &offsets.tensor, target.tensor.shape, target.tensor.rank)
        gathered = &spread_offsets
    source.storage.prepare(device, NULL, False)
    target.storage.prepare(device, NULL, True)
    with nogil:
        status = launch_gather(device, &spread, gathered, &target.tensor, NULL)
    raise_for(status)
    cdef Fence fence = record_fence(device, NULL)
    source.storage.note_use(fence, False)
    target.storage.note_use(fence, True)
    if offsets is not None:
        offsets.storage.note_use(fence, False)
