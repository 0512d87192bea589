/* A patch is the difference between two versions of some pieces of memory, for a link that is
 * slower than memory. It compares bits in units of two bytes, whatever the dtype.
 *
 * It begins with a uint32 for each piece: how many bytes of what follows are that piece's, or 0 if
 * the piece has not changed. A piece is cut into blocks of 256 units, and each block is
 *
 *     a count below 255, and for each changed unit its index in the block and its new bytes; or
 *     the byte 255 and the whole block, where that is shorter. */
#ifndef WC_KERNELS_HOST_PATCH_H
#define WC_KERNELS_HOST_PATCH_H

#include "kernels/host/isa.h"

enum {
    WC_PATCH_ALIGNMENT = 64,
    WC_PATCH_UNIT_BYTES = 2,
    WC_PATCH_ENTRY_BYTES = 1 + WC_PATCH_UNIT_BYTES,
    WC_PATCH_BLOCK_BYTES = 256 * WC_PATCH_UNIT_BYTES,
    WC_PATCH_WHOLE_BLOCK = 255,
    WC_PATCH_PIECE_BYTES = 256 << 10 /* at most; one thread's work at a time */
};

/* Its offset and size are multiples of WC_PATCH_ALIGNMENT, as are the addresses of both versions.
 */
typedef struct wc_patch_piece {
    uint64_t offset, size_bytes;
    uint64_t patch_offset, patch_bytes; /* for the kernels' own use */
} wc_patch_piece;

typedef struct wc_patch {
    wc_patch_piece *pieces;
    uint32_t piece_count;
    const char *base; /* the version that both ends have */
    char *now;        /* the other, which applying writes; it may then be the base itself */
    uint8_t *bytes;
    size_t size_bytes;
    const wc_isa *isa;
    bool stream; /* applying bypasses the cache */
} wc_patch;

/* The most room that a patch can take. */
static inline size_t wc_patch_room(size_t covered_bytes, size_t piece_count) {
    return covered_bytes + covered_bytes / WC_PATCH_BLOCK_BYTES +
           piece_count * (sizeof(uint32_t) + 1);
}

/* Whether, going by a few samples, a patch of these bytes would be under half their length. */
bool wc_patch_looks_short(const char *now, const char *base, size_t size_bytes);

/* Fills `bytes`, which has wc_patch_room, and sets `size_bytes`. A version that is overwritten
 * meanwhile makes the patch wrong, but does no other harm. */
void wc_patch_make(wc_patch *patch);

/* False if the bytes are no patch of such pieces. Whatever they are, it reads none past their end
 * and writes only within the pieces. */
bool wc_patch_apply(const wc_patch *patch);

#endif
