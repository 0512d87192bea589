/* Compares weights with what they were: first their containers, and then their tensors.
 *
 * The containers are recorded on a tape, which has a record for each dict, set or list:
 *
 *     owner, key, container, contents..., container
 *
 * The container was owner[key], unless those two are None. A dict's contents are its keys and
 * values in turn. The container can end its own record because it is never among its contents: it
 * cannot be hashed, and weights that hold themselves are refused.
 *
 * Python code may run during any loop here and change the guard, so the loops over marks go by
 * index and hold no pointer across a call. */
#include "tensors/guard.h"
#include "tensors/tensors.h"

/* After a large copy none of the objects is in the cache, so each is prefetched this many words
 * before its turn. As many NULLs end the tape. */
enum { AHEAD = 32 };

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
    PyObject *recorded;    /* a list that owns the tape and all that is on it */
    PyObject *const *tape; /* NULL while something counts as replaced */
    PyObject *attributes;  /* a tuple: object, name and value, over and over */

    PyObject *tensors; /* a tuple of PyTorch's tensors, with a mark for each */
    mark *marks;
    size_t count;
    PyObject *storages; /* what `watch_storages` gave; NULL while the tensors count as written */
};

static PyTypeObject *guard_type;
static PyObject *version_name, *data_ptr_name, *watch_storages;

/* The containers. */

static bool append(PyObject *list, PyObject *object) {
    return PyList_Append(list, object) == 0;
}

static bool append_contents(PyObject *list, PyObject *container) {
    if (!PyDict_Check(container))
        return PyList_SetSlice(list, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, container) == 0;
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);)
        if (!append(list, key) || !append(list, value))
            return false;
    return true;
}

static bool append_record(PyObject *list, PyObject *owner, PyObject *key, PyObject *container) {
    return append(list, owner) && append(list, key) && append(list, container) &&
           append_contents(list, container) && append(list, container);
}

/* Leaves out a key under which the owner has no dict or set. */
static bool append_records(PyObject *list, PyObject *owner, PyObject *keys) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i);
        PyObject *container = PyDict_GetItem(owner, key);
        if (container && (PyDict_Check(container) || PySet_Check(container)) &&
            !append_record(list, owner, key, container))
            return false;
    }
    return true;
}

/* The stable ABI gives a list's items only by a call for each, which would double the time. So the
 * tape is a copy of the list, in a bytes object that the list keeps. */
static PyObject *const *make_tape(PyObject *list) {
    Py_ssize_t size = PyList_Size(list);
    PyObject *bytes =
        PyBytes_FromStringAndSize(NULL, (size + AHEAD) * (Py_ssize_t)sizeof(PyObject *));
    PyObject **tape = bytes && append(list, bytes) ? (void *)PyBytes_AsString(bytes) : NULL;
    Py_XDECREF(bytes);
    for (Py_ssize_t i = 0; tape && i < size + AHEAD; i++)
        tape[i] = i < size ? PyList_GetItem(list, i) : NULL;
    return tape;
}

/* Steals `value`. */
static void replace(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = value;
    Py_XDECREF(old);
}

/* watch(owners, keys, containers, attributes) records what is in owner[key] for each owner and key,
 * and what is in the containers. */
static PyObject *guard_watch(PyObject *object, PyObject *arguments) {
    wcpy_guard *self = (wcpy_guard *)object;
    PyObject *owners = NULL;
    PyObject *keys = NULL;
    PyObject *containers = NULL;
    PyObject *attributes = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!", &PyTuple_Type, &owners, &PyTuple_Type, &keys,
                          &PyTuple_Type, &containers, &PyTuple_Type, &attributes))
        return NULL;
    self->tape = NULL;
    replace(&self->attributes, Py_NewRef(attributes));
    PyObject *list = PyList_New(0);
    bool ok = list != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(owners); i++)
        ok = append_records(list, PyTuple_GetItem(owners, i), keys);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(containers); i++)
        ok = append_record(list, Py_None, Py_None, PyTuple_GetItem(containers, i));
    PyObject *const *tape = self->tape = ok ? make_tape(list) : NULL;
    replace(&self->recorded, list);
    return tape ? Py_NewRef(Py_None) : NULL;
}

