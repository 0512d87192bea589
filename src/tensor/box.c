/* Checks boxes within a tensor. Boxes that lie inside the tensor and do not overlap cover it
 * exactly if their sizes add up to its size. */
#include "tensor/box.h"

#include <inttypes.h>
#include <string.h>

wcast_status wc_box_of(const wcast_tensor *part, const int64_t *offset, const wcast_tensor *whole,
                       wc_box *box) {
    bool empty = wc_tensor_elements(part) == 0;
    *box = (wc_box){0};
    for (int i = 0; i < part->rank; i++) {
        box->shape[i] = part->shape[i];
        box->offset[i] = empty ? 0 : offset[i];
        if (!empty && (offset[i] < 0 || offset[i] > whole->shape[i] - part->shape[i]))
            return wc_fail(WCAST_ERR_MISMATCH,
                           "its shard %s, at %" PRId64 " in dimension %d, lies outside %s",
                           wc_tensor_format(part).text, offset[i], i, wc_tensor_format(whole).text);
    }
    return WCAST_OK;
}

uint64_t wc_box_view(const wc_box *box, const wcast_tensor *whole, int64_t *strides) {
    int64_t before = 0;
    wc_tensor_strides(whole, strides);
    for (int i = 0; i < whole->rank; i++)
        before += box->offset[i] * strides[i];
    return (uint64_t)before;
}

static bool is_replica(const wc_box *boxes, uint32_t own) {
    for (uint32_t lower = 0; lower < own; lower++)
        if (memcmp(&boxes[lower], &boxes[own], sizeof *boxes) == 0)
            return true;
    return false;
}

bool wc_boxes_overlap(const wc_box *a, const wc_box *b, const wcast_tensor *whole) {
    for (int i = 0; i < whole->rank; i++)
        if (a->offset[i] >= b->offset[i] + b->shape[i] ||
            b->offset[i] >= a->offset[i] + a->shape[i])
            return false;
    return true;
}

wcast_status wc_boxes_tile(const wc_box *boxes, uint32_t count, const wcast_tensor *whole,
                           uint32_t own, bool *writes) {
    uint64_t covered = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (is_replica(boxes, i))
            continue;
        for (uint32_t lower = 0; lower < i; lower++)
            if (wc_boxes_overlap(&boxes[lower], &boxes[i], whole))
                return wc_fail(WCAST_ERR_MISMATCH,
                               "the shards of ranks %u and %u overlap without being replicas",
                               lower, i);
        wcast_tensor part = {.rank = whole->rank, .shape = boxes[i].shape};
        covered += wc_tensor_elements(&part);
    }
    if (covered != wc_tensor_elements(whole))
        return wc_fail(WCAST_ERR_MISMATCH,
                       "the group's shards hold %" PRIu64 " of the %" PRIu64 " elements of %s; "
                       "a group must hold a whole copy of the model",
                       covered, wc_tensor_elements(whole), wc_tensor_format(whole).text);
    *writes = !is_replica(boxes, own);
    return WCAST_OK;
}
