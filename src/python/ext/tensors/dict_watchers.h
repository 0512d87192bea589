/* Counts changes to dicts by CPython's dict watchers, so that unchanged dicts need not be read.
 *
 * There is one count for the whole process, and a dict stays watched for as long as it lives. So a
 * count that has risen only means that some dict may differ. */
#ifndef WCPY_DICT_WATCHERS_H
#define WCPY_DICT_WATCHERS_H

#include "core/extension.h"

/* These give false, without raising, if this Python cannot watch the dict. */
bool wcpy_watch_dict(PyObject *dict);
bool wcpy_watch_key(PyObject *dict, PyObject *key);

/* It rises with each change to a watched dict or key, and is never 0. */
uint64_t wcpy_dict_changes(void);

#endif
