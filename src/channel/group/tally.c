/* Seats, stages and the fate of a round. */
#include "channel/group/tally.h"

#include <stdio.h>

/* A fate is a round, with COMMIT or else the rank that aborted it. */
enum { COMMIT = WCAST_MAX_GROUP_SIZE, OUTCOMES };

/* How long a rank whose wait is over still gives rank 0 to finish a commit. */
#define GRACE_NS WCAST_SECOND

static uint64_t fate_of(const wc_tally *tally, uint32_t outcome) {
    return tally->round * OUTCOMES + outcome;
}

/* Named after its maker's participant id, in a range that no arena's serial number reaches. */
static uint64_t serial_for(uint64_t participant_id) {
    return participant_id | wc_bit(63);
}

static uint64_t size_for(uint64_t size, uint64_t tensor_count) {
    return sizeof(wc_tally_header) + size * (sizeof(wc_seat) + tensor_count * sizeof(wc_box));
}

static bool take_seat(wc_tally *tally) {
    uint64_t nobody = 0;
    if (!atomic_compare_exchange_strong(&wc_tally_seat(tally, tally->rank)->participant_id, &nobody,
                                        tally->segment->participant_id))
        return false;
    tally->round = 1;
    wc_tally_reach(tally, WC_SEATED);
    return true;
}

wcast_status wc_tally_create(wc_tally *tally, wc_channel *channel, wcast_group group,
                             uint64_t tensor_count) {
    const wc_segment *segment = &channel->segment;
    *tally = (wc_tally){.segment = segment, .size = group.rank_count, .tensor_count = tensor_count};
    wc_path path = wc_path_data_file(&segment->path, serial_for(segment->participant_id));
    WC_TRY(wc_file_create(&path, size_for(group.rank_count, tensor_count), NULL, &tally->mapping));
    wc_tally_header *header = tally->header = (void *)tally->mapping.base;
    header->id = group.id;
    header->size = group.rank_count;
    header->tensor_count = tensor_count;
    take_seat(tally);
    atomic_store(&channel->control->tally, segment->participant_id);
    wc_futex_wake(&channel->control->published);
    return WCAST_OK;
}

/* WCAST_ERR_NOT_FOUND, and what is awaited, while there is no tally for this rank. */
static wcast_status try_join(wc_tally *tally, uint64_t maker, uint64_t id, const char **awaited) {
    *awaited = "rank 0 to create it; all ranks must share a host and its shared-memory folder";
    if (!wc_owned_by(tally->segment, maker))
        return WCAST_ERR_NOT_FOUND;
    wc_path path = wc_path_data_file(&tally->segment->path, serial_for(maker));
    WC_TRY(wc_file_map(&path, true, &tally->mapping));
    tally->header = (void *)tally->mapping.base;
    tally->tensor_count = tally->header->tensor_count; /* within the first page */
    *awaited = "its own rank 0; the name belongs to a group of another size or id";
    if (tally->header->id != id || tally->header->size != tally->size)
        return WCAST_ERR_NOT_FOUND;
    if (tally->tensor_count > tally->mapping.size_bytes ||
        size_for(tally->size, tally->tensor_count) > tally->mapping.size_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path.text);
    *awaited = "a new group; another process has this rank in the present one";
    return take_seat(tally) ? WCAST_OK : WCAST_ERR_NOT_FOUND;
}

wcast_status wc_tally_join(wc_tally *tally, wc_channel *channel, wcast_group group, wc_wait *wait) {
    for (;;) {
        *tally =
            (wc_tally){.segment = &channel->segment, .rank = group.rank, .size = group.rank_count};
        const char *awaited;
        wcast_status status =
            try_join(tally, atomic_load(&channel->control->tally), group.id, &awaited);
        if (status != WCAST_OK)
            wc_tally_close(tally);
        if (status != WCAST_ERR_NOT_FOUND)
            return status;
        WC_TRY(wc_wait_on(wait, &channel->control->published, awaited));
    }
}

void wc_tally_close(wc_tally *tally) {
    wc_file_unmap(&tally->mapping);
    *tally = (wc_tally){0};
}

void wc_tally_reach(wc_tally *tally, wc_stage stage) {
    atomic_store(&wc_tally_seat(tally, tally->rank)->reached[stage], tally->round);
    wc_futex_wake(&tally->header->changed);
}

/* Whether rank 0 has decided to commit and has yet to do it. */
static bool is_committing(const wc_tally *tally, uint64_t fate) {
    return fate % OUTCOMES == COMMIT &&
           atomic_load(&wc_tally_seat(tally, 0)->reached[WC_COMMITTED]) < fate / OUTCOMES;
}

/* A commit's mark stays until it is done, so that no rank takes that round for aborted. */
static bool decide(wc_tally *tally, uint32_t outcome) {
    uint64_t fate = atomic_load(&tally->header->fate);
    while (fate / OUTCOMES < tally->round && !is_committing(tally, fate))
        if (atomic_compare_exchange_weak(&tally->header->fate, &fate, fate_of(tally, outcome)))
            return true;
    return false;
}

