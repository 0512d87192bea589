/* Forwards one version: every rank claims a slot of its mirror, and then the version is sent.
 *
 * Agreeing on the slots and announcing the first chunk take two all-reduces, which for a small
 * model last longer than the broadcast. So the step's own message carries a forecast. Each rank
 * says whether it is ready for the next version, and rank 0 announces that version's first chunk as
 * if all were. If they are, each claims its slot and the broadcast follows at once. If not, the
 * announcement is void. */
#ifndef WC_RELAY_FORWARD_H
#define WC_RELAY_FORWARD_H

#include "relay/transfer.h"

/* A part of the step's control message. */
typedef struct wc_forecast {
    int64_t unready; /* ranks that lack the base, or might have to wait for a slot or add one */
    wc_chunk first;  /* of the newest version, or zeros */
} wc_forecast;

static inline bool wc_forecast_holds(const wc_forecast *forecast) {
    return forecast->first.size_bytes != 0 && forecast->unready == 0;
}

/* Fills in this rank's part. Rank 0 sets `is_next` if the step will begin by forwarding the newest
 * version, and may then pin it in *send. Call wc_transfer_unpin even after a failure. */
wcast_status wc_relay_forecast(wcast_relay *relay, bool is_next, wc_forecast *forecast,
                               wc_sending *send);

/* Collective: sends every mirror version `number`, or with `or_later` the newest. Does nothing if
 * rank 0 can no longer pin it. `first` is NULL, or the chunk of a forecast that holds, and then
 * *send is as that left it. A failure may leave a slot claimed, and one pinned in *send. */
wcast_status wc_relay_forward(wcast_relay *relay, uint64_t number, bool or_later,
                              const wc_chunk *first, wc_sending *send);

#endif
