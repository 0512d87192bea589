/* Making versions. The publisher's group claims a slot for the pending version, and the caller
 * fills it at once, as a stream of tensors, or in place. */
#include "channel/publisher/publisher.h"

#include "channel/protocol/early_wake.h"
#include "channel/protocol/meta.h"

#include <string.h>

/* A larger copy takes so long that the time to wake a reader hardly counts, and it has use for the
 * core on which that reader would poll. */
enum { BRIEF_BYTES = 4 << 20 };

static wcast_status check_idle(const wcast_publisher *publisher) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->filling != WC_NOT_FILLING)
        return wc_fail(WCAST_ERR_INVALID, "a slot is claimed; commit or cancel it first");
    return WCAST_OK;
}

static wcast_status await_publishes(wcast_publisher *publisher, wc_wait *wait) {
    return wc_group_outcome(&publisher->group, wc_copier_drain(&publisher->copier, wait));
}

wcast_status wc_publisher_flush(wcast_publisher *publisher, wc_wait *wait) {
    WC_TRY(check_idle(publisher));
    return await_publishes(publisher, wait);
}

/* Reports a publish that failed after its call returned. In two cases it first waits for the
 * publishes in flight. The ranks of a sharded learner end one epoch before they begin the next. And
 * if another publisher wants the writer lock, one that runs ahead of its stream would always have a
 * claim, and never let go of the lock. */
static wcast_status check_earlier(wcast_publisher *publisher) {
    if (publisher->pusher)
        WC_TRY(wc_pusher_check(publisher->pusher));
    wc_wait own = wc_wait_for(WCAST_FOREVER);
    if (wc_group_is_sharded(&publisher->group) ||
        atomic_load(&publisher->writer.channel->control->lock_wanted))
        return await_publishes(publisher, &own);
    return wc_copier_check(&publisher->copier);
}

/* Rank 0 takes the writer lock for the whole group, and moves to the current arena. On success
 * unlock_for_group must follow. */
static wcast_status lock_for_group(wcast_publisher *publisher, wc_wait *wait) {
    if (!wc_group_leads(&publisher->group))
        return WCAST_OK;
    WC_TRY(wc_writer_lock(&publisher->writer, wait));
    wcast_status status = wc_writer_follow(&publisher->writer);
    if (status != WCAST_OK)
        wc_writer_unlock(&publisher->writer);
    return status;
}

static void unlock_for_group(wcast_publisher *publisher) {
    if (wc_group_leads(&publisher->group))
        wc_writer_unlock(&publisher->writer);
}

/* Starting and finishing a pending version. */

/* The arguments of a call that starts a pending version. */
typedef struct request {
    wc_filling filling;
    const wcast_tensor *tensors; /* all of them for WC_AT_ONCE, and else none */
    size_t count;
    wcast_publish_options options;
    wc_wait wait;
} request;

static wcast_status check_filling(const wcast_publisher *publisher, const request *asked) {
    if (wc_averager_is_on(&publisher->averager) && asked->filling != WC_AT_ONCE)
        return wc_fail(WCAST_ERR_INVALID, "with an ema_decay no slot can be filled %s",
                       asked->filling == WC_IN_PLACE ? "in place" : "by a stream of tensors");
    if (wc_averager_is_on(&publisher->averager) && asked->options.only)
        return wc_fail(WCAST_ERR_INVALID,
                       "with an ema_decay every tensor changes; leave out `only`");
    if (asked->filling == WC_IN_PLACE && asked->options.only &&
        publisher->writer.needs_full_version)
        return wc_fail(WCAST_ERR_INVALID,
                       "a new owner's first version needs every tensor, not `only` some");
    return WCAST_OK;
}

