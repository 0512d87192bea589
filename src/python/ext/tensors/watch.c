/* Watch: notices that a module's parameters or submodules, the items of a dict or a list, or an
 * object's attributes were replaced, in a small part of the time that listing them again would
 * take.
 *
 * A tape has a record for each dict, set or list, and then NULL:
 *
 *     owner, key, container, contents..., container
 *
 * The container was owner[key], unless those two are None. A dict's contents are its keys and
 * values in turn. It can end its record: being unhashable it is never one of its own keys, and a
 * list that holds itself is refused as weights. */
#include "core/extension.h"

/* After a large copy none of the objects is in the cache, so each is prefetched this many words
 * before its turn. As many NULLs end the tape. */
enum { AHEAD = 32 };

typedef struct watch_object {
    PyObject ob_base;
    PyObject *objects;     /* a list that owns the tape and all that is on it */
    PyObject *const *tape; /* NULL if there is nothing that can be watched */
    PyObject *attributes;  /* a tuple: object, name and value, over and over */
} watch_object;

static PyTypeObject *watch_type;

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

/* False without raising if an owner has something else than a dict or a set under a key. */
static bool append_records(PyObject *list, PyObject *owner, PyObject *keys) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i);
        PyObject *container = PyDict_GetItemWithError(owner, key);
        if (!container || !(PyDict_Check(container) || PySet_Check(container)) ||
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

/* Watch(owners, keys, containers, attributes) notes what is in owner[key], a dict or a set, for
 * each owner and key, and in the containers, which are dicts and lists. If an owner has no such
 * thing, or `keys` is None, it never holds. */
static PyObject *watch_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    PyObject *owners = NULL;
    PyObject *keys = NULL;
    PyObject *containers = NULL;
    PyObject *attributes = NULL;
    if (!PyArg_ParseTuple(arguments, "O!OO!O!", &PyTuple_Type, &owners, &keys, &PyTuple_Type,
                          &containers, &PyTuple_Type, &attributes))
        return NULL;
    watch_object *self = (watch_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->attributes = Py_NewRef(attributes);
    self->objects = PyList_New(0);
    bool ok = self->objects && PyTuple_Check(keys);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(owners); i++)
        ok = append_records(self->objects, PyTuple_GetItem(owners, i), keys);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(containers); i++)
        ok = append_record(self->objects, Py_None, Py_None, PyTuple_GetItem(containers, i));
    self->tape = ok ? make_tape(self->objects) : NULL;
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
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
    for (Py_ssize_t i = 0; same && i + 2 < PyTuple_Size(triples); i += 3) {
        PyObject *value =
            PyObject_GetAttr(PyTuple_GetItem(triples, i), PyTuple_GetItem(triples, i + 1));
        same = value == PyTuple_GetItem(triples, i + 2);
        Py_XDECREF(value);
    }
    return same;
}

static PyObject *watch_holds(PyObject *object, PyObject *Py_UNUSED(none)) {
    const watch_object *self = (watch_object *)object;
    if (self->tape && match_all(self->tape) && match_attributes(self->attributes))
        Py_RETURN_TRUE;
    /* Whoever lists the weights again will meet the cause of an error. */
    return wcpy_forgive() ? Py_NewRef(Py_False) : NULL;
}

static int watch_traverse(PyObject *object, visitproc visit, void *arg) {
    watch_object *self = (watch_object *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->objects);
    Py_VISIT(self->attributes);
    return 0;
}

static void watch_dealloc(PyObject *object) {
    watch_object *self = (watch_object *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->objects);
    Py_XDECREF(self->attributes);
    wcpy_free(object);
}

static PyMethodDef methods[] = {{"holds", watch_holds, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_new, watch_new},
    {Py_tp_traverse, watch_traverse},
    {Py_tp_dealloc, watch_dealloc},
    {Py_tp_methods, methods},
    {0},
};
static PyType_Spec spec = {"weightcast._native.Watch", sizeof(watch_object), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

bool wcpy_add_watch(PyObject *module) {
    return wcpy_add_type(module, &spec, NULL, &watch_type);
}
