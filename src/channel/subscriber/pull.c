/* A subscriber's reads: pulls into the caller's tensors, and snapshots. */
#include "channel/subscriber/subscriber.h"

static wc_arena *arena_of(const wcast_subscriber *subscriber) {
    return &subscriber->route.source->arena;
}

/* The `destination` that a `since` must have to be trusted. It changes when other tensors are
 * bound, and when a copy fails. */
static uint64_t destination_digest(const wcast_subscriber *subscriber) {
    return subscriber->copier.binding.digest + 2 * subscriber->failures; /* odd, so never 0 */
}

/* A host that joins a remote gets the newest version first, and the kept ones afterwards. */
static bool expects_kept(const wc_channel *home) {
    return atomic_load(&home->control->fetch.is_kept_due) && wc_channel_is_mirror(home) &&
           wc_learner_state_of(home) == WCAST_LEARNER_RUNNING;
}

/* Pins version `number`, or with 0 the newest. Gives WC_NO_SLOT if there is none to read. */
static wcast_status try_pin(wcast_subscriber *subscriber, uint64_t number, wc_wait *wait,
                            uint32_t *slot) {
    for (;;) {
        *slot = WC_NO_SLOT;
        WC_TRY(wc_subscriber_refresh(subscriber, true, wait));
        wc_arena *arena = arena_of(subscriber);
        uint64_t head = atomic_load(&arena->channel->control->head);
        bool may_come = number != 0 && expects_kept(subscriber->home);
        if (subscriber->route.kind != WCAST_ROUTE_NONE)
            WC_TRY(wc_route_pin(&subscriber->route, number, wait, slot));
        if (*slot == WC_NO_SLOT && wc_route_is_stale(&subscriber->route, subscriber->home, false))
            continue;
        if (*slot == WC_NO_SLOT && may_come) {
            WC_TRY(wc_wait_on(wait, &subscriber->home->control->published, "the kept versions"));
            continue;
        }
        if (*slot == WC_NO_SLOT || number != 0)
            return *slot == WC_NO_SLOT && number != 0
                       ? wc_arena_fail_missing(wc_route_listing_arena(&subscriber->route), number)
                       : WCAST_OK;
        wcast_version version = wc_arena_version_in(arena, *slot);
        if (wc_subscriber_accepts(subscriber, &version))
            return WCAST_OK;
        wc_channel_unpin(arena->channel, *slot);
        *slot = WC_NO_SLOT;
        if (atomic_load(&arena->channel->control->head) == head)
            return WCAST_OK;
    }
}

void wcast_subscriber_mark_used(wcast_subscriber *subscriber, const wcast_version *version) {
    if (wc_subscriber_usable(subscriber) == WCAST_OK && version)
        wc_channel_raise_seen(subscriber->home, version);
}

static void note_read(wcast_subscriber *subscriber, wcast_version version) {
    wcast_version last = wc_subscriber_last(subscriber);
    if (!wc_version_is_after(&version, &last) || !wc_subscriber_accepts(subscriber, &version))
        return;
    version.destination = 0;
    subscriber->last = version;
    subscriber->last_read_failed = false;
    subscriber->known_id = version.channel_id;
    if (!subscriber->options.marks_used)
        wc_channel_raise_seen(subscriber->home, &version);
}

static wcast_status bind(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                         const wcast_shard *shards, size_t count) {
    wc_binding *binding = &subscriber->copier.binding;
    WC_TRY(wc_bind_regions(binding, tensors, shards, count));
    if (subscriber->options.subset ||
        wc_binding_require(binding, binding->first_absent) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "%s from the destination; to leave it out, subscribe with subset or a prefix",
                   wcast_last_error());
}

static wcast_status check(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                          const wcast_shard *shards, size_t count) {
    WC_TRY(wc_subscriber_usable(subscriber));
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(wc_subscriber_refresh(subscriber, false, &wait));
    return bind(subscriber, tensors, shards, count);
}

wcast_status wcast_subscriber_check(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                                    size_t count) {
    return wcast_subscriber_check_shards(subscriber, tensors, NULL, count);
}

wcast_status wcast_subscriber_check_shards(wcast_subscriber *subscriber,
                                           const wcast_tensor *tensors, const wcast_shard *shards,
                                           size_t count) {
    return wc_subscriber_report(subscriber, check(subscriber, tensors, shards, count));
}

/* Copies from a pinned slot the tensors that differ from version *held. The slot is unpinned when
 * the copy ends, or at once if there is none. If *held is newer than the slot's version it stays,
 * unless that version was asked for by number. */
static wcast_status copy_from(wcast_subscriber *subscriber, uint32_t slot,
                              const wcast_pull_options *options, wcast_version *held) {
    wc_arena *arena = arena_of(subscriber);
    wcast_version version = wc_arena_version_in(arena, slot);
    if (wc_same_version(held, &version) ||
        (!options->version && !wc_version_is_after(&version, held))) {
        wcast_status status = wc_same_version(held, &version)
                                  ? wc_meta_read(arena, slot, &subscriber->meta)
                                  : WCAST_OK;
        wc_channel_unpin(arena->channel, slot);
        return status;
    }
    WC_RANGE("pull", subscriber->name, version.number);
    wc_transfer transfer = {.memory = &arena->slots[slot],
                            .stream = options->stream,
                            .streams = options->streams,
                            .completion = wc_channel_unpinner(arena->channel, slot)};
    uint64_t since = wc_arena_common_ancestor(arena, held, &version);
    if (!wc_arena_all_changed(arena, since)) {
        wc_arena_select_changed(arena, since, WC_COPY, subscriber->selection.at);
        transfer.selection = subscriber->selection.at;
    }
    wcast_status status = wc_meta_read(arena, slot, &subscriber->next_meta);
    if (status == WCAST_OK)
        status =
            wc_subscriber_note_status(subscriber, wc_copier_run(&subscriber->copier, &transfer));
    if (status != WCAST_OK) {
        wc_channel_unpin(arena->channel, slot);
        *held = (wcast_version){0};
        return status;
    }
    wc_meta spent = subscriber->meta;
    subscriber->meta = subscriber->next_meta;
    subscriber->next_meta = spent;
    *held = version;
    held->destination = destination_digest(subscriber);
    return WCAST_OK;
}

