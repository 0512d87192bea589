/* What the ranks of a relay do together: all-reduces and broadcasts.
 *
 * An all-reduce sums a control message, which is a small struct of 64-bit words. When rank 0 has
 * something to say, the others send zeros. Every rank takes the same branches, because each branch
 * depends only on such a sum. A rank's own failure goes into its next message, and so ends the step
 * for all. What a broadcast brought is committed only after the next all-reduce, because a rank
 * that gave up may have passed on garbage.
 *
 * A rank hears from the others only when a call of its link ends. So a broadcast takes several
 * calls, which rank 0 sizes by the link's speed, and a slow link is not taken for a silent one. */
#ifndef WC_RELAY_COLLECTIVES_H
#define WC_RELAY_COLLECTIVES_H

#include "relay/relay.h"

/* The start of every control message. wc_all_reduce fills it in. */
typedef struct wc_message_header {
    int64_t serial; /* counts the all-reduces, so its sum shows that the ranks are in step */
    int64_t failures, failed_rank;
    uint64_t call_bytes; /* from rank 0, for the broadcast that follows */
    int64_t applying_ns; /* from the others: how long the last chunk's patch took them */
} wc_message_header;

/* Sums the message over all ranks. `own` is the status of this rank's work since the last one. If
 * that is a failure on any rank, the call fails on all. */
wcast_status wc_all_reduce(wcast_relay *relay, wcast_status own, wc_message_header *message,
                           size_t size_bytes);
#define WC_ALL_REDUCE(relay, own, message)                                                         \
    wc_all_reduce(relay, own, &(message)->header, sizeof *(message))

/* Only finds out whether any rank has failed. */
static inline wcast_status wc_agree(wcast_relay *relay, wcast_status own) {
    return wc_all_reduce(relay, own, &(wc_message_header){0}, sizeof(wc_message_header));
}

wcast_status wc_sum(wcast_relay *relay, void *words, size_t size_bytes);
wcast_status wc_broadcast(wcast_relay *relay, void *data, size_t size_bytes);

/* Sleeps for the link's pause. All ranks left the last all-reduce together, so they also come to
 * the next one together. */
wcast_status wc_pause(const wcast_relay *relay);

/* Fails for something that arrived from rank 0, but that no working relay would send. */
wcast_status wc_fail_damaged(const char *what);

#endif
