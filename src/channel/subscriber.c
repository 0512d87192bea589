/* A subscriber: it keeps a route to the channel fresh, and waits, pins and copies along it. */
#include "backend/copier.h"
#include "base/clock.h"
#include "channel/route.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct wcast_subscriber {
    char name[WCAST_MAX_NAME + 1];
    wcast_subscriber_options options;
    wc_channel *home; /* the channel itself, whatever the route */
    wc_route route;
    wc_copier copier;
    wcast_version last; /* read */
    uint64_t failures;  /* of copies, reported so far */
    uint64_t known_id;  /* the channel id that the caller's bare numbers belong to */

    uint64_t earlier_arrivals; /* if no learner was there at the open, their count then */
    int64_t lost_ns;           /* when the present wait for a successor began, or 0 */

    wc_layout layout; /* as first seen, for callers; a successor's may be in another order */
    WC_ARRAY(wcast_tensor) tensors;
    size_t tensor_count;
    WC_ARRAY(uint8_t) selection;
    char reason[WC_MESSAGE_SIZE]; /* of the last transport reported */
    char prefix[];
};

static wcast_status says(const wcast_subscriber *subscriber, wcast_status status) {
    return subscriber ? wc_about(status, "channel", subscriber->name) : status;
}

static wcast_status usable(const wcast_subscriber *subscriber) {
    if (!subscriber)
        return wc_fail(WCAST_ERR_INVALID, "the subscriber is NULL");
    return wc_segment_usable(&subscriber->home->segment);
}

/* A copy may fail after its pull has returned, and any later call may be the one to report it. So
 * each failure changes every destination's digest, and no earlier `since` counts. */
static wcast_status noted(wcast_subscriber *subscriber, wcast_status status) {
    subscriber->failures +=
        status != WCAST_OK && status != WCAST_ERR_TIMEOUT && status != WCAST_ERR_INTERRUPTED;
    return status;
}

static uint64_t destination(const wcast_subscriber *subscriber) {
    return subscriber->copier.binding.digest + 2 * subscriber->failures; /* odd, so never 0 */
}

static wcast_status adopt_layout(wcast_subscriber *subscriber, const wc_layout *layout) {
    if (subscriber->layout.table) {
        if (wc_layout_match(&subscriber->layout, layout) == WCAST_OK)
            return WCAST_OK;
        return wc_fail(WCAST_ERR_MISMATCH, "a new owner has other tensors (%s); subscribe again",
                       wcast_last_error());
    }
    WC_TRY(wc_layout_decode(&subscriber->layout, layout->table, layout->table_size_bytes));
    WC_TRY(wc_reserve(subscriber->tensors, layout->count));
    subscriber->tensor_count = wc_layout_describe(&subscriber->layout, subscriber->prefix, NULL,
                                                  WCAST_HOST, subscriber->tensors.at);
    if (subscriber->tensor_count == 0)
        return wc_fail(WCAST_ERR_MISMATCH, "no tensor's name begins with \"%.200s\"",
                       subscriber->prefix);
    return wc_reserve(subscriber->selection, layout->count);
}

/* The old route goes first: device memory must be closed before its replacement is opened. */
static wcast_status choose_route(wcast_subscriber *subscriber, wc_wait *wait) {
    wc_route *route = &subscriber->route;
    wcast_status status = noted(subscriber, wc_copier_close(&subscriber->copier));
    wc_route_close(route);
    WC_TRY(status);
    WC_TRY(wc_route_choose(route, subscriber->home, subscriber->options.device, wait));
    wc_arena *arena = &route->source->arena;
    status = adopt_layout(subscriber, &arena->layout);
    if (status == WCAST_OK)
        subscriber->copier =
            wc_copier_for(&arena->layout, subscriber->prefix, WC_OUT_OF_SLOT, &arena->memory);
    else
        wc_route_close(route);
    return status;
}

/* Follows take-overs and mirrors. With `probe`, also gives up device memory whose owner is gone. */
static wcast_status refresh(wcast_subscriber *subscriber, bool probe, wc_wait *wait) {
    const wc_route *route = &subscriber->route;
    if (!wc_route_is_stale(route, subscriber->home) &&
        !(probe && route->kind != WCAST_ROUTE_NONE && wc_arena_is_orphaned(&route->source->arena)))
        return WCAST_OK;
    return choose_route(subscriber, wait);
}

static bool is_after(const wcast_version *version, const wcast_version *other) {
    return version->number != 0 &&
           (version->number > other->number ||
            (other->channel_id != 0 && version->channel_id != other->channel_id));
}

