/* Notices that a module's parameters or submodules, or a dict's items, were replaced, in a small
 * part of the time that listing them again would take.
 *
 * A tape has a record for each dict or set, and then NULL:
 *
 *     owner, key, container, contents..., container
 *
 * The container was owner[key], unless those two are None. A dict's contents are its keys and
 * values in turn. Being unhashable, it is never one of its own keys, so it can end its record. */
#include "binding.h"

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
    if (PyTuple_Size(keys) == 0)
        return PyDict_Check(owner) && append_record(list, Py_None, Py_None, owner);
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
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (size + 1) * (Py_ssize_t)sizeof(PyObject *));
    PyObject **tape = bytes && append(list, bytes) ? (void *)PyBytes_AsString(bytes) : NULL;
    Py_XDECREF(bytes);
    for (Py_ssize_t i = 0; tape && i <= size; i++)
        tape[i] = i < size ? PyList_GetItem(list, i) : NULL;
    return tape;
}

wcpy_watch wcpy_watch_new(PyObject *owners, PyObject *keys) {
    PyObject *list = PyList_New(0);
    bool ok = list && PyTuple_Size(owners) > 0;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(owners); i++)
        ok = append_records(list, PyTuple_GetItem(owners, i), keys);
    PyObject *const *tape = ok ? make_tape(list) : NULL;
    if (!tape)
        Py_CLEAR(list);
    return (wcpy_watch){list, tape};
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

static bool match_all(PyObject *const *at) {
    for (; *at; at++) {
        PyObject *container = at[2];
        if (at[0] != Py_None && PyDict_GetItemWithError(at[0], at[1]) != container)
            return false;
        bool is_dict = PyDict_CheckExact(container) || PyDict_Check(container);
        if (!(at = (is_dict ? match_items : match_members)(container, at + 3)))
            return false;
    }
    return true;
}

bool wcpy_watch_holds(wcpy_watch watch) {
    if (!watch.tape)
        return false;
    Py_INCREF(watch.objects); /* a lookup may compare keys, and so run any code */
    bool same = match_all(watch.tape);
    Py_DECREF(watch.objects);
    if (!same)
        PyErr_Clear(); /* whoever lists the weights again will meet the cause */
    return same;
}