/* Marks the tensors that `only` names in the publisher's selection. */
static wcast_status select_named(wcast_publisher *publisher, const request *asked) {
    const wc_layout *layout = &publisher->writer.arena.layout;
    memset(publisher->selection.at, WC_SKIP, layout->count);
    for (size_t i = 0; i < asked->options.only_count; i++) {
        const char *name = asked->options.only[i] ? asked->options.only[i] : "";
        uint32_t index = wc_layout_find(layout, "", name);
        if (index == WC_NO_TENSOR)
            return wc_fail(WCAST_ERR_MISMATCH,
                           "`only` names \"%.200s\", which is no tensor of it%s", name,
                           wc_layout_nearest(layout, "", name).text);
        if (asked->filling == WC_AT_ONCE)
            WC_TRY(wc_binding_require(&publisher->copier.binding, index));
        publisher->selection.at[layout->locations[index].root] = WC_COPY;
    }
    return WCAST_OK;
}

/* A rank cannot tell in advance whether a full version is due, so it always brings every shard. */
static wcast_status check_complete(const wcast_publisher *publisher, const request *asked) {
    const wc_binding *source = &publisher->copier.binding;
    bool may_be_partial = asked->options.only && !wc_group_is_sharded(&publisher->group);
    if ((may_be_partial && !publisher->writer.needs_full_version) ||
        wc_binding_require(source, source->first_absent) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH, "%s%s", wcast_last_error(),
                   may_be_partial ? "; a new owner's first version needs every tensor" : "");
}

/* Rank 0's part: gives the version its step and meta, and records which tensors it modifies. In a
 * partial publish, the other tensors that the slot has out of date are selected to be carried over
 * from the version before. */
static wcast_status describe_version(wcast_publisher *publisher,
                                     const wcast_publish_options *options, bool is_partial) {
    uint8_t *selection = publisher->selection.at;
    wc_arena *arena = &publisher->writer.arena;
    wc_claim *claim = publisher->epoch.claim;
    claim->version.step = options->step;
    claim->keep = options->keep;
    if (is_partial) {
        publisher->transfer.previous = claim->previous;
        wc_arena_select_changed(arena, claim->stale.number, WC_CARRY, publisher->stale.at);
        for (uint32_t i = 0; i < arena->layout.count; i++)
            selection[i] = selection[i] == WC_COPY ? WC_COPY : publisher->stale.at[i];
    }
    wc_arena_note_modified(arena, claim->version.number, is_partial ? selection : NULL);
    return wc_meta_write(arena, claim->slot, options->meta);
}

/* Selects what this rank writes, or gives NULL for everything. It leaves out the replicas that a
 * lower rank writes. */
static const uint8_t *select_share(wcast_publisher *publisher, bool is_partial) {
    const bool *writes = publisher->group.writes;
    uint8_t *selection = publisher->selection.at;
    for (uint32_t i = 0; writes && i < publisher->layout.count; i++)
        selection[i] = !writes[i] ? WC_SKIP : is_partial ? selection[i] : WC_COPY;
    return writes || is_partial ? selection : NULL;
}

static wcast_status prepare_transfer(wcast_publisher *publisher, const request *asked) {
    const wc_epoch *epoch = &publisher->epoch;
    bool is_partial = asked->options.only && !epoch->is_full;
    bool uses_stream = publisher->copier.binding.gpu != WCAST_HOST || asked->filling == WC_IN_PLACE;
    publisher->filling = asked->filling;
    publisher->transfer =
        (wc_transfer){.memory = epoch->memory,
                      .averager = wc_averager_for(&publisher->averager, epoch->is_full),
                      .stream = uses_stream ? asked->options.stream : WC_OWN_STREAM,
                      .streams = asked->options.streams};
    if (epoch->claim)
        WC_TRY(describe_version(publisher, &asked->options, is_partial));
    publisher->transfer.selection = select_share(publisher, is_partial);
    return WCAST_OK;
}

