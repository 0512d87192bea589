/* A batcher's handle. In its storage, a label is a buffer group and a buffer is a set. */
#ifndef WC_BATCHER_BATCHER_H
#define WC_BATCHER_BATCHER_H

#include "batcher/labels.h"
#include "batcher/queue.h"

/* The server's private state for one buffer, and the batch that it hands out for that buffer. */
typedef struct wc_served {
    wcast_batch public;
    wcast_batcher *batcher;
    int64_t stalled_ns; /* under the mutex: since when only a write has held it up, or 0 */
    /* Under the buffer's `server` lock. */
    atomic_bool is_open;
    atomic_uint uses; /* 1 while it is open, and one for each copy in flight */
    atomic_bool is_rejected, copy_failed;
    wcast_tensor *tensors;             /* its inputs, then its replies */
    int64_t (*shapes)[WCAST_MAX_RANK]; /* theirs */
} wc_served;

struct wcast_batcher {
    wc_storage storage;
    wcast_label *labels;
    pthread_mutex_t mutex; /* for choosing the next batch */
    size_t served_count;
    wc_served *served; /* every label's buffers; NULL in a client */
};

/* Fails for NULL, and for a handle that came through fork. */
static inline wcast_status wc_batcher_usable(const wcast_batcher *batcher) {
    WC_REQUIRE(batcher);
    return wc_storage_report(&batcher->storage, wc_segment_usable(&batcher->storage.segment));
}

static inline wc_buffer_group *wc_served_group(const wc_served *served) {
    return &served->batcher->storage.groups[served->public.label];
}

/* In batch.c. */

/* Sets up a zeroed record, which must be freed even if this fails. */
wcast_status wc_served_init(wc_served *served, wcast_batcher *batcher, uint32_t label,
                            uint32_t buffer);
void wc_served_free(wc_served *served);

/* Makes it an open batch of that many rows. */
const wcast_batch *wc_served_open(wc_served *served, uint32_t rows);

#endif
