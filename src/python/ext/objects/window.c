/* Window: the owner of a library window, which it closes when the last of its views is gone. */
#include "core/extension.h"

typedef struct window_object {
    PyObject ob_base;
    const wcast_window *window;
    struct window_object *next;
} window_object;

static window_object *all; /* under the GIL */

/* Window(subscriber, names) */
static PyObject *window_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    PyObject *handle = NULL;
    wcpy_names names = {0};
    wcpy_call call;
    bool ok = PyArg_ParseTuple(arguments, "O!O&", wcpy_subscriber_class.type, &handle,
                               wcpy_to_names, &names);
    window_object *self = ok ? (window_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && WCPY_CALL(&call, handle, NULL,
                          wcast_window_open(call.object, names.at, names.count, &self->window))) {
        self->next = all;
        all = self;
    } else {
        Py_CLEAR(self);
    }
    PyMem_Free((void *)names.at);
    return (PyObject *)self;
}

static void window_dealloc(PyObject *object) {
    window_object *self = (window_object *)object;
    for (window_object **link = &all; *link; link = &(*link)->next) {
        if (*link == self) {
            *link = self->next;
            break;
        }
    }
    wcast_window_close(self->window);
    wcpy_free(object);
}

bool wcpy_is_in_window(const void *address) {
    for (const window_object *self = all; self; self = self->next)
        if (!self->window->is_writable &&
            (uintptr_t)address - (uintptr_t)self->window->data < self->window->size_bytes)
            return true;
    return false;
}

static const wcast_window *window_of(PyObject *self) {
    return ((window_object *)self)->window;
}

static PyObject *window_show(PyObject *self, PyObject *pin) {
    const wcast_snapshot *snapshot =
        PyArg_Parse(pin, "O!", wcpy_pin_class.type, &pin) ? wcpy_pin_snapshot(pin) : NULL;
    wcpy_call call;
    return wcpy_none_if(snapshot &&
                        WCPY_CALL(&call, NULL, NULL, wcast_window_show(window_of(self), snapshot)));
}

static PyObject *window_detach(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    return wcpy_none_if(WCPY_CALL(&call, NULL, NULL, wcast_window_detach(window_of(self))));
}

static PyObject *window_views(PyObject *self, PyObject *Py_UNUSED(none)) {
    return wcpy_views_new(window_of(self)->tensors, window_of(self)->count, true, self);
}

static PyMethodDef methods[] = {
    {"show", window_show, METH_O, NULL},
    {"detach", window_detach, METH_NOARGS, NULL},
    {"views", window_views, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_window_class = {"weightcast._native.Window", .size_bytes = sizeof(window_object),
                                .methods = methods, .new = window_new, .dealloc = window_dealloc};
