cimport cython

from fp8mm._device cimport Device
from fp8mm._driver cimport CUevent, CUstream
from fp8mm._problem cimport Tensor


@cython.final
cdef class Fence:
    cdef Device* device
    cdef CUevent event
    cdef CUstream stream

    cdef int hold_back(self, CUstream stream) except -1
    cdef bint has_passed(self) noexcept


@cython.final
@cython.no_gc
cdef class Storage:
    cdef Device* device
    cdef char* data  # NULL if the memory is a lender's
    cdef object lender
    cdef Fence last_write
    cdef dict last_uses  # by stream handle

    cdef int prepare(self, CUstream stream, bint for_writing) except -1
    cdef int note_use(self, Fence fence, bint wrote) except -1


cdef Device* opened_device(int ordinal) except NULL
cdef bint is_capturing(Device* device, CUstream stream) except -1
cdef Fence record_fence(Device* device, CUstream stream)
cdef int keep_until(Fence fence, object keepsake) except -1
cdef Storage borrow_storage(Device* device, object lender)
cdef Storage allocate_storage(Device* device, Tensor* layout, CUstream stream)
cdef Tensor upload_layout(const Tensor* source, bint keep_broadcast) noexcept
cdef int upload(Device* device, const Tensor* source, const Tensor* target, CUstream stream) except -1
cdef int download(Device* device, const Tensor* source, const Tensor* target, CUstream stream) except -1
