/* The inside of a publisher. shard.c builds on publisher.c, which builds on publish.c. */
#ifndef WC_CHANNEL_PUBLISHER_H
#define WC_CHANNEL_PUBLISHER_H

#include "channel/group/group.h"
#include "channel/mirror/host_mirror.h"
#include "channel/publisher/stream_state.h"
#include "copy/copier.h"
#include "remote/pusher.h"

/* How the caller fills a slot. */
typedef enum wc_filling { WC_NOT_FILLING, WC_AT_ONCE, WC_STREAMED, WC_IN_PLACE } wc_filling;

struct wcast_publisher {
    char name[WCAST_MAX_NAME + 1];
    wc_writer writer;
    wc_mirror_thread *mirror_thread; /* NULL unless it owns slots on a GPU */
    wcast_pusher *pusher;            /* NULL unless it owns the channel and has a remote */
    wc_segment hosts;                /* the table of other hosts, once it has waited for readers */
    wc_group group;
    wc_copier copier;
    wc_averager averager;
    wc_layout layout; /* as first seen, for callers; a successor's may be in another order */
    WC_ARRAY(uint8_t) selection;
    WC_ARRAY(uint8_t) stale;
    uint64_t last; /* the number of its last version, which may not be visible yet */

    /* The pending version: the one that is being filled. Rank 0 holds the writer lock for as long
     * as there is one. */
    wc_filling filling;
    wc_epoch epoch;
    wc_transfer transfer; /* this rank's share of it */
    wc_stream_state stream_state;
    WC_ARRAY(wcast_tensor) claimed;
};

/* Fails for NULL, and for a handle that came through fork. */
static inline wcast_status wc_publisher_usable(const wcast_publisher *publisher) {
    if (!publisher)
        return wc_fail(WCAST_ERR_INVALID, "the publisher is NULL");
    return wc_segment_usable(&publisher->writer.channel->segment);
}

/* Puts the channel's name before the message of a failed status. */
static inline wcast_status wc_publisher_report(const wcast_publisher *publisher,
                                               wcast_status status) {
    return publisher ? wc_about(status, "channel", publisher->name) : status;
}

/* publisher.c */

/* Creates a publisher on the channel at `path`, which may be a child segment. */
wcast_status wc_publisher_create(const wc_path *path, const wcast_tensor *tensors, size_t count,
                                 const wcast_publisher_options *options,
                                 wcast_publisher **publisher);

wcast_status wc_publisher_attach(const wc_path *path, wc_wait *wait, wcast_publisher **publisher);

/* For an attached publisher that has not been used: takes up the current arena and its tensors. */
wcast_status wc_publisher_reopen(wcast_publisher *publisher);

/* publish.c */

/* wcast_publisher_flush, without the channel's name in its message. */
wcast_status wc_publisher_flush(wcast_publisher *publisher, wc_wait *wait);

#endif
