/* What the batcher's handle and its batches share. */
#ifndef WCPY_BATCHER_H
#define WCPY_BATCHER_H

#include "core/extension.h"

#include <stdatomic.h>

/* A library handle, which stays open after close() for as long as a view of its memory lives. */
typedef struct wcpy_batcher {
    wcast_batcher *batcher;
    atomic_uint references;
    bool is_server;
    const wcast_label *labels;
    size_t label_count;
} wcpy_batcher;

/* Needs no GIL. */
void wcpy_batcher_release(wcpy_batcher *shared);

/* A Batch that keeps `shared` open, and rejects `batch` if it is dropped unanswered or this fails.
 * With a NULL batch it is only an owner for views. */
PyObject *wcpy_batch_new(wcpy_batcher *shared, const wcast_batch *batch);

#endif