/* A first version must be the present owner's, not one that an earlier run left. Later ones never
 * go back, though a mirror may lag behind the route that it replaces. */
static bool is_readable(const wcast_subscriber *subscriber, const wcast_version *version) {
    const wc_control *home = subscriber->home->control;
    if (subscriber->last.number == 0)
        return version->channel_id == atomic_load(&home->id) &&
               version->number > atomic_load(&home->inherited);
    return version->number != 0 && (version->channel_id != subscriber->last.channel_id ||
                                    version->number >= subscriber->last.number);
}

/* The newest version on the route, or else the last one read. Without `probe`, only news costs a
 * system call. */
static wcast_status find_newest(wcast_subscriber *subscriber, bool probe, wc_wait *wait,
                                wcast_version *version) {
    const wc_route *route = &subscriber->route;
    for (;; probe = true) {
        WC_TRY(refresh(subscriber, probe, wait));
        const wc_arena *arena = &route->source->arena;
        *version = route->kind == WCAST_ROUTE_NONE ? subscriber->last : wc_arena_newest(arena);
        if (!is_readable(subscriber, version))
            *version = subscriber->last;
        if (wc_arena_is_current(arena) &&
            (probe || !arena->shape.on_gpu || !is_after(version, &subscriber->last)))
            return WCAST_OK;
    }
}

/* Pins the newest version, if there is one to read. */
static wcast_status try_pin(wcast_subscriber *subscriber, wc_wait *wait, uint32_t *slot) {
    const wc_route *route = &subscriber->route;
    wc_arena *arena;
    do {
        WC_TRY(refresh(subscriber, true, wait));
        arena = &route->source->arena;
        *slot = route->kind == WCAST_ROUTE_NONE ? WC_NO_SLOT : wc_arena_pin(arena);
    } while (*slot == WC_NO_SLOT && !wc_arena_is_current(arena));
    if (*slot == WC_NO_SLOT)
        return WCAST_OK;
    wcast_version version = wc_arena_label(arena, *slot);
    if (!is_readable(subscriber, &version)) {
        wc_channel_unpin(arena->channel, *slot);
        *slot = WC_NO_SLOT;
    }
    return WCAST_OK;
}

static wcast_status sleep_on_route(wcast_subscriber *subscriber, wc_wait *wait, const char *what) {
    return wc_wait_on(wait, &subscriber->route.source->arena.channel->control->published, what);
}

/* Goes between two looks for a version. It fails only in the second call that finds no publisher,
 * since the last one may have published between the look before the first call and its going. */
static wcast_status await_publisher(wcast_subscriber *subscriber, wc_wait *wait, const char *what,
                                    bool *gone) {
    if (*gone)
        return wc_fail(WCAST_ERR_PEER_LOST,
                       "its last publisher has died or closed, while this "
                       "subscriber waited for %s",
                       what);
    *gone = wc_route_learner(&subscriber->route, subscriber->home) != WC_LEARNER_RUNNING;
    return *gone ? WCAST_OK : sleep_on_route(subscriber, wait, what);
}

static void note_read(wcast_subscriber *subscriber, wcast_version version) {
    subscriber->last = version;
    subscriber->known_id = version.channel_id;
    atomic_store(&subscriber->home->segment.entry->words[WC_WORD_SEEN], version.number);
    wc_bell_ring(&subscriber->home->control->freed);
}

static wcast_status destroy(wcast_subscriber *subscriber) {
    wc_failure failure = {0};
    wc_failure_keep(&failure, says(subscriber, wc_copier_close(&subscriber->copier)));
    wc_route_close(&subscriber->route);
    if (subscriber->home)
        wc_roster_retire(&subscriber->home->segment);
    wc_channel_release(subscriber->home);
    wc_layout_free(&subscriber->layout);
    free(subscriber->tensors.at);
    free(subscriber->selection.at);
    free(subscriber);
    return wc_failure_take(&failure);
}

static wcast_status join(wcast_subscriber *subscriber, const wc_path *path) {
    const wc_gpu *gpu;
    wcast_device device = subscriber->options.device;
    if (device != WCAST_HOST && device != WCAST_DEVICE_AUTO)
        WC_TRY(wc_gpu_for(device, &gpu));
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(wc_channel_open(path, WC_ROLE_READER, &wait, &subscriber->home));
    uint64_t arrivals = wc_learner_arrivals(subscriber->home);
    bool saw_creation = wait.started_ns != 0;
    if (!saw_creation && !wc_learner_is_present(subscriber->home))
        subscriber->earlier_arrivals = arrivals;
    subscriber->known_id = atomic_load(&subscriber->home->control->id);
    WC_TRY(choose_route(subscriber, &wait));
    wc_bell_ring(&subscriber->home->control->freed); /* a publisher may be counting readers */
    return WCAST_OK;
}

