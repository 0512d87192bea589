/* What a tensor's strides mean for a copy. All of these take a checked tensor with elements. */
#ifndef WC_TENSOR_GEOMETRY_H
#define WC_TENSOR_GEOMETRY_H

#include "kernels/op.h"
#include "tensor/tensor.h"

/* Checks the address and the strides, which the other two need done. A destination's elements
 * may not share memory with each other. */
wcast_status wc_geometry_check(const wcast_tensor *tensor, bool is_destination);

/* From the tensor's lowest address to one past its highest. */
typedef struct wc_bounds {
    uintptr_t begin, end;
} wc_bounds;
wc_bounds wc_geometry_bounds(const wcast_tensor *tensor);

/* Describes a copy between the tensor and a row-major one. False if it needs no walk. */
bool wc_geometry_walk(const wcast_tensor *tensor, bool is_source, wc_walk *walk);

/* The same between two tensors of one shape, of which only the strides matter. */
bool wc_geometry_walk_between(const wcast_tensor *source, const wcast_tensor *destination,
                              wc_walk *walk);

#endif
