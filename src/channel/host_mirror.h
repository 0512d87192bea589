/* The copy of a GPU channel that its owner keeps in pinned host memory, for subscribers that
 * cannot map the slots. It is a channel of its own, a companion, with the same version numbers.
 * Nothing is allocated until one asks for it, and nothing is copied while none reads it. */
#ifndef WC_CHANNEL_HOST_MIRROR_H
#define WC_CHANNEL_HOST_MIRROR_H

#include "channel/writer.h"

typedef struct wc_keeper wc_keeper;

/* A mirror claims a slot before it knows that there is a version to copy, so it needs a second. */
static inline uint32_t wc_mirror_slot_count(uint32_t of_source) {
    return of_source == 1 ? WC_GROWING : of_source;
}

/* For the owner of slots on a GPU: starts the thread that answers requests. */
wcast_status wc_keeper_start(wc_arena *source, wc_keeper **keeper);

/* Forwards the last version, and stops. NULL is allowed. */
void wc_keeper_stop(wc_keeper *keeper);

/* For a subscriber: joins the mirror of that arena, and waits until it has caught up. Fails with
 * WCAST_ERR_PEER_LOST if there is none and the owner is gone. */
wcast_status wc_host_mirror_join(const wc_arena *source, wc_wait *wait, wc_channel **mirror);

#endif
