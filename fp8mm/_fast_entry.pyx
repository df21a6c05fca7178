"""Lets a function take its arguments where the interpreter has them.

Under the stable ABI of Python 3.11, Cython's functions are handed a new tuple and a new dict on every call.
"""

cimport cython

from fp8mm._c_api cimport METH_FASTCALL, METH_KEYWORDS, PyCFunction, PyCFunction_NewEx, PyTuple_GetItem, PyTuple_Size

import sys


cdef FastEntry fast_entry(EntryPoint entry_point):
    cdef FastEntry entry = FastEntry.__new__(FastEntry)
    entry.definition.ml_meth = <PyCFunction><void*>entry_point
    entry.definition.ml_flags = METH_FASTCALL | METH_KEYWORDS
    return entry


@cython.final
cdef class FastEntry:
    """Decorates a function whose parameters are required and positional, or optional and keyword-only.

    The result is a built-in function that runs the entry point. The entry must outlive it.
    """

    def __call__(self, function):
        required = function.__code__.co_varnames[:function.__code__.co_argcount]
        optional = {sys.intern(name): default for name, default in function.__kwdefaults__.items()}
        self.function = function
        self.positional_count, self.parameter_count = len(required), len(required) + len(optional)
        assert self.parameter_count <= MAX_PARAMETERS
        for index, (keyword, default) in enumerate(optional.items(), len(required)):
            self.names[index], self.defaults[index] = <PyObject*>keyword, <PyObject*>default

        # inspect.signature and help read a built-in function's signature from the start of its docstring.
        parameters = ", ".join([*required, "*", *[f"{name}={default!r}" for name, default in optional.items()]])
        name = function.__name__.encode()
        doc = f"{function.__name__}({parameters})\n--\n\n{function.__doc__}".encode()
        self.definition.ml_name, self.definition.ml_doc = name, doc
        self.owned = optional, name, doc
        return PyCFunction_NewEx(&self.definition, sys.modules[function.__module__], function.__module__)

    cdef bint bind(self, PyObject** arguments, Py_ssize_t count, PyObject* keywords, PyObject** values) noexcept:
        """Lists a value for each parameter. False for a call that is unusual or wrong, which `forward` takes."""
        cdef PyObject* keyword
        cdef Py_ssize_t index, position
        if count != self.positional_count:
            return False
        for index in range(self.parameter_count):
            values[index] = arguments[index] if index < count else self.defaults[index]
        for position in range(0 if keywords == NULL else PyTuple_Size(keywords)):
            keyword = PyTuple_GetItem(keywords, position)
            for index in range(count, self.parameter_count):
                if keyword == self.names[index]:  # names in source code are interned
                    values[index] = arguments[count + position]
                    break
            else:
                return False
        return True

    cdef object forward(self, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
        cdef Py_ssize_t index
        names = () if keywords == NULL else <tuple>keywords
        given = [<object>arguments[index] for index in range(count + len(names))]
        return self.function(*given[:count], **dict(zip(names, given[count:])))
