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

/* For whoever has created a channel: starts the thread that answers requests for its host mirror.
 * Leaves *thread alone if that is set, or if the channel needs no such mirror. */
wcast_status wc_mirror_thread_start(wc_writer *owner, wc_mirror_thread **thread);

/* Forwards the last version, stops the thread if there is one, and clears *thread. This must come
 * before wc_writer_close, since the thread reads the owner's slots. */
void wc_mirror_thread_stop(wc_mirror_thread **thread);

/* For a subscriber: joins the mirror of that arena, and waits until it has caught up. Fails with
 * WCAST_ERR_PEER_LOST if there is none and the owner is gone. */
wcast_status wc_host_mirror_join(const wc_arena *source, wc_wait *wait, wc_channel **mirror);

#endif
