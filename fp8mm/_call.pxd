cimport cython

from fp8mm._device cimport Device
from fp8mm._driver cimport CUstream
from fp8mm._frameworks cimport Framework, Placement
from fp8mm._problem cimport Tensor
from fp8mm._views cimport View


cdef enum:  # what an argument may be, besides an array
    ONLY_ARRAY = 0
    OR_NONE = 1
    OR_NUMBER = 2
    WRITTEN = 4


@cython.final
@cython.no_gc
cdef class Call:
    cdef object first  # the first argument, whose kind the results take
    cdef const char* first_name
    cdef Framework framework  # of the first argument
    cdef int home  # where the arrays are: HOST or an ordinal
    cdef int requested  # by `device`
    cdef Device* device  # where the work runs; NULL for the CPU
    cdef CUstream stream
    cdef bint stream_is_explicit
    cdef Placement placement
    # These stay None in the usual call, on arrays of one framework that has a current stream.
    cdef list inputs  # what must outlive the work
    cdef list outputs  # Storage that the work writes
    cdef list other_streams

    cdef int read(self, View* view, const char* name, object argument, int allowed) except -1
    cdef Framework read_array(self, View* view, object array, int allowed)
    cdef int choose_device(self) except -1
    cdef int start(self) except -1
    cdef object new_result(self, Tensor* layout)
    cdef object new_scratch(self, size_t size, void** address)
    cdef int new_temporary(self, Tensor* layout) except -1
    cdef int keep(self, object keeper, bint written) except -1
    cdef int finish(self) except -1
    cdef object publish(self, object result)


cdef Call begin_call(View* view, const char* name, object first, object device, object stream)
