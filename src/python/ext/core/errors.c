/* Turns statuses into the exceptions that weightcast._errors defines. */
#include "core/extension.h"

static const char *const classes[] = {
    [WCAST_ERR_INVALID] = "InvalidError",
    [WCAST_ERR_MISMATCH] = "MismatchError",
    [WCAST_ERR_LIMIT] = "LimitError",
    [WCAST_ERR_TIMEOUT] = "TimeoutError",
    [WCAST_ERR_EXISTS] = "ExistsError",
    [WCAST_ERR_NOT_FOUND] = "NotFoundError",
    [WCAST_ERR_NO_MEMORY] = "OutOfMemoryError",
    [WCAST_ERR_REFUSED] = "RefusedError",
    [WCAST_ERR_UNAVAILABLE] = "UnavailableError",
    [WCAST_ERR_DEVICE] = "DeviceError",
    [WCAST_ERR_REJECTED] = "RejectedError",
};

PyObject *wcpy_raise(const char *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *type = message ? wcpy_import("weightcast._errors", error) : NULL;
    if (type)
        PyErr_SetObject(type, message);
    Py_XDECREF(type);
    Py_XDECREF(message);
    return NULL;
}

void wcpy_raise_lost(const char *error) {
    PyObject *finished = wcast_peer_finished() ? Py_True : Py_False;
    PyObject *message = PyUnicode_FromFormat("%s", wcast_last_error());
    PyObject *type = message ? wcpy_import("weightcast._errors", error) : NULL;
    PyObject *value = type ? PyObject_CallFunctionObjArgs(type, message, NULL) : NULL;
    if (value && PyObject_SetAttrString(value, "finished", finished) == 0)
        PyErr_SetObject(type, value);
    Py_XDECREF(value);
    Py_XDECREF(type);
    Py_XDECREF(message);
}

bool wcpy_ok(wcast_status status) {
    if (status == WCAST_OK)
        return true;
    if (status == WCAST_ERR_PEER_LOST && !PyErr_Occurred())
        wcpy_raise_lost("PeerLostError");
    if (!PyErr_Occurred()) {
        bool has_class = (size_t)status < sizeof classes / sizeof *classes && classes[status];
        wcpy_raise(has_class ? classes[status] : "Error", "%s", wcast_last_error());
    }
    return false;
}

bool wcpy_forgive(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    return true;
}
