/* Compares containers with their tape. Dicts are read only after a watcher has seen a change. */
#include "tensors/containers.h"
#include "tensors/dict_watchers.h"

/* After a large copy none of the objects is in the cache, so each is prefetched this many words
 * before its turn. As many NULLs end the tape. */
enum { AHEAD = 32 };

enum { SHORTEST_ENTRY = 4 }; /* in words: that of an empty container */

void wcpy_containers_forget(wcpy_containers *containers) {
    PyMem_Free((void *)containers->tape);
    PyMem_Free((void *)containers->unwatched);
    *containers = (wcpy_containers){0};
}

static void watch_all(const wcpy_containers *containers) {
    PyObject *const **unwatched = containers->unwatched;
    for (PyObject *const *at = containers->tape; at < containers->end; at++) {
        PyObject *container = at[2];
        if ((at[0] != Py_None && !wcpy_watch_key(at[0], at[1])) || !wcpy_watch_dict(container))
            *unwatched++ = at;
        for (at += 3; *at != container;)
            at++;
    }
    *unwatched = containers->end;
}

/* The stable ABI gives a tuple's items only by a call for each, which would double the time. */
bool wcpy_containers_record(wcpy_containers *containers, PyObject *tape, Py_ssize_t hooks_at) {
    wcpy_containers_forget(containers);
    size_t size = (size_t)PyTuple_Size(tape);
    PyObject **words = containers->tape = (PyObject **)PyMem_Calloc(size + AHEAD, sizeof(void *));
    containers->unwatched =
        (PyObject *const **)PyMem_Malloc((size / SHORTEST_ENTRY + 1) * sizeof(void *));
    if (!words || !containers->unwatched) {
        wcpy_containers_forget(containers);
        return PyErr_NoMemory();
    }
    for (size_t i = 0; i < size; i++)
        words[i] = PyTuple_GetItem(tape, (Py_ssize_t)i);
    containers->hooks = words + hooks_at;
    containers->end = words + size;
    watch_all(containers);
    return true;
}

/* These give the end of the entry, or NULL if the container differs from it. */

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

static PyObject *const *match(PyObject *const *at) {
    PyObject *container = at[2];
    for (int i = AHEAD - SHORTEST_ENTRY; i < AHEAD; i++)
        __builtin_prefetch(at[i]);
    if (at[0] != Py_None && PyDict_GetItemWithError(at[0], at[1]) != container)
        return NULL;
    if (PyDict_CheckExact(container) || PyDict_Check(container))
        return match_items(container, at + 3);
    return (PyList_CheckExact(container) ? match_elements : match_members)(container, at + 3);
}

bool wcpy_containers_match(wcpy_containers *containers, bool with_hooks) {
    if (!containers->tape)
        return false;
    PyObject *const *end = with_hooks ? containers->end : containers->hooks;
    uint64_t changes = wcpy_dict_changes();
    if (containers->matched[with_hooks] == changes) {
        for (PyObject *const **each = containers->unwatched; *each < end; each++)
            if (!match(*each))
                return false;
        return true;
    }
    for (PyObject *const *at = containers->tape; at < end; at++)
        if (!(at = match(at)))
            return false;
    containers->matched[false] = containers->matched[with_hooks] = changes;
    return true;
}
