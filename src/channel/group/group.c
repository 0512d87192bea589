/* One rank's part in forming a group, and in each round. */
#include "channel/group/group.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Reads a box that another process has posted, and checks it as if it were a caller's. */
static wcast_status read_box(wc_box posted, const wcast_tensor *whole, wc_box *box) {
    wcast_tensor part = *whole;
    part.shape = posted.shape;
    WC_TRY(wc_tensor_check(&part));
    return wc_box_of(&part, posted.offset, whole, box);
}

/* Every rank sees the same table, and so comes to the same verdict. */
wcast_status wc_group_form(wc_group *group, wc_wait *wait) {
    wc_tally *tally = &group->tally;
    const wc_layout *layout = &group->writer->arena.layout;
    if (tally->tensor_count != layout->count)
        return wc_fail(WCAST_ERR_REFUSED, "the group's tally is damaged");
    if (!(group->writes = calloc(layout->count, sizeof *group->writes)))
        return wc_fail_memory();
    memcpy(wc_tally_boxes(tally, tally->rank), group->boxes, layout->count * sizeof(wc_box));
    wc_tally_reach(tally, WC_ARRIVED);
    WC_TRY(wc_tally_await(tally, WC_ARRIVED, wait));

    wc_box boxes[WCAST_MAX_GROUP_SIZE];
    for (uint32_t i = 0; i < layout->count; i++) {
        const wcast_tensor *whole = &layout->tensors[i];
        for (uint32_t rank = 0; rank < tally->size; rank++)
            WC_TRY(read_box(wc_tally_boxes(tally, rank)[i], whole, &boxes[rank]));
        WC_TRY(wc_about(wc_boxes_tile(boxes, tally->size, whole, tally->rank, &group->writes[i]),
                        "tensor", whole->name));
    }
    return WCAST_OK;
}

wcast_status wc_group_begin(wc_group *group, wcast_status before) {
    group->calls++;
    /* A round is still in flight only if the wait for it was interrupted. The tally is not this
     * thread's then, and the others learn of the failure from this rank's next call. */
    if (!wc_group_is_sharded(group) || atomic_load(&group->in_flight))
        return before;
    group->tally.round = 1 + group->calls;
    if (before != WCAST_OK)
        wc_set_message("the publish before this one failed: %s", wcast_last_error());
    return wc_group_abort(group, before);
}

wcast_status wc_group_abort(wc_group *group, wcast_status status) {
    return wc_group_is_sharded(group) ? wc_tally_abort(&group->tally, status) : status;
}

static wcast_status claim(wc_writer *writer, wc_wait *wait, wc_round *round) {
    wc_claim *made;
    WC_TRY(wc_writer_claim(writer, wait, &made));
    *round = (wc_round){.claim = made,
                        .slot = made->slot,
                        .memory = made->memory,
                        .number = made->version.number,
                        .is_full = writer->full_due,
                        .end = wc_claim_committer(made)};
    return WCAST_OK;
}