/* These give the end of the record, or NULL if the container differs from it. */

static PyObject *const *match_items(PyObject *dict, PyObject *const *at) {
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value); at += 2)
        if (at[0] != key || at[1] != value)
            return NULL;
    return *at == dict ? at : NULL;
}

static PyObject *const *match_members(PyObject *set, PyObject *const *at) {
    Py_ssize_t count = 0;
    for (; at[count] != set; count++)
        if (PySet_Contains(set, at[count]) != 1)
            return NULL;
    return PySet_Size(set) == count ? at + count : NULL;
}

static PyObject *const *match_elements(PyObject *list, PyObject *const *at) {
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++, at++)
        if (*at == list || *at != PyList_GetItem(list, i))
            return NULL;
    return *at == list ? at : NULL;
}

static PyObject *const *match(PyObject *container, PyObject *const *at) {
    if (PyDict_CheckExact(container) || PyDict_Check(container))
        return match_items(container, at);
    return (PyList_CheckExact(container) ? match_elements : match_members)(container, at);
}

static bool match_all(PyObject *const *at) {
    for (; *at; at++) {
        PyObject *container = at[2];
        for (int i = AHEAD - 4; i < AHEAD; i++) /* an empty container's record has four words */
            __builtin_prefetch(at[i]);
        if (at[0] != Py_None && PyDict_GetItemWithError(at[0], at[1]) != container)
            return false;
        if (!(at = match(container, at + 3)))
            return false;
    }
    return true;
}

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

int wcpy_guard_is_replaced(wcpy_guard *guard) {
    if (guard->tape && match_all(guard->tape) && match_attributes(guard->attributes))
        return 0;
    guard->tape = NULL;
    return wcpy_forgive() ? 1 : -1; /* whoever flattens the weights again will meet the error */
}

/* The tensors. The next two functions leave an exception set where PyTorch has no answer. */

static long long read_version(mark kept) {
    PyObject *number = PyObject_GetAttr(kept.tensor, version_name);
    long long version = number ? PyLong_AsLongLong(number) : UNCOUNTED;
    Py_XDECREF(number);
    return version;
}

static uint64_t mix(uint64_t digest, uint64_t word) {
    return (digest ^ word) * UINT64_C(0x9e3779b97f4a7c15) + 1;
}

