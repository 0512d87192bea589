/* Window: the owner of a library window, which it closes when the last of its views is gone. */
#include "objects/subscriber.h"

typedef struct window_object {
    PyObject ob_base;
    const wcast_window *window;
    bool is_detached;
    struct window_object *next;
} window_object;

static PyTypeObject *window_type;
static window_object *all; /* under the GIL */

/* The names belong to the tuple. Free the array with PyMem_Free. */
static const char **read_names(PyObject *tuple) {
    Py_ssize_t count = PyTuple_Size(tuple);
    const char **names = (const char **)PyMem_Calloc((size_t)count + 1, sizeof *names);
    if (!names)
        return (const char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!wcpy_to_text(PyTuple_GetItem(tuple, i), (void *)&names[i])) {
            PyMem_Free((void *)names);
            return NULL;
        }
    }
    return names;
}

static bool open_window(window_object *self, PyObject *handle, const char **names, size_t count) {
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, handle, NULL);
    if (!subscriber)
        return false;
    return wcpy_leave(
        &call, WCPY_BLOCKING(&call, wcast_window_open(subscriber, names, count, &self->window)));
}

/* Window(subscriber, names) */
static PyObject *window_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    PyObject *handle = NULL;
    PyObject *tuple = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", wcpy_subscriber_type, &handle, &PyTuple_Type, &tuple))
        return NULL;
    const char **names = read_names(tuple);
    window_object *self = names ? (window_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && open_window(self, handle, names, (size_t)PyTuple_Size(tuple))) {
        self->next = all;
        all = self;
    } else {
        Py_CLEAR(self);
    }
    PyMem_Free((void *)names);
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

const wcast_tensor *wcpy_first_shown(const wcast_tensor *tensors, size_t count) {
    for (const window_object *self = all; self; self = self->next) {
        const wcast_window *window = self->window;
        const wcast_tensor *found =
            self->is_detached ? NULL
                              : wcpy_first_within(tensors, count, window->data, window->size_bytes);
        if (found)
            return found;
    }
    return NULL;
}

static PyObject *window_show(PyObject *object, PyObject *pin) {
    window_object *self = (window_object *)object;
    const wcast_snapshot *snapshot = wcpy_pin_snapshot(pin);
    wcpy_call call;
    if (!snapshot || !wcpy_begin(&call, NULL))
        return NULL;
    self->is_detached = false;
    wcast_status status = WCPY_BLOCKING(&call, wcast_window_show(self->window, snapshot));
    return wcpy_leave(&call, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *window_detach(PyObject *object, PyObject *Py_UNUSED(none)) {
    window_object *self = (window_object *)object;
    wcpy_call call;
    if (!wcpy_begin(&call, NULL))
        return NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_window_detach(self->window));
    self->is_detached = status == WCAST_OK;
    return wcpy_leave(&call, status) ? Py_NewRef(Py_None) : NULL;
}

static const wcast_tensor *tensor_at(PyObject *self, PyObject *argument) {
    const wcast_window *window = ((window_object *)self)->window;
    size_t index = 0;
    if (!wcpy_to_count(argument, &index))
        return NULL;
    if (index < window->count)
        return &window->tensors[index];
    wcpy_raise("InvalidError", "the window has no tensor %zu", index);
    return NULL;
}

static PyObject *window_view(PyObject *self, PyObject *index) {
    const wcast_tensor *tensor = tensor_at(self, index);
    return tensor ? wcpy_view_new(tensor, true, self) : NULL;
}

static PyObject *window_address(PyObject *self, PyObject *index) {
    const wcast_tensor *tensor = tensor_at(self, index);
    return tensor ? PyLong_FromVoidPtr(tensor->data) : NULL;
}

static PyMethodDef methods[] = {
    {"show", window_show, METH_O, NULL},
    {"detach", window_detach, METH_NOARGS, NULL},
    {"view", window_view, METH_O, NULL},
    {"address", window_address, METH_O, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, window_new}, {Py_tp_dealloc, window_dealloc}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"weightcast._native.Window", sizeof(window_object), 0,
                           Py_TPFLAGS_DEFAULT, slots};

bool wcpy_add_window(PyObject *module) {
    return wcpy_add_type(module, &spec, NULL, &window_type);
}
