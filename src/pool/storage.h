/* The shared memory of a pool or a batcher: a segment, and one data file of buffer groups.
 *
 * A buffer group is a number of sets of buffers with one layout, and a control block for the
 * object's own protocol. A pool has one group, and a batcher one for each label. A new owner keeps
 * the data file, so no process ever has to map another. The file holds, in this order:
 *
 *     catalogue | each group's control block | each group's sets, pinned on demand */
#ifndef WC_POOL_STORAGE_H
#define WC_POOL_STORAGE_H

#include "copy/copier.h"
#include "shm/roster.h"

#include <pthread.h>

enum { WC_PARTICIPANT_STORAGE_USER = WC_PARTICIPANT_COMMONEST, WC_PARTICIPANT_STORAGE_OWNER };

enum { WC_MAX_BUFFER_GROUPS = 256, WC_MAX_BUFFER_GROUP_NAME = 127 };

/* A group's entry in the catalogue. */
typedef struct wc_buffer_group_shape {
    char name[WC_MAX_BUFFER_GROUP_NAME + 1];
    uint32_t sets;
    uint32_t rows; /* the first dimension of every tensor, or 0 if they have none in common */
    uint64_t table_size_bytes;
} wc_buffer_group_shape;
static_assert(sizeof(wc_buffer_group_shape) == 144, "shared layout");

typedef struct wc_buffer_group {
    wc_buffer_group_shape shape;
    wc_layout layout;
    void *control;   /* for the pool's or batcher's protocol; zeros at first */
    uint64_t offset; /* of its first set in the memory */
    /* Under the storage's mutex. */
    wc_layout copy_layout; /* the layout as the copiers see it: only the rows present */
    wc_copier copiers[2];  /* by direction */
} wc_buffer_group;

/* The segment's body. */
typedef struct wc_storage_body {
    _Atomic uint64_t id; /* random; 0 until the data file is complete */
    wc_futex futex;      /* woken when the id is set; after that the pool or batcher uses it */
} wc_storage_body;
static_assert(sizeof(wc_storage_body) == 16, "shared layout");

typedef struct wc_storage_kind {
    wc_kind segment;
    const char *group_noun; /* what its users call a group, for messages */
    /* The size of a group's control block; 0 if the group cannot be this kind's. */
    size_t (*control_size)(const wc_buffer_group *group);
} wc_storage_kind;

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_storage {
    wc_segment segment;
    const wc_storage_kind *kind;
    wc_storage_body *body;
    uint32_t group_count;
    wc_buffer_group *groups;
    wc_mapping mapping;
    pthread_mutex_t mutex; /* for the memory and the copiers */
    wc_memory memory;
    struct wc_storage *next; /* among those open in this process */
} wc_storage;

/* Becomes the owner, and makes the data file from the groups' shapes and layouts, or checks that
 * the one left by a predecessor is the same. Others can open a new one only after
 * wc_storage_announce. */
wcast_status wc_storage_create(wc_storage *storage, const wc_storage_kind *kind, const char *name,
                               const wc_buffer_group *groups, uint32_t count, int64_t timeout_ns);
wcast_status wc_storage_announce(wc_storage *storage);

wcast_status wc_storage_open(wc_storage *storage, const wc_storage_kind *kind, const char *name,
                             int64_t timeout_ns);

/* Finds the groups behind a segment that the caller only observes, in a read-only mapping. It gives
 * nothing else of the storage. Fails with WCAST_ERR_NOT_FOUND until the data file is complete. */
wcast_status wc_storage_observe(wc_storage *storage, const wc_storage_kind *kind,
                                const wc_segment *segment);

/* Waits for queued copies, and keeps the thread's message. Needed after a failed create, open or
 * observe too. */
void wc_storage_close(wc_storage *storage);

static inline char *wc_storage_set(const wc_storage *storage, const wc_buffer_group *group,
                                   uint32_t set) {
    return storage->memory.base + group->offset + set * group->layout.size_bytes;
}

/* Names the object in a failure's message. */
static inline wcast_status wc_storage_report(const wc_storage *storage, wcast_status status) {
    if (status == WCAST_OK)
        return status;
    return wc_about(status, storage->kind->segment.name, wc_path_name(&storage->segment.path));
}

/* The rest is in transfer.c, and any thread may call it. */

wcast_status wc_storage_pin(wc_storage *storage, wcast_device device);

/* A copy between a caller's tensors and a set. */
typedef struct wc_set_copy {
    wc_buffer_group *group;
    uint32_t set;
    uint32_t rows; /* how many the tensors have, if the group has rows */
    wc_direction direction;
    const wcast_tensor *tensors;
    size_t count;
    void *stream;
    wc_completion completion; /* runs once if the copy begins, and else never */
} wc_set_copy;

wcast_status wc_storage_copy(wc_storage *storage, const wc_set_copy *copy);

/* Waits for every queued copy, and reports one that failed after its call returned. */
wcast_status wc_storage_drain(wc_storage *storage, int64_t timeout_ns);

#endif
