/* A publisher's life: opening, following a take-over, waiting and closing. */
#include "channel/publisher.h"

#include "channel/ranks.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static wcast_status destroy(wcast_publisher *publisher, bool finished) {
    wc_failure failure = {0};
    if (publisher->ranks)
        wc_failure_keep(&failure, wc_publisher_says(publisher, wc_ranks_close(publisher)));
    wc_failure_keep(&failure, wc_publisher_says(publisher, wc_copier_close(&publisher->copier)));
    wc_averager_close(&publisher->averager);
    wc_keeper_stop(publisher->keeper);
    wc_writer_close(&publisher->writer, finished && failure.status == WCAST_OK);
    wc_layout_free(&publisher->layout);
    free(publisher->selection.at);
    free(publisher->stale.at);
    free(publisher->claimed.at);
    free(publisher);
    return wc_failure_take(&failure);
}

static void use_arena(wcast_publisher *publisher) {
    wc_arena *arena = &publisher->writer.arena;
    publisher->copier = wc_copier_for(&arena->layout, "", WC_INTO_SLOT, &arena->memory);
}

static wcast_status reserve_selections(wcast_publisher *publisher) {
    WC_TRY(wc_reserve(publisher->selection, publisher->layout.count));
    return wc_reserve(publisher->stale, publisher->layout.count);
}

/* Ends a create or attach whose outcome so far is `status`. */
static wcast_status finish_opening(wcast_publisher *publisher, const wc_path *path,
                                   wcast_status status, wcast_publisher **out) {
    snprintf(publisher->name, sizeof publisher->name, "%s", wc_path_name(path));
    if (status == WCAST_OK)
        status = reserve_selections(publisher);
    if (status != WCAST_OK) {
        destroy(publisher, false);
        return status;
    }
    use_arena(publisher);
    *out = publisher;
    return WCAST_OK;
}

static wcast_status own(wcast_publisher *publisher, const wc_path *path,
                        const wcast_tensor *tensors, size_t count,
                        wcast_publisher_options options) {
    if (count == 0)
        return wc_fail(WCAST_ERR_INVALID, "there are no tensors to publish");
    if (options.resume && options.ema_decay != 0)
        return wc_fail(WCAST_ERR_INVALID,
                       "a moving average ends with its owner, and cannot resume");
    WC_TRY(wc_layout_create(&publisher->layout, tensors, count, options.dtype));
    WC_TRY(wc_memory_choose(tensors, count, &options.memory));
    wc_wait wait = wc_wait_for(options.timeout_ns);
    WC_TRY(wc_averager_open(&publisher->averager, &publisher->layout, options.ema_decay));
    WC_TRY(wc_gpu_prepare(tensors, count, options.memory));
    wc_arena_use use = {.purpose = options.ema_decay == 0 ? WC_PLAIN : WC_MOVING_AVERAGE};
    WC_TRY(wc_writer_create_for(&publisher->writer, path, &publisher->layout, options.memory,
                                options.slots, use, options.resume, &wait));
    if (options.memory != WCAST_HOST)
        WC_TRY(wc_keeper_start(&publisher->writer.arena, &publisher->keeper));
    return WCAST_OK;
}

wcast_status wc_publisher_create(const wc_path *path, const wcast_tensor *tensors, size_t count,
                                 const wcast_publisher_options *given, wcast_publisher **out) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    wcast_publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return wc_fail_memory();
    return finish_opening(publisher, path, own(publisher, path, tensors, count, options), out);
}

static wcast_status prepare_opening(const char *name, wc_path *path, wcast_publisher **out) {
    WC_REQUIRE(out);
    *out = NULL;
    return wc_path_of(name, path);
}

wcast_status wcast_publisher_create(const char *name, const wcast_tensor *tensors, size_t count,
                                    const wcast_publisher_options *options, wcast_publisher **out) {
    wc_path path;
    wcast_status status = prepare_opening(name, &path, out);
    if (status == WCAST_OK)
        status = wc_publisher_create(&path, tensors, count, options, out);
    return wc_about(status, "channel", name);
}

static wcast_status copy_layout(wcast_publisher *publisher) {
    const wc_layout *layout = &publisher->writer.arena.layout;
    wc_layout_free(&publisher->layout);
    return wc_layout_decode(&publisher->layout, layout->table, layout->table_size_bytes);
}

wcast_status wc_publisher_attach(const wc_path *path, wc_wait *wait, wcast_publisher **out) {
    wcast_publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return wc_fail_memory();
    wcast_status status = wc_writer_attach(&publisher->writer, path, wait);
    if (status == WCAST_OK)
        status = wc_arena_require_plain(&publisher->writer.arena);
    return finish_opening(publisher, path, status == WCAST_OK ? copy_layout(publisher) : status,
                          out);
}

wcast_status wc_publisher_reopen(wcast_publisher *publisher) {
    wc_arena *arena = &publisher->writer.arena;
    if (wc_arena_is_current(arena))
        return WCAST_OK;
    wc_arena_close(arena);
    WC_TRY(wc_arena_open(arena, publisher->writer.channel, true));
    WC_TRY(copy_layout(publisher));
    return reserve_selections(publisher);
}

wcast_status wcast_publisher_attach(const char *name, int64_t timeout_ns, wcast_publisher **out) {
    wc_path path;
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status = prepare_opening(name, &path, out);
    if (status == WCAST_OK)
        status = wc_publisher_attach(&path, &wait, out);
    return wc_about(status, "channel", name);
}

