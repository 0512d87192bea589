/* A subscriber's life: opening, keeping its route fresh, and closing. */
#include "channel/subscriber/subscriber.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

wcast_status wc_subscriber_note_status(wcast_subscriber *subscriber, wcast_status status) {
    subscriber->failures +=
        status != WCAST_OK && status != WCAST_ERR_TIMEOUT && status != WCAST_ERR_INTERRUPTED;
    if (status == WCAST_ERR_DEVICE || status == WCAST_ERR_PEER_LOST) {
        subscriber->failed_pulls++;
        subscriber->last_read_failed = true;
        wc_channel_clear_seen(subscriber->home);
    }
    return status;
}

uint64_t wcast_subscriber_failed_pulls(const wcast_subscriber *subscriber) {
    if (!subscriber)
        return 0;
    bool is_usable = wc_subscriber_usable(subscriber) == WCAST_OK;
    return subscriber->failed_pulls + (is_usable && wc_copier_has_failed(&subscriber->copier));
}

/* The old route goes first: device memory must be closed before its replacement is opened. */
static wcast_status choose_route(wcast_subscriber *subscriber, wc_wait *wait) {
    wc_route *route = &subscriber->route;
    wcast_status status =
        wc_subscriber_note_status(subscriber, wc_copier_close(&subscriber->copier));
    wc_route_close(route);
    WC_TRY(status);
    WC_TRY(wc_route_choose(route, subscriber->home, subscriber->options.device, wait));
    wc_arena *arena = &route->source->arena;
    status = adopt_layout(subscriber, &arena->layout);
    if (status == WCAST_OK)
        subscriber->copier = wc_copier_for(&arena->layout, subscriber->prefix, WC_OUT_OF_SLOT);
    else
        wc_route_close(route);
    return status;
}

bool wc_subscriber_is_stale(const wcast_subscriber *subscriber, bool probe) {
    return wc_route_is_stale(&subscriber->route, subscriber->home,
                             probe || wc_copier_is_unconfirmed(&subscriber->copier));
}

wcast_status wc_subscriber_refresh(wcast_subscriber *subscriber, bool probe, wc_wait *wait) {
    if (wc_subscriber_is_stale(subscriber, probe))
        return choose_route(subscriber, wait);
    wc_arena_drop_removed(&subscriber->route.source->arena);
    return WCAST_OK;
}

/* A subscriber's first version must be the present learner's, not one that an earlier learner left,
 * unless it resumes. After that it never goes back, although a new route may be a mirror that lags
 * behind the old route. */
bool wc_subscriber_accepts(const wcast_subscriber *subscriber, const wcast_version *version) {
    const wc_control *home = subscriber->home->control;
    if (subscriber->last.number == 0 && !subscriber->options.resume)
        return version->channel_id == atomic_load(&home->id) &&
               version->number > atomic_load(&home->inherited);
    return version->number != 0 && (version->channel_id != subscriber->last.channel_id ||
                                    version->number >= subscriber->last.number);
}

static wcast_status destroy(wcast_subscriber *subscriber) {
    wc_failure failure = {0};
    wc_failure_keep(&failure,
                    wc_subscriber_report(subscriber, wc_copier_close(&subscriber->copier)));
    wc_route_close(&subscriber->route);
    if (subscriber->home)
        wc_roster_retire(&subscriber->home->segment);
    wc_channel_release(subscriber->home);
    wcast_fetcher_close(subscriber->fetcher);
    wc_layout_free(&subscriber->layout);
    wc_meta_free(&subscriber->meta);
    wc_meta_free(&subscriber->next_meta);
    free(subscriber->tensors.at);
    free(subscriber->selection.at);
    free(subscriber);
    return wc_failure_take(&failure);
}

/* A live owner is refused here and not only at the take-over, by which time the caller would have
 * overwritten its weights. */
static wcast_status check_resumable(const wcast_subscriber *subscriber) {
    const wc_segment *segment = &subscriber->home->segment;
    uint64_t owner = atomic_load(&segment->header->owner);
    if (wc_channel_owner(subscriber->home) == WC_OWNER_FIRM)
        return wc_fail(WCAST_ERR_EXISTS, "it has a live owner (pid %d), so it cannot be resumed",
                       wc_roster_pid(segment, owner));
    if (subscriber->route.kind != WCAST_ROUTE_NONE &&
        wc_arena_newest(&subscriber->route.source->arena).number != 0)
        return WCAST_OK;
    uint64_t lost = wc_channel_version(subscriber->home);
    if (lost != 0) {
        wc_set_message("there is nothing to resume from, since version %" PRIu64
                       " has gone with its learner's GPU memory or has been overwritten",
                       lost);
        wc_warn_about("channel", subscriber->name);
    }
    return wc_fail(WCAST_ERR_NOT_FOUND, "it has no version to resume from");
}