static wcast_status open_named(const char *name, const wcast_subscriber_options *given,
                               wcast_subscriber **out) {
    WC_REQUIRE(out);
    *out = NULL;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    wc_path path;
    WC_TRY(wc_read_options(&options, given));
    WC_TRY(wc_path_of(name, &path));
    const char *prefix = options.prefix ? options.prefix : "";
    wcast_subscriber *subscriber = calloc(1, sizeof *subscriber + strlen(prefix) + 1);
    if (!subscriber)
        return wc_fail_memory();
    snprintf(subscriber->name, sizeof subscriber->name, "%s", name);
    memcpy(subscriber->prefix, prefix, strlen(prefix) + 1);
    subscriber->options = options;
    wcast_status status = join(subscriber, &path);
    if (status == WCAST_OK)
        *out = subscriber;
    else
        destroy(subscriber);
    return status;
}

wcast_status wcast_subscriber_open(const char *name, const wcast_subscriber_options *options,
                                   wcast_subscriber **subscriber) {
    return wc_about(open_named(name, options, subscriber), "channel", name);
}

static wcast_status bind(wcast_subscriber *subscriber, const wcast_tensor *tensors, size_t count) {
    wc_binding *binding = &subscriber->copier.binding;
    WC_TRY(wc_bind(binding, tensors, count));
    if (subscriber->options.subset ||
        wc_binding_require(binding, binding->first_absent) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "%s from the destination; to leave it out, subscribe with subset or a prefix",
                   wcast_last_error());
}

/* Copies from a pinned slot what changed after *held, and sees to the unpinning. */
static wcast_status copy_from(wcast_subscriber *subscriber, uint32_t slot, void *stream,
                              wcast_version *held) {
    wc_arena *arena = &subscriber->route.source->arena;
    wcast_version version = wc_arena_label(arena, slot);
    uint64_t since = held->channel_id == version.channel_id ? held->number : 0;
    if (since >= version.number) {
        wc_channel_unpin(arena->channel, slot);
        return WCAST_OK;
    }
    WC_RANGE("pull", subscriber->name, version.number);
    wc_transfer transfer = {.slot_offset = wc_arena_offset(arena, slot),
                            .stream = stream,
                            .completion = wc_channel_unpinner(arena->channel, slot)};
    if (!wc_arena_all_changed(arena, since)) {
        wc_arena_select_changed(arena, since, WC_COPY, subscriber->selection.at);
        transfer.selection = subscriber->selection.at;
    }
    wcast_status status = noted(subscriber, wc_copier_run(&subscriber->copier, &transfer));
    if (status != WCAST_OK) {
        wc_channel_unpin(arena->channel, slot);
        *held = (wcast_version){0};
        return status;
    }
    *held = version;
    held->destination = destination(subscriber);
    return WCAST_OK;
}

/* One look at the channel. Leaves *held with number 0 if there is no version to start from. */
static wcast_status try_pull(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                             size_t count, void *stream, wc_wait *wait, wcast_version *held) {
    uint32_t slot;
    WC_TRY(try_pin(subscriber, wait, &slot));
    wcast_status status = bind(subscriber, tensors, count);
    if (status != WCAST_OK) {
        if (slot != WC_NO_SLOT)
            wc_channel_unpin(subscriber->route.source->arena.channel, slot);
        return status;
    }
    if (held->destination != destination(subscriber) ||
        (slot == WC_NO_SLOT && held->channel_id != atomic_load(&subscriber->home->control->id)))
        *held = (wcast_version){0};
    return slot == WC_NO_SLOT ? WCAST_OK : copy_from(subscriber, slot, stream, held);
}

static wcast_status pull(wcast_subscriber *subscriber, const wcast_tensor *tensors, size_t count,
                         const wcast_pull_options *given, wcast_version *held) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    WC_TRY(usable(subscriber));
    WC_TRY(wc_read_options(&options, given));
    wcast_status status = noted(subscriber, wc_copier_check(&subscriber->copier));
    if (status != WCAST_OK) {
        *held = (wcast_version){0};
        return status;
    }
    bool gone = false;
    for (wc_wait wait = wc_wait_for(options.timeout_ns);;) {
        WC_TRY(try_pull(subscriber, tensors, count, options.stream, &wait, held));
        if (held->number != 0)
            break;
        WC_TRY(await_publisher(subscriber, &wait, "a first version", &gone));
    }
    if (is_after(held, &subscriber->last))
        note_read(subscriber, (wcast_version){held->number, held->step, held->channel_id, 0});
    return WCAST_OK;
}

