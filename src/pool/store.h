/* Shared buffers for an object to manage as it likes: a segment, and one part that holds shelves of
 * equal buffer sets. The part is never replaced, so nobody has a successor's memory to follow.
 *
 *     catalogue | each shelf's control block | each shelf's sets, pinned on demand */
#ifndef WC_POOL_STORE_H
#define WC_POOL_STORE_H

#include "copy/copier.h"
#include "shm/roster.h"

#include <pthread.h>

enum { WC_DUTY_STORE_OWNER = 1, WC_DUTY_STORE_USER };

enum { WC_MAX_SHELVES = 256, WC_MAX_SHELF_NAME = 127 };

/* A shelf's line in the catalogue. */
typedef struct wc_shelf_shape {
    char name[WC_MAX_SHELF_NAME + 1];
    uint32_t sets;
    uint32_t rows; /* the first dimension of every tensor, or 0 if they have none in common */
    uint64_t table_size_bytes;
} wc_shelf_shape;
static_assert(sizeof(wc_shelf_shape) == 144, "shared layout");

typedef struct wc_shelf {
    wc_shelf_shape shape;
    wc_layout layout;
    void *control;   /* the object's own; zeros at first */
    uint64_t offset; /* of its first set in the memory */
    /* Under the store's mutex. */
    wc_layout cut;        /* the layout as the copiers see it: only the rows present */
    wc_copier copiers[2]; /* by direction */
} wc_shelf;

/* The segment's body. */
typedef struct wc_store_body {
    _Atomic uint64_t id; /* random; 0 until the part is complete */
    wc_bell bell;        /* rung when it is, and then the object's own */
} wc_store_body;
static_assert(sizeof(wc_store_body) == 16, "shared layout");

typedef struct wc_store_kind {
    wc_kind segment;
    const char *shelf_noun; /* what its users call a shelf, for messages */
    /* The size of a shelf's control block; 0 if the shelf cannot be this kind's. */
    size_t (*control_size)(const wc_shelf *shelf);
} wc_store_kind;

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_store {
    wc_segment segment;
    const wc_store_kind *kind;
    wc_store_body *body;
    uint32_t shelf_count;
    wc_shelf *shelves;
    wc_mapping mapping;
    pthread_mutex_t mutex; /* for the memory and the copiers */
    wc_memory memory;
    struct wc_store *next; /* among those open in this process */
} wc_store;

/* Becomes the owner, and makes the part from the shelves' shapes and layouts, or checks that the
 * one left by a predecessor is the same. Then nobody can open it until wc_store_announce. */
wcast_status wc_store_create(wc_store *store, const wc_store_kind *kind, const char *name,
                             const wc_shelf *shelves, uint32_t count, int64_t timeout_ns);
wcast_status wc_store_announce(wc_store *store);

wcast_status wc_store_open(wc_store *store, const wc_store_kind *kind, const char *name,
                           int64_t timeout_ns);

/* Also after a failed create or open. Waits for queued copies, and keeps the thread's message. */
void wc_store_close(wc_store *store);

static inline char *wc_store_set(const wc_store *store, const wc_shelf *shelf, uint32_t set) {
    return store->memory.base + shelf->offset + set * shelf->layout.size_bytes;
}

/* Names the object in a failure's message. */
static inline wcast_status wc_store_report(const wc_store *store, wcast_status status) {
    if (status == WCAST_OK)
        return status;
    return wc_about(status, store->kind->segment.name, wc_path_name(&store->segment.path));
}

/* In transfer.c, for any thread. */

wcast_status wc_store_pin(wc_store *store, wcast_device device);

/* A copy between a caller's tensors and a set. */
typedef struct wc_set_copy {
    wc_shelf *shelf;
    uint32_t set;
    uint32_t rows; /* how many the tensors have, on a shelf with rows */
    wc_direction direction;
    const wcast_tensor *tensors;
    size_t count;
    void *stream;
    wc_completion completion; /* runs once if the copy begins, and else never */
} wc_set_copy;

wcast_status wc_store_copy(wc_store *store, const wc_set_copy *copy);

/* Waits for every queued copy, and reports one that failed after its call returned. */
wcast_status wc_store_drain(wc_store *store, int64_t timeout_ns);

#endif
