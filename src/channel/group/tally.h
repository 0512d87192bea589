/* Where the ranks of a sharded learner agree on each version. The tally is a data file of the
 * channel that rank 0 makes, with a seat for every rank and a table of their shards.
 *
 * A rank's nth call is its round n; round 1 forms the group. Each round passes the stages below in
 * order, and has one fate, set by compare-and-swap: any rank may abort it, and rank 0 may commit it
 * once all have written. So an error on one rank means that no rank's version appears, and a late
 * rank finds its round over and never adds its shards to a later one.
 *
 * All accesses are sequentially consistent. */
#ifndef WC_CHANNEL_TALLY_H
#define WC_CHANNEL_TALLY_H

#include "channel/protocol/channel.h"
#include "tensor/box.h"

#include <weightcast/shard.h>

typedef enum wc_stage {
    WC_SEATED,    /* in round 1 alone */
    WC_ARRIVED,   /* the rank has called, with shards that fit */
    WC_OPENED,    /* rank 0 alone: it has claimed a slot */
    WC_WRITTEN,   /* the rank's shards are in the slot */
    WC_COMMITTED, /* rank 0 alone: the head has moved */
    WC_STAGES
} wc_stage;

/* Written by its rank alone. */
typedef struct wc_seat {
    _Alignas(64) _Atomic uint64_t participant_id;
    _Atomic uint64_t reached[WC_STAGES]; /* the last round in which it did */
    _Atomic int64_t step;                /* these two are set before it arrives */
    _Atomic uint64_t selection_digest;
    _Atomic uint32_t status; /* these two before it aborts */
    char message[444];
} wc_seat;
static_assert(sizeof(wc_seat) == 512, "shared layout");

/* The table of shards follows the seats: a box of each tensor for each rank. */
typedef struct wc_tally_header {
    uint64_t id, size, tensor_count;
    _Atomic uint64_t fate; /* the last round that has one, and who aborted it */
    wc_futex changed;
    _Atomic uint32_t slot; /* these three are set before rank 0 opens */
    _Atomic uint64_t version;
    _Atomic uint32_t is_full; /* the version must set every tensor */
    wc_seat seats[];
} wc_tally_header;
static_assert(sizeof(wc_tally_header) == 64, "shared layout");

/* One rank's hold on the tally. A zeroed one is closed. */
typedef struct wc_tally {
    const wc_segment *segment;
    wc_tally_header *header;
    wc_mapping mapping;
    uint32_t rank, size;
    uint64_t tensor_count;
    uint64_t round;
} wc_tally;

/* For rank 0, which owns the channel. Both begin round 1, seated. */
wcast_status wc_tally_create(wc_tally *tally, wc_channel *channel, wcast_group group,
                             uint64_t tensor_count);

/* For the others: waits for a live owner's tally that is this group's and has the seat free. */
wcast_status wc_tally_join(wc_tally *tally, wc_channel *channel, wcast_group group, wc_wait *wait);

void wc_tally_close(wc_tally *tally);

static inline wc_seat *wc_tally_seat(const wc_tally *tally, uint32_t rank) {
    return &tally->header->seats[rank];
}

/* A rank's row of the table. */
static inline wc_box *wc_tally_boxes(const wc_tally *tally, uint32_t rank) {
    return (wc_box *)(tally->header->seats + tally->size) + rank * tally->tensor_count;
}

/* Tells the others that this rank has reached the stage. */
void wc_tally_reach(wc_tally *tally, wc_stage stage);

/* Waits until all whom the stage concerns have reached it. Fails if the round is aborted, and
 * aborts it if one of them is gone or the wait is over. */
wcast_status wc_tally_await(wc_tally *tally, wc_stage stage, wc_wait *wait);

/* Fails if the round is aborted or rank 0 is gone. */
wcast_status wc_tally_check(const wc_tally *tally);

/* Aborts the round, unless `status` is WCAST_OK or it has a fate, and yields the status. The others
 * get this thread's message. */
wcast_status wc_tally_abort(wc_tally *tally, wcast_status status);

/* For rank 0: decides to commit, or fails if the round has a fate. It must then move the head and
 * reach WC_COMMITTED. */
wcast_status wc_tally_commit(wc_tally *tally);

#endif
