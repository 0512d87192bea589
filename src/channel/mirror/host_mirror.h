/* The mirror of a GPU channel that its owner keeps in pinned host memory, for subscribers that
 * cannot map the slots. Nothing is allocated until one asks for it. It is brought up to date once
 * for each request, even if that subscriber has gone again, and then only while one reads it.
 *
 * It holds the newest version and the kept ones. One of its readers asks for any other by pinning
 * that in the channel itself, and the mirror then keeps it for as long as the pin lasts. */
#ifndef WC_CHANNEL_HOST_MIRROR_H
#define WC_CHANNEL_HOST_MIRROR_H

#include "channel/mirror/mirror.h"

typedef struct wc_mirror_thread wc_mirror_thread;

/* For the owner of slots on a GPU: starts the thread that answers requests. */
wcast_status wc_mirror_thread_start(wc_arena *source, wc_mirror_thread **self);

/* Forwards the last version, and stops. Returns the number of the mirror's newest version, or 0.
 * NULL is allowed. */
uint64_t wc_mirror_thread_stop(wc_mirror_thread *self);

/* For a subscriber: joins the mirror of that arena, and waits until it has caught up. Fails with
 * WCAST_ERR_PEER_LOST if there is none and the owner is gone. */
wcast_status wc_host_mirror_join(const wc_arena *source, wc_wait *wait, wc_channel **mirror);

#endif
