// Keeps reference counting inline. setup.py includes this ahead of every extension.
//
// Under the stable ABI of Python 3.11, Cython 3.3 counts by calling the interpreter, over two hundred times in one
// matmul. Its reason is to leave the immortal objects of later Pythons alone, so these functions do that too.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

// Python's own test. Should it miss an immortal object, the stable ABI still allows counting on that object.
static inline int is_immortal(PyObject* object) { return (int32_t)Py_REFCNT(object) < 0 && Py_Version >= 0x030C0000; }

static inline void take_reference(PyObject* object) {
  if (object != NULL && !is_immortal(object)) Py_INCREF(object);
}

static inline void drop_reference(PyObject* object) {
  if (object != NULL && !is_immortal(object)) Py_DECREF(object);
}

#define Py_IncRef take_reference
#define Py_DecRef drop_reference
#define _Py_IncRef take_reference
#define _Py_DecRef drop_reference
