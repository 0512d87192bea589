/* How one version crosses the link, once every rank is ready for it.
 *
 * It goes in chunks. Rank 0 announces each in a control message and then broadcasts it, and a last
 * message says whether they made a whole version. The first chunk may be a preamble. That has the
 * version's meta, and a bit for each tensor that has changed since the base, which is the newest
 * version that all mirrors have. Without those bits every tensor is sent.
 *
 * Neighbouring tensors that have changed form a stretch of the slot. The stretches are sent in
 * order, and each further chunk covers their next bytes in one of three ways:
 *
 *     direct      one stretch, which goes from slot to slot
 *     gathered    several stretches, which lie end to end in the scratch
 *     a patch     the differences of several from the base, in the scratch; only between hosts */
#ifndef WC_RELAY_TRANSFER_H
#define WC_RELAY_TRANSFER_H

#include "relay/collectives.h"

enum {
    WC_RELAY_CHUNK_BYTES = 16 << 20, /* the most that one covers, unless it is direct */
    WC_RELAY_CHUNK_PIECES = 4096
};

/* The control message by which the ranks get ready. Its sum counts the ranks of each kind. */
typedef struct wc_readiness {
    wc_message_header header;
    int64_t blocked, blocked_rank, out_of_time; /* for want of a slot */
    int64_t up_to_date;                         /* whose mirrors have the version already */
    int64_t receivers;                          /* have claimed a slot, for the link to fill */
    int64_t without_base;                       /* receivers that lack the base */
    int64_t on_gpu;
} wc_readiness;

/* The control message with which rank 0 announces a chunk, or ends the transfer. */
typedef struct wc_chunk_message {
    wc_message_header header;
    uint64_t size_bytes;    /* of the broadcast that follows; 0 in the last message */
    uint64_t covered_bytes; /* of the slot; more than its size for a patch, 0 for the preamble */
    uint64_t meta_bytes;    /* at the start of the preamble */

    /* Only in the last message. */
    wcast_version version; /* all zeros unless it arrived whole */
    uint64_t is_kept;
    uint64_t was_overwritten; /* a publisher needed the slot back */
} wc_chunk_message;

/* A position among the bytes of the changed tensors. It can be copied to look ahead. */
typedef struct wc_cursor {
    const wc_layout *layout;
    const uint8_t *changed; /* NULL for all */
    wc_span span;           /* the rest of the current stretch; empty at the end */
} wc_cursor;

wc_cursor wc_cursor_start(const wc_layout *layout, const uint8_t *changed);

/* Moves on, by at most the rest of the stretch. */
void wc_cursor_advance(wc_cursor *cursor, uint64_t size_bytes);

/* Moves on by up to `most_bytes`, and lists what it passed in at most WC_RELAY_CHUNK_PIECES pieces.
 * Returns how far it moved. */
uint64_t wc_cursor_cut(wc_cursor *cursor, uint64_t most_bytes, wc_patch_piece *pieces,
                       uint32_t *count);

static inline size_t wc_bits_bytes(const wc_layout *layout) {
    return ((size_t)layout->count + 7) / 8;
}

/* Allocates the relay's buffers for that layout, so that a transfer allocates nothing. */
wcast_status wc_transfer_reserve(wcast_relay *relay, const wc_layout *layout);
void wc_transfer_free(wcast_relay *relay);

/* Rank 0's half, for version `number` or with 0 the newest. A publisher may take the slot back,
 * unless the pin is `irrevocable`. Both halves leave the last message in *outcome. */
wcast_status wc_transfer_send(wcast_relay *relay, const wc_readiness *ranks, uint64_t number,
                              bool irrevocable, wc_chunk_message *outcome);

/* Every other rank's half. It commits a whole version, if it has claimed a slot. */
wcast_status wc_transfer_receive(wcast_relay *relay, wc_chunk_message *outcome);

#endif
