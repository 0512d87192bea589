/* The routes, nearest first: slots on the reader's GPU, a relay's mirror there, slots in host
 * memory or on a peer GPU, and the owner's host mirror. */
#include "channel/route/route.h"

#include "channel/mirror/host_mirror.h"

#include <stdio.h>
#include <string.h>

const char *wcast_route_name(wcast_route route) {
    static const char *const names[] = {"none",      "host",        "cuda",
                                        "cuda-peer", "host-mirror", "cuda-mirror"};
    return (size_t)route < sizeof names / sizeof *names ? names[route] : NULL;
}

static wcast_status set_route(wc_route *route, wcast_route kind, const char *reason) {
    route->kind = kind;
    snprintf(route->reason, sizeof route->reason, "%.*s", (int)sizeof route->reason - 1, reason);
    return WCAST_OK;
}

/* Makes the route read the mirror, mapped for `device`, in place of the channel itself. It releases
 * the caller's reference to the mirror, even if it fails. */
static wcast_status switch_to(wc_route *route, wc_channel *mirror, wcast_device device) {
    wc_source *source = NULL;
    const wc_channel *home = route->source->arena.channel;
    wc_channel_set_home(mirror, home);
    mirror->is_subscriber = home->is_subscriber; /* a relay too joins a mirror as a reader */
    wcast_status status = wc_source_open(mirror, &source);
    wc_channel_release(mirror);
    WC_TRY(status);
    status = wc_layout_match(&route->source->arena.layout, &source->arena.layout);
    if (status == WCAST_OK)
        status = wc_arena_map(&source->arena, device);
    if (status != WCAST_OK) {
        wc_source_release(source);
        return status;
    }
    route->origin = route->source;
    route->source = source;
    return WCAST_OK;
}

/* Whether a mirror's relay has fallen silent while the channel's own arena can still be read. That
 * arena may then have newer versions than the mirror will get. */
static bool is_worse_than(const wc_channel *mirror, const wc_arena *own) {
    return wc_learner_state_of(mirror) == WCAST_LEARNER_UNREACHABLE && !wc_arena_is_orphaned(own);
}

/* Switches to the mirror that a relay keeps on that GPU, if there is one. A mirror that is left
 * over from another run is passed over. So is a silent one, until its relay announces it again. */
static bool use_gpu_mirror(wc_route *route, const wc_channel *home, wcast_device device,
                           const char *uuid) {
    wc_path path = wc_path_child_segment(&home->segment.path, uuid);
    wc_channel *mirror;
    if (wc_channel_open(&path, WC_PARTICIPANT_READER, NULL, &mirror) != WCAST_OK)
        return false;
    if (atomic_load(&mirror->control->id) == atomic_load(&home->control->id) &&
        !is_worse_than(mirror, &route->source->arena))
        return switch_to(route, mirror, device) == WCAST_OK;
    wc_channel_release(mirror);
    return false;
}

/* The caller has put in the thread's message why no nearer route will do. */
static wcast_status use_host_mirror(wc_route *route, wc_wait *wait) {
    const wc_arena *arena = &route->source->arena;
    set_route(route, WCAST_ROUTE_HOST_MIRROR, wcast_last_error());
    wc_channel *mirror;
    wcast_status status = wc_host_mirror_join(arena, wait, &mirror);
    if (status == WCAST_OK)
        status = switch_to(route, mirror, WCAST_HOST);
    if (status != WCAST_OK && wc_arena_is_orphaned(arena))
        return set_route(route, WCAST_ROUTE_NONE, "the owner of the slots' device memory is gone");
    return status;
}

static wcast_status use_host_slots(wc_route *route) {
    wc_arena *arena = &route->source->arena;
    WC_TRY(wc_arena_map(arena, WCAST_HOST));
    return set_route(route, WCAST_ROUTE_HOST,
                     arena->info.gpu_was_full
                         ? "the slots are in host memory, since they would have taken over half of "
                           "what was free on the learner's GPU"
                         : "the slots are in host memory");
}

static wcast_status choose_for_gpu(wc_route *route, wc_channel *home, wcast_device device,
                                   wc_wait *wait) {
    wc_arena *arena = &route->source->arena;
    wcast_gpu_info info;
    WC_TRY(wcast_gpu_describe(device, &info));
    bool here = arena->info.on_gpu && strcmp(info.uuid, arena->info.uuid) == 0;
    /* A relay takes no mirror, since it might then read the very one that it fills. */
    route->seeks_mirror =
        !here && atomic_load(&home->segment.entry->participant_kind) != WC_PARTICIPANT_RELAY;
    if (route->seeks_mirror && use_gpu_mirror(route, home, device, info.uuid))
        return set_route(route, WCAST_ROUTE_CUDA_MIRROR, "a relay keeps a mirror on this GPU");
    if (!arena->info.on_gpu)
        return use_host_slots(route);
    if (wc_arena_map(arena, device) != WCAST_OK) {
        wc_set_message("the slots on %s cannot be mapped: %s", here ? "this GPU" : "another GPU",
                       wcast_last_error());
        return use_host_mirror(route, wait);
    }
    return here
               ? set_route(route, WCAST_ROUTE_CUDA, "the slots are on this GPU")
               : set_route(route, WCAST_ROUTE_CUDA_PEER, "the slots are on a GPU with peer access");
}

