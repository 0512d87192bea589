/* Finds the nearest copy of a channel that a subscriber can read. */
#ifndef WC_CHANNEL_ROUTE_H
#define WC_CHANNEL_ROUTE_H

#include "channel/protocol/learner.h"
#include "channel/route/source.h"

typedef struct wc_route {
    wcast_route kind;
    wc_source *source;  /* what is read; with WCAST_ROUTE_NONE it gives only the layout */
    wc_source *origin;  /* behind a mirror, the channel's own, with no slot mapped; else NULL */
    bool has_ended;     /* its mirror has lost its owner, and cannot bring what was asked for */
    bool seeks_mirror;  /* a relay's mirror on its GPU would be its first choice */
    uint64_t chosen_at; /* the channel's count of route changes */
    uint64_t mirrors;   /* and of announced mirrors */
    char reason[320];
} wc_route;

/* `device` may be WCAST_DEVICE_AUTO. The route must be closed, and on failure stays so. */
wcast_status wc_route_choose(wc_route *route, wc_channel *home, wcast_device device, wc_wait *wait);

/* Whether it is time to choose again. Without `probe` it does not ask whether device memory has
 * lost its owner, and makes a system call only while a mirror lags. */
bool wc_route_is_stale(const wc_route *route, const wc_channel *home, bool probe);

/* As wc_arena_pin. Behind a mirror it waits for a version that is on its way there. If it gives
 * WC_NO_SLOT and the route has become stale, choose the route again and retry. */
wcast_status wc_route_pin(wc_route *route, uint64_t number, wc_wait *wait, uint32_t *slot);

/* The arena that says which versions can be had by number: the channel's own, while it has any. */
const wc_arena *wc_route_listing_arena(const wc_route *route);

/* The learner's state, but running while a live mirror has yet to forward its last version. */
wcast_learner_state wc_route_learner(const wc_route *route, const wc_channel *home);

void wc_route_close(wc_route *route);

#endif
