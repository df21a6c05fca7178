# The parts of Python's stable ABI that Cython does not declare, or declares with reference counting.

from cpython.object cimport PyObject, PyTypeObject


cdef extern from "Python.h":
    ctypedef object (*PyCFunction)(PyObject* receiver, PyObject* argument)
    ctypedef object (*descrgetfunc)(PyObject* descriptor, PyObject* instance, PyObject* owner)

    ctypedef struct PyMethodDef:
        const char* ml_name
        PyCFunction ml_meth
        int ml_flags
        const char* ml_doc

    enum:
        METH_FASTCALL
        METH_KEYWORDS
        METH_NOARGS
        METH_O
        Py_tp_descr_get

    bint PyCFunction_CheckExact(object function)
    int PyCFunction_GetFlags(object function)
    PyCFunction PyCFunction_GetFunction(object function)
    PyObject* PyCFunction_GetSelf(object function)
    object PyCFunction_NewEx(PyMethodDef* definition, object module, object module_name)
    PyObject* PyTuple_GetItem(PyObject* items, Py_ssize_t index)
    Py_ssize_t PyTuple_Size(PyObject* items)
    void* PyType_GetSlot(PyTypeObject* kind, int slot)
