/* Rank 0's view of the channel that it forwards. It holds the channel only until the other ranks
 * know of the learner's end, so that a dead job's files go and the next job starts afresh. */
#ifndef WC_CHANNEL_RELAY_SOURCE_H
#define WC_CHANNEL_RELAY_SOURCE_H

#include "channel/route/route.h"

/* A zeroed one is closed. */
typedef struct wc_relay_source {
    wc_channel *home;
    wc_route route;
    wcast_learner_state learner; /* at the last look; running for as long as more could come */
    bool has_ended;              /* nothing was left then that could bring another version */
    const wc_memory *base;       /* NULL, or the slot of the last version sent, for patches */
} wc_relay_source;

/* Opens the channel if it has a publisher, and follows take-overs. The source may still not be
 * readable afterwards. `timeout_ns` is for a host mirror, if one is needed. */
wcast_status wc_relay_source_look(wc_relay_source *source, const wc_path *path, wcast_device device,
                                  int64_t timeout_ns);

/* Sleeps until another look is worth it. */
wcast_status wc_relay_source_sleep(const wc_relay_source *source, wc_wait *wait);

static inline bool wc_relay_source_is_readable(const wc_relay_source *source) {
    return source->route.kind != WCAST_ROUTE_NONE;
}

static inline wc_arena *wc_relay_source_arena(const wc_relay_source *source) {
    return &source->route.source->arena;
}

/* Whether a link on `device` can send straight from the slots. NCCL cannot send from the memory of
 * another GPU. */
static inline bool wc_relay_source_is_on(const wc_relay_source *source, wcast_device device) {
    return device == WCAST_HOST || source->route.kind == WCAST_ROUTE_CUDA;
}

wcast_kept wc_relay_source_kept(const wc_relay_source *source);

/* The base's memory, if it holds that version and no publisher has revoked its pin; else NULL. A
 * result other than NULL also proves that all earlier reads of the base were valid. */
const char *wc_relay_source_base(const wc_relay_source *source, const wcast_version *version);
void wc_relay_source_drop_base(wc_relay_source *source);

/* For the time without a link. It lets go of the slots but stays in the channel, as a reader that
 * has read nothing. So a learner that finishes meanwhile leaves its last version for the next link.
 */
void wc_relay_source_suspend(wc_relay_source *source);

void wc_relay_source_close(wc_relay_source *source);

/* For the other ranks: whether a live learner owns the channel at `path`. It does not join it. */
bool wc_relay_finds_learner(const wc_path *path);

#endif
