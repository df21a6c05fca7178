# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Reads and makes each framework's arrays. A framework is looked at only once its arrays arrive."""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport strcpy

from fp8mm._arrays cimport dlpack as dl
from fp8mm._arrays.device_array cimport DeviceArray, wrap
from fp8mm._arrays.storage cimport allocate_storage, borrow_storage
from fp8mm._arrays.streams cimport is_capturing
from fp8mm._arrays.views cimport (
    ARRAY, HOST, dtype_name, is_number, numpy_dtype, shape_of, strides_of, view_capsule, view_dltensor, view_layout
)
from fp8mm._base.tensor cimport (
    BFLOAT16, E4M3, E5M2, FLOAT32, INT32, INT64, OTHER_DTYPE, UINT8, element_bytes, element_count, is_dense, span_of
)
from fp8mm._cuda.contexts cimport device_for_stream
from fp8mm._cuda.devices cimport is_legacy_stream, opened_device

import contextlib
import sys
import warnings


cdef extern from "Python.h":
    # Under the stable ABI of Python 3.11, Cython packs each call's arguments in a tuple, and these functions do not.
    # That matters because a matmul makes some twenty small calls into PyTorch.
    object invoke "PyObject_CallFunctionObjArgs"(object function, ...)  # The arguments end with NULL.
    object invoke_bare "PyObject_CallNoArgs"(object function)


cdef enum:
    TYPES_REMEMBERED = 256
    OFFSET_BITS = 40  # No GPU holds a storage of 2**40 bytes, so a higher address is more than a bare offset.

# This is PyTorch's level outside forward-mode differentiation. Comparing by identity is safe: a miss only costs time.
cdef object NO_DUAL_LEVEL = -1

cdef str WRAPS_OTHERS = "it is fake, or it wraps other tensors"

cdef dict frameworks_by_type = {}
cdef object last_type = None
cdef Framework last_framework = None


cdef object empty_numpy(Tensor* layout):
    import numpy

    dtype = numpy_dtype(layout.dtype)
    if is_dense(layout) or element_count(layout) == 0:
        array = numpy.empty(shape_of(layout), dtype)
    else:
        memory = numpy.zeros(span_of(layout).size, numpy.uint8)
        array = numpy.ndarray(shape_of(layout), dtype, memory, 0, strides_of(layout, dtype.itemsize))
    layout.data = <char*><uintptr_t>array.ctypes.data
    return array