static uint64_t read_place(mark kept) {
    if (!kept.exchange) {
        PyObject *number = PyObject_CallMethodObjArgs(kept.tensor, data_ptr_name, NULL);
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
static bool make_marks(wcpy_guard *self) {
    Py_CLEAR(self->storages);
    for (int is_raised = 0; is_raised < 2; is_raised++) {
        if (is_raised && !wcpy_announce_writes(self->tensors))
            return false;
        for (size_t i = 0; i < self->count; i++) {
            mark kept = self->marks[i];
            long long version = read_version(kept);
            if (is_raised && wcpy_forgive())
                kept.place = read_place(kept);
            if (!wcpy_forgive())
                return false;
            kept.step = version - kept.version;
            kept.version = version;
            if (i < self->count)
                self->marks[i] = kept;
        }
    }
    replace(&self->storages, PyObject_CallFunctionObjArgs(watch_storages, self->tensors, NULL));
    return self->storages != NULL;
}

static void add_steps(wcpy_guard *self) {
    for (size_t i = 0; i < self->count; i++)
        self->marks[i].version += self->marks[i].step;
}

bool wcpy_guard_record_pull(wcpy_guard *guard, bool is_in_place) {
    if (!is_in_place || !is_marked(guard))
        return make_marks(guard);
    if (!wcpy_announce_writes(guard->tensors))
        return false;
    add_steps(guard);
    return true;
}

/* Records a pull, unless the tensors count as written or one has moved, and says whether it did. It
 * goes in batches, so that each tensor is still in the cache when its counter is raised. */
static PyObject *guard_record_if_in_place(PyObject *object, PyObject *Py_UNUSED(none)) {
    enum { BATCH = 256 };
    wcpy_guard *self = (wcpy_guard *)object;
    for (size_t first = 0; first < self->count && is_marked(self); first += BATCH) {
        for (size_t i = first; i < first + BATCH && i < self->count; i++)
            if (has_moved(self->marks[i]))
                return unmark(self) < 0 ? NULL : Py_NewRef(Py_False);
        PyObject *batch =
            PyTuple_GetSlice(self->tensors, (Py_ssize_t)first, (Py_ssize_t)(first + BATCH));
        bool ok = batch && wcpy_announce_writes(batch);
        Py_XDECREF(batch);
        if (!ok)
            return NULL;
    }
    add_steps(self);
    return PyBool_FromLong(is_marked(self));
}

static PyObject *guard_record_pull(PyObject *self, PyObject *Py_UNUSED(none)) {
    return make_marks((wcpy_guard *)self) ? Py_NewRef(Py_None) : NULL;
}

/* track(Tensors) chooses the tensors to be marked. They count as written until a pull. */
static PyObject *guard_track(PyObject *object, PyObject *argument) {
    wcpy_guard *self = (wcpy_guard *)object;
    tensors_object *all = NULL;
    if (!wcpy_to_regions(argument, &all))
        return NULL;
    if (!all->announced)
        return wcpy_raise("InvalidError", "only destinations can be tracked");
    size_t count = (size_t)PyTuple_Size(all->announced);
    mark *marks = PyMem_Calloc(count, sizeof *marks);
    if (!marks)
        return PyErr_NoMemory();
    entry kind = {0};
    for (size_t i = 0; i < count; i++) {
        if (!wcpy_classify(PyTuple_GetItem(all->announced, (Py_ssize_t)i), i > 0 ? &kind : NULL,
                           &kind)) {
            PyMem_Free(marks);
            return NULL;
        }
        marks[i] = (mark){.tensor = kind.object, .exchange = kind.exchange};
    }
    Py_CLEAR(self->storages);
    PyMem_Free(self->marks);
    self->marks = marks;
    self->count = count;
    replace(&self->tensors, Py_NewRef(all->announced));
    Py_RETURN_NONE;
}

static PyObject *guard_is_replaced(PyObject *self, PyObject *Py_UNUSED(none)) {
    int answer = wcpy_guard_is_replaced((wcpy_guard *)self);
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static PyObject *guard_note_replaced(PyObject *self, PyObject *Py_UNUSED(none)) {
    ((wcpy_guard *)self)->tape = NULL;
    Py_RETURN_NONE;
}

static PyObject *guard_note_written(PyObject *self, PyObject *Py_UNUSED(none)) {
    Py_CLEAR(((wcpy_guard *)self)->storages);
    Py_RETURN_NONE;
}

int wcpy_to_guard(PyObject *object, void *guard) {
    if (Py_TYPE(object) != guard_type)
        wcpy_raise("InvalidTypeError", "expected a Guard, not %R", (PyObject *)Py_TYPE(object));
    *(PyObject **)guard = object;
    return Py_TYPE(object) == guard_type;
}

static int guard_traverse(PyObject *object, visitproc visit, void *arg) {
    wcpy_guard *self = (wcpy_guard *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->recorded);
    Py_VISIT(self->attributes);
    Py_VISIT(self->tensors);
    return 0;
}

static void guard_dealloc(PyObject *object) {
    wcpy_guard *self = (wcpy_guard *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->storages);
    Py_XDECREF(self->recorded);
    Py_XDECREF(self->attributes);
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
    {"record_pull", guard_record_pull, METH_NOARGS, NULL},
    {"record_if_in_place", guard_record_if_in_place, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_traverse, guard_traverse},
    {Py_tp_dealloc, guard_dealloc},
    {Py_tp_methods, methods},
    {0},
};
static PyType_Spec spec = {"weightcast._native.Guard", sizeof(wcpy_guard), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

bool wcpy_add_guard(PyObject *module) {
    return (version_name = wcpy_import("weightcast._torch.writes", "VERSION_COUNTER")) &&
           (watch_storages = wcpy_import("weightcast._torch.writes", "watch_storages")) &&
           (data_ptr_name = PyUnicode_InternFromString("data_ptr")) &&
           wcpy_add_type(module, &spec, NULL, &guard_type);
}