/* One look at the channel. Leaves *held with number 0 if there is no version to start from. */
static wcast_status try_pull(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                             size_t count, const wcast_pull_options *options, wc_wait *wait,
                             wcast_version *held) {
    uint32_t slot;
    WC_TRY(try_pin(subscriber, options->version, wait, &slot));
    wcast_status status = bind(subscriber, tensors, options->shards, count);
    if (status != WCAST_OK) {
        if (slot != WC_NO_SLOT)
            wc_channel_unpin(arena_of(subscriber)->channel, slot);
        return status;
    }
    bool is_foreign = held->channel_id != atomic_load(&subscriber->home->control->id) &&
                      held->channel_id != subscriber->last.channel_id;
    if (held->destination != destination_digest(subscriber) || (slot == WC_NO_SLOT && is_foreign))
        *held = (wcast_version){0};
    return slot == WC_NO_SLOT ? WCAST_OK : copy_from(subscriber, slot, options, held);
}

static wcast_status await_pull(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                               size_t count, const wcast_pull_options *options,
                               wcast_version *held) {
    WC_TRY(wc_subscriber_note_status(subscriber, wc_copier_check(&subscriber->copier)));
    bool gone = false;
    for (wc_wait wait = wc_wait_for(options->timeout_ns);;) {
        WC_TRY(try_pull(subscriber, tensors, count, options, &wait, held));
        if (held->number != 0)
            break;
        WC_TRY(wc_subscriber_await(subscriber, &wait, "a first version", &gone));
    }
    note_read(subscriber, *held);
    return WCAST_OK;
}

static wcast_status pull(wcast_subscriber *subscriber, const wcast_tensor *tensors, size_t count,
                         const wcast_pull_options *given, wcast_version *held) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_TRY(wc_read_options(&options, given));
    wc_fetcher_warn(subscriber->fetcher);
    uint64_t failures = subscriber->failures;
    wcast_status status = await_pull(subscriber, tensors, count, &options, held);
    if (subscriber->failures != failures)
        *held = (wcast_version){0};
    return status;
}

wcast_status wcast_subscriber_pull(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                                   size_t count, const wcast_pull_options *options,
                                   wcast_version *since) {
    wcast_version none = {0};
    return wc_subscriber_report(subscriber,
                                pull(subscriber, tensors, count, options, since ? since : &none));
}

/* A snapshot's version has no destination, and no copy of its own that could have failed. */
bool wcast_subscriber_is_current(wcast_subscriber *subscriber, const wcast_version *since) {
    if (wc_subscriber_usable(subscriber) != WCAST_OK || !since || since->number == 0 ||
        subscriber->last_read_failed || !wc_same_version(since, &subscriber->last) ||
        (since->destination && since->destination != destination_digest(subscriber)) ||
        wc_subscriber_is_stale(subscriber, false) || wc_copier_has_failed(&subscriber->copier) ||
        wc_arena_has_removed(arena_of(subscriber)))
        return false;
    wcast_version newest = wc_arena_newest(arena_of(subscriber));
    return wc_same_version(since, &newest);
}

const char *wcast_subscriber_meta(const wcast_subscriber *subscriber) {
    return subscriber ? subscriber->meta.text : NULL;
}

wcast_status wcast_subscriber_flush(wcast_subscriber *subscriber, int64_t timeout_ns) {
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_usable(subscriber)));
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_subscriber_report(
        subscriber,
        wc_subscriber_note_status(subscriber, wc_copier_drain(&subscriber->copier, &wait)));
}

static wcast_status take_snapshot(wcast_subscriber *subscriber, uint64_t number, int64_t timeout_ns,
                                  const wcast_snapshot **snapshot) {
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_REQUIRE(snapshot);
    *snapshot = NULL;
    uint32_t slot;
    bool gone = false;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        WC_TRY(try_pin(subscriber, number, &wait, &slot));
        if (slot != WC_NO_SLOT)
            break;
        WC_TRY(wc_subscriber_await(subscriber, &wait, "a first version", &gone));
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
    return wcast_subscriber_snapshot_of(subscriber, 0, timeout_ns, snapshot);
}

wcast_status wcast_subscriber_snapshot_of(wcast_subscriber *subscriber, uint64_t version,
                                          int64_t timeout_ns, const wcast_snapshot **snapshot) {
    return wc_subscriber_report(subscriber,
                                take_snapshot(subscriber, version, timeout_ns, snapshot));
}

static wcast_status list_kept(wcast_subscriber *subscriber, wcast_kept *kept) {
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_REQUIRE(kept);
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(wc_subscriber_refresh(subscriber, true, &wait));
    kept->count = wc_arena_kept(wc_route_listing_arena(&subscriber->route), kept->versions);
    return WCAST_OK;
}

wcast_status wcast_subscriber_kept(wcast_subscriber *subscriber, wcast_kept *kept) {
    return wc_subscriber_report(subscriber, list_kept(subscriber, kept));
}
