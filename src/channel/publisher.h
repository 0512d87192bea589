/* The inside of a publisher, for the files that add ways to publish. */
#ifndef WC_CHANNEL_PUBLISHER_H
#define WC_CHANNEL_PUBLISHER_H

#include "backend/copier.h"
#include "channel/writer.h"

struct wcast_publisher {
    char name[WCAST_MAX_NAME + 1];
    wc_writer writer;
    wc_copier copier;
    wc_averager averager;
    wc_layout layout; /* as first seen, for callers; a successor's may be in another order */
    WC_ARRAY(uint8_t) selection;
    WC_ARRAY(uint8_t) stale;
    struct wc_ranks *ranks; /* if it is one rank of a sharded learner */

    /* From an in-place claim to its commit. */
    wc_claim *claim;
    void *claim_stream;
    WC_ARRAY(wcast_tensor) claimed;
};

/* Creates a publisher on the channel at `path`, which may be a companion. */
wcast_status wc_publisher_create(const wc_path *path, const wcast_tensor *tensors, size_t count,
                                 const wcast_publisher_options *options,
                                 wcast_publisher **publisher);

wcast_status wc_publisher_attach(const wc_path *path, wc_wait *wait, wcast_publisher **publisher);

/* For an attached publisher that has not been used: takes up the current arena and its tensors. */
wcast_status wc_publisher_reopen(wcast_publisher *publisher);

/* Fails for NULL, and for a handle that came through fork. */
static inline wcast_status wc_publisher_usable(const wcast_publisher *publisher) {
    if (!publisher)
        return wc_fail(WCAST_ERR_INVALID, "the publisher is NULL");
    return wc_segment_usable(&publisher->writer.channel->segment);
}

/* The same, and fails while a claim is open or if an earlier publish has failed. */
wcast_status wc_publisher_ready(wcast_publisher *publisher);

/* Puts the channel's name before the message of a failed status. */
static inline wcast_status wc_publisher_report(const wcast_publisher *publisher,
                                               wcast_status status) {
    return publisher ? wc_about(status, "channel", publisher->name) : status;
}

/* Takes the turn with the current arena open. On success wc_writer_end must follow. */
wcast_status wc_publisher_begin(wcast_publisher *publisher, wc_wait *wait);

/* Gives the selection for `only`, or NULL for everything. `source` may be NULL. */
wcast_status wc_publisher_select(wcast_publisher *publisher, const wcast_publish_options *options,
                                 const wc_binding *source, uint8_t **selection);

/* In the turn: claims and stamps a slot, and adds to the selection what it must catch up on. */
wcast_status wc_publisher_claim(wcast_publisher *publisher, const wcast_publish_options *options,
                                wc_wait *wait, uint8_t *selection, wc_claim **claim,
                                wc_transfer *transfer);

#endif
