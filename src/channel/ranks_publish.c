/* One rank's part in one version. */
#include "channel/ranks.h"

#include <inttypes.h>
#include <string.h>

wcast_status wc_ranks_settle(wcast_publisher *publisher, wc_wait *wait) {
    wc_ranks *ranks = publisher->ranks;
    wcast_status status = wc_copier_drain(&publisher->copier, wait);
    if (atomic_load(&ranks->in_flight))
        return status;
    wc_failure_keep(&ranks->failure, status);
    return wc_failure_take(&ranks->failure);
}

/* Counts this call, whatever becomes of it, once the tally is this thread's again. */
static wcast_status begin_round(wcast_publisher *publisher) {
    wc_ranks *ranks = publisher->ranks;
    wc_wait own = wc_wait_for(WCAST_FOREVER);
    wcast_status status = wc_ranks_settle(publisher, &own);
    ranks->calls++;
    if (atomic_load(&ranks->in_flight))
        return status; /* interrupted; the others learn of it from this rank's next call */
    ranks->tally.round = 1 + ranks->calls;
    if (status != WCAST_OK)
        wc_set_message("the publish before this one failed: %s", wcast_last_error());
    return wc_tally_abort(&ranks->tally, status);
}

static wcast_status arrive(wcast_publisher *publisher, const wcast_tensor *tensors, size_t count,
                           const wcast_publish_options *options) {
    wc_tally *tally = &publisher->ranks->tally;
    wc_binding *source = &publisher->copier.binding;
    uint8_t *selection;
    WC_TRY(wc_bind(source, tensors, count));
    WC_TRY(wc_binding_require(source, source->first_absent));
    WC_TRY(wc_publisher_select(publisher, options, source, &selection));
    uint64_t digest = (options->only != NULL) + 2 * (uint64_t)options->keep;
    for (uint32_t i = 0; options->only && i < publisher->layout.count; i++)
        digest = wc_mix(digest, 1 + publisher->selection.at[i]);
    wc_seat *seat = wc_tally_seat(tally, tally->rank);
    atomic_store(&seat->step, options->step);
    atomic_store(&seat->selection_digest, digest);
    wc_tally_reach(tally, WC_ARRIVED);
    return WCAST_OK;
}

static wcast_status check_agreement(const wc_tally *tally) {
    const wc_seat *own = wc_tally_seat(tally, 0);
    for (uint32_t rank = 1; rank < tally->size; rank++) {
        const wc_seat *seat = wc_tally_seat(tally, rank);
        if (atomic_load(&seat->step) != atomic_load(&own->step))
            return wc_fail(WCAST_ERR_MISMATCH,
                           "rank 0 publishes step %" PRId64 " and rank %u step %" PRId64,
                           atomic_load(&own->step), rank, atomic_load(&seat->step));
        if (atomic_load(&seat->selection_digest) != atomic_load(&own->selection_digest))
            return wc_fail(WCAST_ERR_MISMATCH, "ranks 0 and %u differ in `only` or `keep`", rank);
    }
    return WCAST_OK;
}

static wcast_status claim_in_turn(wcast_publisher *publisher, const wcast_publish_options *options,
                                  wc_wait *wait, wc_transfer *transfer) {
    uint8_t *selection;
    WC_TRY(wc_publisher_select(publisher, options, NULL, &selection));
    return wc_publisher_claim(publisher, options, wait, selection, &publisher->ranks->claim,
                              transfer);
}

/* Rank 0 also carries over the tensors that `only` leaves out, whole. */
static wcast_status open_slot(wcast_publisher *publisher, const wcast_publish_options *options,
                              wc_wait *wait, wc_transfer *transfer, uint64_t *version) {
    wc_ranks *ranks = publisher->ranks;
    wc_tally_header *header = ranks->tally.header;
    WC_TRY(wc_tally_check(&ranks->tally));
    WC_TRY(check_agreement(&ranks->tally));
    WC_TRY(wc_publisher_begin(publisher, wait));
    wcast_status status = claim_in_turn(publisher, options, wait, transfer);
    wc_writer_end(&publisher->writer); /* the claim keeps the turn */
    WC_TRY(status);
    ranks->slot = ranks->claim->slot;
    *version = ranks->claim->version.number;
    atomic_store(&header->slot, ranks->slot);
    atomic_store(&header->version, *version);
    atomic_store(&header->writes_all, !transfer->selection);
    wc_tally_reach(&ranks->tally, WC_OPENED);
    return WCAST_OK;
}

/* What rank 0 has posted may be a later round's, but then the check after the pin fails. */
static wcast_status enter_slot(wcast_publisher *publisher, wc_wait *wait, wc_transfer *transfer,
                               uint64_t *version) {
    wc_ranks *ranks = publisher->ranks;
    wc_tally_header *header = ranks->tally.header;
    wc_arena *arena = &publisher->writer.arena;
    wc_arena_drop_removed(arena);
    WC_TRY(wc_tally_await(&ranks->tally, WC_OPENED, wait));
    ranks->slot = atomic_load(&header->slot);
    if (ranks->slot >= WCAST_MAX_SLOTS)
        return wc_fail(WCAST_ERR_REFUSED, "the group's tally is damaged");
    *version = atomic_load(&header->version);
    transfer->memory = &arena->slots[ranks->slot];
    wc_channel_pin_slot(publisher->writer.channel, ranks->slot);
    wcast_status status = wc_tally_check(&ranks->tally);
    if (status == WCAST_OK)
        status = wc_arena_map_slot(arena, ranks->slot);
    if (status != WCAST_OK)
        wc_channel_unpin(publisher->writer.channel, ranks->slot);
    return status;
}

