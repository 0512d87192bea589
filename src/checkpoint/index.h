/* The index of a checkpoint in shards: JSON whose "weight_map" gives each tensor's file. */
#ifndef WC_CHECKPOINT_INDEX_H
#define WC_CHECKPOINT_INDEX_H

#include "base/status.h"

typedef struct wc_index_row {
    const char *tensor;
    const char *shard; /* a path below the index's folder */
} wc_index_row;

typedef struct wc_index {
    wc_index_row *rows; /* in the order of their shards' names */
    size_t count;
    char *names;
} wc_index;

/* After a failure, here and below, there is nothing to close. */
wcast_status wc_index_parse(wc_index *index, const char *bytes, size_t size);

/* The same for a file, which the messages name. */
wcast_status wc_index_open(wc_index *index, const char *path);

void wc_index_close(wc_index *index);

/* How many rows, from this one on, have its shard. */
size_t wc_index_count_in_shard(const wc_index *index, size_t row);

/* The row of that tensor if the index puts it in that shard, or else NULL. */
const wc_index_row *wc_index_find(const wc_index *index, const char *shard, const char *tensor);

/* Whether a path that a folder's file gives is not below that folder. Only the spelling counts: the
 * hub's cache makes every shard a link to another folder. */
bool wc_leaves_folder(const char *path);

#endif
