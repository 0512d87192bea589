/* The handle by which an event loop waits for subscribers. */
#include "core/extension.h"

#include <weightcast/watcher.h>

static wcast_status close_watcher(void *watcher) {
    wcast_watcher_close(watcher);
    return WCAST_OK;
}

static PyObject *watcher_open(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    wcpy_enter(&call, NULL, NULL);
    wcast_watcher *watcher = NULL;
    wcast_status status = wcast_watcher_open(&watcher);
    return wcpy_leave_opened(&call, status, &wcpy_watcher_class, "of an event loop", watcher);
}

static PyObject *watcher_fileno(PyObject *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(wcast_watcher_fd(((wcpy_handle *)self)->object));
}

static PyObject *watcher_arm(PyObject *self, PyObject *argument) {
    PyObject *subscriber = NULL;
    wcpy_call call, inner;
    if (!PyArg_Parse(argument, "O!", wcpy_subscriber_class.type, &subscriber) ||
        !wcpy_enter(&call, self, NULL))
        return NULL;
    uint64_t key = 0;
    if (wcpy_enter(&inner, subscriber, NULL))
        wcpy_leave(&inner, wcast_watcher_arm(call.object, inner.object, &key));
    return wcpy_leave(&call, WCAST_OK) ? PyLong_FromUnsignedLongLong(key) : NULL;
}

static PyMethodDef methods[] = {
    {"open", watcher_open, METH_NOARGS | METH_STATIC, NULL},
    {"fileno", watcher_fileno, METH_NOARGS, NULL},
    {"arm", watcher_arm, METH_O, NULL},
    {0},
};
wcpy_class wcpy_watcher_class = {"weightcast._native.Watcher", .methods = methods,
                                 .close = close_watcher, .noun = "watcher"};
