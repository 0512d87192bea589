/* Notices that a module's parameters or submodules, or a dict's items, were replaced, in a small
 * part of the time that listing them again would take. */
#include "binding.h"

/* A list of every object met, being either written or compared by identity. */
typedef struct tape {
    PyObject *objects;
    Py_ssize_t position, size; /* size is -1 when writing */
} tape;

static bool meet(tape *record, PyObject *object) {
    if (record->size < 0)
        return PyList_Append(record->objects, object) == 0;
    return record->position < record->size &&
           PyList_GetItem(record->objects, record->position++) == object;
}

static bool meet_items(tape *record, PyObject *dict) {
    Py_ssize_t position = 0;
    PyObject *key = NULL;
    PyObject *value = NULL;
    while (PyDict_Next(dict, &position, &key, &value))
        if (!meet(record, key) || !meet(record, value))
            return false;
    return true;
}

static bool meet_members(tape *record, PyObject *set) {
    if (PySet_Size(set) == 0)
        return true;
    PyObject *members = PyErr_Occurred() ? NULL : PyObject_GetIter(set);
    bool same = members != NULL;
    for (PyObject *member = NULL; same && (member = PyIter_Next(members)); Py_DECREF(member))
        same = meet(record, member);
    Py_XDECREF(members);
    return same;
}

/* False at the first difference, or after raising. */
static bool meet_all(tape *record, PyObject *owners, PyObject *keys) {
    Py_ssize_t key_count = PyTuple_Size(keys);
    for (Py_ssize_t i = 0, count = PyTuple_Size(owners); i < count; i++) {
        for (Py_ssize_t k = 0; k < key_count; k++) {
            PyObject *container =
                PyDict_GetItemWithError(PyTuple_GetItem(owners, i), PyTuple_GetItem(keys, k));
            if (!container || !meet(record, container))
                return false;
            if (!(PyDict_Check(container) ? meet_items : meet_members)(record, container))
                return false;
        }
    }
    return true;
}

PyObject *wcpy_watch_new(PyObject *owners, PyObject *keys) {
    tape record = {.objects = PyList_New(0), .size = -1};
    if (record.objects && !meet_all(&record, owners, keys) && PyErr_Occurred())
        Py_CLEAR(record.objects);
    return Py_BuildValue("OON", owners, keys, record.objects);
}

bool wcpy_watch_holds(PyObject *watch) {
    if (!watch)
        return false;
    tape record = {.objects = PyTuple_GetItem(watch, 2)};
    record.size = PyList_Size(record.objects);
    Py_INCREF(watch); /* an iterator's allocation may run finalisers, and so any code */
    bool same = meet_all(&record, PyTuple_GetItem(watch, 0), PyTuple_GetItem(watch, 1));
    Py_DECREF(watch);
    if (!same)
        PyErr_Clear(); /* whoever lists the weights again will meet the cause */
    return same && record.position == record.size;
}