/* Leaves out what a lower rank writes. */
static const uint8_t *select_own(wcast_publisher *publisher) {
    const wc_ranks *ranks = publisher->ranks;
    uint8_t *selection = publisher->selection.at;
    if (atomic_load(&ranks->tally.header->writes_all))
        memset(selection, WC_COPY, publisher->layout.count);
    for (uint32_t i = 0; i < publisher->layout.count; i++)
        if (!ranks->writes[i])
            selection[i] = WC_SKIP;
    return selection;
}

static wcast_status conclude(wcast_publisher *publisher, wcast_status written) {
    wc_ranks *ranks = publisher->ranks;
    wc_tally *tally = &ranks->tally;
    wc_wait wait = wc_wait_for(ranks->timeout_ns);
    if (tally->rank != 0)
        wc_channel_unpin(publisher->writer.channel, ranks->slot);
    WC_TRY(wc_tally_abort(tally, written));
    wc_tally_reach(tally, WC_WRITTEN);
    WC_TRY(wc_tally_await(tally, WC_WRITTEN, &wait));
    return tally->rank == 0 ? wc_tally_commit(tally, ranks->claim)
                            : wc_tally_await(tally, WC_COMMITTED, &wait);
}

/* Runs once this rank has stopped writing, and sees the round to its end. */
static void end_round(wcast_publisher *publisher, wcast_status written) {
    wc_ranks *ranks = publisher->ranks;
    wcast_status status = conclude(publisher, written);
    if (status != WCAST_OK && ranks->tally.rank == 0) {
        /* A late rank may yet be killed, and its GPU's work outlive its pin. */
        atomic_fetch_or(&publisher->writer.channel->control->suspect, wc_bit(ranks->slot));
        wc_claim_finish(ranks->claim, false);
    }
    wc_failure_keep(&ranks->failure, status);
    atomic_store(&ranks->in_flight, false);
}

/* After a failure the queue has left its message on this thread. */
static void end_when_done(void *publisher, bool ok) {
    end_round(publisher, ok ? WCAST_OK : WCAST_ERR_DEVICE);
}

static wcast_status write_shards(wcast_publisher *publisher, const wcast_publish_options *options,
                                 wc_transfer *transfer) {
    wc_ranks *ranks = publisher->ranks;
    wc_copier *copier = &publisher->copier;
    transfer->selection = select_own(publisher);
    transfer->stream = copier->binding.gpu == WCAST_HOST ? WC_OWN_STREAM : options->stream;
    transfer->completion = (wc_completion){end_when_done, publisher};
    ranks->timeout_ns = options->timeout_ns;
    atomic_store(&ranks->in_flight, true);
    wcast_status status = wc_staging_needed(copier, transfer->memory)
                              ? wc_staging_run(&ranks->staging, copier, transfer)
                              : wc_copier_run(copier, transfer);
    if (status != WCAST_OK)
        end_round(publisher, status);
    if (atomic_load(&ranks->in_flight) || ranks->failure.status == WCAST_OK)
        return WCAST_OK;
    wc_wait wait = wc_wait_firmly();
    return wc_ranks_settle(publisher, &wait);
}

static wcast_status reach_slot(wcast_publisher *publisher, const wcast_tensor *tensors,
                               size_t count, const wcast_publish_options *options,
                               wc_transfer *transfer, uint64_t *version) {
    wc_tally *tally = &publisher->ranks->tally;
    wc_wait wait = wc_wait_for(options->timeout_ns);
    WC_TRY(arrive(publisher, tensors, count, options));
    WC_TRY(wc_tally_await(tally, WC_ARRIVED, &wait));
    return tally->rank == 0 ? open_slot(publisher, options, &wait, transfer, version)
                            : enter_slot(publisher, &wait, transfer, version);
}

wcast_status wc_ranks_publish(wcast_publisher *publisher, const wcast_tensor *tensors, size_t count,
                              const wcast_publish_options *given, uint64_t *version) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    wc_tally *tally = &publisher->ranks->tally;
    wc_transfer transfer = {0};
    uint64_t number = 0;
    WC_TRY(wc_publisher_usable(publisher));
    WC_RANGE("publish", publisher->name, wc_channel_version(publisher->writer.channel) + 1);
    WC_TRY(begin_round(publisher));
    WC_TRY(wc_tally_abort(tally, wc_read_options(&options, given)));
    WC_TRY(
        wc_tally_abort(tally, reach_slot(publisher, tensors, count, &options, &transfer, &number)));
    WC_TRY(write_shards(publisher, &options, &transfer));
    if (version)
        *version = number;
    return WCAST_OK;
}

static wcast_status withdraw(wcast_publisher *publisher, const char *reason) {
    WC_TRY(wc_publisher_usable(publisher));
    if (!publisher->ranks)
        return wc_fail(WCAST_ERR_INVALID, "only a sharded publisher can withdraw");
    WC_TRY(begin_round(publisher));
    wc_tally_abort(&publisher->ranks->tally,
                   wc_fail(WCAST_ERR_INVALID, "%s", reason ? reason : "it withdrew"));
    return WCAST_OK;
}

wcast_status wcast_publisher_withdraw(wcast_publisher *publisher, const char *reason) {
    return wc_publisher_report(publisher, withdraw(publisher, reason));
}