/* Whatever the caller can have got wrong is checked before a slot is touched. */
static wcast_status claim_with_lock(wcast_publisher *publisher, request *asked) {
    const wcast_publish_options *options = &asked->options;
    wc_binding *source = &publisher->copier.binding;
    wc_arena *arena = &publisher->writer.arena;
    WC_TRY(check_filling(publisher, asked));
    WC_TRY(wc_meta_check(options->meta));
    WC_TRY(wc_bind(source, asked->tensors, asked->count));
    if (options->only)
        WC_TRY(select_named(publisher, asked));
    if (asked->filling == WC_AT_ONCE)
        WC_TRY(check_complete(publisher, asked));
    WC_TRY(wc_arena_map_near(arena, source->gpu));
    WC_TRY(wc_writer_join_learner(&publisher->writer));
    return wc_group_claim(&publisher->group, options, publisher->selection.at, &asked->wait,
                          &publisher->epoch);
}

static wcast_status try_claim(wcast_publisher *publisher, request *asked,
                              const wcast_publish_options *given) {
    asked->options = (wcast_publish_options)WCAST_PUBLISH_OPTIONS_INIT;
    WC_TRY(wc_read_options(&asked->options, given));
    asked->wait = wc_wait_for(asked->options.timeout_ns);
    WC_TRY(lock_for_group(publisher, &asked->wait));
    wcast_status status = claim_with_lock(publisher, asked);
    if (status != WCAST_OK)
        unlock_for_group(publisher);
    return status;
}

/* Ends the pending version. If `status` is WCAST_OK, the completion that ends the epoch has run or
 * is queued. Otherwise nothing is queued, and there will be no version. */
static wcast_status finish_version(wcast_publisher *publisher, wcast_status status,
                                   uint64_t *version) {
    const wc_epoch *epoch = &publisher->epoch;
    if (status != WCAST_OK)
        status = wc_group_give_up(&publisher->group, epoch, status);
    else if (epoch->claim)
        wc_writer_advance(&publisher->writer, epoch->claim);
    publisher->filling = WC_NOT_FILLING;
    unlock_for_group(publisher);
    WC_TRY(status);
    if (wc_group_has_failed(&publisher->group)) {
        wc_wait wait = wc_wait_firmly();
        return await_publishes(publisher, &wait);
    }
    publisher->last = epoch->number;
    if (version)
        *version = epoch->number;
    return WCAST_OK;
}

/* On success finish_version must follow. */
static wcast_status start_version(wcast_publisher *publisher, request asked,
                                  const wcast_publish_options *given) {
    WC_TRY(check_idle(publisher));
    if (asked.filling == WC_IN_PLACE && wc_group_is_sharded(&publisher->group))
        return wc_fail(WCAST_ERR_INVALID, "a sharded publisher cannot fill a slot in place");
    WC_TRY(wc_group_begin(&publisher->group, check_earlier(publisher)));
    WC_TRY(wc_group_abort(&publisher->group, try_claim(publisher, &asked, given)));
    wcast_status status = prepare_transfer(publisher, &asked);
    return status == WCAST_OK ? status : finish_version(publisher, status, NULL);
}

/* All tensors at once. */

/* Whether this thread will copy the version alone, and so commit it soon. */
static bool is_brief(const wcast_publisher *publisher) {
    return !wc_group_is_sharded(&publisher->group) && publisher->copier.binding.gpu == WCAST_HOST &&
           publisher->layout.size_bytes < BRIEF_BYTES;
}

static wcast_status flatten(wcast_publisher *publisher) {
    WC_RANGE("flatten", publisher->name, publisher->epoch.number);
    if (is_brief(publisher))
        wc_wake_early(publisher->writer.channel->control, publisher->epoch.number);
    publisher->transfer.completion = publisher->epoch.end;
    return wc_copier_run(&publisher->copier, &publisher->transfer);
}

static wcast_status publish(wcast_publisher *publisher, const wcast_tensor *tensors, size_t count,
                            const wcast_publish_options *options, uint64_t *version) {
    WC_TRY(wc_publisher_usable(publisher));
    uint64_t visible = wc_channel_version(publisher->writer.channel);
    WC_RANGE("publish", publisher->name,
             1 + (visible > publisher->last ? visible : publisher->last));
    request asked = {.filling = WC_AT_ONCE, .tensors = tensors, .count = count};
    WC_TRY(start_version(publisher, asked, options));
    return finish_version(publisher, flatten(publisher), version);
}

