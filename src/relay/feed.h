/* Rank 0's view of the channel that it forwards. It holds the channel only while a publisher lives,
 * so that a dead job's files go and the next job starts afresh. */
#ifndef WC_RELAY_FEED_H
#define WC_RELAY_FEED_H

#include "channel/subscriber/route.h"

/* A zeroed one is closed. */
typedef struct wc_feed {
    wc_channel *home;
    wc_route route;
    wc_learner_state learner; /* at the last look; running for as long as more could come */
    const wc_memory *base; /* NULL, or a slot of the route's that it holds under a revocable pin */
} wc_feed;

/* Opens the channel if it has a publisher, and follows take-overs. Afterwards the feed is readable,
 * or has nothing to offer for now. `timeout_ns` is for a host mirror, if one is needed. */
wcast_status wc_feed_look(wc_feed *feed, const wc_path *path, wcast_device device,
                          int64_t timeout_ns);

/* Sleeps until another look is worth it. */
wcast_status wc_feed_sleep(const wc_feed *feed, wc_wait *wait);

static inline bool wc_feed_is_readable(const wc_feed *feed) {
    return feed->route.kind != WCAST_ROUTE_NONE;
}

static inline wc_arena *wc_feed_arena(const wc_feed *feed) {
    return &feed->route.source->arena;
}

/* Whether a link on `device` can send straight from the slots. NCCL takes no peer's memory. */
static inline bool wc_feed_is_on(const wc_feed *feed, wcast_device device) {
    return device == WCAST_HOST || feed->route.kind == WCAST_ROUTE_CUDA;
}

wcast_kept wc_feed_kept(const wc_feed *feed);

/* Where the base lies, if it is that version and no publisher has taken it back; else NULL. What
 * was read from it before such an answer is sound. */
const char *wc_feed_base(const wc_feed *feed, const wcast_version *version);
void wc_feed_drop_base(wc_feed *feed);

void wc_feed_close(wc_feed *feed);

#endif
