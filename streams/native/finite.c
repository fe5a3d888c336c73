/* The C client's search for NaNs and infinities, for Python's writers. _native.pyi describes it. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include "../client/internal/arrays.h"

#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
__attribute__((target_clones("avx2", "default")))
#endif
static bool scan(const Type *type, const void *data, size_t size) {
    return all_finite(type, data, size);
}

static PyObject *is_finite(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    long code = count == 2 ? PyLong_AsLong(arguments[0]) : -1;
    const Type *type = code >= 0 && code < RANKTIDE_BFLOAT16 ? type_of(RANKTIDE_BOOL + code) : NULL;
    if (!type || !PyArray_Check(arguments[1]))
        return PyErr_Format(PyExc_TypeError, "is_finite takes a dtype's code and an array.");
    PyArrayObject *array = (PyArrayObject *)arguments[1];
    if (PyArray_ISONESEGMENT(array))
        Py_INCREF(array);
    else if (!(array = (PyArrayObject *)PyArray_NewCopy(array, NPY_KEEPORDER)))
        return NULL;
    bool finite = scan(type, PyArray_DATA(array), (size_t)PyArray_NBYTES(array));
    Py_DECREF(array);
    return PyBool_FromLong(finite);
}

static PyMethodDef functions[] = {
    {"is_finite", (PyCFunction)(void (*)(void))is_finite, METH_FASTCALL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    return PyModule_Create(&definition);
}