static void arrive(wc_tally *tally, const wcast_publish_options *options,
                   const uint8_t *selection) {
    uint64_t digest = (options->only != NULL) + 2 * (uint64_t)options->keep;
    for (uint64_t i = 0; options->only && i < tally->tensor_count; i++)
        digest = wc_mix(digest, 1 + selection[i]);
    wc_seat *seat = wc_tally_seat(tally, tally->rank);
    atomic_store(&seat->step, options->step);
    atomic_store(&seat->selection_digest, digest);
    wc_tally_reach(tally, WC_ARRIVED);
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

static wcast_status open_slot(wc_group *group, wc_wait *wait, wc_round *round) {
    wc_tally_header *header = group->tally.header;
    WC_TRY(wc_tally_check(&group->tally));
    WC_TRY(check_agreement(&group->tally));
    WC_TRY(claim(group->writer, wait, round));
    atomic_store(&header->slot, round->slot);
    atomic_store(&header->version, round->number);
    atomic_store(&header->is_full, round->is_full);
    wc_tally_reach(&group->tally, WC_OPENED);
    return WCAST_OK;
}

/* What rank 0 has posted may be a later round's, but then the check after the pin fails. */
static wcast_status enter_slot(wc_group *group, wc_wait *wait, wc_round *round) {
    wc_tally_header *header = group->tally.header;
    wc_arena *arena = &group->writer->arena;
    wc_arena_drop_removed(arena);
    WC_TRY(wc_tally_await(&group->tally, WC_OPENED, wait));
    *round = (wc_round){.slot = atomic_load(&header->slot),
                        .number = atomic_load(&header->version),
                        .is_full = atomic_load(&header->is_full)};
    if (round->slot >= WCAST_MAX_SLOTS)
        return wc_fail(WCAST_ERR_REFUSED, "the group's tally is damaged");
    round->memory = &arena->slots[round->slot];
    wc_channel_pin_slot(arena->channel, round->slot);
    wcast_status status = wc_tally_check(&group->tally);
    if (status == WCAST_OK)
        status = wc_arena_map_slot(arena, round->slot);
    if (status != WCAST_OK)
        wc_channel_unpin(arena->channel, round->slot);
    return status;
}

static wcast_status conclude(wc_group *group, wcast_status written) {
    wc_tally *tally = &group->tally;
    wc_wait wait = wc_wait_for(group->timeout_ns);
    if (!wc_group_leads(group))
        wc_channel_unpin(group->writer->channel, group->round.slot);
    WC_TRY(wc_tally_abort(tally, written));
    wc_tally_reach(tally, WC_WRITTEN);
    WC_TRY(wc_tally_await(tally, WC_WRITTEN, &wait));
    if (!wc_group_leads(group))
        return wc_tally_await(tally, WC_COMMITTED, &wait);
    WC_TRY(wc_tally_commit(tally));
    wc_claim_finish(group->round.claim, true);
    wc_tally_reach(tally, WC_COMMITTED);
    return WCAST_OK;
}

/* Runs once this rank has stopped writing, and sees the round to its end. */
static void end_round(wc_group *group, wcast_status written) {
    wcast_status status = conclude(group, written);
    if (status != WCAST_OK && wc_group_leads(group)) {
        /* A late rank may yet be killed, and its GPU's work outlive its pin. */
        wc_writer_suspect(group->writer, wc_bit(group->round.slot), status == WCAST_ERR_PEER_LOST);
        wc_claim_finish(group->round.claim, false);
    }
    wc_failure_keep(&group->failure, status);
    atomic_store(&group->in_flight, false);
}

/* After a failure the queue has left its message on this thread. */
static void end_when_done(void *group, bool ok) {
    end_round(group, ok ? WCAST_OK : WCAST_ERR_DEVICE);
}

wcast_status wc_group_claim(wc_group *group, const wcast_publish_options *options,
                            const uint8_t *selection, wc_wait *wait, wc_round *round) {
    if (!wc_group_is_sharded(group))
        return claim(group->writer, wait, round);
    arrive(&group->tally, options, selection);
    WC_TRY(wc_tally_await(&group->tally, WC_ARRIVED, wait));
    WC_TRY((wc_group_leads(group) ? open_slot : enter_slot)(group, wait, round));
    round->end = (wc_completion){end_when_done, group};
    group->round = *round;
    group->timeout_ns = options->timeout_ns;
    atomic_store(&group->in_flight, true);
    return WCAST_OK;
}

wcast_status wc_group_give_up(wc_group *group, const wc_round *round, wcast_status status) {
    if (wc_group_is_sharded(group))
        end_round(group, status);
    else
        wc_claim_finish(round->claim, false);
    return wc_group_outcome(group, status);
}

bool wc_group_has_failed(const wc_group *group) {
    return !atomic_load(&group->in_flight) && group->failure.status != WCAST_OK;
}

wcast_status wc_group_outcome(wc_group *group, wcast_status waited) {
    return wc_group_has_failed(group) ? wc_failure_take(&group->failure) : waited;
}

void wc_group_close(wc_group *group) {
    wc_tally_close(&group->tally);
    free(group->boxes);
    free(group->writes);
}
