/* What a publisher has more when it is one rank of a sharded learner.
 *
 * Rank 0 owns the channel, and claims and commits as any publisher does. Each other rank pins the
 * claimed slot as a reader would, then sees that the round has no fate and rank 0 lives, and only
 * then writes. Rank 0 gives a slot back only after its round's fate is set, and a successor comes
 * only after its death, so whoever claims that slot next sees the pin: it is never used again
 * while a late rank could write to it, and comes back when that rank has finished or died. */
#ifndef WC_CHANNEL_RANKS_H
#define WC_CHANNEL_RANKS_H

#include "backend/staging.h"
#include "channel/publisher.h"
#include "channel/tally.h"

typedef struct wc_ranks {
    wc_tally tally;
    wc_box *boxes; /* this rank's, for each tensor of the layout */
    bool *writes;  /* false where a lower rank has a replica */
    wc_staging staging;
    uint64_t calls; /* to publish or withdraw */

    /* The round in flight, of which there is one at most. Its completion has all of this, and the
     * tally, until it clears `in_flight`. */
    _Atomic bool in_flight;
    uint32_t slot;
    wc_claim *claim; /* rank 0's */
    int64_t timeout_ns;
    wc_failure failure;
} wc_ranks;

wcast_status wc_ranks_publish(wcast_publisher *publisher, const wcast_tensor *tensors, size_t count,
                              const wcast_publish_options *options, uint64_t *version);

/* Waits for the round in flight, and reports its failure. */
wcast_status wc_ranks_settle(wcast_publisher *publisher, wc_wait *wait);

/* Settles and frees publisher->ranks, whatever that reports. */
wcast_status wc_ranks_close(wcast_publisher *publisher);

#endif
