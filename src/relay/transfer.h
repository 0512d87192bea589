/* How one version crosses the link, once every rank is ready for it.
 *
 * It goes in chunks. Rank 0 announces each in a control message and then broadcasts it, and a last
 * message says whether they made a whole version. The first chunk may be a preamble. That has the
 * version's meta, and a bit for each tensor that has changed since the base, which is the newest
 * version that all mirrors have. Without those bits every tensor is sent.
 *
 * The pieces of those tensors are sent in order. Neighbouring pieces form a stretch of the slot,
 * and each further chunk covers the next pieces in one of three ways:
 *
 *     direct      one stretch, which goes from slot to slot
 *     gathered    several stretches, which lie end to end in the scratch
 *     a patch     their differences from the base, in the scratch; only between hosts
 *
 * If a patch fails its checks on any rank, no rank commits the version, and it is sent again with
 * every tensor whole. The same happens if a rank has counted on a slot and cannot claim it. */
#ifndef WC_RELAY_TRANSFER_H
#define WC_RELAY_TRANSFER_H

#include "relay/collectives.h"

/* The most that the pieces of a chunk in the scratch add up to, if each is counted with
 * WC_RELAY_PIECE_EXTRA. That covers the padding in a stretch, and the header and table of a patch.
 * A patch is short and touches little of its room, so it covers more, to save round trips. */
enum {
    WC_RELAY_PIECE_EXTRA = 256,
    WC_RELAY_CHUNK_BYTES = 16 * (WC_PIECE_BYTES + WC_RELAY_PIECE_EXTRA),
    WC_RELAY_PATCHED_BYTES = 4 * WC_RELAY_CHUNK_BYTES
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

/* How rank 0 announces a chunk. */
typedef struct wc_chunk {
    uint64_t size_bytes;  /* of the broadcast that follows; 0 if none does */
    uint64_t piece_count; /* 0 for the preamble */
    uint64_t is_patch;
    uint64_t meta_bytes; /* at the start of the preamble */
} wc_chunk;

/* The control message with which rank 0 announces a chunk, or without one ends the transfer. */
typedef struct wc_chunk_message {
    wc_message_header header;
    wc_chunk chunk;
    uint64_t refusals; /* from the other ranks: how many cannot commit this transfer */

    /* Only in the last message. */
    wcast_version version; /* all zeros unless rank 0 has sent all of it; void if refused */
    uint64_t is_kept;
    uint64_t was_overwritten; /* a publisher needed the slot back */
} wc_chunk_message;

/* Some of the pieces that are being sent. */
typedef struct wc_pieces {
    const wc_piece *at;
    uint32_t count;
} wc_pieces;

/* Lists the pieces of the tensors that are marked WC_COPY, or of all, in the relay's own array. */
wc_pieces wc_transfer_list(wcast_relay *relay, const wc_layout *layout, const uint8_t *changed);

/* Takes the first `count` pieces off the list. */
wc_pieces wc_take_pieces(wc_pieces *list, uint32_t count);

/* Whether pieces, of which there must be some, form one stretch. */
static inline bool wc_is_one_stretch(wc_pieces pieces) {
    return pieces.at[pieces.count - 1].number - pieces.at->number == pieces.count - 1;
}

/* The size of the chunk that carries these pieces without a patch. */
uint64_t wc_stretches_bytes(wc_pieces pieces);

/* Copies their stretches from a slot to the scratch, or back. */
typedef enum wc_packing { WC_GATHER, WC_SCATTER } wc_packing;
wcast_status wc_copy_stretches(wcast_relay *relay, wc_pieces pieces, char *slot, wc_packing way);

static inline size_t wc_bits_bytes(const wc_layout *layout) {
    return ((size_t)layout->count + 7) / 8;
}

/* Allocates the relay's buffers for that layout, so that a transfer allocates nothing. */
wcast_status wc_transfer_reserve(wcast_relay *relay, const wc_layout *layout);
void wc_transfer_free(wcast_relay *relay);

/* Rank 0's state during a transfer. A zeroed one holds nothing. */
typedef struct wc_sending {
    wcast_relay *relay;
    wc_readiness ranks;
    wc_arena *arena;   /* the source's, or that of rank 0's own mirror */
    uint32_t slot;     /* pinned, or WC_NO_SLOT */
    bool is_revocable; /* the pin is one that a publisher may revoke */
    bool is_kept;
    wcast_version version;
    const char *base;       /* where the base lies, while patches can be made */
    bool is_refused;        /* a rank has refused it, so the rest is not worth sending */
    const uint8_t *changed; /* NULL for all tensors */
    wc_pieces rest;

    /* The chunk that has been packed. */
    wc_chunk chunk;
    void *data;
    bool is_announced;
} wc_sending;

/* Begins rank 0's half, with no collective: pins version `number`, or with 0 the newest, and packs
 * the first chunk. A publisher may take the slot back, unless the pin is `irrevocable`. Call
 * wc_transfer_unpin even after a failure. */
wcast_status wc_transfer_prepare(wcast_relay *relay, const wc_readiness *ranks, uint64_t number,
                                 bool irrevocable, wc_sending *send);

/* The rest of rank 0's half. `own` is the status of the preparation. Both halves leave the last
 * message in *outcome. */
wcast_status wc_transfer_send(wc_sending *send, wcast_status own, wc_chunk_message *outcome);
void wc_transfer_unpin(wc_sending *send);

/* Every other rank's half. It commits a whole version, if it has claimed a slot. `first` is NULL
 * unless that chunk has been announced already. */
wcast_status wc_transfer_receive(wcast_relay *relay, const wc_chunk *first,
                                 wc_chunk_message *outcome);

#endif
