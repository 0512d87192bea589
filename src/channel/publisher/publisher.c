/* A publisher's life: opening, following a take-over, waiting and closing. */
#include "channel/publisher/publisher.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The learner has not finished while an attached publisher goes on. The ranks of a sharded one
 * cannot publish without their owner. */
static wcast_status finish_pushing(wcast_publisher *publisher, bool finished, bool is_sharded) {
    const wc_channel *channel = publisher->writer.channel;
    wcast_learner_state learner = finished ? WCAST_LEARNER_FINISHED : WCAST_LEARNER_LOST;
    if (finished && !is_sharded && wc_roster_any(&channel->segment, WC_PARTICIPANT_PUBLISHER)) {
        wc_set_message(
            "its owner closes before an attached publisher, so other hosts will not hear "
            "of the finish; close the owner last, or use weightcast push");
        wc_warn_about("channel", publisher->name);
        learner = WCAST_LEARNER_UNREACHABLE;
    }
    return wc_pusher_finish(publisher->pusher, learner);
}

static wcast_status destroy(wcast_publisher *publisher, bool finished) {
    bool is_sharded = wc_group_is_sharded(&publisher->group);
    wc_failure failure = {0};
    wcast_status status = wc_group_outcome(&publisher->group, wc_copier_close(&publisher->copier));
    wc_failure_keep(&failure, wc_publisher_report(publisher, status));
    wc_group_close(&publisher->group);
    wc_stream_state_free(&publisher->stream_state);
    wc_averager_close(&publisher->averager);
    finished &= failure.status == WCAST_OK;
    if (publisher->pusher) /* before the host mirror goes, since it may read that */
        wc_failure_keep(&failure, wc_publisher_report(
                                      publisher, finish_pushing(publisher, finished, is_sharded)));
    wc_segment_close(&publisher->hosts);
    wc_mirror_thread_stop(&publisher->mirror_thread);
    status = wc_writer_close(&publisher->writer, finished);
    wc_failure_keep(&failure, wc_publisher_report(publisher, status));
    wc_layout_free(&publisher->layout);
    free(publisher->selection.at);
    free(publisher->stale.at);
    free(publisher->claimed.at);
    free(publisher);
    return wc_failure_take(&failure);
}

static wcast_status adopt_layout(wcast_publisher *publisher, const wc_layout *layout) {
    if (!publisher->layout.table)
        return wc_layout_decode(&publisher->layout, layout->table, layout->table_size_bytes);
    if (wc_layout_match(&publisher->layout, layout) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH, "a new owner has other tensors (%s); attach again",
                   wcast_last_error());
}

static wcast_status use_arena(wcast_publisher *publisher) {
    const wc_layout *layout = &publisher->writer.arena.layout;
    publisher->copier = wc_copier_for(layout, "", WC_INTO_SLOT);
    WC_TRY(wc_reserve(publisher->selection, layout->count));
    return wc_reserve(publisher->stale, layout->count);
}

static wcast_status enter_arena(void *context) {
    wcast_publisher *publisher = context;
    const wc_arena *arena = &publisher->writer.arena;
    if (arena->info.purpose.tag != 0)
        return wc_fail(WCAST_ERR_INVALID, "%s", arena->info.purpose.refusal);
    WC_TRY(adopt_layout(publisher, &arena->layout));
    return use_arena(publisher);
}

static wcast_status leave_arena(void *publisher) {
    return wc_copier_close(&((wcast_publisher *)publisher)->copier);
}

/* Ends a create or attach whose outcome is `status`. */
static wcast_status finish_opening(wcast_publisher *publisher, const wc_path *path,
                                   wcast_status status, wcast_publisher **out) {
    snprintf(publisher->name, sizeof publisher->name, "%s", wc_path_name(path));
    publisher->group.writer = &publisher->writer;
    if (status == WCAST_OK)
        *out = publisher;
    else
        destroy(publisher, false);
    return status;
}

/* With WCAST_DEVICE_AUTO the slots go on the tensors' GPU, unless the first ones would take over
 * half of its free memory. */
