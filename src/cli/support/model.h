/* A model for trials, whose every version any process can work out by itself. Version 1 is a
 * checkpoint, or made-up weights; each later one differs from the one before in every byte. */
#ifndef CLI_MODEL_H
#define CLI_MODEL_H

#include "checkpoint/checkpoint.h"

typedef struct cli_model {
    wcast_tensor *tensors; /* the working copy, on `device`, to publish from or pull into */
    size_t count;
    size_t size_bytes;
    wcast_device device;

    wc_checkpoint base; /* version 1 */
    char *image;        /* the working copy, or on a GPU its staging copy */
    void *block;        /* the working copy on a GPU */
    size_t block_size;  /* of either */
    const struct wc_gpu *gpu;
} cli_model;

/* Loads a checkpoint, or if `path` is empty makes up a transformer of that width. The working copy
 * starts as version 0, which no channel holds. Close the model even if this fails. */
bool cli_model_open(cli_model *model, const char *path, int width, wcast_device device);

/* Makes the working copy that version. */
bool cli_model_set(cli_model *model, uint64_t version);

/* Compares every byte of the working copy with that version, and names the first that differs. */
bool cli_model_check(cli_model *model, uint64_t version);

void cli_model_close(cli_model *model);

#endif
