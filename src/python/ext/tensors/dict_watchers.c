/* Dict watchers came with Python 3.12, and are no part of the stable ABI. So their two functions
 * are looked up when they are first needed. */
#include "tensors/dict_watchers.h"

#include <dlfcn.h>

enum { DEALLOCATED = 5 }; /* of PyDict_WatchEvent */

typedef int watch_callback(int event, PyObject *dict, PyObject *key, PyObject *value);

static uint64_t changes = 1;
static PyObject *watched_keys;                  /* a set of str */
static int (*watch)(int watcher, PyObject *it); /* NULL if there are no watchers */
static int dict_watcher, key_watcher;

static int count_change(int event, PyObject *Py_UNUSED(dict), PyObject *Py_UNUSED(key),
                        PyObject *Py_UNUSED(value)) {
    changes += event != DEALLOCATED;
    return 0;
}

/* A module may set attributes in every forward pass, and those are of no interest. A callback must
 * not run Python code, which the lookup of a plain str never does. */
static int count_change_of_key(int event, PyObject *dict, PyObject *key, PyObject *value) {
    bool is_other = key && PyUnicode_CheckExact(key) && PySet_Contains(watched_keys, key) == 0;
    return is_other ? 0 : count_change(event, dict, key, value);
}

/* Python 3.13.0 does not report a change to an object's attributes. An interpreter has room for
 * only a few watchers, which other libraries may have taken. */
static void add_watchers(void) {
    const unsigned long *release = dlsym(RTLD_DEFAULT, "Py_Version");
    int (*add)(watch_callback *) = dlsym(RTLD_DEFAULT, "PyDict_AddWatcher");
    if (!release || *release >> 8 == 0x030d00 || !add)
        return;
    if ((watched_keys = PySet_New(NULL)) && (dict_watcher = add(count_change)) >= 0 &&
        (key_watcher = add(count_change_of_key)) >= 0)
        watch = dlsym(RTLD_DEFAULT, "PyDict_Watch");
    PyErr_Clear();
}

static bool has_watchers(void) {
    static bool has_tried;
    if (!has_tried) {
        has_tried = true;
        add_watchers();
    }
    return watch != NULL;
}

static bool succeeds(int result) {
    if (result != 0)
        PyErr_Clear();
    return result == 0;
}

bool wcpy_watch_dict(PyObject *dict) {
    return PyDict_Check(dict) && has_watchers() && succeeds(watch(dict_watcher, dict));
}

bool wcpy_watch_key(PyObject *dict, PyObject *key) {
    return PyUnicode_CheckExact(key) && has_watchers() && succeeds(PySet_Add(watched_keys, key)) &&
           succeeds(watch(key_watcher, dict));
}

uint64_t wcpy_dict_changes(void) {
    return changes;
}
