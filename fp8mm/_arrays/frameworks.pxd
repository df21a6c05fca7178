from fp8mm._arrays.views cimport View
from fp8mm._base.tensor cimport DType, Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device


# This says where a result goes.
cdef struct Placement:
    Device* device  # This is NULL for the host.
    CUstream stream
    bint stream_is_current  # The framework's allocator uses its current stream without being told.


cdef class Framework:
    cdef DType default_dtype
    cdef DType index_dtype
    cdef bint has_current_stream
    cdef bint needs_dense_results
    cdef bint lends_scratch
    cdef bint pool_knows_graphs  # Memory that was allocated under capture stays the graph's.
    cdef bint may_be_traced  # A tracer may be recording operations on arrays that do have memory.

    cdef object read(self, object array, View* view, CUstream stream)
    cdef object stream_under_capture(self, const View* view)
    cdef CUstream current_stream(self, int ordinal) except? NULL
    cdef object empty(self, object like, Tensor* layout, const Placement* place)
    cdef object lend_scratch(self, object like, size_t size, const Placement* place, void** address)
    cdef object publish(self, object result, object like)
    cdef int note_overwritten(self, object array) except -1
    cdef int refuse_tracing(self, const char* name) except -1


cdef int refuse_memoryless(const View* view, object array, str reason) except -1
cdef bint is_captured(int ordinal, CUstream stream) except -1
cdef Framework framework_of(object array)
