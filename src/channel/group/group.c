/* One rank's part in forming a group, and in each epoch. */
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
    wc_commit_state *state = &group->state;
    const wc_layout *layout = &group->writer->arena.layout;
    if (state->tensor_count != layout->count)
        return wc_fail(WCAST_ERR_REFUSED, "the group's commit state is damaged");
    if (!(group->writes = calloc(layout->count, sizeof *group->writes)))
        return wc_fail_memory();
    memcpy(wc_commit_boxes(state, state->rank), group->boxes, layout->count * sizeof(wc_box));
    wc_commit_reach(state, WC_ARRIVED);
    WC_TRY(wc_commit_await(state, WC_ARRIVED, wait));

    wc_box boxes[WCAST_MAX_GROUP_SIZE];
    for (uint32_t i = 0; i < layout->count; i++) {
        const wcast_tensor *whole = &layout->tensors[i];
        for (uint32_t rank = 0; rank < state->size; rank++)
            WC_TRY(read_box(wc_commit_boxes(state, rank)[i], whole, &boxes[rank]));
        WC_TRY(wc_about(wc_boxes_tile(boxes, state->size, whole, state->rank, &group->writes[i]),
                        "tensor", whole->name));
    }
    return WCAST_OK;
}

wcast_status wc_group_begin(wc_group *group, wcast_status before) {
    group->calls++;
    /* An epoch is still in flight only if the wait for it was interrupted. The commit state then
     * belongs to the completion thread, so the other ranks learn of this failure only from this
     * rank's next call. */
    if (!wc_group_is_sharded(group) || atomic_load(&group->in_flight))
        return before;
    group->state.epoch = 1 + group->calls;
    if (before != WCAST_OK)
        wc_set_message("the publish before this one failed: %s", wcast_last_error());
    return wc_group_abort(group, before);
}

wcast_status wc_group_abort(wc_group *group, wcast_status status) {
    return wc_group_is_sharded(group) ? wc_commit_abort(&group->state, status) : status;
}

static wcast_status claim(wc_writer *writer, wc_wait *wait, wc_epoch *epoch) {
    wc_claim *made;
    WC_TRY(wc_writer_claim(writer, wait, &made));
    *epoch = (wc_epoch){.claim = made,
                        .slot = made->slot,
                        .memory = made->memory,
                        .number = made->version.number,
                        .is_full = writer->needs_full_version,
                        .end = wc_claim_committer(made)};
    return WCAST_OK;
}

static void post_options(wc_commit_state *state, const wcast_publish_options *options,
                         const uint8_t *selection) {
    uint64_t digest = (options->only != NULL) + 2 * (uint64_t)options->keep;
    for (uint64_t i = 0; options->only && i < state->tensor_count; i++)
        digest = wc_mix(digest, 1 + selection[i]);
    wc_rank_entry *entry = wc_commit_entry(state, state->rank);
    atomic_store(&entry->step, options->step);
    atomic_store(&entry->selection_digest, digest);
    wc_commit_reach(state, WC_ARRIVED);
}

static wcast_status check_agreement(const wc_commit_state *state) {
    const wc_rank_entry *own = wc_commit_entry(state, 0);
    for (uint32_t rank = 1; rank < state->size; rank++) {
        const wc_rank_entry *entry = wc_commit_entry(state, rank);
        if (atomic_load(&entry->step) != atomic_load(&own->step))
            return wc_fail(WCAST_ERR_MISMATCH,
                           "rank 0 publishes step %" PRId64 " and rank %u step %" PRId64,
                           atomic_load(&own->step), rank, atomic_load(&entry->step));
        if (atomic_load(&entry->selection_digest) != atomic_load(&own->selection_digest))
            return wc_fail(WCAST_ERR_MISMATCH, "ranks 0 and %u differ in `only` or `keep`", rank);
    }
    return WCAST_OK;
}

static wcast_status claim_for_group(wc_group *group, wc_wait *wait, wc_epoch *epoch) {
    wc_commit_header *header = group->state.header;
    WC_TRY(wc_commit_check(&group->state));
    WC_TRY(check_agreement(&group->state));
    WC_TRY(claim(group->writer, wait, epoch));
    atomic_store(&header->slot, epoch->slot);
    atomic_store(&header->version, epoch->number);
    atomic_store(&header->is_full, epoch->is_full);
    wc_commit_reach(&group->state, WC_OPENED);
    return WCAST_OK;
}

