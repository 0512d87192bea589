/* A model's weights on disk: one safetensors file, or the shards that an index names. */
#ifndef WC_CHECKPOINT_CHECKPOINT_H
#define WC_CHECKPOINT_CHECKPOINT_H

#include "checkpoint/safetensors.h"

#include <limits.h>

typedef struct wc_checkpoint {
    wcast_tensor *tensors; /* of all the files, in the order of their bytes, which are read-only */
    size_t count;
    size_t size_bytes;
    char folder[PATH_MAX]; /* which has its configuration, or "" if it was named as a file */
    bool is_adapter;

    wc_safetensors *files;
    size_t file_count;
} wc_checkpoint;

/* Maps and checks every file, given the path of one, of an index or of a folder. The messages name
 * the file at fault. Close the checkpoint even if this fails. */
wcast_status wc_checkpoint_open(wc_checkpoint *checkpoint, const char *path);

/* Adds an open file, and closes it with the checkpoint or on failure. Start from zeros. */
wcast_status wc_checkpoint_add(wc_checkpoint *checkpoint, wc_safetensors *file);

void wc_checkpoint_close(wc_checkpoint *checkpoint);

#endif
