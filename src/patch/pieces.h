/* The pieces into which a patch cuts the tensors of a slot. */
#ifndef WC_PATCH_PIECES_H
#define WC_PATCH_PIECES_H

#include "tensor/layout.h"

/* Up to WC_PIECE_BYTES of one tensor. Pieces with consecutive numbers are neighbours in the slot.
 */
typedef struct wc_piece {
    uint64_t offset;
    uint32_t size_bytes;
    uint32_t number; /* among the pieces of all tensors, selected or not */
    wcast_dtype dtype;
} wc_piece;

/* Lists the pieces of the tensors that `selection` marks WC_COPY, or of all if that is NULL, and
 * gives their count. `pieces` may be NULL. */
uint32_t wc_list_pieces(const wc_layout *layout, const uint8_t *selection, wc_piece *pieces);

#endif