wcast_status wcast_publisher_publish(wcast_publisher *publisher, const wcast_tensor *tensors,
                                     size_t count, const wcast_publish_options *options,
                                     uint64_t *version) {
    return wc_publisher_report(publisher, publish(publisher, tensors, count, options, version));
}

/* A stream of tensors. */

/* What is carried over goes first, so that each write has only its own tensors to copy. */
static wcast_status start_stream(wcast_publisher *publisher) {
    const wc_layout *layout = &publisher->writer.arena.layout;
    wc_transfer *transfer = &publisher->transfer;
    WC_TRY(wc_stream_state_reset(&publisher->stream_state, layout));
    if (!transfer->previous) {
        transfer->whole_bytes = layout->size_bytes;
        return WCAST_OK;
    }
    WC_TRY(wc_copier_run_to_end(&publisher->copier, transfer));
    transfer->previous = NULL;
    for (uint32_t i = 0; i < layout->count; i++)
        if (publisher->selection.at[i] == WC_CARRY)
            publisher->selection.at[i] = WC_SKIP;
    return WCAST_OK;
}

static wcast_status begin(wcast_publisher *publisher, const wcast_publish_options *options) {
    WC_TRY(start_version(publisher, (request){.filling = WC_STREAMED}, options));
    wcast_status status = start_stream(publisher);
    return status == WCAST_OK ? status : finish_version(publisher, status, NULL);
}

wcast_status wcast_publisher_begin(wcast_publisher *publisher,
                                   const wcast_publish_options *options) {
    return wc_publisher_report(publisher, begin(publisher, options));
}

static wcast_status write_some(wcast_publisher *publisher, const wcast_tensor *tensors,
                               const wcast_shard *shards, size_t count, void *stream) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->filling != WC_STREAMED)
        return wc_fail(WCAST_ERR_INVALID, "no streamed publish has begun");
    WC_RANGE("flatten", publisher->name, publisher->epoch.number);
    publisher->transfer.stream = stream;
    publisher->transfer.streams.count = 0;
    return wc_stream_state_write(&publisher->stream_state, &publisher->copier, &publisher->transfer,
                                 tensors, shards, count);
}

wcast_status wcast_publisher_write(wcast_publisher *publisher, const wcast_tensor *tensors,
                                   const wcast_shard *shards, size_t count, void *stream) {
    return wc_publisher_report(publisher, write_some(publisher, tensors, shards, count, stream));
}

static wcast_status end_stream(wcast_publisher *publisher) {
    WC_TRY(wc_stream_state_check(&publisher->stream_state, &publisher->writer.arena.layout,
                                 publisher->transfer.selection));
    return wc_copier_after(&publisher->copier, WCAST_HOST, NULL, publisher->epoch.end);
}

/* In place. */

static wcast_status start_in_place(wcast_publisher *publisher) {
    const wc_arena *arena = &publisher->writer.arena;
    WC_TRY(wc_reserve(publisher->claimed, arena->layout.count));
    wc_layout_describe(&arena->layout, "", publisher->epoch.memory->base, arena->device,
                       publisher->claimed.at);
    return publisher->transfer.previous ? wc_copier_run(&publisher->copier, &publisher->transfer)
                                        : WCAST_OK;
}

static wcast_status claim(wcast_publisher *publisher, const wcast_publish_options *options,
                          const wcast_tensor **tensors, size_t *count) {
    WC_REQUIRE(tensors && count);
    *count = 0;
    WC_TRY(start_version(publisher, (request){.filling = WC_IN_PLACE}, options));
    wcast_status status = start_in_place(publisher);
    if (status != WCAST_OK)
        return finish_version(publisher, status, NULL);
    *tensors = publisher->claimed.at;
    *count = publisher->layout.count;
    return WCAST_OK;
}

