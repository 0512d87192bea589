/* The inside of the handle behind weightcast.Subscriber. destination.c has the calls that change
 * which version it holds, and subscriber.c has all the others. */
#ifndef WCPY_SUBSCRIBER_H
#define WCPY_SUBSCRIBER_H

#include "core/extension.h"

/* Which weights hold the version of the last write. */
typedef enum wcpy_holder {
    WCPY_NOBODY, /* that write has not ended, or has failed */
    WCPY_OWN,    /* the subscriber's own weights */
    WCPY_OTHER   /* weights that were passed to one call */
} wcpy_holder;

typedef struct wcpy_subscriber {
    wcpy_handle handle;
    int64_t timeout_ns;      /* of each read */
    wcast_version last_read; /* by a pull or a snapshot */

    wcast_version version; /* of the last write */
    PyObject *meta;        /* the JSON that came with that version, or NULL */
    wcpy_holder holder;
    uint64_t failed_pulls; /* the library's count, when it was last asked */
} wcpy_subscriber;

/* The handle's `failed` hook. */
void wcpy_destination_note_failure(PyObject *self);

/* pull(guard, tensors, version) brings the subscriber's own weights to a version, and gives its
 * number. It gives 0, having written nothing, if there is something to write and either the tensors
 * are None or the guard finds that one was replaced. */
PyObject *wcpy_destination_pull(PyObject *self, PyObject *const *given, Py_ssize_t count);

/* write(tensors, version) copies all of a version and gives its number. A commit must follow. */
PyObject *wcpy_destination_write(PyObject *self, PyObject *arguments);

/* begin(number, step, channel id, meta) starts a write that the caller will make itself. */
PyObject *wcpy_destination_begin(PyObject *self, PyObject *arguments);

/* commit(is_own) ends the write, so that its version is held. */
PyObject *wcpy_destination_commit(PyObject *self, PyObject *is_own);

/* held() gives (number, step, channel id, meta), with the number 0 if nothing is held. */
PyObject *wcpy_destination_held(PyObject *self, PyObject *none);

/* inherit(parent) makes a forked child's new handle hold what its parent's did. */
PyObject *wcpy_destination_inherit(PyObject *self, PyObject *parent);

#endif
