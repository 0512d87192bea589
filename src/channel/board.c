/* Seats, stages and the fate of a round. */
#include "channel/board.h"

#include "channel/writer.h"

#include <stdio.h>

/* A fate is a round, with COMMIT or else the rank that aborted it. */
enum { COMMIT = WCAST_MAX_GROUP_SIZE, OUTCOMES };

/* How long a rank whose wait is over still gives rank 0 to finish a commit. */
#define GRACE_NS WCAST_SECOND

static uint64_t fate_of(const wc_board *board, uint32_t outcome) {
    return board->round * OUTCOMES + outcome;
}

/* Named after its maker's ticket, in a range that no arena's serial number reaches. */
static uint64_t serial_for(uint64_t ticket) {
    return ticket | wc_bit(63);
}

static uint64_t size_for(uint64_t size, uint64_t words_per_rank) {
    return sizeof(wc_board_header) + size * (sizeof(wc_seat) + words_per_rank * sizeof(int64_t));
}

static bool take_seat(wc_board *board) {
    uint64_t nobody = 0;
    if (!atomic_compare_exchange_strong(&wc_board_seat(board, board->rank)->ticket, &nobody,
                                        board->segment->ticket))
        return false;
    board->round = 1;
    wc_board_reach(board, WC_SEATED);
    return true;
}

wcast_status wc_board_create(wc_board *board, wc_channel *channel, wcast_group group,
                             uint64_t words_per_rank) {
    const wc_segment *segment = &channel->segment;
    *board = (wc_board){.segment = segment, .size = group.size, .words_per_rank = words_per_rank};
    WC_TRY(wc_part_create(segment, serial_for(segment->ticket),
                          size_for(group.size, words_per_rank), NULL, &board->mapping));
    wc_board_header *header = board->header = (void *)board->mapping.base;
    header->id = group.id;
    header->size = group.size;
    header->words_per_rank = words_per_rank;
    take_seat(board);
    atomic_store(&channel->control->board, segment->ticket);
    wc_bell_ring(&channel->control->published);
    return WCAST_OK;
}

/* WCAST_ERR_NOT_FOUND, and what is awaited, while there is no board for this rank. */
static wcast_status try_join(wc_board *board, uint64_t maker, uint64_t id, const char **awaited) {
    *awaited = "rank 0 to create it; all ranks must share a host and its shared-memory folder";
    if (!wc_owned_by(board->segment, maker))
        return WCAST_ERR_NOT_FOUND;
    wc_path path = wc_path_part(&board->segment->path, serial_for(maker));
    WC_TRY(wc_file_map(&path, true, &board->mapping));
    board->header = (void *)board->mapping.base;
    board->words_per_rank = board->header->words_per_rank; /* within the first page */
    *awaited = "its own rank 0; the name belongs to a group of another size or id";
    if (board->header->id != id || board->header->size != board->size)
        return WCAST_ERR_NOT_FOUND;
    if (board->words_per_rank > board->mapping.size_bytes ||
        size_for(board->size, board->words_per_rank) > board->mapping.size_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path.text);
    *awaited = "a new group; another process has this rank in the present one";
    return take_seat(board) ? WCAST_OK : WCAST_ERR_NOT_FOUND;
}

wcast_status wc_board_join(wc_board *board, wc_channel *channel, wcast_group group, wc_wait *wait) {
    for (;;) {
        *board = (wc_board){.segment = &channel->segment, .rank = group.rank, .size = group.size};
        const char *awaited;
        wcast_status status =
            try_join(board, atomic_load(&channel->control->board), group.id, &awaited);
        if (status != WCAST_OK)
            wc_board_close(board);
        if (status != WCAST_ERR_NOT_FOUND)
            return status;
        WC_TRY(wc_wait_on(wait, &channel->control->published, awaited));
    }
}

void wc_board_close(wc_board *board) {
    wc_file_unmap(&board->mapping);
    *board = (wc_board){0};
}

void wc_board_reach(wc_board *board, wc_stage stage) {
    atomic_store(&wc_board_seat(board, board->rank)->reached[stage], board->round);
    wc_bell_ring(&board->header->changed);
}

/* Whether rank 0 has decided to commit and has yet to do it. */
static bool is_committing(const wc_board *board, uint64_t fate) {
    return fate % OUTCOMES == COMMIT &&
           atomic_load(&wc_board_seat(board, 0)->reached[WC_COMMITTED]) < fate / OUTCOMES;
}

/* A commit's mark stays until it is done, so that no rank takes that round for aborted. */
static bool decide(wc_board *board, uint32_t outcome) {
    uint64_t fate = atomic_load(&board->header->fate);
    while (fate / OUTCOMES < board->round && !is_committing(board, fate))
        if (atomic_compare_exchange_weak(&board->header->fate, &fate, fate_of(board, outcome)))
            return true;
    return false;
}