wcast_status wcast_subscriber_pull(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                                   size_t count, const wcast_pull_options *options,
                                   wcast_version *since) {
    wcast_version none = {0};
    return says(subscriber, pull(subscriber, tensors, count, options, since ? since : &none));
}

static wcast_status check(wcast_subscriber *subscriber, const wcast_tensor *tensors, size_t count) {
    WC_TRY(usable(subscriber));
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(refresh(subscriber, false, &wait));
    return bind(subscriber, tensors, count);
}

wcast_status wcast_subscriber_check(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                                    size_t count) {
    return says(subscriber, check(subscriber, tensors, count));
}

static wcast_status take_snapshot(wcast_subscriber *subscriber, int64_t timeout_ns,
                                  const wcast_snapshot **snapshot) {
    WC_TRY(usable(subscriber));
    WC_REQUIRE(snapshot);
    *snapshot = NULL;
    uint32_t slot;
    bool gone = false;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        WC_TRY(try_pin(subscriber, &wait, &slot));
        if (slot != WC_NO_SLOT)
            break;
        WC_TRY(await_publisher(subscriber, &wait, "a first version", &gone));
    }
    wc_source *source = subscriber->route.source;
    wcast_status status = wc_source_snapshot(source, subscriber->prefix, slot, snapshot);
    if (status == WCAST_OK)
        note_read(subscriber, (*snapshot)->version);
    else
        wc_channel_unpin(source->arena.channel, slot);
    return status;
}

wcast_status wcast_subscriber_snapshot(wcast_subscriber *subscriber, int64_t timeout_ns,
                                       const wcast_snapshot **snapshot) {
    return says(subscriber, take_snapshot(subscriber, timeout_ns, snapshot));
}

wcast_status wcast_subscriber_version(wcast_subscriber *subscriber, wcast_version *version) {
    WC_TRY(says(subscriber, usable(subscriber)));
    WC_REQUIRE(version);
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    return says(subscriber, find_newest(subscriber, false, &wait, version));
}

/* A snapshot's version has no destination, and no copy of its own that could have failed. */
bool wcast_subscriber_is_current(wcast_subscriber *subscriber, const wcast_version *since) {
    if (usable(subscriber) != WCAST_OK || !since || since->number == 0 ||
        !wc_same_version(since, &subscriber->last) ||
        (since->destination && since->destination != destination(subscriber)) ||
        wc_copier_has_failed(&subscriber->copier) ||
        wc_route_is_stale(&subscriber->route, subscriber->home))
        return false;
    wcast_version newest = wc_arena_newest(&subscriber->route.source->arena);
    return wc_same_version(since, &newest);
}

static wcast_status wait_past(wcast_subscriber *subscriber, const wcast_version *given,
                              int64_t timeout_ns, wcast_version *version) {
    WC_TRY(usable(subscriber));
    wcast_version held = given ? *given : subscriber->last;
    held.channel_id = held.channel_id ? held.channel_id : subscriber->known_id;
    WC_RANGE("wait", subscriber->name, held.number + 1);
    bool gone = false;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        WC_TRY(
            find_newest(subscriber, true, &wait, version)); /* lets go of a dead owner's memory */
        if (is_after(version, &held))
            break;
        WC_TRY(await_publisher(subscriber, &wait, "a newer version", &gone));
    }
    subscriber->known_id = version->channel_id;
    return WCAST_OK;
}

wcast_status wcast_subscriber_wait(wcast_subscriber *subscriber, const wcast_version *newer_than,
                                   int64_t timeout_ns, wcast_version *version) {
    wcast_version found;
    WC_TRY(says(subscriber, wait_past(subscriber, newer_than, timeout_ns, &found)));
    if (version)
        *version = found;
    return WCAST_OK;
}

static bool has_met_learner(const wcast_subscriber *subscriber) {
    return wc_learner_arrivals(subscriber->home) != subscriber->earlier_arrivals;
}

/* Sleeps, unless no publisher has lived for `timeout_ns`. That span outlasts an interrupted call.
 */