wcast_status wc_publisher_ready(wcast_publisher *publisher) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->claim)
        return wc_fail(WCAST_ERR_INVALID, "a slot is claimed; commit or cancel it first");
    return wc_copier_check(&publisher->copier);
}

static wcast_status leave_arena(wcast_publisher *publisher) {
    wcast_status status = wc_copier_close(&publisher->copier);
    wc_arena_close(&publisher->writer.arena);
    return status;
}

/* With the turn, so the arena cannot change meanwhile. */
static wcast_status follow(wcast_publisher *publisher) {
    wc_arena *arena = &publisher->writer.arena;
    if (!arena->channel || !wc_arena_is_current(arena)) {
        WC_TRY(leave_arena(publisher));
        WC_TRY(wc_arena_open(arena, publisher->writer.channel, true));
        if (wc_layout_match(&publisher->layout, &arena->layout) != WCAST_OK) {
            wc_arena_close(arena);
            return wc_fail(WCAST_ERR_MISMATCH, "a new owner has other tensors (%s); attach again",
                           wcast_last_error());
        }
        use_arena(publisher);
    }
    if (!wc_averager_is_on(&publisher->averager))
        WC_TRY(wc_arena_require_plain(arena));
    if (!wc_arena_is_orphaned(arena))
        return WCAST_OK;
    WC_TRY(leave_arena(publisher)); /* a mapping would keep the memory from a successor */
    return wc_arena_fail_orphaned();
}

wcast_status wc_publisher_begin(wcast_publisher *publisher, wc_wait *wait) {
    /* One that runs ahead of its stream always has a claim in flight, and would keep the turn. */
    wc_wait own = wc_wait_for(WCAST_FOREVER);
    if (atomic_load(&publisher->writer.channel->control->turn_wanted))
        WC_TRY(wc_copier_drain(&publisher->copier, &own));
    WC_TRY(wc_writer_begin(&publisher->writer, wait));
    wcast_status status = follow(publisher);
    if (status != WCAST_OK)
        wc_writer_end(&publisher->writer);
    return status;
}

wcast_status wc_publisher_map(wcast_publisher *publisher, wcast_device device) {
    return wc_arena_map(&publisher->writer.arena, device);
}

static wcast_status flush(wcast_publisher *publisher, wc_wait *wait) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->ranks)
        return wc_ranks_settle(publisher, wait);
    WC_TRY(wc_publisher_ready(publisher));
    return wc_copier_drain(&publisher->copier, wait);
}

wcast_status wcast_publisher_flush(wcast_publisher *publisher, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_publisher_says(publisher, flush(publisher, &wait));
}

/* Counts up to `wanted`, and asks the kernel who lives only once enough have read. */
static size_t count_readers(const wc_segment *segment, uint64_t version, size_t wanted,
                            bool probe) {
    size_t count = 0;
    for (size_t i = 0; i < wc_roster_size(segment) && count < wanted; i++) {
        const wc_entry *entry = &segment->header->roster[i];
        count += atomic_load(&entry->role) == WC_ROLE_READER &&
                 atomic_load(&entry->words[WC_WORD_SEEN]) >= version &&
                 (!probe || wc_roster_alive(segment, atomic_load(&entry->badge)));
    }
    return count;
}

static wcast_status wait_for_readers(wcast_publisher *publisher, size_t wanted, wc_wait *wait) {
    WC_TRY(flush(publisher, wait));
    if (wanted >= WCAST_MAX_PARTICIPANTS)
        return wc_fail(WCAST_ERR_LIMIT, "%zu readers are past the limit of %d participants", wanted,
                       WCAST_MAX_PARTICIPANTS);
    wc_channel *channel = publisher->writer.channel;
    uint64_t version = wc_channel_version(channel);
    while (count_readers(&channel->segment, version, wanted, false) < wanted ||
           count_readers(&channel->segment, version, wanted, true) < wanted) {
        wcast_status status = wc_wait_on(wait, &channel->control->freed, "readers");
        if (status != WCAST_OK)
            return wc_fail(status, "%s: %zu of %zu have read version %" PRIu64, wcast_last_error(),
                           count_readers(&channel->segment, version, wanted, true), wanted,
                           version);
    }
    return WCAST_OK;
}

wcast_status wcast_publisher_wait_for_readers(wcast_publisher *publisher, size_t count,
                                              int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_publisher_says(publisher, wait_for_readers(publisher, count, &wait));
}

wcast_status wcast_publisher_tensors(wcast_publisher *publisher, const wcast_tensor **tensors,
                                     size_t *count) {
    WC_TRY(wc_publisher_says(publisher, wc_publisher_usable(publisher)));
    WC_REQUIRE(tensors && count);
    *tensors = publisher->layout.tensors;
    *count = publisher->layout.count;
    return WCAST_OK;
}

wcast_status wcast_publisher_version(wcast_publisher *publisher, uint64_t *version) {
    WC_TRY(wc_publisher_says(publisher, wc_publisher_usable(publisher)));
    WC_REQUIRE(version);
    *version = wc_channel_version(publisher->writer.channel);
    return WCAST_OK;
}

static wcast_status leave(wcast_publisher *publisher, bool finished) {
    if (wc_publisher_usable(publisher) != WCAST_OK)
        return WCAST_OK;
    if (publisher->claim)
        wcast_publisher_cancel(publisher);
    return destroy(publisher, finished);
}

wcast_status wcast_publisher_close(wcast_publisher *publisher) {
    return leave(publisher, true);
}

wcast_status wcast_publisher_abandon(wcast_publisher *publisher) {
    return leave(publisher, false);
}
