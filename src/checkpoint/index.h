/* The index of a checkpoint in shards: JSON whose "weight_map" gives each tensor's file. */
#ifndef CLI_INDEX_H
#define CLI_INDEX_H

#include <stdbool.h>
#include <stddef.h>

typedef struct cli_index_row {
    const char *tensor;
    const char *shard; /* a path below the index's folder */
} cli_index_row;

typedef struct cli_index {
    cli_index_row *rows; /* in the order of their shards' names */
    size_t count;
    char *names;
} cli_index;

/* After a failure, here and below, there is nothing to close. */
bool cli_index_parse(cli_index *index, const char *bytes, size_t size);

/* The same for a file, which the messages name. */
bool cli_index_open(cli_index *index, const char *path);

void cli_index_close(cli_index *index);

/* How many rows, from this one on, have its shard. */
size_t cli_index_run(const cli_index *index, size_t row);

/* The row of that tensor if the index puts it in that shard, or else NULL. */
const cli_index_row *cli_index_find(const cli_index *index, const char *shard, const char *tensor);

#endif
