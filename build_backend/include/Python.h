/* The part of Python's stable ABI that the kernels use, for a Python that was installed without its headers, as
   Debian's and Fedora's are. The ABI is the same in every release from 3.11 on.

   When the kernels use another name, declare it here. tests/package/test_compilers.py compares this file with Python's
   own headers. */
#ifndef LLMCTL_PYTHON_H
#define LLMCTL_PYTHON_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define IMPORTED extern __declspec(dllimport)
#define PyMODINIT_FUNC __declspec(dllexport) PyObject *
#else
#define IMPORTED extern
#define PyMODINIT_FUNC __attribute__((visibility("default"))) PyObject *
#endif

typedef intptr_t Py_ssize_t;
typedef struct _typeobject PyTypeObject;
typedef struct _ts PyThreadState;

/* Objects */
typedef struct {
    Py_ssize_t ob_refcnt;
    PyTypeObject *ob_type;
} PyObject;

IMPORTED PyObject _Py_NoneStruct;
IMPORTED PyObject *Py_NewRef(PyObject *);
IMPORTED void Py_DecRef(PyObject *);
#define Py_None (&_Py_NoneStruct)
#define Py_XDECREF Py_DecRef
#define Py_CLEAR(variable) (Py_DecRef(variable), (variable) = NULL)

/* Strings, tuples and lists */
IMPORTED PyTypeObject PyUnicode_Type, PyTuple_Type;
IMPORTED int PyType_IsSubtype(PyTypeObject *, PyTypeObject *);
#define PyTuple_Check(object) PyType_IsSubtype((object)->ob_type, &PyTuple_Type)
#define PyUnicode_Check(object) PyType_IsSubtype((object)->ob_type, &PyUnicode_Type)
IMPORTED PyObject *PyUnicode_FromString(const char *);
IMPORTED int PyUnicode_CompareWithASCIIString(PyObject *, const char *);
IMPORTED Py_ssize_t PyTuple_Size(PyObject *);
IMPORTED PyObject *PyTuple_GetItem(PyObject *, Py_ssize_t);
IMPORTED int PyArg_ParseTuple(PyObject *, const char *, ...);
IMPORTED PyObject *PyList_New(Py_ssize_t);
IMPORTED int PyList_Append(PyObject *, PyObject *);

/* Capsules */
IMPORTED PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
IMPORTED void *PyCapsule_GetPointer(PyObject *, const char *);
IMPORTED const char *PyCapsule_GetName(PyObject *);

/* Buffers */
typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    Py_ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

enum { PyBUF_WRITABLE = 0x01, PyBUF_C_CONTIGUOUS = 0x38 };
IMPORTED int PyObject_GetBuffer(PyObject *, Py_buffer *, int);
IMPORTED void PyBuffer_Release(Py_buffer *);

/* Exceptions */
IMPORTED PyObject *PyExc_ValueError;
IMPORTED PyObject *PyErr_Occurred(void);
IMPORTED PyObject *PyErr_NoMemory(void);
IMPORTED PyObject *PyErr_Format(PyObject *, const char *, ...);
IMPORTED void PyErr_SetString(PyObject *, const char *);

/* The GIL */
IMPORTED PyThreadState *PyEval_SaveThread(void);
IMPORTED void PyEval_RestoreThread(PyThreadState *);

/* Modules */
enum { METH_VARARGS = 1, METH_NOARGS = 4 };

typedef struct {
    const char *ml_name;
    PyObject *(*ml_meth)(PyObject *, PyObject *);
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;

struct PyModuleDef {
    struct {
        PyObject ob_base;
        void *m_init;
        Py_ssize_t m_index;
        PyObject *m_copy;
    } m_base;
    const char *m_name, *m_doc;
    Py_ssize_t m_size;
    PyMethodDef *m_methods;
    void *m_slots, *m_traverse, *m_clear, *m_free;
};

#define PyModuleDef_HEAD_INIT {.ob_base = {.ob_refcnt = 1}}
IMPORTED PyObject *PyModuleDef_Init(struct PyModuleDef *);

#endif
