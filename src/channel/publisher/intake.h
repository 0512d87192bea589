/* What a streamed publish has been given so far. Its tensors come a few at a time and are gone
 * afterwards, so it cannot be checked as one binding. */
#ifndef WC_CHANNEL_INTAKE_H
#define WC_CHANNEL_INTAKE_H

#include "copy/copier.h"

/* Start from a zeroed one. */
typedef struct wc_intake {
    WC_ARRAY(struct wc_receipt) receipts;      /* for each tensor of the layout */
    WC_ARRAY(struct wc_written_region) pieces; /* each region that has come, in order */
    size_t piece_count;
    wc_failure failure; /* of a write, after which there can be no version */
} wc_intake;

/* Begins a version. */
wcast_status wc_intake_reset(wc_intake *intake, const wc_layout *layout);

/* Runs the transfer on these regions, to its end. Those of one name may not overlap. A tensor that
 * is tied to one which came earlier must leave the slot as it was. */
wcast_status wc_intake_write(wc_intake *intake, wc_copier *copier, const wc_transfer *transfer,
                             const wcast_tensor *tensors, const wcast_shard *shards, size_t count);

/* Fails if a write did, or if a tensor that the selection copies has not come whole. */
wcast_status wc_intake_check(wc_intake *intake, const wc_layout *layout, const uint8_t *selection);

void wc_intake_free(wc_intake *intake);

#endif
