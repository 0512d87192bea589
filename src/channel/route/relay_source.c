/* Finds and follows the channel that a relay forwards. wcast_relay_locate finds it the same way. */
#include "channel/route/relay_source.h"

#include <weightcast/relay.h>

/* The channel may itself be a mirror, whose only publisher is its owner. */
static bool has_publisher(const wc_channel *home) {
    return wc_channel_is_mirror(home) ? wc_owner_alive(&home->segment)
                                      : wc_roster_any(&home->segment, WC_PARTICIPANT_PUBLISHER);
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

static wcast_status refresh(wc_relay_source *source, wcast_device device, int64_t timeout_ns) {
    if (!wc_route_is_stale(&source->route, source->home, true)) {
        wc_arena_drop_removed(wc_relay_source_arena(source));
        return WCAST_OK;
    }
    wc_relay_source_drop_base(source);
    wc_route_close(&source->route);
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status = wc_route_choose(&source->route, source->home, device, &wait);
    /* An owner that is stopped or has just died is no fault of the relay's. */
    return status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST ? WCAST_OK : status;
}

wcast_status wc_relay_source_look(wc_relay_source *source, const wc_path *path, wcast_device device,
                                  int64_t timeout_ns) {
    if (!source->home)
        WC_TRY(open_live(path, &source->home));
    source->learner =
        source->home ? wc_route_learner(&source->route, source->home) : WCAST_LEARNER_LOST;
    source->has_ended = source->learner == WCAST_LEARNER_UNREACHABLE
                            ? !has_publisher(source->home)
                            : source->learner != WCAST_LEARNER_RUNNING;
    return source->home ? refresh(source, device, timeout_ns) : WCAST_OK;
}

wcast_status wc_relay_source_sleep(const wc_relay_source *source, wc_wait *wait) {
    if (!source->route.source)
        return wc_wait_poll(wait, "a publisher");
    return wc_wait_on(wait, &wc_relay_source_arena(source)->channel->control->published,
                      "a newer version");
}

wcast_kept wc_relay_source_kept(const wc_relay_source *source) {
    wcast_kept kept = {0};
    kept.count = wc_arena_kept(wc_route_listing_arena(&source->route), kept.versions);
    return kept;
}

static uint32_t base_slot(const wc_relay_source *source) {
    return (uint32_t)(source->base - wc_relay_source_arena(source)->slots);
}

const char *wc_relay_source_base(const wc_relay_source *source, const wcast_version *version) {
    if (!source->base)
        return NULL;
    const wc_arena *arena = wc_relay_source_arena(source);
    wcast_version held = wc_arena_version_in(arena, base_slot(source));
    return wc_same_version(&held, version) &&
                   wc_channel_holds_revocable(arena->channel, base_slot(source))
               ? source->base->base
               : NULL;
}

void wc_relay_source_drop_base(wc_relay_source *source) {
    if (source->base)
        wc_channel_unpin_revocable(wc_relay_source_arena(source)->channel, base_slot(source));
    source->base = NULL;
}

void wc_relay_source_suspend(wc_relay_source *source) {
    wc_relay_source_drop_base(source);
    wc_route_close(&source->route);
    if (!source->home)
        return;
    wc_channel_set_route(source->home, WCAST_ROUTE_NONE);
    wc_channel_clear_seen(source->home);
}

void wc_relay_source_close(wc_relay_source *source) {
    wc_relay_source_suspend(source);
    wc_channel_release(source->home);
    *source = (wc_relay_source){0};
}

bool wc_relay_finds_learner(const wc_path *path) {
    wc_channel channel = {0};
    bool found = wc_segment_observe(&channel.segment, path) == WCAST_OK &&
                 wc_segment_check_kind(&channel.segment, &wc_channel_kind) == WCAST_OK;
    channel.control = channel.segment.body;
    found = found && atomic_load(&channel.control->arena) != 0 &&
            wc_owner_alive(&channel.segment) && !wc_channel_is_mirror(&channel);
    wc_segment_close(&channel.segment);
    return found;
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
