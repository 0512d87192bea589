/* Pin: the owner of a library snapshot, which it releases when the last of its views is gone.
 *
 * On a GPU, kernels that read a view may still be queued by then. PyTorch's rule is that a tensor
 * belongs to the stream on which it was made, and it never destroys its streams, so the release
 * follows that stream. JAX reads on another stream than the one it names, and CuPy destroys
 * streams, so for any consumer but PyTorch the release follows all of them. That is not the rule
 * for PyTorch too because it would ruin a graph capture on another thread. */
#include "core/extension.h"

/* Outlives its Pin if the release is refused, as during a graph capture, and is tried again. */
typedef struct pinned {
    struct pinned *next;
    const wcast_snapshot *snapshot;
    wcast_device device;
    void *stream; /* what the release must follow */
    unsigned generation;
    bool has_reader, is_abandoned;
} pinned;

typedef struct pin_object {
    PyObject ob_base;
    pinned *slot;
} pin_object;

static pinned *all; /* under the GIL */

/* The last release on a GPU waits for the queued work, whose callbacks may need the GIL. */
static bool release(const pinned *slot) {
    wcast_set_interrupt_check(NULL, NULL);
    PyThreadState *thread = slot->device == WCAST_HOST ? NULL : PyEval_SaveThread();
    wcast_status status = wcast_snapshot_release(slot->snapshot, slot->stream);
    if (thread)
        PyEval_RestoreThread(thread);
    return status == WCAST_OK;
}

static void move_first(pinned **from, pinned **to) {
    pinned *slot = *from;
    *from = slot->next;
    slot->next = *to;
    *to = slot;
}

/* Takes them off the list first, since other threads may change it during a release. */
static void release_abandoned(void) {
    pinned *abandoned = NULL;
    for (pinned **link = &all; *link;) {
        if ((*link)->is_abandoned)
            move_first(link, &abandoned);
        else
            link = &(*link)->next;
    }
    while (abandoned) {
        pinned *slot = abandoned;
        if (release(slot)) {
            abandoned = slot->next;
            PyMem_Free(slot);
        } else {
            move_first(&abandoned, &all);
        }
    }
}

/* Whether the running Python function is PyTorch's from_dlpack. A wrong "no" is safe. */
static bool is_called_by_pytorch(void) {
    PyObject *globals = PyEval_GetGlobals();
    PyObject *module = globals ? PyDict_GetItemString(globals, "__name__") : NULL;
    return module && PyUnicode_Check(module) &&
           PyUnicode_CompareWithASCIIString(module, "torch.utils.dlpack") == 0;
}

void wcpy_pin_note_reader(PyObject *owner, void *stream) {
    if (Py_TYPE(owner) != wcpy_pin_class.type)
        return;
    pinned *own = ((pin_object *)owner)->slot;
    if (!is_called_by_pytorch() || stream == WCAST_ALL_STREAMS) {
        own->has_reader = true;
        own->stream = WCAST_ALL_STREAMS;
        return;
    }
    if (!own->has_reader)
        own->stream = stream;
    own->has_reader = true;
    /* A program that has moved to another stream may be reading its older views there as well. */
    for (pinned *slot = all; slot; slot = slot->next)
        if (slot->has_reader && slot->device == own->device && slot->stream != stream)
            slot->stream = WCAST_ALL_STREAMS;
}

PyObject *wcpy_pin_new(const wcast_snapshot *snapshot) {
    pinned *slot = PyMem_Malloc(sizeof *slot);
    pin_object *self = slot ? (pin_object *)PyType_GenericAlloc(wcpy_pin_class.type, 0) : NULL;
    if (!self) {
        PyMem_Free(slot);
        wcast_snapshot_release(snapshot, NULL);
        return PyErr_NoMemory();
    }
    *slot = (pinned){.next = all,
                     .snapshot = snapshot,
                     .device = snapshot->tensors[0].device,
                     .generation = wcpy_generation()};
    self->slot = all = slot;
    release_abandoned();
    return (PyObject *)self;
}

