/* The processes that write each version together: the ranks of a sharded learner, or one publisher
 * alone, which is rank 0 of a group of one and needs no commit state. An epoch is one publish by
 * all the ranks.
 *
 *     wc_group_begin      counts the call
 *     wc_group_claim      gives every rank the same slot
 *     ...                 each writes its share
 *     epoch.end           the version appears once every rank has got here; or wc_group_give_up
 *
 * Rank 0 claims and commits as any writer does. Each other rank pins the claimed slot as a reader
 * would, then checks that the epoch has no outcome and that rank 0 lives, and only then writes.
 *
 * Rank 0 gives up a slot only after its epoch has an outcome, and a successor comes only after
 * rank 0's death. So whoever claims that slot next sees the pin. The slot is never used again while
 * a late rank could write to it, and is free once that rank has finished or died. */
#ifndef WC_CHANNEL_GROUP_H
#define WC_CHANNEL_GROUP_H

#include "channel/group/commit_state.h"
#include "channel/writer/writer.h"

/* One rank's hold on the slot that becomes the next version. */
typedef struct wc_epoch {
    wc_claim *claim; /* NULL except on rank 0 */
    uint32_t slot;
    wc_memory *memory;
    uint64_t number;
    bool is_full;      /* the version must set every tensor */
    wc_completion end; /* to run once this rank has stopped writing */
} wc_epoch;

/* One rank's view of its group. With `writer` set and the rest zeroed, it is a group of one. */
typedef struct wc_group {
    wc_writer *writer;
    wc_commit_state state;
    wc_box *boxes; /* this rank's shard of each tensor; NULL in a group of one */
    bool *writes;  /* false where a lower rank has a replica; NULL in a group of one */
    uint64_t calls;

    /* A sharded group has at most one epoch in flight. The completion that ends it owns these
     * fields and the commit state, until it clears `in_flight`. */
    _Atomic bool in_flight;
    wc_epoch epoch;
    int64_t timeout_ns;
    wc_failure failure;
} wc_group;

static inline bool wc_group_is_sharded(const wc_group *group) {
    return group->state.header != NULL;
}

static inline bool wc_group_leads(const wc_group *group) {
    return group->state.rank == 0;
}

/* Call it once every rank has joined and `boxes` is filled. It waits for the other ranks' boxes,
 * checks that together they tile each tensor, and fills `writes`. */
wcast_status wc_group_form(wc_group *group, wc_wait *wait);

/* Begins an epoch, which counts even if it fails. `before` is the status of the earlier publishes,
 * which a sharded rank must have waited for. If one of them failed, this epoch fails too. */
wcast_status wc_group_begin(wc_group *group, wcast_status before);

/* Between begin and claim: fails the epoch on every rank, unless `status` is WCAST_OK. */
wcast_status wc_group_abort(wc_group *group, wcast_status status);

/* Waits for the others to call with the same options, and for a slot. `selection` is what `only`
 * names. Rank 0 needs the writer lock. On success the epoch's end, or wc_group_give_up, must
 * follow. */
wcast_status wc_group_claim(wc_group *group, const wcast_publish_options *options,
                            const uint8_t *selection, wc_wait *wait, wc_epoch *epoch);

/* Ends the epoch without a version, because of `status`, and returns that status. */
wcast_status wc_group_give_up(wc_group *group, const wc_epoch *epoch, wcast_status status);

/* Whether an epoch has ended badly and wc_group_outcome has yet to say so. Never waits. */
bool wc_group_has_failed(const wc_group *group);

/* Call it with the status of a wait for completions. It reports and forgets the first epoch that
 * failed, and otherwise returns `waited`. */
wcast_status wc_group_outcome(wc_group *group, wcast_status waited);

/* No epoch may be in flight. */
void wc_group_close(wc_group *group);

#endif
