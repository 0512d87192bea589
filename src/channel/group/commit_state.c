/* Joining the commit state, waiting for the other ranks at each stage, and deciding an epoch's
 * outcome. */
#include "channel/group/commit_state.h"

#include <stdio.h>

/* An outcome is one word with an epoch and a decision: COMMIT, or else the rank that aborted. */
enum { COMMIT = WCAST_MAX_GROUP_SIZE, DECISIONS };

/* How long a rank whose wait is over still gives rank 0 to finish a commit. */
#define GRACE_NS WCAST_SECOND

static uint64_t outcome_of(const wc_commit_state *state, uint32_t decision) {
    return state->epoch * DECISIONS + decision;
}

/* The file is numbered after its maker's participant id, in a range that no arena's serial number
 * reaches. */
static uint64_t serial_for(uint64_t participant_id) {
    return participant_id | wc_bit(63);
}

static uint64_t size_for(uint64_t size, uint64_t tensor_count) {
    return sizeof(wc_commit_header) +
           size * (sizeof(wc_rank_entry) + tensor_count * sizeof(wc_box));
}

static bool take_entry(wc_commit_state *state) {
    uint64_t nobody = 0;
    if (!atomic_compare_exchange_strong(&wc_commit_entry(state, state->rank)->participant_id,
                                        &nobody, state->segment->participant_id))
        return false;
    state->epoch = 1;
    wc_commit_reach(state, WC_JOINED);
    return true;
}

wcast_status wc_commit_state_create(wc_commit_state *state, wc_channel *channel, wcast_group group,
                                    uint64_t tensor_count) {
    const wc_segment *segment = &channel->segment;
    *state = (wc_commit_state){
        .segment = segment, .size = group.rank_count, .tensor_count = tensor_count};
    wc_path path = wc_path_data_file(&segment->path, serial_for(segment->participant_id));
    WC_TRY(wc_file_create(&path, size_for(group.rank_count, tensor_count), NULL, &state->mapping));
    wc_commit_header *header = state->header = (void *)state->mapping.base;
    header->id = group.id;
    header->size = group.rank_count;
    header->tensor_count = tensor_count;
    take_entry(state);
    atomic_store(&channel->control->group_owner, segment->participant_id);
    wc_futex_wake(&channel->control->published);
    return WCAST_OK;
}

/* While there is no commit state for this rank, it gives WCAST_ERR_NOT_FOUND and says in *awaited
 * what is missing. */
static wcast_status try_join(wc_commit_state *state, uint64_t maker, uint64_t id,
                             const char **awaited) {
    *awaited = "rank 0 to create it; all ranks must share a host and its shared-memory folder";
    if (!wc_owned_by(state->segment, maker))
        return WCAST_ERR_NOT_FOUND;
    wc_path path = wc_path_data_file(&state->segment->path, serial_for(maker));
    WC_TRY(wc_file_map(&path, true, &state->mapping));
    state->header = (void *)state->mapping.base;
    state->tensor_count = state->header->tensor_count; /* within the first page */
    *awaited = "its own rank 0; the name belongs to a group of another size or id";
    if (state->header->id != id || state->header->size != state->size)
        return WCAST_ERR_NOT_FOUND;
    if (state->tensor_count > state->mapping.size_bytes ||
        size_for(state->size, state->tensor_count) > state->mapping.size_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path.text);
    *awaited = "a new group; another process has this rank in the present one";
    return take_entry(state) ? WCAST_OK : WCAST_ERR_NOT_FOUND;
}

wcast_status wc_commit_state_join(wc_commit_state *state, wc_channel *channel, wcast_group group,
                                  wc_wait *wait) {
    for (;;) {
        *state = (wc_commit_state){
            .segment = &channel->segment, .rank = group.rank, .size = group.rank_count};
        const char *awaited;
        wcast_status status =
            try_join(state, atomic_load(&channel->control->group_owner), group.id, &awaited);
        if (status != WCAST_OK)
            wc_commit_state_close(state);
        if (status != WCAST_ERR_NOT_FOUND)
            return status;
        WC_TRY(wc_wait_on(wait, &channel->control->published, awaited));
    }
}

void wc_commit_state_close(wc_commit_state *state) {
    wc_file_unmap(&state->mapping);
    *state = (wc_commit_state){0};
}

void wc_commit_reach(wc_commit_state *state, wc_stage stage) {
    atomic_store(&wc_commit_entry(state, state->rank)->reached[stage], state->epoch);
    wc_futex_wake(&state->header->changed);
}

/* Whether rank 0 has decided to commit and has yet to do it. */
static bool is_committing(const wc_commit_state *state, uint64_t outcome) {
    return outcome % DECISIONS == COMMIT &&
           atomic_load(&wc_commit_entry(state, 0)->reached[WC_COMMITTED]) < outcome / DECISIONS;
}

/* A decision to commit is not overwritten until rank 0 has carried it out, so that no rank takes
 * that epoch for aborted. */
static bool decide(wc_commit_state *state, uint32_t decision) {
    uint64_t outcome = atomic_load(&state->header->outcome);
    while (outcome / DECISIONS < state->epoch && !is_committing(state, outcome))
        if (atomic_compare_exchange_weak(&state->header->outcome, &outcome,
                                         outcome_of(state, decision)))
            return true;
    return false;
}

