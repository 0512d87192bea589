/* Ledger: notices that PyTorch tensors were written in place or given other memory.
 *
 * It compares what PyTorch itself records: each tensor's version counter, and its address, dtype
 * and geometry. That costs a small part of listing them. */
#include "tensors/tensors.h"

enum { UNCOUNTED = -1 }; /* the version of an inference tensor, which has no counter */

typedef struct mark {
    PyObject *tensor;            /* owned by `tensors` */
    const dl_exchange *exchange; /* NULL if its type has none */
    uint64_t place;              /* a digest of where and how it lies; 0 if it has no memory */
    long long version;
    long long step; /* what one pull adds: names that share a counter each add one */
} mark;

typedef struct ledger_object {
    PyObject ob_base;
    PyObject *tensors; /* a tuple */
    mark *marks;
    size_t count;
    bool knows_steps;
} ledger_object;

static PyTypeObject *ledger_type;
static PyObject *version_name, *data_ptr_name;

/* These two leave an exception set where PyTorch has no answer. */

static long long read_version(const mark *kept) {
    PyObject *number = PyObject_GetAttr(kept->tensor, version_name);
    long long version = number ? PyLong_AsLongLong(number) : UNCOUNTED;
    Py_XDECREF(number);
    return version;
}

static uint64_t mix(uint64_t digest, uint64_t word) {
    return (digest ^ word) * UINT64_C(0x9e3779b97f4a7c15) + 1;
}

static uint64_t read_place(const mark *kept) {
    if (!kept->exchange) {
        PyObject *number = PyObject_CallMethodObjArgs(kept->tensor, data_ptr_name, NULL);
        uint64_t address = number ? (uintptr_t)PyLong_AsVoidPtr(number) : 0;
        Py_XDECREF(number);
        return address;
    }
    dl_tensor tensor;
    if (kept->exchange->describe(kept->tensor, &tensor) != 0)
        return 0;
    uint64_t digest = mix((uintptr_t)tensor.data + tensor.byte_offset,
                          (uint64_t)tensor.dtype.code << 56 | (uint64_t)tensor.dtype.bits << 48);
    for (int32_t i = 0; i < tensor.rank; i++)
        digest = mix(mix(digest, (uint64_t)tensor.shape[i]),
                     tensor.strides ? (uint64_t)tensor.strides[i] : 0);
    return digest;
}

static bool has_moved(const mark *kept) {
    return kept->place != 0 && read_place(kept) != kept->place;
}

static PyObject *compare(const ledger_object *self, bool with_places) {
    for (const mark *kept = self->marks; kept < self->marks + self->count; kept++)
        if ((kept->version != UNCOUNTED && read_version(kept) != kept->version) ||
            (with_places && has_moved(kept)))
            return wcpy_forgive() ? Py_NewRef(Py_False) : NULL;
    Py_RETURN_TRUE;
}

static PyObject *ledger_holds(PyObject *object, PyObject *Py_UNUSED(none)) {
    return compare((ledger_object *)object, true);
}

/* Enough before a copy, since the library itself notices a destination that has moved. */
static PyObject *ledger_holds_counters(PyObject *object, PyObject *Py_UNUSED(none)) {
    return compare((ledger_object *)object, false);
}

/* Compares places alone. After each batch that holds it calls `visit` with a tuple of those
 * tensors, which are then still in the cache. */
static PyObject *ledger_holds_places(PyObject *object, PyObject *visit) {
    enum { BATCH = 256 };
    const ledger_object *self = (ledger_object *)object;
    for (size_t first = 0; first < self->count; first += BATCH) {
        size_t end = self->count - first < BATCH ? self->count : first + BATCH;
        for (size_t i = first; i < end; i++)
            if (has_moved(&self->marks[i]))
                return wcpy_forgive() ? Py_NewRef(Py_False) : NULL;
        PyObject *batch = PyTuple_GetSlice(self->tensors, (Py_ssize_t)first, (Py_ssize_t)end);
        PyObject *result = batch ? PyObject_CallFunctionObjArgs(visit, batch, NULL) : NULL;
        Py_XDECREF(batch);
        if (!result)
            return NULL;
        Py_DECREF(result);
    }
    Py_RETURN_TRUE;
}

/* Accounts for one pull. Each adds the same, so the counters are read only after the first. */
static PyObject *ledger_advance(PyObject *object, PyObject *Py_UNUSED(none)) {
    ledger_object *self = (ledger_object *)object;
    for (mark *kept = self->marks; kept < self->marks + self->count; kept++) {
        if (kept->version == UNCOUNTED)
            continue;
        if (!self->knows_steps) {
            long long version = read_version(kept);
            if (PyErr_Occurred())
                return NULL;
            kept->step = version - kept->version;
        }
        kept->version += kept->step;
    }
    self->knows_steps = true;
    Py_RETURN_NONE;
}

static bool make_marks(ledger_object *self) {
    if (!(self->marks = PyMem_Calloc(self->count, sizeof(mark))))
        return PyErr_NoMemory();
    entry kind = {0};
    for (size_t i = 0; i < self->count; i++) {
        mark *kept = &self->marks[i];
        kept->tensor = PyTuple_GetItem(self->tensors, (Py_ssize_t)i);
        if (!wcpy_classify(kept->tensor, i > 0 ? &kind : NULL, &kind))
            return false;
        kept->exchange = kind.exchange;
        kept->version = read_version(kept);
        if (!wcpy_forgive())
            return false;
        kept->place = read_place(kept);
        if (!wcpy_forgive())
            return false;
    }
    return true;
}

static PyObject *ledger_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    PyObject *tensors = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &tensors))
        return NULL;
    ledger_object *self = (ledger_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->tensors = Py_NewRef(tensors);
    self->count = (size_t)PyTuple_Size(tensors);
    if (!make_marks(self))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int ledger_traverse(PyObject *object, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(((ledger_object *)object)->tensors);
    return 0;
}

static void ledger_dealloc(PyObject *object) {
    ledger_object *self = (ledger_object *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->tensors);
    PyMem_Free(self->marks);
    wcpy_free(object);
}

static PyMethodDef methods[] = {
    {"holds", ledger_holds, METH_NOARGS, NULL},
    {"holds_counters", ledger_holds_counters, METH_NOARGS, NULL},
    {"holds_places", ledger_holds_places, METH_O, NULL},
    {"advance", ledger_advance, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, ledger_new},
    {Py_tp_traverse, ledger_traverse},
    {Py_tp_dealloc, ledger_dealloc},
    {Py_tp_methods, methods},
    {0},
};
static PyType_Spec spec = {"weightcast._native.Ledger", sizeof(ledger_object), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

bool wcpy_add_ledger(PyObject *module) {
    return (version_name = PyUnicode_InternFromString("_version")) &&
           (data_ptr_name = PyUnicode_InternFromString("data_ptr")) &&
           wcpy_add_type(module, &spec, NULL, &ledger_type);
}