wcast_status wc_tally_abort(wc_tally *tally, wcast_status status) {
    if (status == WCAST_OK || atomic_load(&tally->header->fate) >= fate_of(tally, 0))
        return status;
    wc_seat *seat = wc_tally_seat(tally, tally->rank);
    snprintf(seat->message, sizeof seat->message, "%s", wcast_last_error());
    atomic_store(&seat->status, status == WCAST_ERR_INTERRUPTED ? WCAST_ERR_TIMEOUT : status);
    decide(tally, tally->rank);
    wc_futex_wake(&tally->header->changed);
    return status;
}

/* A round also ends unfinished when a later one gets its fate, though so does one that was
 * committed: whoever may have missed the commit must look for it after this. */
static wcast_status check_fate(const wc_tally *tally) {
    uint64_t fate = atomic_load(&tally->header->fate), rank = fate % OUTCOMES;
    if (fate / OUTCOMES > tally->round)
        return wc_fail(WCAST_ERR_TIMEOUT,
                       "this rank is behind: another gave up on this call and on %llu more; every "
                       "rank must make every publish",
                       (unsigned long long)(fate / OUTCOMES - tally->round));
    if (fate / OUTCOMES < tally->round || rank >= tally->size)
        return WCAST_OK;
    const wc_seat *seat = wc_tally_seat(tally, (uint32_t)rank);
    uint32_t status = atomic_load(&seat->status);
    return wc_fail(status && status < WCAST_ERR_FORKED ? status : WCAST_ERR_REFUSED,
                   "rank %u gave up: %.*s", (unsigned)rank, (int)sizeof seat->message,
                   seat->message);
}

/* An empty seat passes. */
static wcast_status check_alive(const wc_tally *tally, uint32_t rank) {
    uint64_t participant_id = atomic_load(&wc_tally_seat(tally, rank)->participant_id);
    if (participant_id == 0 ||
        (rank ? wc_roster_alive : wc_owned_by)(tally->segment, participant_id))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_PEER_LOST,
                   "rank %u has died or closed; create the publisher again on every rank", rank);
}

wcast_status wc_tally_check(const wc_tally *tally) {
    WC_TRY(check_fate(tally));
    return check_alive(tally, 0);
}

/* The first rank from `rank` on that has yet to reach the stage, or else the group's size. */
static uint32_t next_laggard(const wc_tally *tally, wc_stage stage, uint32_t rank) {
    uint32_t concerned = stage == WC_OPENED || stage == WC_COMMITTED ? 1 : tally->size;
    for (; rank < concerned; rank++)
        if (atomic_load(&wc_tally_seat(tally, rank)->reached[stage]) < tally->round)
            return rank;
    return tally->size;
}

static wcast_status wait_once(const wc_tally *tally, wc_stage stage, uint32_t laggard,
                              wc_wait *wait) {
    static const char *const deeds[WC_STAGES] = {"join", "call too", "find a free slot",
                                                 "write its shards", "commit"};
    wcast_status status = WCAST_OK;
    for (uint32_t rank = laggard; status == WCAST_OK && rank < tally->size;
         rank = next_laggard(tally, stage, rank + 1))
        status = check_alive(tally, rank);
    WC_TRY(check_fate(tally)); /* a rank that gave up and then closed has said why */
    WC_TRY(status);
    status = wc_wait_on(wait, &tally->header->changed, "rank");
    return status == WCAST_OK
               ? status
               : wc_fail(status, "%s %u to %s", wcast_last_error(), laggard, deeds[stage]);
}

static wcast_status await_stage(const wc_tally *tally, wc_stage stage, wc_wait *wait) {
    for (wcast_status status = WCAST_OK;;) {
        /* Also after a failure: a rank may have reached the stage and then gone on, or closed. */
        uint32_t laggard = next_laggard(tally, stage, 0);
        if (laggard == tally->size && status != WCAST_ERR_INTERRUPTED)
            return WCAST_OK;
        WC_TRY(status);
        status = wait_once(tally, stage, laggard, wait);
    }
}

static bool is_past_aborting(const wc_tally *tally) {
    return atomic_load(&tally->header->fate) == fate_of(tally, COMMIT) ||
           next_laggard(tally, WC_COMMITTED, 0) == tally->size;
}

wcast_status wc_tally_await(wc_tally *tally, wc_stage stage, wc_wait *wait) {
    wcast_status status = wc_tally_abort(tally, await_stage(tally, stage, wait));
    if (status == WCAST_OK || stage < WC_WRITTEN || !is_past_aborting(tally))
        return status;
    wc_wait grace = wc_wait_for(GRACE_NS);
    if (status != WCAST_ERR_INTERRUPTED)
        status = await_stage(tally, WC_COMMITTED, &grace);
    return status == WCAST_OK
               ? status
               : wc_fail(status, "%s; all had written, so the version may still appear",
                         wcast_last_error());
}

wcast_status wc_tally_commit(wc_tally *tally) {
    if (decide(tally, COMMIT))
        return WCAST_OK;
    WC_TRY(check_fate(tally));
    return wc_fail(WCAST_ERR_REFUSED, "the group's tally is damaged");
}