wcast_status wc_commit_abort(wc_commit_state *state, wcast_status status) {
    if (status == WCAST_OK || atomic_load(&state->header->outcome) >= outcome_of(state, 0))
        return status;
    wc_rank_entry *entry = wc_commit_entry(state, state->rank);
    snprintf(entry->message, sizeof entry->message, "%s", wcast_last_error());
    atomic_store(&entry->status, status == WCAST_ERR_INTERRUPTED ? WCAST_ERR_TIMEOUT : status);
    decide(state, state->rank);
    wc_futex_wake(&state->header->changed);
    return status;
}

/* Fails if this epoch was aborted, or if a later one has an outcome. In the second case this epoch
 * may have been committed, so a caller that could have missed the commit must look for it
 * afterwards. */
static wcast_status check_outcome(const wc_commit_state *state) {
    uint64_t outcome = atomic_load(&state->header->outcome), rank = outcome % DECISIONS;
    if (outcome / DECISIONS > state->epoch)
        return wc_fail(WCAST_ERR_TIMEOUT,
                       "this rank is behind: another gave up on this call and on %llu more; every "
                       "rank must make every publish",
                       (unsigned long long)(outcome / DECISIONS - state->epoch));
    if (outcome / DECISIONS < state->epoch || rank >= state->size)
        return WCAST_OK;
    const wc_rank_entry *entry = wc_commit_entry(state, (uint32_t)rank);
    uint32_t status = atomic_load(&entry->status);
    return wc_fail(status && status < WCAST_ERR_FORKED ? status : WCAST_ERR_REFUSED,
                   "rank %u gave up: %.*s", (unsigned)rank, (int)sizeof entry->message,
                   entry->message);
}

/* A rank that has not joined yet counts as alive. */
static wcast_status check_alive(const wc_commit_state *state, uint32_t rank) {
    uint64_t participant_id = atomic_load(&wc_commit_entry(state, rank)->participant_id);
    if (participant_id == 0 ||
        (rank ? wc_roster_alive : wc_owned_by)(state->segment, participant_id))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_PEER_LOST,
                   "rank %u has died or closed; create the publisher again on every rank", rank);
}

wcast_status wc_commit_check(const wc_commit_state *state) {
    WC_TRY(check_outcome(state));
    return check_alive(state, 0);
}

/* The first rank from `rank` on that has yet to reach the stage, or else the group's size. */
static uint32_t next_rank_behind(const wc_commit_state *state, wc_stage stage, uint32_t rank) {
    uint32_t concerned = stage == WC_OPENED || stage == WC_COMMITTED ? 1 : state->size;
    for (; rank < concerned; rank++)
        if (atomic_load(&wc_commit_entry(state, rank)->reached[stage]) < state->epoch)
            return rank;
    return state->size;
}

static wcast_status wait_once(const wc_commit_state *state, wc_stage stage, uint32_t laggard,
                              wc_wait *wait) {
    static const char *const actions[WC_STAGES] = {"join", "call too", "find a free slot",
                                                   "write its shards", "commit"};
    wcast_status status = WCAST_OK;
    for (uint32_t rank = laggard; status == WCAST_OK && rank < state->size;
         rank = next_rank_behind(state, stage, rank + 1))
        status = check_alive(state, rank);
    WC_TRY(check_outcome(state)); /* a rank that gave up and then closed has said why */
    WC_TRY(status);
    status = wc_wait_on(wait, &state->header->changed, "rank");
    return status == WCAST_OK
               ? status
               : wc_fail(status, "%s %u to %s", wcast_last_error(), laggard, actions[stage]);
}

static wcast_status await_stage(const wc_commit_state *state, wc_stage stage, wc_wait *wait) {
    for (wcast_status status = WCAST_OK;;) {
        /* This is checked after a failed wait too, since a rank may have reached the stage and then
         * gone on, or closed. */
        uint32_t laggard = next_rank_behind(state, stage, 0);
        if (laggard == state->size && status != WCAST_ERR_INTERRUPTED)
            return WCAST_OK;
        WC_TRY(status);
        status = wait_once(state, stage, laggard, wait);
    }
}

static bool is_past_aborting(const wc_commit_state *state) {
    return atomic_load(&state->header->outcome) == outcome_of(state, COMMIT) ||
           next_rank_behind(state, WC_COMMITTED, 0) == state->size;
}

wcast_status wc_commit_await(wc_commit_state *state, wc_stage stage, wc_wait *wait) {
    wcast_status status = wc_commit_abort(state, await_stage(state, stage, wait));
    if (status == WCAST_OK || stage < WC_WRITTEN || !is_past_aborting(state))
        return status;
    wc_wait grace = wc_wait_for(GRACE_NS);
    if (status != WCAST_ERR_INTERRUPTED)
        status = await_stage(state, WC_COMMITTED, &grace);
    return status == WCAST_OK
               ? status
               : wc_fail(status, "%s; all had written, so the version may still appear",
                         wcast_last_error());
}

wcast_status wc_commit_decide(wc_commit_state *state) {
    if (decide(state, COMMIT))
        return WCAST_OK;
    WC_TRY(check_outcome(state));
    return wc_fail(WCAST_ERR_REFUSED, "the group's commit state is damaged");
}
