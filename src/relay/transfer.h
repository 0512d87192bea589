/* How one version crosses the link, once every rank is ready for it.
 *
 * It goes in parcels. Rank 0 announces each in a vote and then broadcasts it, and a last vote says
 * whether they made a whole version. The first parcel may be the notes: the version's meta, and a
 * bit for each tensor that has changed since the base, the newest version that all mirrors have.
 * Without those bits every tensor is sent.
 *
 * The changed tensors' bytes are taken in order, and each further parcel covers the next so many:
 *
 *     direct      one stretch of a slot, which goes from slot to slot
 *     gathered    several, which lie end to end in the scratch
 *     a patch     of them against the base, in the scratch; only between hosts */
#ifndef WC_RELAY_TRANSFER_H
#define WC_RELAY_TRANSFER_H

#include "relay/collectives.h"

enum {
    WC_PARCEL_BYTES = 16 << 20, /* the most that one covers, unless it is direct */
    WC_PARCEL_PIECES = 4096
};

/* The ballot in which the ranks get ready. Each word counts ranks. */
typedef struct wc_readiness {
    wc_turnout turnout;
    int64_t blocked, blocked_rank, out_of_time; /* for want of a slot */
    int64_t holders;                            /* whose mirrors have the version already */
    int64_t takers;                             /* have claimed a slot, for the link to fill */
    int64_t baseless;                           /* takers that lack the base */
    int64_t on_gpu;
} wc_readiness;

/* Rank 0's ballot. */
typedef struct wc_parcel {
    wc_turnout turnout;
    uint64_t size_bytes;    /* of the broadcast that follows; 0 in the last vote */
    uint64_t covered_bytes; /* more than its size for a patch; 0 for the notes */
    uint64_t meta_bytes;    /* at the start of the notes */

    /* In the last vote. */
    wcast_version version; /* all zeros unless it arrived whole */
    uint64_t is_kept;
    uint64_t was_overwritten; /* a publisher needed the slot back */
} wc_parcel;

/* A place among the bytes of the changed tensors. A copy of it goes on by itself. */
typedef struct wc_cursor {
    const wc_layout *layout;
    const uint8_t *changed; /* NULL for all */
    wc_span span;           /* the rest of the present stretch; empty at the end */
} wc_cursor;

wc_cursor wc_cursor_start(const wc_layout *layout, const uint8_t *changed);

/* Moves on, by at most the rest of the stretch. */
void wc_cursor_advance(wc_cursor *cursor, uint64_t size_bytes);

/* Moves on by up to `most_bytes` and lists them, in at most WC_PARCEL_PIECES. Returns how far. */
uint64_t wc_cursor_cut(wc_cursor *cursor, uint64_t most_bytes, wc_patch_piece *pieces,
                       uint32_t *count);

static inline size_t wc_bits_bytes(const wc_layout *layout) {
    return ((size_t)layout->count + 7) / 8;
}

/* Makes the relay's room for the versions of that layout, so that moving one allocates no more. */
wcast_status wc_transfer_reserve(wcast_relay *relay, const wc_layout *layout);
void wc_transfer_free(wcast_relay *relay);

/* Rank 0's half, for version `number` or with 0 the newest. A publisher may take the slot back,
 * unless the relay `insists`. Both halves leave the last vote in *outcome. */
wcast_status wc_transfer_send(wcast_relay *relay, const wc_readiness *ranks, uint64_t number,
                              bool insists, wc_parcel *outcome);

/* Every other rank's half. It commits a whole version, if it has claimed a slot. */
wcast_status wc_transfer_receive(wcast_relay *relay, wc_parcel *outcome);

#endif
