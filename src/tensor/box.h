/* A box is a rectangular part of a tensor, such as the one that a rank of a sharded learner
 * holds. */
#ifndef WC_TENSOR_BOX_H
#define WC_TENSOR_BOX_H

#include "tensor/tensor.h"

/* Dimensions past the tensor's own are 0, and so is all of an empty box's offset. */
typedef struct wc_box {
    int64_t offset[WCAST_MAX_RANK], shape[WCAST_MAX_RANK];
} wc_box;

/* The box of a checked tensor that lies at `offset` in `whole`. Fails if it sticks out. */
wcast_status wc_box_of(const wcast_tensor *part, const int64_t *offset, const wcast_tensor *whole,
                       wc_box *box);

/* Describes the box as a view of the row-major `whole`, whose strides it stores in `strides`.
 * Gives the number of elements before its first. */
uint64_t wc_box_view(const wc_box *box, const wcast_tensor *whole, int64_t *strides);

/* Whether two boxes of `whole` have an element in common. */
bool wc_boxes_overlap(const wc_box *a, const wc_box *b, const wcast_tensor *whole);

/* Checks that one box for each rank, replicas aside, tiles `whole`. Sets *writes unless a box
 * before boxes[own] is the same. */
wcast_status wc_boxes_tile(const wc_box *boxes, uint32_t count, const wcast_tensor *whole,
                           uint32_t own, bool *writes);

#endif
