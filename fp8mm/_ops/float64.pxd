from fp8mm._arrays.call cimport Call
from fp8mm._arrays.views cimport View
from fp8mm._base.tensor cimport FLOAT64


cdef enum:
    EACH_ELEMENT = -2  # This takes the place of the axis along which rows lie.


cdef inline bint came_as_float64(const View* view) noexcept:
    return view.tensor.dtype == FLOAT64 or view.wide.data != NULL


cdef int narrow(Call call, View* view, object array, int traits, const View* first) except -1
cdef int guard_rows(Call call, const View* view, int axis) except -1