bool wcpy_is_read_only(const void *address) {
    for (const pinned *slot = all; slot; slot = slot->next)
        if ((uintptr_t)address - (uintptr_t)slot->snapshot->data < slot->snapshot->size_bytes)
            return true;
    return wcpy_is_in_window(address);
}

const wcast_snapshot *wcpy_pin_snapshot(PyObject *pin) {
    if (((pin_object *)pin)->slot->generation == wcpy_generation())
        return ((pin_object *)pin)->slot->snapshot;
    wcpy_raise("Error", "the snapshot belongs to the parent of this forked process");
    return NULL;
}

static void pin_dealloc(PyObject *self) {
    ((pin_object *)self)->slot->is_abandoned = true;
    release_abandoned();
    wcpy_free(self);
}

/* A name that is not UTF-8 is known to Python with backslash escapes, which the library lacks. */
static bool find_escaped(const wcast_snapshot *snapshot, PyObject *name, wcast_tensor *tensor) {
    bool is_found = false;
    for (size_t i = 0; !is_found && i < snapshot->count && !PyErr_Occurred(); i++) {
        *tensor = snapshot->tensors[i];
        PyObject *text = wcpy_from_text(tensor->name);
        is_found = text && PyUnicode_Compare(text, name) == 0;
        Py_XDECREF(text);
    }
    return is_found;
}

/* The View of the tensor with that name, or None. */
static PyObject *pin_view(PyObject *self, PyObject *name) {
    const wcast_snapshot *snapshot = wcpy_pin_snapshot(self);
    const char *text = NULL;
    wcast_tensor tensor;
    if (!snapshot)
        return NULL;
    if (wcpy_to_text(name, &text) &&
        (wcast_snapshot_find(snapshot, text, &tensor) ||
         (strchr(text, '\\') && find_escaped(snapshot, name, &tensor))))
        return wcpy_view_new(&tensor, true, self);
    return wcpy_none_if(wcpy_forgive());
}

static PyObject *pin_names(PyObject *self, PyObject *Py_UNUSED(none)) {
    const wcast_snapshot *snapshot = ((pin_object *)self)->slot->snapshot;
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names && i < snapshot->count; i++)
        wcpy_append(&names, wcpy_from_text(snapshot->tensors[i].name));
    return names;
}

static PyObject *pin_check_tie(PyObject *self, PyObject *arguments) {
    const wcast_snapshot *snapshot = wcpy_pin_snapshot(self);
    const char *first = NULL, *second = NULL;
    wcpy_call call;
    return wcpy_none_if(
        snapshot && PyArg_ParseTuple(arguments, "ss", &first, &second) &&
        WCPY_CALL(&call, NULL, NULL, wcast_snapshot_check_tie(snapshot, first, second)));
}

static PyObject *pin_is_on_host(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(((pin_object *)self)->slot->device == WCAST_HOST);
}

static PyObject *pin_can_be_kept(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(wcast_snapshot_can_be_kept(((pin_object *)self)->slot->snapshot));
}

static PyObject *is_pinned(PyObject *Py_UNUSED(module), PyObject *address) {
    const void *data = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(wcpy_is_read_only(data));
}

static PyMethodDef functions[] = {{"is_pinned", is_pinned, METH_O, NULL}, {0}};
static PyMethodDef methods[] = {
    {"view", pin_view, METH_O, NULL},
    {"names", pin_names, METH_NOARGS, NULL},
    {"check_tie", pin_check_tie, METH_VARARGS, NULL},
    {0},
};
static PyGetSetDef properties[] = {
    {.name = "is_on_host", .get = pin_is_on_host},
    {.name = "can_be_kept", .get = pin_can_be_kept},
    {0},
};
wcpy_class wcpy_pin_class = {"weightcast._native.Pin", .size_bytes = sizeof(pin_object),
                             .methods = methods,       .functions = functions,
                             .properties = properties, .dealloc = pin_dealloc};
