cimport cython

from fp8mm._problem cimport Tensor
from fp8mm._storage cimport Storage


@cython.final
cdef class DeviceArray:
    cdef Storage storage
    cdef Tensor tensor
    cdef bint writable


cdef DeviceArray wrap(Storage storage, const Tensor* tensor, bint writable)
