/* A model's weights on disk: one safetensors file, or the shards that an index names. */
#ifndef CLI_CHECKPOINT_H
#define CLI_CHECKPOINT_H

#include "checkpoint/safetensors.h"

typedef struct cli_checkpoint {
    wcast_tensor *tensors; /* of all the files, in the order of their bytes, which are read-only */
    size_t count;
    size_t size_bytes;

    cli_safetensors *files;
    size_t file_count;
} cli_checkpoint;

/* Maps and checks every file, given the path of one, of an index or of a folder. The messages name
 * the file at fault. Close the checkpoint even if this fails. */
bool cli_checkpoint_open(cli_checkpoint *checkpoint, const char *path);

/* Adds an open file, and closes it with the checkpoint or on failure. Start from zeros. */
bool cli_checkpoint_add(cli_checkpoint *checkpoint, cli_safetensors *file);

void cli_checkpoint_close(cli_checkpoint *checkpoint);

#endif
