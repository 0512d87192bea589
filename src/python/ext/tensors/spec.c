/* Named tensors without a Python tensor behind them: specs coming in, dicts of views going out. */
#include "core/extension.h"

static bool read_shape(PyObject *shape, wcast_tensor *tensor, int64_t *extents) {
    Py_ssize_t rank = PyTuple_Size(shape);
    /* The library refuses a rank that is too high before it reads the shape. */
    tensor->rank = rank > WCAST_MAX_RANK ? WCAST_MAX_RANK + 1 : (int32_t)rank;
    tensor->shape = extents;
    for (Py_ssize_t i = 0; i < rank && i < WCAST_MAX_RANK; i++)
        if (!wcpy_to_int64(PyTuple_GetItem(shape, i), &extents[i]))
            return false;
    return true;
}

wcast_tensor *wcpy_read_spec(PyObject *rows, size_t *count) {
    Py_ssize_t size = PyTuple_Size(rows);
    if (size < 0)
        return NULL;
    *count = (size_t)size;
    wcast_tensor *tensors = PyMem_Calloc(*count, sizeof *tensors + sizeof(int64_t[WCAST_MAX_RANK]));
    if (!tensors)
        return (void *)PyErr_NoMemory();
    int64_t *extents = (int64_t *)(tensors + size);
    for (Py_ssize_t i = 0; i < size; i++) {
        PyObject *shape = NULL;
        if (!PyArg_ParseTuple(PyTuple_GetItem(rows, i), "O&O!O&", wcpy_to_text, &tensors[i].name,
                              &PyTuple_Type, &shape, wcpy_to_dtype, &tensors[i].dtype) ||
            !read_shape(shape, &tensors[i], extents + i * WCAST_MAX_RANK)) {
            PyMem_Free(tensors);
            return NULL;
        }
    }
    return tensors;
}

PyObject *wcpy_views_new(const wcast_tensor *tensors, size_t count, bool read_only,
                         PyObject *owner) {
    PyObject *views = PyDict_New();
    for (size_t i = 0; views && i < count; i++) {
        PyObject *name = wcpy_from_text(tensors[i].name);
        PyObject *view = name ? wcpy_view_new(&tensors[i], read_only, owner) : NULL;
        if (!view || PyDict_SetItem(views, name, view) < 0)
            Py_CLEAR(views);
        Py_XDECREF(name);
        Py_XDECREF(view);
    }
    return views;
}
