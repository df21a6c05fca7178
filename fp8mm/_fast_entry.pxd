cimport cython
from cpython.object cimport PyObject

from fp8mm._c_api cimport PyMethodDef


cdef enum:
    MAX_PARAMETERS = 16

# `keywords` is NULL or a tuple. It names the arguments that follow the first `count`.
ctypedef object (*EntryPoint)(PyObject* module, PyObject** arguments, Py_ssize_t count, PyObject* keywords)


@cython.final
cdef class FastEntry:
    cdef PyMethodDef definition
    cdef object function
    cdef tuple owned  # what the C pointers point into
    cdef int positional_count, parameter_count
    cdef PyObject* names[MAX_PARAMETERS]
    cdef PyObject* defaults[MAX_PARAMETERS]

    cdef bint bind(self, PyObject** arguments, Py_ssize_t count, PyObject* keywords, PyObject** values) noexcept
    cdef object forward(self, PyObject** arguments, Py_ssize_t count, PyObject* keywords)


cdef FastEntry fast_entry(EntryPoint entry_point)