static wcast_status place_slots(const wcast_tensor *tensors, size_t count,
                                wc_arena_config *config) {
    bool is_chosen = config->memory != WCAST_DEVICE_AUTO;
    WC_TRY(wc_memory_choose(tensors, count, &config->memory));
    if (is_chosen || config->memory == WCAST_HOST)
        return WCAST_OK;
    uint64_t free_bytes,
        slots = config->slot_count == 1 || (config->slot_count == WC_GROWING && config->no_spare)
                    ? 1
                    : WC_SLOTS_AT_REST;
    WC_TRY(wc_gpu_free_bytes(config->memory, &free_bytes));
    config->gpu_was_full = slots * config->layout->size_bytes > free_bytes / 2;
    if (config->gpu_was_full)
        config->memory = WCAST_HOST;
    return WCAST_OK;
}

static wcast_status create_channel(wcast_publisher *publisher, const wc_path *path,
                                   const wcast_tensor *tensors, size_t count,
                                   wcast_publisher_options options) {
    if (count == 0)
        return wc_fail(WCAST_ERR_INVALID, "there are no tensors to publish");
    if (options.resume && options.ema_decay != 0)
        return wc_fail(WCAST_ERR_INVALID,
                       "a moving average ends with its owner, and cannot resume");
    wc_writer_config config = {.arena = {.layout = &publisher->layout,
                                         .memory = options.memory,
                                         .slot_count = options.slots,
                                         .no_spare = options.no_spare},
                               .resumes = options.resume};
    if (options.ema_decay != 0)
        config.arena.purpose =
            (wc_purpose){1, "it has an ema_decay, so only its owner can publish to it"};
    wc_wait wait = wc_wait_for(options.timeout_ns);
    WC_TRY(wc_layout_create_by_rules(&publisher->layout, tensors, count, options.dtype,
                                     options.dtype_rules, options.dtype_rule_count));
    WC_TRY(place_slots(tensors, count, &config.arena));
    WC_TRY(wc_averager_open(&publisher->averager, &publisher->layout, options.ema_decay));
    WC_TRY(wc_gpu_prepare(tensors, count, config.arena.memory));
    if (options.remote)
        WC_TRY(
            wc_pusher_open(path, options.remote, options.remote_options, true, &publisher->pusher));
    WC_TRY(wc_writer_create(&publisher->writer, path, &config, &wait));
    WC_TRY(wc_mirror_thread_start(&publisher->writer, &publisher->mirror_thread));
    WC_TRY(use_arena(publisher));
    return publisher->pusher ? wc_pusher_start(publisher->pusher) : WCAST_OK;
}

wcast_status wc_publisher_create(const wc_path *path, const wcast_tensor *tensors, size_t count,
                                 const wcast_publisher_options *given, wcast_publisher **out) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    wcast_publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return wc_fail_memory();
    return finish_opening(publisher, path, create_channel(publisher, path, tensors, count, options),
                          out);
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

static wcast_status join(const wc_path *path, bool observes, wc_wait *wait, wcast_publisher **out) {
    wcast_publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return wc_fail_memory();
    wc_client_hooks hooks = {enter_arena, leave_arena, publisher};
    wcast_status status =
        (observes ? wc_writer_observe : wc_writer_attach)(&publisher->writer, path, hooks, wait);
    return finish_opening(publisher, path, status, out);
}

wcast_status wc_publisher_attach(const wc_path *path, wc_wait *wait, wcast_publisher **out) {
    return join(path, false, wait, out);
}

wcast_status wc_publisher_reopen(wcast_publisher *publisher) {
    if (!wc_arena_is_current(&publisher->writer.arena))
        wc_layout_free(&publisher->layout);
    return wc_writer_follow(&publisher->writer);
}

static wcast_status join_named(const char *name, bool observes, int64_t timeout_ns,
                               wcast_publisher **out) {
    wc_path path;
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status = prepare_opening(name, &path, out);
    if (status == WCAST_OK)
        status = join(&path, observes, &wait, out);
    return wc_about(status, "channel", name);
}

wcast_status wcast_publisher_attach(const char *name, int64_t timeout_ns, wcast_publisher **out) {
    return join_named(name, false, timeout_ns, out);
}

wcast_status wcast_publisher_observe(const char *name, int64_t timeout_ns, wcast_publisher **out) {
    return join_named(name, true, timeout_ns, out);
}

wcast_status wcast_publisher_flush(wcast_publisher *publisher, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_publisher_report(publisher, wc_publisher_flush(publisher, &wait));
}

