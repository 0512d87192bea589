/* Compares weights with what they were: first their containers, and then their tensors.
 *
 * Python code may run during any loop here and change the guard, so the loops over marks go by
 * index and hold no pointer across a call. */
#include "tensors/guard.h"
#include "tensors/containers.h"
#include "tensors/tensors.h"

enum { UNCOUNTED = -1 }; /* the version of an inference tensor, which has no counter */

typedef struct mark {
    PyObject *tensor;            /* owned by `tensors` */
    const dl_exchange *exchange; /* NULL if its type has none */
    uint64_t place;              /* a digest of where and how it lies; 0 if it has no memory */
    long long version;
    long long step; /* what one pull adds to the counter, which several tensors may share */
} mark;

struct wcpy_guard {
    PyObject ob_base;
    PyObject *watched;          /* the arguments of `watch` */
    wcpy_containers containers; /* forgotten while something counts as replaced */

    PyObject *tensors; /* a tuple of PyTorch's tensors, with a mark for each */
    mark *marks;
    size_t count;
    PyObject *storages; /* what `watch_storages` gave; NULL while the tensors count as written */
};

/* The containers. */

/* Steals `value`. */
static void replace(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = value;
    Py_XDECREF(old);
}

/* watch(tape, attributes, hooks_at) */
static PyObject *guard_watch(PyObject *object, PyObject *arguments) {
    wcpy_guard *self = (wcpy_guard *)object;
    PyObject *tape = NULL, *attributes = NULL;
    Py_ssize_t hooks_at = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!n", &PyTuple_Type, &tape, &PyTuple_Type, &attributes,
                          &hooks_at) ||
        !wcpy_containers_record(&self->containers, tape, hooks_at))
        return NULL;
    replace(&self->watched, Py_NewRef(arguments));
    Py_RETURN_NONE;
}

/* Object, name and value, over and over. */
static bool match_attributes(PyObject *triples) {
    bool same = true;
    Py_INCREF(triples);
    for (Py_ssize_t i = 0; same && i + 2 < PyTuple_Size(triples); i += 3) {
        PyObject *value =
            PyObject_GetAttr(PyTuple_GetItem(triples, i), PyTuple_GetItem(triples, i + 1));
        same = value == PyTuple_GetItem(triples, i + 2);
        Py_XDECREF(value);
    }
    Py_DECREF(triples);
    return same;
}

int wcpy_guard_is_replaced(wcpy_guard *guard, bool with_hooks) {
    if (wcpy_containers_match(&guard->containers, with_hooks) &&
        match_attributes(PyTuple_GetItem(guard->watched, 1)))
        return 0;
    wcpy_containers_forget(&guard->containers);
    return wcpy_forgive() ? 1 : -1; /* whoever flattens the weights again will meet the error */
}

/* The tensors. The next two functions leave an exception set where PyTorch has no answer. */

static long long read_version(mark kept) {
    PyObject *number = PyObject_GetAttr(kept.tensor, wcpy_python.version_counter);
    long long version = number ? PyLong_AsLongLong(number) : UNCOUNTED;
    Py_XDECREF(number);
    return version;
}

static uint64_t mix(uint64_t digest, uint64_t word) {
    return (digest ^ word) * UINT64_C(0x9e3779b97f4a7c15) + 1;
}

static uint64_t read_place(mark kept) {
    if (!kept.exchange) {
        PyObject *number = PyObject_CallMethodObjArgs(kept.tensor, wcpy_python.data_ptr, NULL);
        uint64_t address = number ? (uintptr_t)PyLong_AsVoidPtr(number) : 0;
        Py_XDECREF(number);
        return address;
    }
    dl_tensor tensor;
    if (kept.exchange->describe(kept.tensor, &tensor) != 0)
        return 0;
    uint64_t digest = mix((uintptr_t)tensor.data + tensor.byte_offset,
                          (uint64_t)tensor.dtype.code << 56 | (uint64_t)tensor.dtype.bits << 48);
    for (int32_t i = 0; i < tensor.rank; i++)
        digest = mix(mix(digest, (uint64_t)tensor.shape[i]),
                     tensor.strides ? (uint64_t)tensor.strides[i] : 0);
    return digest;
}

static bool has_moved(mark kept) {
    return kept.place != 0 && read_place(kept) != kept.place;
}

static bool is_marked(const wcpy_guard *self) {
    return self->storages && PyList_Size(PyTuple_GetItem(self->storages, 0)) == 0;
}

/* Gives 1, or -1 if an exception that must not be dropped is pending. */
static int unmark(wcpy_guard *self) {
    Py_CLEAR(self->storages);
    return wcpy_forgive() ? 1 : -1;
}

int wcpy_guard_is_written(wcpy_guard *guard, bool with_places) {
    if (!is_marked(guard))
        return 1;
    for (size_t i = 0; i < guard->count; i++) {
        mark kept = guard->marks[i];
        if ((kept.version != UNCOUNTED && read_version(kept) != kept.version) ||
            (with_places && has_moved(kept)))
            return unmark(guard);
    }
    return 0;
}