static wcast_status await_successor(wcast_subscriber *subscriber, int64_t timeout_ns,
                                    wc_wait *wait) {
    int64_t now_ns = wc_now_ns();
    if (subscriber->lost_ns == 0)
        subscriber->lost_ns = now_ns;
    if (timeout_ns < 0 || now_ns - subscriber->lost_ns < timeout_ns)
        return sleep_on_route(subscriber, wait, "a learner");
    subscriber->lost_ns = 0;
    return wc_fail(WCAST_ERR_PEER_LOST, "%s, and no other came within %.3g s",
                   has_met_learner(subscriber)
                       ? "its learner died or gave up without finishing"
                       : "its learner had gone before this subscriber opened",
                   (double)timeout_ns / WCAST_SECOND);
}

/* The learner has finished, and the route has nothing newer than `held`. */
static wcast_status check_last(const wcast_subscriber *subscriber, const wcast_version *held) {
    uint64_t last = wc_learner_newest(subscriber->home);
    if (last <= held->number)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_PEER_LOST,
                   "its learner has finished, but its last version, %" PRIu64
                   ", went with its device memory",
                   last);
}

/* The learner's state is read before the version, so whoever has gone has published its last. */
static wcast_status follow(wcast_subscriber *subscriber, const wcast_version *held,
                           const wcast_follow_options *given, bool *more) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    WC_TRY(usable(subscriber));
    WC_TRY(wc_read_options(&options, given));
    WC_REQUIRE(held && more);
    for (wc_wait wait = wc_wait_for(WCAST_FOREVER);;) {
        bool has_met = has_met_learner(subscriber);
        wc_learner_state learner = wc_route_learner(&subscriber->route, subscriber->home);
        bool runs = learner == WC_LEARNER_RUNNING;
        wcast_version newest;
        WC_TRY(find_newest(subscriber, true, &wait, &newest));
        if (runs)
            subscriber->lost_ns = 0;
        *more = has_met && (is_after(&newest, held) || (runs && !options.wait && held->number));
        if (*more)
            return WCAST_OK;
        if (has_met && learner == WC_LEARNER_FINISHED)
            return check_last(subscriber, held);
        WC_TRY(runs ? sleep_on_route(subscriber, &wait, "a newer version")
                    : await_successor(subscriber, options.timeout_ns, &wait));
    }
}

wcast_status wcast_subscriber_follow(wcast_subscriber *subscriber, const wcast_version *held,
                                     const wcast_follow_options *options, bool *more) {
    return says(subscriber, follow(subscriber, held, options, more));
}

wcast_status wcast_subscriber_flush(wcast_subscriber *subscriber, int64_t timeout_ns) {
    WC_TRY(says(subscriber, usable(subscriber)));
    wc_wait wait = wc_wait_for(timeout_ns);
    return says(subscriber, noted(subscriber, wc_copier_drain(&subscriber->copier, &wait)));
}

wcast_status wcast_subscriber_tensors(wcast_subscriber *subscriber, const wcast_tensor **tensors,
                                      size_t *count) {
    WC_TRY(says(subscriber, usable(subscriber)));
    WC_REQUIRE(tensors && count);
    *tensors = subscriber->tensors.at;
    *count = subscriber->tensor_count;
    return WCAST_OK;
}

wcast_status wcast_subscriber_transport(wcast_subscriber *subscriber, wcast_transport *transport) {
    WC_TRY(says(subscriber, usable(subscriber)));
    WC_REQUIRE(transport);
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(says(subscriber, refresh(subscriber, true, &wait)));
    const wc_route *route = &subscriber->route;
    wc_memory *memory = &route->source->arena.memory;
    if (memory->base && memory->device == WCAST_HOST && subscriber->options.device > WCAST_HOST)
        wc_memory_reach(memory, subscriber->options.device); /* as the first pull would */
    snprintf(subscriber->reason, sizeof subscriber->reason, "%s%s%s", route->reason,
             *memory->fallback ? "; " : "", memory->fallback);
    *transport = (wcast_transport){route->kind, memory->device, subscriber->reason};
    return WCAST_OK;
}

wcast_status wcast_subscriber_publisher_alive(wcast_subscriber *subscriber, bool *alive) {
    WC_TRY(says(subscriber, usable(subscriber)));
    WC_REQUIRE(alive);
    *alive = wc_roster_any(&subscriber->home->segment, WC_ROLE_PUBLISHER);
    return WCAST_OK;
}

wcast_status wcast_subscriber_close(wcast_subscriber *subscriber) {
    return usable(subscriber) == WCAST_OK ? destroy(subscriber) : WCAST_OK;
}