static wcast_status choose(wc_route *route, wc_channel *home, wcast_device device, wc_wait *wait) {
    route->chosen_at = atomic_load(&home->control->routes);
    route->mirrors = atomic_load(&home->control->mirrors);
    WC_TRY(wc_source_open(home, &route->source));
    const wc_arena_info *info = &route->source->arena.info;
    if (device > WCAST_HOST)
        return choose_for_gpu(route, home, device, wait);
    if (!info->on_gpu)
        return use_host_slots(route);
    if (device == WCAST_HOST)
        wc_set_message("the slots are on a GPU and this subscriber reads on the host");
    else if (wc_gpu_find(info->uuid, &device) == WCAST_OK)
        return choose_for_gpu(route, home, device, wait);
    return use_host_mirror(route, wait);
}

wcast_status wc_route_choose(wc_route *route, wc_channel *home, wcast_device device,
                             wc_wait *wait) {
    wcast_status status = choose(route, home, device, wait);
    if (status != WCAST_OK)
        wc_route_close(route);
    wc_channel_set_route(home, route->kind);
    return status;
}

static bool mirror_lags(const wc_route *route, const wc_channel *home) {
    return route->origin &&
           wc_channel_version(route->source->arena.channel) != wc_channel_version(home) &&
           (wc_head_slot(atomic_load(&home->control->head)) != WC_NO_SLOT ||
            wc_mirror_upcoming(&route->origin->arena));
}

bool wc_route_is_stale(const wc_route *route, const wc_channel *home, bool probe) {
    if (!route->source || route->has_ended ||
        route->chosen_at != atomic_load(&home->control->routes) ||
        (route->seeks_mirror && route->mirrors != atomic_load(&home->control->mirrors)) ||
        !wc_arena_is_current(&route->source->arena) ||
        (probe && route->kind != WCAST_ROUTE_NONE && wc_arena_is_orphaned(&route->source->arena)))
        return true;
    if (!mirror_lags(route, home))
        return false;
    const wc_channel *mirror = route->source->arena.channel;
    if (route->kind == WCAST_ROUTE_CUDA_MIRROR && is_worse_than(mirror, &route->origin->arena))
        return true;
    return !wc_owner_alive(&mirror->segment) && wc_owner_alive(&home->segment);
}

/* The host mirror fetches whatever its readers pin. A relay brings only what is kept or newest. */
static bool is_on_its_way(const wc_route *route, uint64_t number, uint32_t original) {
    return route->kind == WCAST_ROUTE_HOST_MIRROR ||
           (atomic_load(&route->origin->arena.channel->control->kept) & wc_bit(original)) ||
           wc_channel_version(route->source->arena.channel) < number;
}

/* Waits for the mirror to get a version that the caller has pinned in slot `original` of the
 * channel itself. */
static wcast_status await_arrival(wc_route *route, uint64_t number, uint32_t original,
                                  wc_wait *wait, uint32_t *slot) {
    wc_channel *home = route->origin->arena.channel;
    wc_arena *mirror = &route->source->arena;
    wc_futex_wake(&home->control->published); /* where the mirror's owner sleeps */
    for (;;) {
        bool is_coming = is_on_its_way(route, number, original);
        WC_TRY(wc_arena_pin(mirror, number, wait, slot));
        if (*slot != WC_NO_SLOT || !is_coming || wc_route_is_stale(route, home, true))
            return WCAST_OK;
        WC_TRY(wc_wait_on(wait, &mirror->channel->control->published, "its mirror to catch up"));
        route->has_ended = !wc_owner_alive(&mirror->channel->segment);
    }
}

wcast_status wc_route_pin(wc_route *route, uint64_t number, wc_wait *wait, uint32_t *slot) {
    WC_TRY(wc_arena_pin(&route->source->arena, number, wait, slot));
    if (*slot != WC_NO_SLOT || number == 0 ||
        wc_route_listing_arena(route) == &route->source->arena)
        return WCAST_OK;
    uint32_t original;
    WC_TRY(wc_arena_pin(&route->origin->arena, number, wait, &original));
    if (original == WC_NO_SLOT)
        return WCAST_OK;
    wcast_status status = await_arrival(route, number, original, wait, slot);
    wc_channel_unpin(route->origin->arena.channel, original);
    return status;
}

const wc_arena *wc_route_listing_arena(const wc_route *route) {
    bool has_origin = route->origin && !wc_arena_is_orphaned(&route->origin->arena);
    return has_origin ? &route->origin->arena : &route->source->arena;
}

wcast_learner_state wc_route_learner(const wc_route *route, const wc_channel *home) {
    wcast_learner_state state = wc_learner_state_of(home);
    bool has_ended = state == WCAST_LEARNER_FINISHED || state == WCAST_LEARNER_LOST;
    bool expects_more = has_ended && mirror_lags(route, home) &&
                        wc_learner_state_of(route->source->arena.channel) == WCAST_LEARNER_RUNNING;
    return expects_more ? WCAST_LEARNER_RUNNING : state;
}

void wc_route_close(wc_route *route) {
    if (route->origin)
        wc_roster_retire(&route->source->arena.channel->segment);
    if (route->source)
        wc_source_unpin_if_replaced(route->source);
    wc_source_release(route->source);
    wc_source_release(route->origin);
    *route = (wc_route){0};
}
