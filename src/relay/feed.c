/* Finding the channel, for rank 0 and for whoever chooses its GPU. */
#include "relay/feed.h"

#include <weightcast/relay.h>

static bool has_publisher(const wc_channel *home) {
    return wc_roster_any(&home->segment, WC_PARTICIPANT_PUBLISHER);
}

/* Leaves *home NULL if no publisher has the channel open. */
static wcast_status open_live(const wc_path *path, wc_channel **home) {
    *home = NULL;
    wcast_status status = wc_channel_open(path, WC_PARTICIPANT_RELAY, NULL, home);
    if (status == WCAST_OK && !has_publisher(*home)) {
        wc_channel_release(*home);
        *home = NULL;
    }
    return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
}

static wcast_status refresh(wc_feed *feed, wcast_device device, int64_t timeout_ns) {
    if (!wc_route_is_stale(&feed->route, feed->home, true)) {
        wc_arena_drop_removed(wc_feed_arena(feed));
        return WCAST_OK;
    }
    wc_feed_drop_base(feed);
    wc_route_close(&feed->route);
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status = wc_route_choose(&feed->route, feed->home, device, &wait);
    /* An owner that is stopped or has just died is no fault of the relay's. */
    return status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST ? WCAST_OK : status;
}

wcast_status wc_feed_look(wc_feed *feed, const wc_path *path, wcast_device device,
                          int64_t timeout_ns) {
    if (!feed->home)
        WC_TRY(open_live(path, &feed->home));
    feed->learner = feed->home ? wc_route_learner(&feed->route, feed->home) : WC_LEARNER_LOST;
    return feed->home ? refresh(feed, device, timeout_ns) : WCAST_OK;
}

wcast_status wc_feed_sleep(const wc_feed *feed, wc_wait *wait) {
    if (!feed->route.source)
        return wc_wait_poll(wait, "a publisher");
    return wc_wait_on(wait, &wc_feed_arena(feed)->channel->control->published, "a newer version");
}

wcast_kept wc_feed_kept(const wc_feed *feed) {
    wcast_kept kept = {0};
    kept.count = wc_arena_kept(wc_route_listing_arena(&feed->route), kept.versions);
    return kept;
}

static uint32_t base_slot(const wc_feed *feed) {
    return (uint32_t)(feed->base - wc_feed_arena(feed)->slots);
}

const char *wc_feed_base(const wc_feed *feed, const wcast_version *version) {
    if (!feed->base)
        return NULL;
    const wc_arena *arena = wc_feed_arena(feed);
    wcast_version held = wc_arena_version_in(arena, base_slot(feed));
    return wc_same_version(&held, version) &&
                   wc_channel_holds_revocable(arena->channel, base_slot(feed))
               ? feed->base->base
               : NULL;
}

void wc_feed_drop_base(wc_feed *feed) {
    if (feed->base)
        wc_channel_unpin_revocable(wc_feed_arena(feed)->channel, base_slot(feed));
    feed->base = NULL;
}

void wc_feed_close(wc_feed *feed) {
    wc_feed_drop_base(feed);
    wc_route_close(&feed->route);
    wc_channel_release(feed->home);
    *feed = (wc_feed){0};
}

static wcast_status locate(const char *name, int64_t timeout_ns, wcast_device *device) {
    WC_REQUIRE(device);
    wc_path path;
    wc_channel *home;
    WC_TRY(wc_path_of(name, &path));
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        WC_TRY(open_live(&path, &home));
        if (home)
            break;
        WC_TRY(wc_wait_poll(&wait, "a publisher"));
    }
    *device = WCAST_HOST;
    wc_arena arena;
    wcast_status status = wc_arena_open(&arena, home, false);
    if (status == WCAST_OK && arena.info.on_gpu)
        status = wc_gpu_find(arena.info.uuid, device);
    wc_arena_close(&arena);
    wc_channel_release(home);
    return status;
}

wcast_status wcast_relay_locate(const char *name, int64_t timeout_ns, wcast_device *device) {
    return wc_about(locate(name, timeout_ns, device), "channel", name);
}