wcast_status wc_board_abort(wc_board *board, wcast_status status) {
    if (status == WCAST_OK || atomic_load(&board->header->fate) >= fate_of(board, 0))
        return status;
    wc_seat *seat = wc_board_seat(board, board->rank);
    snprintf(seat->message, sizeof seat->message, "%s", wcast_last_error());
    atomic_store(&seat->status, status == WCAST_ERR_INTERRUPTED ? WCAST_ERR_TIMEOUT : status);
    decide(board, board->rank);
    wc_bell_ring(&board->header->changed);
    return status;
}

/* A round also ends unfinished when a later one gets its fate, though so does one that was
 * committed: whoever may have missed the commit must look for it after this. */
static wcast_status check_fate(const wc_board *board) {
    uint64_t fate = atomic_load(&board->header->fate), rank = fate % OUTCOMES;
    if (fate / OUTCOMES > board->round)
        return wc_fail(WCAST_ERR_TIMEOUT,
                       "this rank is %llu calls behind another, which gave up on this one; every "
                       "rank must make every publish",
                       (unsigned long long)(fate / OUTCOMES - board->round));
    if (fate / OUTCOMES < board->round || rank >= board->size)
        return WCAST_OK;
    const wc_seat *seat = wc_board_seat(board, (uint32_t)rank);
    uint32_t status = atomic_load(&seat->status);
    return wc_fail(status && status < WCAST_ERR_FORKED ? status : WCAST_ERR_REFUSED,
                   "rank %u gave up: %.*s", (unsigned)rank, (int)sizeof seat->message,
                   seat->message);
}

/* An empty seat passes. */
static wcast_status check_alive(const wc_board *board, uint32_t rank) {
    uint64_t ticket = atomic_load(&wc_board_seat(board, rank)->ticket);
    if (ticket == 0 || (rank ? wc_roster_alive : wc_owned_by)(board->segment, ticket))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_PEER_LOST,
                   "rank %u has died or closed; create the publisher again on every rank", rank);
}

wcast_status wc_board_check(const wc_board *board) {
    WC_TRY(check_fate(board));
    return check_alive(board, 0);
}

/* The first rank from `rank` on that has yet to reach the stage, or else the group's size. */
static uint32_t next_laggard(const wc_board *board, wc_stage stage, uint32_t rank) {
    uint32_t concerned = stage == WC_OPENED || stage == WC_COMMITTED ? 1 : board->size;
    for (; rank < concerned; rank++)
        if (atomic_load(&wc_board_seat(board, rank)->reached[stage]) < board->round)
            return rank;
    return board->size;
}

static wcast_status wait_once(const wc_board *board, wc_stage stage, uint32_t laggard,
                              wc_wait *wait) {
    static const char *const deeds[WC_STAGES] = {"join", "call too", "find a free slot",
                                                 "write its shards", "commit"};
    wcast_status status = WCAST_OK;
    for (uint32_t rank = laggard; status == WCAST_OK && rank < board->size;
         rank = next_laggard(board, stage, rank + 1))
        status = check_alive(board, rank);
    WC_TRY(check_fate(board)); /* a rank that gave up and then closed has said why */
    WC_TRY(status);
    status = wc_wait_on(wait, &board->header->changed, "rank");
    return status == WCAST_OK
               ? status
               : wc_fail(status, "%s %u to %s", wcast_last_error(), laggard, deeds[stage]);
}

static wcast_status await_stage(const wc_board *board, wc_stage stage, wc_wait *wait) {
    for (wcast_status status = WCAST_OK;;) {
        /* Also after a failure: a rank may have reached the stage and then gone on, or closed. */
        uint32_t laggard = next_laggard(board, stage, 0);
        if (laggard == board->size && status != WCAST_ERR_INTERRUPTED)
            return WCAST_OK;
        WC_TRY(status);
        status = wait_once(board, stage, laggard, wait);
    }
}

static bool is_past_aborting(const wc_board *board) {
    return atomic_load(&board->header->fate) == fate_of(board, COMMIT) ||
           next_laggard(board, WC_COMMITTED, 0) == board->size;
}

wcast_status wc_board_await(wc_board *board, wc_stage stage, wc_wait *wait) {
    wcast_status status = wc_board_abort(board, await_stage(board, stage, wait));
    if (status == WCAST_OK || stage < WC_WRITTEN || !is_past_aborting(board))
        return status;
    wc_wait grace = wc_wait_for(GRACE_NS);
    if (status != WCAST_ERR_INTERRUPTED)
        status = await_stage(board, WC_COMMITTED, &grace);
    return status == WCAST_OK
               ? status
               : wc_fail(status, "%s; all had written, so the version may still appear",
                         wcast_last_error());
}

wcast_status wc_board_commit(wc_board *board, wc_claim *claim) {
    if (!decide(board, COMMIT)) {
        WC_TRY(check_fate(board));
        return wc_fail(WCAST_ERR_REFUSED, "the group's board is damaged");
    }
    wc_claim_finish(claim, true);
    wc_board_reach(board, WC_COMMITTED);
    return WCAST_OK;
}
