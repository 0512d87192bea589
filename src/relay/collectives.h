/* What the ranks of a relay do together: votes and broadcasts.
 *
 * A vote sums one small struct of 64-bit words, a ballot. Every rank takes the same branches,
 * because each depends on a vote alone; a rank's own failure goes into its next vote, and so ends
 * the step for all. Nothing that a broadcast brought is committed before the vote after it: a rank
 * that gave up may have passed on garbage. */
#ifndef WC_RELAY_COLLECTIVES_H
#define WC_RELAY_COLLECTIVES_H

#include "relay/relay.h"

/* The start of every ballot, which the vote fills in. */
typedef struct wc_turnout {
    int64_t serial; /* the vote's number, so that its sum shows that all took part */
    int64_t failures, failed_rank;
} wc_turnout;

/* `own` is how this rank has fared since the last vote. */
wcast_status wc_vote(wcast_relay *relay, wcast_status own, wc_turnout *ballot, size_t size_bytes);
#define WC_VOTE(relay, own, ballot) wc_vote(relay, own, &(ballot)->turnout, sizeof *(ballot))

/* A vote on nothing else. */
static inline wcast_status wc_agree(wcast_relay *relay, wcast_status own) {
    return wc_vote(relay, own, &(wc_turnout){0}, sizeof(wc_turnout));
}

wcast_status wc_sum(const wcast_relay *relay, void *words, size_t size_bytes);
wcast_status wc_broadcast(const wcast_relay *relay, void *data, size_t size_bytes);

/* Sleeps for the link's pause. All ranks left the last vote together, so they also come to the next
 * one together. */
wcast_status wc_pause(const wcast_relay *relay);

/* Fails for something from rank 0 that no sound relay would send. */
wcast_status wc_fail_damaged(const char *what);

#endif
