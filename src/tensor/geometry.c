/* Checks strides, finds the addresses that they span, and merges dimensions into the simplest
 * walk. */
#include "tensor/geometry.h"

#include <stdlib.h>

/* True unless each stride steps over all that the smaller ones reach. That also turns away a few
 * odd interleavings that do not overlap, which no slicing or transposing produces. */
static bool may_overlap_itself(const wcast_tensor *tensor, const int64_t *strides) {
    for (int i = 0; i < tensor->rank; i++) {
        int64_t below = 0;
        for (int j = 0; j < tensor->rank; j++)
            if (j != i && llabs(strides[j]) <= llabs(strides[i]))
                below += llabs(strides[j]) * (tensor->shape[j] - 1);
        if (tensor->shape[i] > 1 && llabs(strides[i]) <= below)
            return true;
    }
    return false;
}

wcast_status wc_geometry_check(const wcast_tensor *tensor, bool is_destination) {
    if (!tensor->data)
        return wc_fail(WCAST_ERR_INVALID, "it has no data");
    if (tensor->device != WCAST_HOST &&
        (uintptr_t)tensor->data % wc_dtype_alignment(tensor->dtype) != 0)
        return wc_fail(WCAST_ERR_INVALID,
                       "its data is not aligned as a GPU needs for %s; pass a copy",
                       wcast_dtype_name(tensor->dtype));
    if (!tensor->strides)
        return WCAST_OK;
    int64_t strides[WCAST_MAX_RANK];
    wc_tensor_strides(tensor, strides);
    for (int i = 0; i < tensor->rank; i++) {
        int64_t largest = (int64_t)WC_MAX_BYTES / tensor->shape[i];
        if (strides[i] > largest || strides[i] < -largest)
            return wc_fail(WCAST_ERR_LIMIT, "its strides reach past the limit of 64 TiB");
    }
    if (is_destination && may_overlap_itself(tensor, strides))
        return wc_fail(WCAST_ERR_INVALID,
                       "its elements share memory, as after expand(), so it cannot be written; "
                       "give it storage of its own");
    return WCAST_OK;
}

wc_bounds wc_geometry_bounds(const wcast_tensor *tensor) {
    int64_t strides[WCAST_MAX_RANK], size = (int64_t)wcast_dtype_size(tensor->dtype);
    wc_tensor_strides(tensor, strides);
    wc_bounds bounds = {(uintptr_t)tensor->data, (uintptr_t)tensor->data + (uintptr_t)size};
    for (int i = 0; i < tensor->rank; i++)
        *(strides[i] < 0 ? &bounds.begin : &bounds.end) +=
            (uintptr_t)(strides[i] * (tensor->shape[i] - 1) * size);
    return bounds;
}

bool wc_geometry_walk_between(const wcast_tensor *source, const wcast_tensor *destination,
                              wc_walk *walk) {
    if (!source->strides && !destination->strides)
        return false;
    int64_t from[WCAST_MAX_RANK], to[WCAST_MAX_RANK], dimensions = 0;
    wc_tensor_strides(source, from);
    wc_tensor_strides(destination, to);
    *walk = (wc_walk){0};
    for (int i = 0; i < source->rank; i++) {
        int64_t extent = source->shape[i];
        if (extent == 1)
            continue;
        if (dimensions > 0 && walk->src_strides[dimensions - 1] == from[i] * extent &&
            walk->dst_strides[dimensions - 1] == to[i] * extent)
            extent *= walk->shape[--dimensions];
        walk->shape[dimensions] = extent;
        walk->src_strides[dimensions] = from[i];
        walk->dst_strides[dimensions++] = to[i];
    }
    walk->dimensions = dimensions;
    wc_walk_finish(walk);
    return dimensions > 1 ||
           (dimensions == 1 && (walk->src_strides[0] != 1 || walk->dst_strides[0] != 1));
}

bool wc_geometry_walk(const wcast_tensor *tensor, bool is_source, wc_walk *walk) {
    wcast_tensor dense = {.rank = tensor->rank, .shape = tensor->shape};
    return wc_geometry_walk_between(is_source ? tensor : &dense, is_source ? &dense : tensor, walk);
}
