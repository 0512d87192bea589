/* The slots that a subscriber reads, of the channel itself or of a mirror, and the snapshots that
 * point into them. A source has a reference count, and stays mapped until the subscriber and every
 * snapshot have let go of it. */
#ifndef WC_CHANNEL_SOURCE_H
#define WC_CHANNEL_SOURCE_H

#include "channel/protocol/meta.h"
#include "channel/route/fork_copy.h"

typedef struct wc_source {
    wc_arena arena; /* this holds a reference to its channel */
    _Atomic size_t references;
    char *prefix; /* a copy of the subscriber's, which its snapshots may outlive */
    const wc_gpu *gpu;
    wc_queue *queue; /* for unpinning device memory in stream order; made by the first snapshot */
    struct wc_slot_snapshot {
        wcast_snapshot snapshot; /* shared by all who hold the slot */
        struct wc_source *source;
        wc_meta meta;
        _Atomic size_t pins; /* one for each hold, until the arena is replaced */
        wc_fork_copy pages;  /* the slot's, as mapped when its tensors were described */
    } snapshots[WCAST_MAX_SLOTS];
} wc_source;

/* Opens the channel's current arena for reading. Its slots are not yet mapped. */
wcast_status wc_source_open(wc_channel *channel, wc_source **source);

/* NULL is allowed. Keeps the thread's message. */
void wc_source_release(wc_source *source);

/* Drops the pins of the snapshots of a host arena that has been replaced. Nobody writes its slots
 * again, and the pins would keep the new owner from its own slots with the same indices. */
void wc_source_unpin_if_replaced(wc_source *source);

/* Makes a snapshot of a pinned slot. On success it takes over the pin. */
wcast_status wc_source_snapshot(wc_source *source, const char *prefix, uint32_t slot,
                                const wcast_snapshot **snapshot);

static inline wc_arena *wc_snapshot_arena(const wcast_snapshot *snapshot) {
    return &((const struct wc_slot_snapshot *)snapshot)->source->arena;
}

static inline uint32_t wc_snapshot_slot(const wcast_snapshot *snapshot) {
    const struct wc_slot_snapshot *view = (const struct wc_slot_snapshot *)snapshot;
    return (uint32_t)(view - view->source->snapshots);
}

/* For a window, which shows a host snapshot's slot at addresses of its own: these keep the slot
 * pinned and the snapshot valid, but do not make a fork copy the snapshot. */
void wc_snapshot_add_pin(const wcast_snapshot *snapshot);
void wc_snapshot_drop_pin(const wcast_snapshot *snapshot);

#endif