/* Reads each counter before and after it is raised, to learn what every later pull will add. */
static bool read_marks(PyObject *tensors, mark *marks, size_t count) {
    for (size_t i = 0; i < count; i++) {
        entry kind;
        if (!wcpy_classify(PyTuple_GetItem(tensors, (Py_ssize_t)i), &kind))
            return false;
        marks[i] = (mark){.tensor = kind.object, .exchange = kind.exchange};
        marks[i].version = read_version(marks[i]);
        marks[i].place = wcpy_forgive() ? read_place(marks[i]) : 0;
        if (!wcpy_forgive())
            return false;
    }
    bool ok = wcpy_announce_writes(tensors);
    for (mark *kept = marks; ok && kept < marks + count; kept++) {
        kept->step = kept->version == UNCOUNTED ? 0 : read_version(*kept) - kept->version;
        kept->version += kept->step;
        ok = !PyErr_Occurred();
    }
    return ok;
}

static bool make_marks(wcpy_guard *self) {
    Py_CLEAR(self->storages);
    PyObject *tensors = Py_XNewRef(self->tensors);
    size_t count = tensors ? (size_t)PyTuple_Size(tensors) : 0;
    mark *marks = PyMem_Calloc(count, sizeof *marks);
    PyObject *storages = NULL;
    if ((marks || PyErr_NoMemory()) && read_marks(tensors, marks, count))
        storages = PyObject_CallFunctionObjArgs(wcpy_python.watch_storages, tensors, NULL);
    PyMem_Free(self->marks);
    self->marks = marks;
    self->count = storages ? count : 0;
    replace(&self->storages, storages);
    replace(&self->tensors, tensors);
    return storages != NULL;
}

bool wcpy_guard_record_pull(wcpy_guard *guard, bool is_in_place) {
    if (!is_in_place || !is_marked(guard))
        return make_marks(guard);
    if (!wcpy_announce_writes(guard->tensors))
        return false;
    for (size_t i = 0; i < guard->count; i++)
        guard->marks[i].version += guard->marks[i].step;
    return true;
}

static PyObject *guard_record_pull(PyObject *self, PyObject *is_in_place) {
    return wcpy_none_if(wcpy_guard_record_pull((wcpy_guard *)self, is_in_place == Py_True));
}

/* Whether the tensors are marked and lie where they did, whatever their counters say. */
static PyObject *guard_is_in_place(PyObject *object, PyObject *Py_UNUSED(none)) {
    wcpy_guard *self = (wcpy_guard *)object;
    for (size_t i = 0; i < self->count; i++)
        if (has_moved(self->marks[i]))
            return unmark(self) < 0 ? NULL : Py_NewRef(Py_False);
    return PyBool_FromLong(is_marked(self));
}

/* As `record_pull`, after load code that has raised the counters by unknown amounts. It gives
 * whether the tensors lie where they did, in which case it reads only the counters again. */
static PyObject *guard_record_load(PyObject *object, PyObject *none) {
    wcpy_guard *self = (wcpy_guard *)object;
    PyObject *is_in_place = guard_is_in_place(object, none);
    bool ok = is_in_place && wcpy_guard_record_pull(self, is_in_place == Py_True);
    for (size_t i = 0; ok && is_in_place == Py_True && i < self->count; i++) {
        mark kept = self->marks[i];
        long long version = kept.version == UNCOUNTED ? UNCOUNTED : read_version(kept);
        ok = version != UNCOUNTED || !PyErr_Occurred();
        if (ok && i < self->count)
            self->marks[i].version = version;
    }
    if (!ok)
        Py_CLEAR(is_in_place);
    return is_in_place;
}

/* track(Tensors) chooses the tensors to be marked. They count as written until a pull. */
static PyObject *guard_track(PyObject *object, PyObject *argument) {
    wcpy_guard *self = (wcpy_guard *)object;
    tensors_object *all = NULL;
    if (!PyArg_Parse(argument, "O!", wcpy_tensors_class.type, &all))
        return NULL;
    self->count = 0;
    Py_CLEAR(self->storages);
    replace(&self->tensors, Py_XNewRef(all->announced));
    Py_RETURN_NONE;
}

static PyObject *guard_is_replaced(PyObject *self, PyObject *Py_UNUSED(none)) {
    int answer = wcpy_guard_is_replaced((wcpy_guard *)self, true);
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static PyObject *guard_note_replaced(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_containers_forget(&((wcpy_guard *)self)->containers);
    Py_RETURN_NONE;
}

static PyObject *guard_note_written(PyObject *self, PyObject *Py_UNUSED(none)) {
    Py_CLEAR(((wcpy_guard *)self)->storages);
    Py_RETURN_NONE;
}

static int guard_traverse(PyObject *object, visitproc visit, void *arg) {
    wcpy_guard *self = (wcpy_guard *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->watched);
    Py_VISIT(self->tensors);
    return 0;
}

static void guard_dealloc(PyObject *object) {
    wcpy_guard *self = (wcpy_guard *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->storages);
    Py_XDECREF(self->watched);
    wcpy_containers_forget(&self->containers);
    Py_XDECREF(self->tensors);
    PyMem_Free(self->marks);
    wcpy_free(object);
}

static PyMethodDef methods[] = {
    {"watch", guard_watch, METH_VARARGS, NULL},
    {"is_replaced", guard_is_replaced, METH_NOARGS, NULL},
    {"note_replaced", guard_note_replaced, METH_NOARGS, NULL},
    {"track", guard_track, METH_O, NULL},
    {"note_written", guard_note_written, METH_NOARGS, NULL},
    {"record_pull", guard_record_pull, METH_O, NULL},
    {"record_load", guard_record_load, METH_NOARGS, NULL},
    {"is_in_place", guard_is_in_place, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_guard_class = {"weightcast._native.Guard", .size_bytes = sizeof(wcpy_guard),
                               .methods = methods,         .new = PyType_GenericNew,
                               .dealloc = guard_dealloc,   .traverse = guard_traverse};