static wcast_status await_remote(wcast_subscriber *subscriber, const wc_path *path) {
    const wcast_subscriber_options *options = &subscriber->options;
    wc_wait wait = wc_wait_for(options->timeout_ns);
    WC_TRY(wc_fetcher_open(path, options->remote, options->remote_options, &subscriber->fetcher));
    return (options->resume ? wc_fetcher_await_last : wc_fetcher_await_channel)(subscriber->fetcher,
                                                                                &wait);
}

static wcast_status join(wcast_subscriber *subscriber, const wc_path *path) {
    const wc_gpu *gpu;
    wcast_device device = subscriber->options.device;
    if (device != WCAST_HOST && device != WCAST_DEVICE_AUTO)
        WC_TRY(wc_gpu_for(device, &gpu));
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    wc_role role;
    WC_TRY(wc_role_of(subscriber->options.role, &role));
    bool resumes = subscriber->options.resume;
    if (subscriber->options.remote)
        WC_TRY(await_remote(subscriber, path));
    WC_TRY(wc_channel_open(path, WC_PARTICIPANT_READER, resumes ? NULL : &wait, &subscriber->home));
    wc_channel_set_role(subscriber->home, &role);
    uint64_t arrivals = wc_learner_arrivals(subscriber->home);
    bool saw_creation = wait.started_ns != 0;
    /* A remote names one job, so its learner counts even if it has gone already. */
    if (!saw_creation && !wc_fetcher_knows_job(subscriber->fetcher) &&
        !wc_channel_has_unfinished_publisher(subscriber->home))
        subscriber->earlier_arrivals = arrivals;
    subscriber->known_id = atomic_load(&subscriber->home->control->id);
    WC_TRY(choose_route(subscriber, &wait));
    wc_futex_wake(&subscriber->home->control->freed); /* a publisher may be counting readers */
    return resumes ? check_resumable(subscriber) : WCAST_OK;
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

wcast_status wcast_subscriber_tensors(wcast_subscriber *subscriber, const wcast_tensor **tensors,
                                      size_t *count) {
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_usable(subscriber)));
    WC_REQUIRE(tensors && count);
    *tensors = subscriber->tensors.at;
    *count = subscriber->tensor_count;
    return WCAST_OK;
}

bool wcast_subscriber_all_changed(wcast_subscriber *subscriber, const wcast_version *since) {
    if (wc_subscriber_usable(subscriber) != WCAST_OK || !since ||
        wc_route_is_stale(&subscriber->route, subscriber->home, true))
        return false;
    const wc_arena *arena = &subscriber->route.source->arena;
    wcast_version newest = wc_arena_newest(arena);
    return subscriber->route.kind != WCAST_ROUTE_NONE && wc_version_is_after(&newest, since) &&
           wc_arena_all_changed(arena, since->number);
}

/* Has CUDA pin the host slots, as the first pulls to a GPU would. Returns what had to be done
 * instead if that was refused, or else "". */
static const char *pin_for_gpu(wcast_subscriber *subscriber) {
    wc_arena *arena = &subscriber->route.source->arena;
    const char *fallback = "";
    for (uint32_t slot = 0; slot < WCAST_MAX_SLOTS && !arena->info.on_gpu; slot++) {
        wc_memory *memory = &arena->slots[slot];
        if (memory->base && subscriber->options.device > WCAST_HOST)
            wc_memory_reach(memory, subscriber->options.device);
        fallback = *memory->fallback ? memory->fallback : fallback;
    }
    return fallback;
}

wcast_status wcast_subscriber_transport(wcast_subscriber *subscriber, wcast_transport *transport) {
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_usable(subscriber)));
    WC_REQUIRE(transport);
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_refresh(subscriber, true, &wait)));
    const wc_route *route = &subscriber->route;
    const char *fallback = pin_for_gpu(subscriber);
    snprintf(subscriber->reason, sizeof subscriber->reason, "%s%s%s", route->reason,
             *fallback ? "; " : "", fallback);
    *transport = (wcast_transport){route->kind, route->source->arena.device, subscriber->reason};
    return WCAST_OK;
}

wcast_status wcast_subscriber_publisher_alive(wcast_subscriber *subscriber, bool *alive) {
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_usable(subscriber)));
    WC_REQUIRE(alive);
    *alive = wc_learner_state_of(subscriber->home) == WCAST_LEARNER_RUNNING;
    return WCAST_OK;
}

wcast_status wcast_subscriber_close(wcast_subscriber *subscriber) {
    return wc_subscriber_usable(subscriber) == WCAST_OK ? destroy(subscriber) : WCAST_OK;
}