cdef bint view_strided(View* view, object array, object dtype, uintptr_t address) except -1:
    """Reads an array with NumPy's attributes. Returns False, and no usable view, if its elements are unaligned."""
    size = max(dtype.itemsize, 1)
    shape, strides = array.shape, array.strides
    view_layout(view, dtype, shape, [stride // size for stride in strides])
    view.tensor.data = <char*>address
    if view.tensor.dtype == OTHER_DTYPE or 0 in shape:
        return True
    return address % size == 0 and not any([stride % size for stride, extent in zip(strides, shape) if extent > 1])


cdef int refuse_unaligned(const View* view) except -1:
    raise ValueError(f"{view.name} has elements that are not aligned to their own size. Pass an aligned array.")


cdef int refuse_memoryless(const View* view, object array, str reason) except -1:
    raise TypeError(
        f"{view.name} is a {type(array).__name__} with no memory of its own: {reason}. Pass a plain array. For "
        "PyTorch's wrapper tensors, and under its transforms and tracers, use fp8mm.torch."
    )


cdef bint is_captured(int ordinal, CUstream stream) except -1:
    return not is_legacy_stream(stream) and is_capturing(device_for_stream(opened_device(ordinal), stream), stream)


cdef class Framework:
    """This serves any DLPack producer. Its results are DeviceArrays on a GPU and NumPy arrays on the host."""

    def __cinit__(self, *_arguments):
        self.default_dtype, self.index_dtype = BFLOAT16, INT64

    cdef object read(self, object array, View* view, CUstream stream):
        """Fills in the view, and returns whatever besides the array must stay alive for it."""
        try:
            options = {}
            kind, ordinal = array.__dlpack_device__()
            if kind in (dl.DL_CUDA, dl.DL_CUDA_MANAGED):
                options["stream"] = <uintptr_t>stream or <uintptr_t>dl.DL_LEGACY_STREAM
                if is_captured(ordinal, stream):
                    options["stream"] = self.stream_under_capture(view)
            try:
                capsule = array.__dlpack__(max_version=(dl.DL_MAJOR_VERSION, dl.DL_MINOR_VERSION), **options)
            except TypeError:  # The producer predates DLPack 1.0.
                capsule = array.__dlpack__(**options)
        except BufferError as error:
            raise TypeError(f"{view.name} cannot be read through DLPack: {error}") from error
        loan = view_capsule(view, capsule, array)
        if view.tensor.dtype != OTHER_DTYPE and <uintptr_t>view.tensor.data % element_bytes(view.tensor.dtype):
            refuse_unaligned(view)
        return loan

    cdef object stream_under_capture(self, const View* view):
        """Returns what `__dlpack__` is told. Making the captured stream wait for the producer would spoil the graph."""
        return dl.DL_NO_ORDERING

    cdef CUstream current_stream(self, int ordinal) except? NULL:
        return NULL

    cdef object empty(self, object like, Tensor* layout, const Placement* place):
        """Allocates an array with this layout, and sets the layout's address."""
        if place.device == NULL:
            return empty_numpy(layout)
        return wrap(allocate_storage(place.device, layout, place.stream), layout, True)

    cdef object lend_scratch(self, object like, size_t size, const Placement* place, void** address):
        """Returns what owns the memory."""
        cdef Tensor layout
        layout.dtype, layout.rank, layout.shape[0], layout.strides[0] = UINT8, 1, size, 1
        owner = self.empty(like, &layout, place)
        address[0] = layout.data
        return owner

    cdef object publish(self, object result, object like):
        """Turns what `empty` gave into what the caller gets, once the work that fills it is queued."""
        return result

    cdef int note_overwritten(self, object array) except -1:
        return 0

    cdef int refuse_tracing(self, const char* name) except -1:
        return 0


cdef class Native(Framework):
    cdef object read(self, object array, View* view, CUstream stream):
        cdef DeviceArray source = array
        view.form, view.tensor = ARRAY, source.tensor
        view.ordinal = source.storage.device.ordinal
        view.writable = source.writable
        return source.storage


cdef bint is_byte_swapped(object dtype) except -1:
    return not dtype.isnative and dtype.names is None and dtype.itemsize in (1, 2, 4, 8)


cdef int swap_bytes(object array) except -1:
    array.view(f"u{array.itemsize}").byteswap(inplace=True)
    return 0


cdef class NumPy(Framework):
    def __cinit__(self):
        self.default_dtype = FLOAT32

    cdef object read(self, object array, View* view, CUstream stream):
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(array, masked.MaskedArray):
            raise TypeError(f"{view.name} is a masked array, and its mask would be lost. Pass {view.name}.filled(0).")
        address, read_only = array.__array_interface__["data"]
        view.ordinal = HOST
        view.writable = not read_only
        dtype = array.dtype
        cdef bint is_swapped = is_byte_swapped(dtype)
        if is_swapped:
            dtype = dtype.newbyteorder("=")
        elif dtype.type is sys.modules["numpy"].void and dtype.names is None:  # np.load forgets ml_dtypes' types.
            if dtype.itemsize == 1:
                dtype = numpy_dtype(UINT8)
                strcpy(view.other_dtype, b"V1")
            elif dtype.itemsize == 2:
                raise TypeError(
                    f"{view.name} has dtype V2, which names no type. If it was saved as bfloat16, pass "
                    f"{view.name}.view(ml_dtypes.bfloat16)."
                )
        cdef bint is_aligned = view_strided(view, array, dtype, address)
        if view.is_output and not is_aligned:
            refuse_unaligned(view)
        if view.is_output or (is_aligned and not is_swapped):
            return None
        copy = array.copy("K")
        if is_swapped:
            swap_bytes(copy)
        view_strided(view, copy, dtype, copy.ctypes.data)
        return copy

    cdef int note_overwritten(self, object array) except -1:
        """The result was written in this machine's byte order."""
        return swap_bytes(array) if is_byte_swapped(array.dtype) else 0


cdef class CuPy(Framework):
    cdef object cupy

    def __cinit__(self, cupy):
        self.cupy = cupy
        self.default_dtype = FLOAT32
        self.has_current_stream = self.lends_scratch = True

    cdef object read(self, object array, View* view, CUstream stream):
        view.ordinal = array.device.id
        if not view_strided(view, array, array.dtype, array.data.ptr):
            refuse_unaligned(view)
        return None

    cdef CUstream current_stream(self, int ordinal) except? NULL:
        return <CUstream><uintptr_t>self.cupy.cuda.get_current_stream(ordinal).ptr

    cdef object empty(self, object like, Tensor* layout, const Placement* place):
        cuda = self.cupy.cuda
        # Selecting a device makes its primary context current, in place of the caller's.
        is_selected = cuda.runtime.getDevice() == place.device.ordinal
        with contextlib.nullcontext() if is_selected else cuda.Device(place.device.ordinal):
            if place.stream_is_current:
                memory = cuda.alloc(span_of(layout).size)
            else:
                # This is deprecated since CuPy 14, but it is the one wrapper of a bare handle that every version has.
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    stream = cuda.ExternalStream(<uintptr_t>place.stream, place.device.ordinal)
                with stream:
                    memory = cuda.alloc(span_of(layout).size)
            layout.data = <char*><uintptr_t>memory.ptr
            dtype = numpy_dtype(UINT8 if layout.dtype in (E4M3, E5M2) else layout.dtype)
            strides = None if is_dense(layout) or element_count(layout) == 0 else strides_of(layout, dtype.itemsize)
            return self.cupy.ndarray(shape_of(layout), dtype, memory, strides)


cdef class Jax(Framework):
    cdef object jax

    def __cinit__(self, jax):
        self.jax = jax
        self.needs_dense_results, self.index_dtype = True, INT32

    cdef object read(self, object array, View* view, CUstream stream):
        if isinstance(array, self.jax.core.Tracer):
            raise TypeError(f"{view.name} is being traced by JAX and has no memory yet. Under jax.jit use fp8mm.jax.")
        if len(array.devices()) > 1:
            raise TypeError(f"{view.name} lies on several devices. Use fp8mm.jax, which works on each one's shard.")
        loan = Framework.read(self, array, view, stream)
        view.writable = False
        return loan

    cdef object stream_under_capture(self, const View* view):
        """JAX lends no buffer without waiting for it, and a graph could not keep the buffer alive."""
        raise TypeError(
            f"{view.name} is a JAX array, which cannot be read while the stream is being captured. Before the capture, "
            f"make fp8mm.to_device({view.name}), and pass that."
        )

    cdef object empty(self, object like, Tensor* layout, const Placement* place):
        """On a GPU, borrows a new buffer from JAX. Importing it again in `publish` makes JAX wait for our work."""
        cdef View view
        if place.device == NULL or element_count(layout) == 0:
            return empty_numpy(layout)
        with self.jax.ensure_compile_time_eval():
            # It is never a scalar, which JAX might serve from a cache.
            buffer = self.jax.numpy.zeros(shape_of(layout) or (1,), numpy_dtype(layout.dtype), device=like.device)
        view.name = "the result"
        loan = Framework.read(self, buffer, &view, place.stream)
        layout.data = view.tensor.data
        return wrap(borrow_storage(place.device, loan), layout, True)

    cdef object publish(self, object result, object like):
        with self.jax.ensure_compile_time_eval():
            if isinstance(result, DeviceArray):
                return self.jax.numpy.from_dlpack(result)
            return self.jax.device_put(result, like.device)


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class TorchScratch:
    """This is memory from PyTorch's allocator, without the cost of making and destroying a tensor."""

    cdef object address, free

    def __dealloc__(self):
        if self.free is not None:
            invoke(self.free, <PyObject*>self.address, NULL)


@cython.final
cdef class Torch(Framework):
    cdef object torch
    cdef list dtypes  # A DType indexes this.
    # These are looked up once.
    cdef object plain_type, parameter_type, is_grad_enabled, is_neg, data_ptr, untyped_storage, storage_offset
    cdef object is_jit_tracing
    cdef object increment_versions  # This is None where PyTorch lacks it.
    cdef object empty_on_current_gpu  # This is None where PyTorch lacks it.
    cdef object allocate_bytes, free_bytes  # These are None where PyTorch lacks them.
    cdef object current_gpu
    cdef int gpu_count  # This is 0 until a GPU tensor arrives.
    cdef dict forward_ad, python_dispatch  # These modules' names are quicker to read from here.
    cdef dl.DLExchangeApi* api  # This is NULL before PyTorch 2.10.

    def __cinit__(self, torch):
        self.torch = torch
        self.dtypes = [getattr(torch, dtype_name(<DType>code), None) for code in range(<int>OTHER_DTYPE)]
        self.has_current_stream = self.lends_scratch = self.pool_knows_graphs = self.may_be_traced = True
        self.is_grad_enabled = torch.is_grad_enabled
        self.plain_type, self.parameter_type = torch.Tensor, torch.nn.Parameter
        self.is_neg, self.data_ptr = torch.Tensor.is_neg, torch.Tensor.data_ptr
        self.untyped_storage, self.storage_offset = torch.Tensor.untyped_storage, torch.Tensor.storage_offset
        # The public is_tracing is a Python function, which is too slow to run on every call.
        self.is_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
        self.python_dispatch = getattr(sys.modules.get("torch.utils._python_dispatch"), "__dict__", {})
        # The public increment_version wraps this in Python, at several times the cost.
        self.increment_versions = getattr(torch._C, "_increment_version", None)
        # This is how Inductor allocates. It skips the dispatcher, which takes most of new_empty_strided's time.
        with contextlib.suppress(AttributeError):
            self.current_gpu = torch._C._cuda_getDevice
            self.empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda
            # The public caching_allocator_alloc and caching_allocator_delete wrap these in Python.
            self.free_bytes = torch._C._cuda_cudaCachingAllocator_raw_delete
            self.allocate_bytes = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self.forward_ad = vars(torch.autograd.forward_ad)
        capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        if not PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
            return
        cdef dl.DLExchangeApi* api = <dl.DLExchangeApi*>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
        while api != NULL and api.major != dl.DL_MAJOR_VERSION:
            api = api.older
        if api != NULL and api.view != NULL and api.current_stream != NULL:
            self.api = api

    cdef int read_attributes(self, object array, View* view) except -1:
        device = array.device
        if array.is_nested:
            raise TypeError(
                f"{view.name} is a nested tensor; it must be a dense one. Pass torch.cat({view.name}.unbind()), or "
                f"{view.name}.to_padded_tensor(0)."
            )
        if array.layout != self.torch.strided:
            raise TypeError(f"{view.name} has layout {array.layout}; it must be dense. Pass {view.name}.to_dense().")
        if device.type == "meta":
            refuse_memoryless(view, array, "it is on meta")
        if device.type not in ("cpu", "cuda"):
            raise TypeError(f"{view.name} is on {device}; it must be on the CPU or a CUDA GPU. Move it to one.")
        view.ordinal = device.index if device.type == "cuda" else HOST
        try:
            view.tensor.data = <char*><uintptr_t>array.data_ptr()
        except RuntimeError:
            refuse_memoryless(view, array, WRAPS_OTHERS)
        return view_layout(view, array.dtype, array.shape, array.stride())

    cdef int check_storage(self, object array, const View* view) except -1:
        """A tensor's address is its storage's plus an offset, even if the storage is absent or has been shrunk."""
        cdef int64_t needed = span_of(&view.tensor).size
        if needed == 0 or view.tensor.dtype == OTHER_DTYPE:
            return 0
        cdef int64_t available = len(invoke(self.untyped_storage, <PyObject*>array, NULL))
        cdef int64_t offset = invoke(self.storage_offset, <PyObject*>array, NULL)
        offset *= element_bytes(view.tensor.dtype)
        if offset + needed > available:
            refuse_memoryless(view, array, f"it reaches to byte {offset + needed} of a storage that holds {available}")
        if <uintptr_t>view.tensor.data == <uintptr_t>offset:
            refuse_memoryless(view, array, WRAPS_OTHERS)
        return 0

    cdef object read(self, object array, View* view, CUstream stream):
        cdef dl.DLTensor exported
        if array.requires_grad and invoke_bare(self.is_grad_enabled):
            raise ValueError(
                f"{view.name} requires grad, and this call would drop its gradient. Pass {view.name}.detach(), call "
                "under torch.no_grad(), or use fp8mm.torch.Linear, which has a backward pass."
            )
        if self.api != NULL and self.api.view(<PyObject*>array, &exported) == 0:
            view_dltensor(view, &exported)
        else:
            PyErr_Clear()  # The attributes say better what is wrong.
            self.read_attributes(array, view)
        # Each question to PyTorch adds several percent to a call on a GPU, so there the address answers if it can.
        cdef bint is_plain = type(array) is self.plain_type or type(array) is self.parameter_type
        cdef bint is_usual = is_plain and view.ordinal != HOST
        cdef uintptr_t address = <uintptr_t>view.tensor.data
        if not is_usual or address >> OFFSET_BITS == 0:
            self.check_storage(array, view)
        if element_bytes(view.tensor.dtype) == 1:  # Neither of the following comes in 8 bits.
            return None
        if invoke(self.is_neg, <PyObject*>array, NULL):  # Such a view keeps its sign in a flag.
            raise ValueError(f"{view.name} is a lazily negated view. Pass {view.name}.resolve_neg().")
        if self.forward_ad["_current_level"] is NO_DUAL_LEVEL:
            return None
        if self.forward_ad["unpack_dual"](array).tangent is not None:
            raise ValueError(f"{view.name} has a forward-mode tangent, which would be lost. Pass {view.name}.detach().")
        return None

    cdef CUstream current_stream(self, int ordinal) except? NULL:
        cdef void* stream = NULL
        if self.api == NULL:
            return <CUstream><uintptr_t>self.torch._C._cuda_getCurrentRawStream(ordinal)
        self.api.current_stream(dl.DL_CUDA, ordinal, &stream)
        return <CUstream>stream

    cdef bint is_current(self, const Device* device) except -1:
        self.gpu_count = self.gpu_count or <int>self.torch.cuda.device_count()
        return self.gpu_count == 1 or <int>invoke_bare(self.current_gpu) == device.ordinal

    cdef object allocate(self, object like, const Tensor* layout, const Placement* place):
        shape, strides, dtype = shape_of(layout), strides_of(layout, 1), self.dtypes[<int>layout.dtype]
        if place.device != NULL and type(like) is self.plain_type and self.empty_on_current_gpu is not None:
            if self.is_current(place.device):
                return invoke(self.empty_on_current_gpu, <PyObject*>shape, <PyObject*>strides, <PyObject*>dtype, NULL)
        return like.new_empty_strided(shape, strides, dtype=dtype)

    cdef object lend_scratch(self, object like, size_t size, const Placement* place, void** address):
        if self.allocate_bytes is None or not place.stream_is_current or not self.is_current(place.device):
            return Framework.lend_scratch(self, like, size, place, address)
        cdef TorchScratch owner = TorchScratch.__new__(TorchScratch)
        cdef object count = size, stream = <uintptr_t>place.stream
        owner.address = invoke(self.allocate_bytes, <PyObject*>count, <PyObject*>stream, NULL)
        owner.free = self.free_bytes
        address[0] = <void*><uintptr_t>owner.address
        return owner

    cdef object empty(self, object like, Tensor* layout, const Placement* place):
        if place.device == NULL or place.stream_is_current:
            result = self.allocate(like, layout, place)
        else:
            cuda, ordinal, handle = self.torch.cuda, place.device.ordinal, <uintptr_t>place.stream
            with cuda.stream(cuda.ExternalStream(handle, ordinal) if handle else cuda.default_stream(ordinal)):
                result = self.allocate(like, layout, place)
        layout.data = <char*><uintptr_t>invoke(self.data_ptr, <PyObject*>result, NULL)
        if layout.data == NULL and element_count(layout):
            raise TypeError("PyTorch gave a result with no memory, as it does while tracing. Use fp8mm.torch there.")
        return result

    cdef int note_overwritten(self, object array) except -1:
        """Lets autograd notice if it had saved the old contents."""
        if self.api != NULL and self.increment_versions is not None:
            tensors = (array,)
            invoke(self.increment_versions, <PyObject*>tensors, NULL)
        elif not array.is_inference():
            self.torch.autograd.graph.increment_version(array)
        return 0

    cdef int refuse_tracing(self, const char* name) except -1:
        """A trace would record the result's allocation, but not the kernel that fills it."""
        if not invoke_bare(self.is_jit_tracing):
            # Every other tracer is a dispatch mode. If PyTorch lacks this flag, the slow test always runs.
            if self.python_dispatch.get("_is_in_torch_dispatch_mode") is False:
                return 0
            proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
            if proxies is None or proxies.get_proxy_mode() is None:
                return 0
        raise TypeError(f"{name} is being traced by PyTorch, and the trace would miss this call. Use fp8mm.torch.")


cdef Framework classify(object array):
    if isinstance(array, DeviceArray):
        return Native()
    torch, numpy, cupy, jax = map(sys.modules.get, ("torch", "numpy", "cupy", "jax"))
    if torch is not None and isinstance(array, torch.Tensor):
        # A proxy passes isinstance, and PyTorch's C code would take it for the tensor itself.
        return Torch(torch) if issubclass(type(array), torch.Tensor) else None
    if "torch.fx" in sys.modules and isinstance(array, torch.fx.Proxy):
        raise TypeError("An argument is being traced by torch.fx, and has no memory yet. Use fp8mm.torch there.")
    if numpy is not None and isinstance(array, numpy.ndarray):
        return NumPy()
    if cupy is not None and isinstance(array, cupy.ndarray):
        return CuPy(cupy)
    if jax is not None and isinstance(array, (jax.Array, jax.core.Tracer)):
        return Jax(jax)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return Framework()
    return None


cdef Framework framework_of(object array):
    """Returns None for what is not an array."""
    global last_type, last_framework
    if type(array) is last_type:
        return last_framework
    framework = frameworks_by_type.get(type(array))
    if framework is None and not is_number(array):
        framework = classify(array)
        if framework is not None:
            if len(frameworks_by_type) >= TYPES_REMEMBERED:
                frameworks_by_type.clear()
            frameworks_by_type[type(array)] = framework
    if framework is not None:
        last_type, last_framework = type(array), <Framework>framework
    return <Framework>framework