wcast_status wcast_publisher_claim(wcast_publisher *publisher, const wcast_publish_options *options,
                                   const wcast_tensor **tensors, size_t *count) {
    return wc_publisher_report(publisher, claim(publisher, options, tensors, count));
}

static void give_back(void *claim, bool ok) {
    (void)ok;
    wc_claim_finish(claim, false);
}

/* Even a cancelled slot is kept until the caller's stream has stopped writing it. */
static wcast_status end_in_place(wcast_publisher *publisher, bool commit, uint64_t *version) {
    const wc_epoch *epoch = &publisher->epoch;
    wcast_status status =
        wc_copier_after(&publisher->copier, epoch->memory->device, publisher->transfer.stream,
                        commit ? epoch->end : (wc_completion){give_back, epoch->claim});
    if (status == WCAST_ERR_INVALID || status == WCAST_ERR_INTERRUPTED)
        return status; /* nothing has waited for that stream */
    if (status == WCAST_OK && !commit)
        publisher->epoch.claim = NULL; /* so that the next version does not build on it */
    return finish_version(publisher, status, version);
}

/* Committing and cancelling a version that was begun or claimed by an earlier call. */

static wcast_status commit(wcast_publisher *publisher, uint64_t *version) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->filling == WC_NOT_FILLING)
        return wc_fail(WCAST_ERR_INVALID, "no slot is claimed");
    return publisher->filling == WC_IN_PLACE
               ? end_in_place(publisher, true, version)
               : finish_version(publisher, end_stream(publisher), version);
}

wcast_status wcast_publisher_commit(wcast_publisher *publisher, uint64_t *version) {
    return wc_publisher_report(publisher, commit(publisher, version));
}

/* The other ranks, if there are any, fail with `reason`. */
static wcast_status cancel(wcast_publisher *publisher, const char *reason) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->filling == WC_NOT_FILLING)
        return wc_fail(WCAST_ERR_INVALID, "no slot is claimed");
    if (publisher->filling == WC_IN_PLACE)
        return end_in_place(publisher, false, NULL);
    finish_version(publisher, wc_fail(WCAST_ERR_INVALID, "%s", reason), NULL);
    return WCAST_OK;
}

wcast_status wcast_publisher_cancel(wcast_publisher *publisher) {
    return wc_publisher_report(publisher, cancel(publisher, "it cancelled"));
}

static wcast_status withdraw(wcast_publisher *publisher, const char *reason) {
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->filling == WC_STREAMED)
        return cancel(publisher, reason);
    if (!wc_group_is_sharded(&publisher->group))
        return wc_fail(WCAST_ERR_INVALID, "only a sharded publisher can withdraw");
    WC_TRY(wc_group_begin(&publisher->group, check_earlier(publisher)));
    wc_group_abort(&publisher->group, wc_fail(WCAST_ERR_INVALID, "%s", reason));
    return WCAST_OK;
}

wcast_status wcast_publisher_withdraw(wcast_publisher *publisher, const char *reason) {
    return wc_publisher_report(publisher, withdraw(publisher, reason ? reason : "it withdrew"));
}

/* Letting a kept version go, which also takes the writer lock. */

static wcast_status release(wcast_publisher *publisher, uint64_t version, wc_wait *wait) {
    WC_TRY(check_idle(publisher));
    if (version > wc_channel_version(publisher->writer.channel))
        WC_TRY(await_publishes(publisher, wait));
    WC_TRY(check_earlier(publisher));
    WC_TRY(lock_for_group(publisher, wait));
    wcast_status status = wc_group_leads(&publisher->group)
                              ? wc_writer_release(&publisher->writer, version)
                              : WCAST_OK;
    unlock_for_group(publisher);
    return status;
}

wcast_status wcast_publisher_release(wcast_publisher *publisher, uint64_t version,
                                     int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_publisher_report(publisher, release(publisher, version, &wait));
}
