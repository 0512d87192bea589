/* A way into a slot for shards that cannot reach it, as on a GPU without peer access.
 *
 * The copier's own bounce moves whole tensors, which would overwrite other ranks' shards. Here one
 * copy packs the shards into a pinned buffer of their own size, and a second, run by whoever does
 * reach the slot, spreads them out. */
#ifndef WC_BACKEND_STAGING_H
#define WC_BACKEND_STAGING_H

#include "backend/copier.h"

/* Start from a zeroed one. Must not move once used. */
typedef struct wc_staging {
    wc_layout layout; /* of the shards alone, in the order of the slot's */
    wc_memory buffer;
    const wc_gpu *gpu;
    wcast_device allocated_by;
    wc_copier pack, spread;
    WC_ARRAY(wcast_tensor) packed;
    WC_ARRAY(uint8_t) selection;
} wc_staging;

/* Whether the copier's bound shards need it. */
bool wc_staging_needed(const wc_copier *copier, wc_memory *slot);

/* Does what wc_copier_run would, and waits for it. The transfer needs a selection and a completion,
 * and the copier must always have the same layout and boxes. */
wcast_status wc_staging_run(wc_staging *staging, const wc_copier *copier,
                            const wc_transfer *transfer);

/* Keeps the thread's message. */
void wc_staging_close(wc_staging *staging);

#endif
