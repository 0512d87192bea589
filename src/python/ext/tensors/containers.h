/* A record of the containers that hold some weights, which tells whether they still hold the same.
 *
 * It is a tape with an entry for each dict, set or list:
 *
 *     owner, key, container, contents..., container
 *
 * The container was owner[key], unless those two are None. A dict's contents are its keys and
 * values in turn. The container can end its own entry because it is never among its contents: it
 * cannot be hashed, and weights that hold themselves are refused. */
#ifndef WCPY_CONTAINERS_H
#define WCPY_CONTAINERS_H

#include "core/extension.h"

/* Zeroed, it has no record and matches nothing. It owns no reference. */
typedef struct wcpy_containers {
    PyObject **tape;
    PyObject *const *hooks, *const *end; /* where the entries of modules' hooks begin and end */
    PyObject *const **unwatched;         /* the entries that no dict watcher covers, and `end` */
    uint64_t matched[2]; /* the count of changes at the last match, without and with the hooks */
} wcpy_containers;

/* Copies the tape from a tuple, which must outlive the record. It raises if that fails. */
bool wcpy_containers_record(wcpy_containers *containers, PyObject *tape, Py_ssize_t hooks_at);

/* If they do not match, an exception may be pending. */
bool wcpy_containers_match(wcpy_containers *containers, bool with_hooks);

void wcpy_containers_forget(wcpy_containers *containers);

#endif
