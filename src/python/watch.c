/* Notices that a module's parameters or submodules, or a dict's items, were replaced, in a small
 * part of the time that listing them again would take.
 *
 * What is watched is owner[key] for each dict of `owners` and each of `keys`: a dict or a set. */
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

static PyObject *contents(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owners = NULL;
    PyObject *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &owners, &PyTuple_Type, &keys))
        return NULL;
    tape record = {.objects = PyList_New(0), .size = -1};
    if (record.objects && !meet_all(&record, owners, keys) && PyErr_Occurred())
        Py_CLEAR(record.objects);
    return record.objects;
}

static PyObject *unchanged(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owners = NULL;
    PyObject *keys = NULL;
    tape record = {0};
    if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyTuple_Type, &owners, &PyTuple_Type, &keys,
                          &PyList_Type, &record.objects))
        return NULL;
    record.size = PyList_Size(record.objects);
    bool same = meet_all(&record, owners, keys) && record.position == record.size;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

static PyMethodDef functions[] = {
    {"contents", contents, METH_VARARGS, NULL},
    {"unchanged", unchanged, METH_VARARGS, NULL},
    {0},
};

bool wcpy_add_watch(PyObject *module) {
    return PyModule_AddFunctions(module, functions) == 0;
}
