/* Converts plain values between Python and the library. */
#include "core/extension.h"

#include <math.h>
#include <string.h>

static int wrong_type(const char *wanted, PyObject *object) {
    PyErr_Clear();
    wcpy_raise("InvalidTypeError", "%s, not %R", wanted, (PyObject *)Py_TYPE(object));
    return 0;
}

bool wcpy_has_arguments(Py_ssize_t count, Py_ssize_t wanted) {
    return count == wanted ||
           PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", wanted, count);
}

int wcpy_to_instance(PyObject *object, const wcpy_class *kind, void *pointer) {
    *(void **)pointer = object;
    return Py_TYPE(object) == kind->type ||
           PyErr_Format(PyExc_TypeError, "expected a %s", kind->name);
}

int wcpy_to_text(PyObject *object, void *text) {
    if (!PyUnicode_Check(object))
        return wrong_type("a name must be a str", object);
    Py_ssize_t size = 0;
    const char *bytes = PyUnicode_AsUTF8AndSize(object, &size);
    if (!bytes || strlen(bytes) != (size_t)size) {
        PyErr_Clear();
        wcpy_raise("InvalidError", "the name %R holds a NUL or a lone surrogate", object);
        return 0;
    }
    *(const char **)text = bytes;
    return 1;
}

/* The message leaves the value out, since a remote's address may hold a password. */
int wcpy_to_path(PyObject *object, void *path) {
    char *bytes = NULL;
    if (object != Py_None && PyBytes_AsStringAndSize(object, &bytes, NULL) < 0) {
        PyErr_Clear();
        wcpy_raise("InvalidError", "a path or a remote cannot hold a NUL");
        return 0;
    }
    *(const char **)path = bytes;
    return 1;
}

int wcpy_to_timeout(PyObject *object, void *timeout) {
    double seconds = object == Py_None ? INFINITY : PyFloat_AsDouble(object);
    if (seconds == -1 && PyErr_Occurred())
        return wrong_type("a timeout must be seconds or None", object);
    if (!(seconds >= 0)) {
        wcpy_raise("InvalidError",
                   "a timeout must be at least 0 seconds, or None to wait for ever, not %R",
                   object);
        return 0;
    }
    /* A century or more counts as no timeout, so that adding one to a clock cannot overflow. */
    *(int64_t *)timeout = seconds > 3e9 ? WCAST_FOREVER : (int64_t)ceil(seconds * 1e9);
    return 1;
}

int wcpy_to_dtype(PyObject *object, void *dtype) {
    *(wcast_dtype *)dtype = WCAST_DTYPE_NONE;
    const char *name = NULL;
    if (object == Py_None)
        return 1;
    if (!wcpy_to_text(object, &name))
        return 0;
    *(wcast_dtype *)dtype = wcast_dtype_from_name(name);
    if (*(wcast_dtype *)dtype != WCAST_DTYPE_NONE)
        return 1;
    wcpy_raise("InvalidError", "%R is not a dtype that weightcast has", object);
    return 0;
}

int wcpy_to_int64(PyObject *object, void *number) {
    if (!PyIndex_Check(object))
        return wrong_type("expected an integer", object);
    int overflow = 0;
    long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow)
        wcpy_raise("InvalidError", "%R does not fit in an int64", object);
    *(int64_t *)number = value;
    return value != -1 || !PyErr_Occurred();
}

int wcpy_to_count(PyObject *object, void *count) {
    int64_t number = 0;
    if (!wcpy_to_int64(object, &number))
        return 0;
    if (number < 0)
        wcpy_raise("InvalidError", "expected an integer of at least 0, not %R", object);
    *(size_t *)count = (size_t)number;
    return number >= 0;
}

int wcpy_to_uint32(PyObject *object, void *number) {
    size_t count = 0;
    if (!wcpy_to_count(object, &count))
        return 0;
    if (count > UINT32_MAX)
        wcpy_raise("LimitError", "%R is too large", object);
    *(uint32_t *)number = (uint32_t)count;
    return count <= UINT32_MAX;
}

int wcpy_to_number(PyObject *object, void *number) {
    int64_t value = 0;
    if (object != Py_None && !wcpy_to_int64(object, &value))
        return 0;
    if (object != Py_None && value < 1) {
        wcpy_raise("InvalidError", "versions count from 1, so there is no version %R", object);
        return 0;
    }
    *(uint64_t *)number = (uint64_t)value;
    return 1;
}

int wcpy_to_names(PyObject *object, void *out) {
    wcpy_names *names = out;
    Py_ssize_t count = object == Py_None ? 0 : PyTuple_Size(object);
    if (object == Py_None || count < 0)
        return count == 0;
    names->at = (const char **)PyMem_Calloc((size_t)count, sizeof *names->at);
    bool ok = names->at || PyErr_NoMemory();
    for (Py_ssize_t i = 0; ok && names->at && i < count; i++)
        ok = wcpy_to_text(PyTuple_GetItem(object, i), (void *)&names->at[i]);
    names->count = (size_t)count;
    return ok;
}

void wcpy_append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

PyObject *wcpy_from_kept(const wcast_kept *kept) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < kept->count; i++)
        wcpy_append(&list, PyLong_FromUnsignedLongLong(kept->versions[i]));
    return list;
}

PyObject *wcpy_from_text(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *wcpy_from_device(wcast_device device) {
    if (device == WCAST_HOST)
        return PyUnicode_FromString("cpu");
    return PyUnicode_FromFormat("cuda:%d", WCAST_CUDA_ORDINAL(device));
}

PyObject *wcpy_from_shape(const wcast_tensor *tensor) {
    PyObject *shape = PyTuple_New(tensor->rank);
    for (int32_t i = 0; shape && i < tensor->rank; i++) {
        PyObject *extent = PyLong_FromLongLong(tensor->shape[i]);
        if (!extent || PyTuple_SetItem(shape, i, extent) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

PyObject *wcpy_from_layout(const wcast_tensor *tensors, size_t count) {
    PyObject *layout = PyList_New(0);
    for (const wcast_tensor *each = tensors; layout && count-- > 0; each++)
        wcpy_append(&layout, Py_BuildValue("NNs", wcpy_from_text(each->name), wcpy_from_shape(each),
                                           wcast_dtype_name(each->dtype)));
    return layout;
}
