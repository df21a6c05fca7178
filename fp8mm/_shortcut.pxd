# Calls the C code behind another extension's attribute, method or function, without the interpreter's lookups and
# argument handling. Whatever turns out not to be C code is called the usual way.

from cpython.object cimport Py_TYPE, PyObject, PyTypeObject

from fp8mm._c_api cimport (
    METH_NOARGS,
    METH_O,
    Py_tp_descr_get,
    PyCFunction,
    PyCFunction_CheckExact,
    PyCFunction_GetFlags,
    PyCFunction_GetFunction,
    PyCFunction_GetSelf,
    PyType_GetSlot,
    descrgetfunc,
)


# None of these owns the Python objects that it points to.
cdef struct Attribute:
    PyObject* member  # of the instances' type
    descrgetfunc get  # NULL if the member is the value itself


cdef struct Method:
    PyObject* unbound
    PyTypeObject* checked_type  # the C code trusts the type of what it is given
    PyCFunction code  # may be NULL


cdef struct Function:
    PyObject* function
    PyObject* receiver
    PyCFunction code  # may be NULL


cdef inline PyCFunction code_of(object function, int convention) noexcept:
    if PyCFunction_CheckExact(function) and PyCFunction_GetFlags(function) == convention:
        return PyCFunction_GetFunction(function)
    return NULL


cdef inline Attribute find_attribute(object member) noexcept:
    return Attribute(<PyObject*>member, <descrgetfunc>PyType_GetSlot(Py_TYPE(member), Py_tp_descr_get))


cdef inline object get_attribute(const Attribute* attribute, object instance):
    if attribute.get == NULL:
        return <object>attribute.member
    return attribute.get(attribute.member, <PyObject*>instance, NULL)


cdef inline Method find_method(object unbound, object instance) except *:
    """Binding the method checks the instance's type."""
    return Method(<PyObject*>unbound, Py_TYPE(instance), code_of(unbound.__get__(instance), METH_NOARGS))


cdef inline object call_method(const Method* method, object instance):
    if method.code == NULL or Py_TYPE(instance) != method.checked_type:
        return (<object>method.unbound)(instance)
    return method.code(<PyObject*>instance, NULL)


cdef inline Function find_function(object function) noexcept:
    cdef Function found = Function(<PyObject*>function, NULL, code_of(function, METH_O))
    if found.code != NULL:
        found.receiver = PyCFunction_GetSelf(function)
    return found


cdef inline object call_function(const Function* function, object argument):
    if function.code == NULL:
        return (<object>function.function)(argument)
    return function.code(function.receiver, <PyObject*>argument)
