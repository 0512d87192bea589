/* Strides: their limits, their reach, and their simplest form. */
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
    if ((uintptr_t)tensor->data % wc_dtype_alignment(tensor->dtype) != 0)
        return wc_fail(WCAST_ERR_INVALID, "its data is not aligned for %s; pass a copy",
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

bool wc_geometry_walk(const wcast_tensor *tensor, bool is_source, wc_walk *walk) {
    if (!tensor->strides)
        return false;
    *walk = (wc_walk){0};
    int64_t *strided = is_source ? walk->src_strides : walk->dst_strides;
    int64_t *dense = is_source ? walk->dst_strides : walk->src_strides;
    int64_t rank = 0;
    for (int i = 0; i < tensor->rank; i++) {
        int64_t extent = tensor->shape[i];
        if (extent == 1)
            continue;
        if (rank > 0 && strided[rank - 1] == tensor->strides[i] * extent)
            extent *= walk->shape[--rank];
        walk->shape[rank] = extent;
        strided[rank++] = tensor->strides[i];
    }
    for (int64_t i = rank - 1, step = 1; i >= 0; step *= walk->shape[i--])
        dense[i] = step;
    walk->rank = rank;
    return rank > 1 || (rank == 1 && strided[0] != 1);
}
