/* A patch turns one version of some pieces, the base, into another, the result. It names both, and
 * carries the checksum of each piece of the result. docs/reference/patch-format.md defines it. */
#ifndef WC_PATCH_PATCH_H
#define WC_PATCH_PATCH_H

#include "base/util.h"
#include "kernels/host/isa.h"
#include "patch/pieces.h"

#include <weightcast/subscriber.h>

enum {
    WC_PATCH_HEADER_BYTES = 52, /* with the checksum that follows the table */
    WC_PATCH_ENTRY_BYTES = 12
};

/* The memory for making or applying one patch at a time. A zeroed one may be freed. */
typedef struct wc_patcher {
    const wc_isa *isa;
    WC_ARRAY(wc_piece_coding) codings;
    WC_ARRAY(wc_piece) found;   /* by wc_patch_find_pieces */
    wc_patch_workspace *spaces; /* one for each thread, of 11 MiB that are mostly untouched */
    unsigned space_count;
} wc_patcher;

/* Prepares for patches of up to `piece_count` pieces, so that they allocate nothing. `size_bytes`
 * is about the most that one will cover, and decides how many threads may share it. */
wcast_status wc_patcher_reserve(wc_patcher *patcher, uint32_t piece_count, uint64_t size_bytes);
void wc_patcher_free(wc_patcher *patcher);

typedef struct wc_patch {
    const wc_piece *pieces;
    uint32_t piece_count;
    /* The memory that the pieces' offsets refer to. Without a base, every piece goes whole. */
    const char *base;
    char *result;                               /* likewise; applying may write it over the base */
    wcast_version base_version, result_version; /* only the run and the number count */
    uint8_t *bytes;
    size_t size_bytes;
    bool stream; /* applying bypasses the cache */
} wc_patch;

/* The size of a patch in which every piece goes whole, which is the most that one can have. */
size_t wc_patch_room(const wc_piece *pieces, uint32_t piece_count);

/* Fills `bytes`, which has that room, and sets `size_bytes`. A version that is overwritten
 * meanwhile makes the patch wrong, but does no other harm. */
void wc_patch_make(wc_patcher *patcher, wc_patch *patch);

/* Fills the pieces of `result`, and sets `result_version`. Whatever the bytes are, it reads none
 * past their end and writes only within the pieces, which hold no version after a failure. That is
 * WCAST_ERR_MISMATCH for a patch of another base or other pieces, and else WCAST_ERR_REFUSED. */
wcast_status wc_patch_apply(wc_patcher *patcher, wc_patch *patch);

/* For bytes that begin with a patch of unknown pieces: finds those among `all` pieces of the
 * layout, sets them and the patch's own size, and prepares the patcher to apply it on this thread.
 */
wcast_status wc_patch_find_pieces(wc_patcher *patcher, wc_patch *patch, const wc_piece *all,
                                  uint32_t all_count);

/* What a few samples of the two versions suggest. */
typedef struct wc_patch_estimate {
    double whole_bytes, patch_bytes;
    double coding_ns; /* for making and then applying it, on the patcher's threads */
} wc_patch_estimate;
wc_patch_estimate wc_estimate_patch(const wc_patcher *patcher, const wc_patch *patch);

#endif
