/* One step of a relay, whatever the link:
 *
 *     all-reduce    rank 0 says what is new: a tensor table, versions, releases, the channel's end
 *     broadcast     the table, if the channel is new; each rank then opens its mirror
 *     forward       each version that the mirrors lack: the newest, and the kept ones */
#ifndef WC_RELAY_STEP_H
#define WC_RELAY_STEP_H

#include "relay/forward.h"

/* The control message with which rank 0 begins a step. */
typedef struct wc_step_message {
    wc_message_header header;
    uint64_t ended;                   /* the mirrors are to close */
    uint64_t learner;                 /* a wcast_learner_state */
    uint64_t table_bytes, slot_count; /* both 0 unless a new table follows */
    wc_numbering numbering;
    uint64_t newest; /* a number that the mirrors have yet to reach, or 0 */
    uint64_t last;   /* with `ended`: the number of a finished learner's last version, or 0 */
    wcast_kept kept;
    wc_forecast forecast;

    /* From the other ranks: how many have a learner on their host, and the sum of their numbers. */
    int64_t learners_elsewhere, learner_rank;
} wc_step_message;

/* Collective. It may leave a slot claimed when it fails. */
wcast_status wc_relay_step(wcast_relay *relay, bool wait);

#endif