/* It asks who lives only once enough readers seem to be there. */
static bool are_here(const wc_channel *channel, const wc_role *role, uint64_t version,
                     size_t count) {
    return wc_channel_count_readers(channel, role, version, count, false) >= count &&
           wc_channel_count_readers(channel, role, version, count, true) >= count;
}

static wcast_status wait_for_readers(wcast_publisher *publisher, const char *role, size_t count,
                                     wc_wait *wait) {
    wc_role wanted;
    WC_TRY(wc_role_of(role, &wanted));
    WC_TRY(wc_publisher_flush(publisher, wait));
    wc_channel *channel = publisher->writer.channel;
    if (count >= WCAST_MAX_PARTICIPANTS && !atomic_load(&channel->control->was_pushed))
        return wc_fail(WCAST_ERR_LIMIT, "%zu readers are past the limit of %d participants", count,
                       WCAST_MAX_PARTICIPANTS);
    for (uint64_t version = wc_learner_newest(channel);;) {
        if (are_here(channel, &wanted, version, count))
            return WCAST_OK;
        size_t elsewhere = wc_hosts_count_readers(&publisher->hosts, channel, &wanted, version);
        if (elsewhere >= count ||
            (elsewhere && are_here(channel, &wanted, version, count - elsewhere)))
            return WCAST_OK;
        if (publisher->pusher)
            WC_TRY(wc_pusher_check(publisher->pusher));
        wcast_status status = wc_wait_on(wait, &channel->control->freed, "readers");
        if (status != WCAST_OK)
            return wc_fail(
                status, "%s: %zu of %zu have read version %" PRIu64 " in the role \"%s\"",
                wcast_last_error(),
                elsewhere + wc_channel_count_readers(channel, &wanted, version, count, true), count,
                version, wanted.text);
    }
}

wcast_status wcast_publisher_wait_for_role(wcast_publisher *publisher, const char *role,
                                           size_t count, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_publisher_report(publisher, wait_for_readers(publisher, role, count, &wait));
}

wcast_status wcast_publisher_wait_for_readers(wcast_publisher *publisher, size_t count,
                                              int64_t timeout_ns) {
    return wcast_publisher_wait_for_role(publisher, NULL, count, timeout_ns);
}

static wcast_status list_kept(wcast_publisher *publisher, wcast_kept *kept) {
    WC_TRY(wc_publisher_usable(publisher));
    WC_REQUIRE(kept);
    if (publisher->filling == WC_NOT_FILLING && !wc_group_is_sharded(&publisher->group))
        WC_TRY(wc_writer_follow(&publisher->writer)); /* else it must stay in its arena */
    kept->count = wc_arena_kept(&publisher->writer.arena, kept->versions);
    return WCAST_OK;
}

wcast_status wcast_publisher_kept(wcast_publisher *publisher, wcast_kept *kept) {
    return wc_publisher_report(publisher, list_kept(publisher, kept));
}

wcast_status wcast_publisher_tensors(wcast_publisher *publisher, const wcast_tensor **tensors,
                                     size_t *count) {
    WC_TRY(wc_publisher_report(publisher, wc_publisher_usable(publisher)));
    WC_REQUIRE(tensors && count);
    *tensors = publisher->layout.tensors;
    *count = publisher->layout.count;
    return WCAST_OK;
}

wcast_status wcast_publisher_version(wcast_publisher *publisher, uint64_t *version) {
    WC_TRY(wc_publisher_report(publisher, wc_publisher_usable(publisher)));
    WC_REQUIRE(version);
    *version = wc_channel_version(publisher->writer.channel);
    return WCAST_OK;
}

uint64_t wcast_publisher_run(const wcast_publisher *publisher) {
    bool is_usable = wc_publisher_usable(publisher) == WCAST_OK;
    return is_usable ? atomic_load(&publisher->writer.channel->control->id) : 0;
}

static wcast_status close_publisher(wcast_publisher *publisher, bool finished) {
    if (wc_publisher_usable(publisher) != WCAST_OK)
        return WCAST_OK;
    if (publisher->filling != WC_NOT_FILLING)
        wcast_publisher_cancel(publisher);
    return destroy(publisher, finished);
}

wcast_status wcast_publisher_close(wcast_publisher *publisher) {
    return close_publisher(publisher, true);
}

wcast_status wcast_publisher_abandon(wcast_publisher *publisher) {
    return close_publisher(publisher, false);
}
