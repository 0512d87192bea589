/* Where the ranks of a sharded learner agree on each version. The commit state is a data file that
 * rank 0 makes, with an entry for every rank and a table of their shards.
 *
 * Epoch 1 forms the group, and each later call of a rank begins its next epoch. An epoch passes the
 * stages below in order, and has one outcome, set by compare-and-swap: any rank may abort it, and
 * rank 0 may commit it once all have written. So after an error on one rank no version appears, and
 * a late rank finds its epoch over and never adds its shards to a later one.
 *
 * All accesses are sequentially consistent. */
#ifndef WC_CHANNEL_COMMIT_STATE_H
#define WC_CHANNEL_COMMIT_STATE_H

#include "channel/protocol/channel.h"
#include "tensor/box.h"

#include <weightcast/shard.h>

typedef enum wc_stage {
    WC_JOINED,    /* in epoch 1 alone */
    WC_ARRIVED,   /* the rank has called, with shards that fit */
    WC_OPENED,    /* rank 0 alone: it has claimed a slot */
    WC_WRITTEN,   /* the rank's shards are in the slot */
    WC_COMMITTED, /* rank 0 alone: the head has moved */
    WC_STAGES
} wc_stage;

/* Written by its rank alone. */
typedef struct wc_rank_entry {
    _Alignas(64) _Atomic uint64_t participant_id;
    _Atomic uint64_t reached[WC_STAGES]; /* the last epoch in which it reached each */
    _Atomic int64_t step;                /* these two are set before it arrives */
    _Atomic uint64_t selection_digest;
    _Atomic uint32_t status; /* these two are set before it aborts */
    char message[444];
} wc_rank_entry;
static_assert(sizeof(wc_rank_entry) == 512, "shared layout");

/* The table of shards follows the entries: a box of each tensor for each rank. */
typedef struct wc_commit_header {
    uint64_t id, size, tensor_count;
    _Atomic uint64_t outcome; /* the last epoch that has one, and who aborted it */
    wc_futex changed;
    _Atomic uint32_t slot; /* these three are set before rank 0 opens */
    _Atomic uint64_t version;
    _Atomic uint32_t is_full; /* the version must set every tensor */
    wc_rank_entry entries[];
} wc_commit_header;
static_assert(sizeof(wc_commit_header) == 64, "shared layout");

/* One rank's hold on the commit state. A zeroed one is closed. */
typedef struct wc_commit_state {
    const wc_segment *segment;
    wc_commit_header *header;
    wc_mapping mapping;
    uint32_t rank, size;
    uint64_t tensor_count;
    uint64_t epoch;
} wc_commit_state;

/* For rank 0, which owns the channel. After this call or the next, the rank has joined epoch 1. */
wcast_status wc_commit_state_create(wc_commit_state *state, wc_channel *channel, wcast_group group,
                                    uint64_t tensor_count);

/* For the others: waits for a live owner's commit state that is this group's and has the entry
 * free. */
wcast_status wc_commit_state_join(wc_commit_state *state, wc_channel *channel, wcast_group group,
                                  wc_wait *wait);

void wc_commit_state_close(wc_commit_state *state);

static inline wc_rank_entry *wc_commit_entry(const wc_commit_state *state, uint32_t rank) {
    return &state->header->entries[rank];
}

/* A rank's row of the table. */
static inline wc_box *wc_commit_boxes(const wc_commit_state *state, uint32_t rank) {
    return (wc_box *)(state->header->entries + state->size) + rank * state->tensor_count;
}

/* Tells the others that this rank has reached the stage. */
void wc_commit_reach(wc_commit_state *state, wc_stage stage);

/* Waits until the ranks that have this stage have reached it: rank 0, or all. Fails if the epoch is
 * aborted, and aborts it if one of those ranks is gone or the wait times out. */
wcast_status wc_commit_await(wc_commit_state *state, wc_stage stage, wc_wait *wait);

/* Fails if the epoch is aborted or rank 0 is gone. */
wcast_status wc_commit_check(const wc_commit_state *state);

/* Aborts the epoch, unless `status` is WCAST_OK or the epoch has an outcome already. Returns
 * `status`. The other ranks get this thread's error message. */
wcast_status wc_commit_abort(wc_commit_state *state, wcast_status status);

/* For rank 0: decides to commit, or fails if the epoch has an outcome. It must then move the head
 * and reach WC_COMMITTED. */
wcast_status wc_commit_decide(wc_commit_state *state);

#endif
