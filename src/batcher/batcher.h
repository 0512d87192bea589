/* A batcher's handle. In its storage, a label is a buffer group. */
#ifndef WC_BATCHER_BATCHER_H
#define WC_BATCHER_BATCHER_H

#include "batcher/labels.h"
#include "batcher/queue.h"

/* The segment's body. */
typedef struct wc_batcher_body {
    wc_storage_body storage;
    /* Set by a server that finishes, before it gives up the segment. The next server clears it. */
    _Atomic uint64_t is_finished;
} wc_batcher_body;
static_assert(sizeof(wc_batcher_body) == sizeof(wc_storage_body) + 8, "shared layout");

/* The batch that the server hands out in one set. */
typedef struct wc_served {
    wcast_batch public;
    wcast_batcher *batcher;
    /* Under the `server` lock of the batch's buffer, and for a staged one `server_set` too. */
    uint32_t buffer;   /* of the queue */
    char *staged_rows; /* that buffer's memory, or NULL if it is served in place */
    atomic_bool is_open;
    atomic_uint uses; /* 1 while it is open, and one for each copy in flight */
    atomic_bool is_rejected, copy_failed;
    wcast_tensor *tensors;             /* its inputs, then its replies */
    int64_t (*shapes)[WCAST_MAX_RANK]; /* theirs */
} wc_served;

/* What the server remembers of one buffer, under the handle's mutex. */
typedef struct wc_buffer_history {
    int64_t stalled_ns; /* since when only a write has held it up, or 0 */
    bool was_held;      /* at the last check for stopped clients */
    uint64_t hint;      /* at that check; it changes whenever the buffer is filled again */
} wc_buffer_history;

/* A handle's private state for one label. */
typedef struct wc_label_state {
    wc_mapping spares[WCAST_MAX_SPARE_BUFFERS]; /* mapped at first use, under `spares_mutex` */
    wc_served *served;                          /* one for each of its `buffers`, in a server */
    wc_buffer_history history[WC_MAX_QUEUE_BUFFERS];
} wc_label_state;

struct wcast_batcher {
    wc_storage storage;
    wcast_label *labels;
    wc_label_state *states;
    bool is_server;
    pthread_mutex_t spares_mutex;
    pthread_mutex_t mutex; /* for choosing the next batch */
    int64_t checked_ns;    /* under the mutex: the time of the last check for stopped clients */
};

static inline wc_batcher_body *wc_batcher_body_of(const wcast_batcher *batcher) {
    return batcher->storage.segment.body;
}

/* Whether the last server finished. Ask only once that server is known to have gone. */
static inline bool wc_batcher_is_finished(const wcast_batcher *batcher) {
    return atomic_load(&wc_batcher_body_of(batcher)->is_finished) != 0;
}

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
                            uint32_t set);
void wc_served_free(wc_served *served);

/* Makes it an open batch of `public.rows` rows, with zeros for replies. */
const wcast_batch *wc_served_open(wc_served *served);

/* In spares.c. */

/* The memory in which clients write a buffer's rows, laid out as a set. Maps a spare if need be. */
wcast_status wc_buffer_memory(wcast_batcher *batcher, uint32_t label, uint32_t buffer, char **rows);

/* For the server, under the mutex: adds a spare for each buffer that clients have held for long. */
void wc_replace_held_buffers(wcast_batcher *batcher, int64_t now_ns);

#endif
