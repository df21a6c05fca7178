"""A DLPack producer that belongs to no framework and can describe any layout."""

import ctypes

import numpy as np

CPU, CUDA = 1, 2
CODES = {"int": 0, "uint": 1, "float8_e4m3fnuz": 11, "float8_e4m3fn": 10, "float8_e5m2": 12, "float": 2, "bfloat": 4}
Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("owner", ctypes.c_void_p),
        ("deleter", Deleter),
    )


def address_of(array):
    capsule = array.__dlpack__()
    managed = ManagedTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    return managed.data + managed.byte_offset


class Producer:
    """Lends memory laid out like the NumPy array `model`: its own, or that of `buffer` from `offset` on."""

    def __init__(self, model, buffer=None, offset=0, *, with_strides=True):
        self.memory = model, buffer
        self.streams = []
        self.returned = returned = []
        self.device = (CPU, 0) if buffer is None else buffer.__dlpack_device__()
        name = model.dtype.name
        vector = ctypes.c_int64 * model.ndim
        self.managed = ManagedTensor(
            data=model.ctypes.data if buffer is None else address_of(buffer),
            device=self.device,
            ndim=model.ndim,
            code=next(code for prefix, code in CODES.items() if name.startswith(prefix)),
            bits=8 * model.itemsize,
            lanes=1,
            shape=vector(*model.shape),
            strides=vector(*(stride // model.itemsize for stride in model.strides)) if with_strides else None,
            byte_offset=offset,
            deleter=Deleter(returned.append),
        )

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return new_capsule(ctypes.addressof(self.managed), b"dltensor", None)


def allocation_of(array):
    """All the bytes of the allocation that a NumPy array views."""
    while array.base is not None:
        array = array.base
    return array.ravel("K").view(np.uint8)
