/* What a streamed publish has been given so far. Its tensors come a few at a time and are gone
 * afterwards, so they cannot be checked all together as in an ordinary publish. */
#ifndef WC_CHANNEL_STREAM_STATE_H
#define WC_CHANNEL_STREAM_STATE_H

#include "copy/copier.h"

/* Start from a zeroed one. */
typedef struct wc_stream_state {
    WC_ARRAY(struct wc_tensor_progress) progress; /* for each tensor of the layout */
    WC_ARRAY(struct wc_written_region) regions;   /* each region that has come, in order */
    size_t region_count;
    wc_failure failure; /* of a write, after which there can be no version */
} wc_stream_state;

/* Begins a version. */
wcast_status wc_stream_state_reset(wc_stream_state *state, const wc_layout *layout);

/* Runs the transfer on these regions, to its end. Those of one name may not overlap. A tensor that
 * is tied to one which came earlier must leave the slot as it was. */
wcast_status wc_stream_state_write(wc_stream_state *state, wc_copier *copier,
                                   const wc_transfer *transfer, const wcast_tensor *tensors,
                                   const wcast_shard *shards, size_t count);

/* Fails if a write did, or if a tensor that the selection copies has not come whole. */
wcast_status wc_stream_state_check(wc_stream_state *state, const wc_layout *layout,
                                   const uint8_t *selection);

void wc_stream_state_free(wc_stream_state *state);

#endif