/* What rank 0 has posted may belong to a later epoch. In that case the check after the pin fails,
 * and nothing is written. */
static wcast_status pin_claimed_slot(wc_group *group, wc_wait *wait, wc_epoch *epoch) {
    wc_commit_header *header = group->state.header;
    wc_arena *arena = &group->writer->arena;
    wc_arena_drop_removed(arena);
    WC_TRY(wc_commit_await(&group->state, WC_OPENED, wait));
    *epoch = (wc_epoch){.slot = atomic_load(&header->slot),
                        .number = atomic_load(&header->version),
                        .is_full = atomic_load(&header->is_full)};
    if (epoch->slot >= WCAST_MAX_SLOTS)
        return wc_fail(WCAST_ERR_REFUSED, "the group's commit state is damaged");
    epoch->memory = &arena->slots[epoch->slot];
    wc_channel_pin_slot(arena->channel, epoch->slot);
    wcast_status status = wc_commit_check(&group->state);
    if (status == WCAST_OK)
        status = wc_arena_map_slot(arena, epoch->slot);
    if (status != WCAST_OK)
        wc_channel_unpin(arena->channel, epoch->slot);
    return status;
}

static wcast_status commit_together(wc_group *group, wcast_status written) {
    wc_commit_state *state = &group->state;
    wc_wait wait = wc_wait_for(group->timeout_ns);
    if (!wc_group_leads(group))
        wc_channel_unpin(group->writer->channel, group->epoch.slot);
    WC_TRY(wc_commit_abort(state, written));
    wc_commit_reach(state, WC_WRITTEN);
    WC_TRY(wc_commit_await(state, WC_WRITTEN, &wait));
    if (!wc_group_leads(group))
        return wc_commit_await(state, WC_COMMITTED, &wait);
    WC_TRY(wc_commit_decide(state));
    wc_claim_finish(group->epoch.claim, true);
    wc_commit_reach(state, WC_COMMITTED);
    return WCAST_OK;
}

/* Runs once this rank has stopped writing, and waits until the epoch is committed or aborted. */
static void end_epoch(wc_group *group, wcast_status written) {
    wcast_status status = commit_together(group, written);
    if (status != WCAST_OK && wc_group_leads(group)) {
        /* A late rank may yet be killed, and its GPU's work outlive its pin. */
        wc_writer_suspect(group->writer, wc_bit(group->epoch.slot), status == WCAST_ERR_PEER_LOST);
        wc_claim_finish(group->epoch.claim, false);
    }
    wc_failure_keep(&group->failure, status);
    atomic_store(&group->in_flight, false);
}

/* After a failure the queue has left its message on this thread. */
static void end_when_done(void *group, bool ok) {
    end_epoch(group, ok ? WCAST_OK : WCAST_ERR_DEVICE);
}

wcast_status wc_group_claim(wc_group *group, const wcast_publish_options *options,
                            const uint8_t *selection, wc_wait *wait, wc_epoch *epoch) {
    if (!wc_group_is_sharded(group))
        return claim(group->writer, wait, epoch);
    post_options(&group->state, options, selection);
    WC_TRY(wc_commit_await(&group->state, WC_ARRIVED, wait));
    WC_TRY((wc_group_leads(group) ? claim_for_group : pin_claimed_slot)(group, wait, epoch));
    epoch->end = (wc_completion){end_when_done, group};
    group->epoch = *epoch;
    group->timeout_ns = options->timeout_ns;
    atomic_store(&group->in_flight, true);
    return WCAST_OK;
}

wcast_status wc_group_give_up(wc_group *group, const wc_epoch *epoch, wcast_status status) {
    if (wc_group_is_sharded(group))
        end_epoch(group, status);
    else
        wc_claim_finish(epoch->claim, false);
    return wc_group_outcome(group, status);
}

bool wc_group_has_failed(const wc_group *group) {
    return !atomic_load(&group->in_flight) && group->failure.status != WCAST_OK;
}

wcast_status wc_group_outcome(wc_group *group, wcast_status waited) {
    return wc_group_has_failed(group) ? wc_failure_take(&group->failure) : waited;
}

void wc_group_close(wc_group *group) {
    wc_commit_state_close(&group->state);
    free(group->boxes);
    free(group->writes);
}
