/* Tracks which regions of which tensors a streamed publish has been given, to refuse one that comes
 * twice, one that is missing, and tied tensors that differ. */
#include "channel/publisher/stream_state.h"

#include "copy/digest.h"

#include <stdlib.h>
#include <string.h>

/* What has come of one tensor. Indices here count from 1, so that 0 means none. Tied tensors share
 * one place in the slot, and the root is the first of them in the layout. */
typedef struct wc_tensor_progress {
    uint64_t elements;   /* that have come under this name */
    size_t last_region;  /* of those */
    uint32_t first_name; /* for a root: the tensor under whose name its place is being filled */
    bool is_filled;      /* for a root: an earlier write has completed that */
} wc_tensor_progress;

typedef struct wc_written_region {
    wc_box box;
    uint32_t tensor;
    size_t earlier;  /* the piece of the same name that came before */
    uint64_t digest; /* of what it overwrites, or 0 if it is the first there */
} wc_written_region;

wcast_status wc_stream_state_reset(wc_stream_state *state, const wc_layout *layout) {
    WC_TRY(wc_reserve(state->progress, layout->count));
    memset(state->progress.at, 0, layout->count * sizeof(wc_tensor_progress));
    state->region_count = 0;
    state->failure.status = WCAST_OK;
    return WCAST_OK;
}

static bool is_copied(const uint8_t *selection, uint32_t root) {
    return !selection || selection[root] == WC_COPY;
}

/* Whether all that this process writes of the tensor has come under its name. */
static bool is_whole(const wc_stream_state *state, const wc_binding *source, uint32_t index) {
    wcast_tensor share = source->layout->tensors[index];
    share.shape = source->boxes ? source->boxes[index].shape : share.shape;
    return state->progress.at[index].elements == wc_tensor_elements(&share);
}

static wcast_status digest_region(const wc_layout *layout, const wc_transfer *transfer,
                                  const wc_written_region *region, uint64_t *digest) {
    return wc_digest(transfer->memory, layout->locations[region->tensor].offset,
                     &layout->tensors[region->tensor], &region->box, digest);
}

/* Records a bound tensor as the next region, unless some of it has come before. */
static wcast_status add_region(wc_stream_state *state, const wc_binding *source,
                               const wcast_tensor *tensor, const wcast_shard *shard) {
    uint32_t index = wc_layout_find(source->layout, "", tensor->name);
    const wcast_tensor *stored = &source->layout->tensors[index];
    wc_tensor_progress *progress = &state->progress.at[index];
    wc_written_region region = {.tensor = index, .earlier = progress->last_region};
    if (source->boxes)
        region.box = source->boxes[index];
    else
        WC_TRY(wc_box_of(tensor, shard ? shard->offset : (wcast_shard){0}.offset, stored,
                         &region.box));
    for (size_t i = region.earlier; i != 0; i = state->regions.at[i - 1].earlier)
        if (!shard || wc_boxes_overlap(&region.box, &state->regions.at[i - 1].box, stored))
            return wc_fail(shard ? WCAST_ERR_MISMATCH : WCAST_ERR_INVALID,
                           "%stensor \"%.200s\" is given twice", shard ? "a part of " : "",
                           tensor->name);
    state->regions.at[state->region_count++] = region;
    progress->last_region = state->region_count;
    progress->elements += wc_tensor_elements(tensor);
    return WCAST_OK;
}

/* Addresses cannot show that two names are still one tensor, since the caller may reuse memory
 * between writes. So the second is written over the first, and digests of the slot from before and
 * after must agree. */
static wcast_status before_writing(wc_stream_state *state, const wc_binding *source,
                                   const wc_transfer *transfer, wc_written_region *region) {
    const wc_layout *layout = source->layout;
    uint32_t root = layout->locations[region->tensor].root;
    wc_tensor_progress *place = &state->progress.at[root];
    if (place->first_name == 0)
        place->first_name = 1 + region->tensor;
    if (place->first_name == 1 + region->tensor || !is_copied(transfer->selection, root))
        return WCAST_OK;
    if (!is_whole(state, source, place->first_name - 1))
        return wc_fail(WCAST_ERR_INVALID,
                       "tensor \"%.200s\" is tied to \"%.200s\", which must come whole first",
                       layout->tensors[region->tensor].name,
                       layout->tensors[place->first_name - 1].name);
    return place->is_filled ? digest_region(layout, transfer, region, &region->digest) : WCAST_OK;
}

static wcast_status after_writing(wc_stream_state *state, const wc_binding *source,
                                  const wc_transfer *transfer, const wc_written_region *region) {
    const wc_layout *layout = source->layout;
    wc_tensor_progress *place = &state->progress.at[layout->locations[region->tensor].root];
    uint64_t digest = 0;
    place->is_filled |= is_whole(state, source, region->tensor);
    if (region->digest)
        WC_TRY(digest_region(layout, transfer, region, &digest));
    if (digest == region->digest)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "tensors \"%.200s\" and \"%.200s\" were tied at creation and are stored once, "
                   "but now differ; tie them again or create it anew",
                   layout->tensors[place->first_name - 1].name,
                   layout->tensors[region->tensor].name);
}

static wcast_status write_regions(wc_stream_state *state, wc_copier *copier,
                                  const wc_transfer *transfer, const wcast_tensor *tensors,
                                  const wcast_shard *shards, size_t count) {
    wc_binding *source = &copier->binding;
    if (shards && source->boxes)
        return wc_fail(WCAST_ERR_INVALID, "a rank writes the shards that it was created with");
    WC_TRY(wc_bind_regions(source, tensors, shards, count));
    WC_TRY(wc_reserve(state->regions, state->region_count + count));
    wc_written_region *regions = state->regions.at + state->region_count;
    for (size_t i = 0; i < count; i++) {
        WC_TRY(add_region(state, source, &tensors[i], shards ? &shards[i] : NULL));
        WC_TRY(before_writing(state, source, transfer, &regions[i]));
    }
    WC_TRY(wc_copier_run_to_end(copier, transfer));
    for (size_t i = 0; i < count; i++)
        WC_TRY(after_writing(state, source, transfer, &regions[i]));
    return WCAST_OK;
}

wcast_status wc_stream_state_write(wc_stream_state *state, wc_copier *copier,
                                   const wc_transfer *transfer, const wcast_tensor *tensors,
                                   const wcast_shard *shards, size_t count) {
    wcast_status status = write_regions(state, copier, transfer, tensors, shards, count);
    wc_failure_keep(&state->failure, status);
    return status;
}

wcast_status wc_stream_state_check(wc_stream_state *state, const wc_layout *layout,
                                   const uint8_t *selection) {
    WC_TRY(wc_failure_take(&state->failure));
    for (uint32_t i = 0; i < layout->count; i++)
        if (layout->locations[i].root == i && is_copied(selection, i) &&
            !state->progress.at[i].is_filled)
            return wc_fail(WCAST_ERR_MISMATCH, "%stensor \"%.200s\" is missing",
                           state->progress.at[i].first_name ? "a part of " : "",
                           layout->tensors[i].name);
    return WCAST_OK;
}

void wc_stream_state_free(wc_stream_state *state) {
    free(state->progress.at);
    free(state->regions.at);
}
