/* Matching by name, and the checks that come before anything is written. */
#include "tensor/binding.h"

#include "tensor/geometry.h"

#include <stdlib.h>
#include <string.h>

enum { NAMES_AHEAD = 16 };

/* The addresses that a destination spans. */
typedef struct wc_address_range {
    wc_bounds bounds;
    const wcast_tensor *tensor;
} wc_address_range;

static bool is_stored(const wc_binding *binding, const wcast_tensor *tensor) {
    return wc_layout_find(binding->layout, binding->prefix, tensor->name) != WC_NO_TENSOR;
}

static bool same_description(const wc_binding *binding, const wcast_tensor *kept,
                             const wcast_tensor *given) {
    if (kept->data != given->data || kept->dtype != given->dtype || kept->rank != given->rank ||
        kept->device != given->device || !given->name)
        return false;
    if (kept->rank > 0 && (!given->shape || !kept->strides != !given->strides))
        return false;
    for (int i = 0; i < kept->rank; i++)
        if (kept->shape[i] != given->shape[i] ||
            (kept->strides && kept->strides[i] != given->strides[i]))
            return false;
    return kept->name ? strcmp(kept->name, given->name) == 0 : !is_stored(binding, given);
}

static bool same_shard(const wcast_shard *a, const wcast_shard *b, int dimensions) {
    for (int i = 0; i < dimensions; i++)
        if (a->whole_shape[i] != b->whole_shape[i] || a->offset[i] != b->offset[i])
            return false;
    return true;
}

static bool is_current(const wc_binding *binding, const wcast_tensor *tensors,
                       const wcast_shard *shards, size_t count) {
    if (!binding->valid || binding->count != count || (count > 0 && !tensors) ||
        binding->has_shards != (shards != NULL))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (i + NAMES_AHEAD < count) /* the caller's names may lie anywhere */
            __builtin_prefetch(tensors[i + NAMES_AHEAD].name);
        if (!same_description(binding, &binding->tensors.at[i], &tensors[i]) ||
            (shards && !same_shard(&binding->shards.at[i], &shards[i], tensors[i].rank)))
            return false;
    }
    return true;
}

/* The shard of the caller's tensor at that position, or NULL if it is a whole one. */
static const wcast_shard *shard_at(const wc_binding *binding, size_t position, int dimensions) {
    const wcast_shard *shard = binding->has_shards ? &binding->shards.at[position] : NULL;
    return shard && !same_shard(shard, &(wcast_shard){0}, dimensions) ? shard : NULL;
}

/* Checks that the tensor fits, and finds the box of the stored one that it stands for. */
static wcast_status find_box(const wc_binding *binding, const wcast_tensor *tensor,
                             const wcast_shard *shard, uint32_t index, wc_box *box) {
    wcast_tensor stored = binding->layout->tensors[index];
    if (binding->boxes) {
        *box = binding->boxes[index];
        stored.shape = box->shape;
        return wc_tensor_check_fit(tensor, &stored, "this rank's shard is");
    }
    wcast_tensor whole = *tensor;
    whole.shape = shard ? shard->whole_shape : tensor->shape;
    WC_TRY(wc_tensor_check_fit(&whole, &stored, "is stored as"));
    return wc_box_of(tensor, shard ? shard->offset : (wcast_shard){0}.offset, &stored, box);
}

static wcast_status note_device(wc_binding *binding, wcast_device device) {
    bool is_known = device == WCAST_HOST;
    binding->any_on_host |= is_known;
    for (size_t i = 0; i < binding->gpu_count; i++)
        is_known |= binding->gpus.at[i] == device;
    if (is_known)
        return WCAST_OK;
    WC_TRY(wc_reserve(binding->gpus, binding->gpu_count + 1));
    binding->gpus.at[binding->gpu_count++] = device;
    binding->gpu = binding->gpus.at[0];
    return WCAST_OK;
}

/* Moves the slot's end of an op to the box, and says whether the op needs the walk. */
static bool aim_at_box(const wc_binding *binding, const wcast_tensor *tensor, uint32_t index,
                       const wc_box *box, wc_op *op, wc_walk *walk) {
    int64_t strides[WCAST_MAX_RANK];
    uint64_t before = wc_box_view(box, &binding->layout->tensors[index], strides);
    wcast_tensor in_slot = {.rank = tensor->rank, .shape = tensor->shape, .strides = strides};
    if (binding->direction == WC_INTO_SLOT) {
        op->dst += before * op->dst_size;
        return wc_geometry_walk_between(tensor, &in_slot, walk);
    }
    op->src += before * op->src_size;
    return wc_geometry_walk_between(&in_slot, tensor, walk);
}

wc_op wc_op_between(const wcast_tensor *tensor, wcast_dtype stored, uint64_t offset,
                    wc_direction direction) {
    bool into_slot = direction == WC_INTO_SLOT;
    wc_op op = {.count = wc_tensor_elements(tensor),
                .src = into_slot ? (uintptr_t)tensor->data : offset,
                .dst = into_slot ? offset : (uintptr_t)tensor->data,
                .src_base = into_slot ? WC_BASE_ZERO : WC_BASE_SLOT,
                .dst_base = into_slot ? WC_BASE_SLOT : WC_BASE_ZERO,
                .src_dtype = (uint8_t)(into_slot ? tensor->dtype : stored),
                .dst_dtype = (uint8_t)(into_slot ? stored : tensor->dtype)};
    op.src_size = (uint8_t)wcast_dtype_size(op.src_dtype);
    op.dst_size = (uint8_t)wcast_dtype_size(op.dst_dtype);
    return op;
}

static wcast_status make_op(wc_binding *binding, const wcast_tensor *tensor, uint32_t index,
                            const wc_box *box, wc_op *op) {
    WC_TRY(wc_geometry_check(tensor, binding->direction == WC_OUT_OF_SLOT));
    WC_TRY(note_device(binding, tensor->device));
    WC_TRY(wc_reserve(binding->walks, binding->walk_count + 1));
    *op = wc_op_between(tensor, binding->layout->tensors[index].dtype,
                        binding->layout->locations[index].offset, binding->direction);
    op->averaged = wc_tensor_is_adjustable(&binding->layout->tensors[index]);
    wc_walk *walk = &binding->walks.at[binding->walk_count];
    if (aim_at_box(binding, tensor, index, box, op, walk))
        op->walk = (uint32_t)++binding->walk_count;
    return WCAST_OK;
}

/* Copies a description so that it outlives the call, and folds it into the digest. */
static void copy_description(wc_binding *binding, size_t position, const wcast_tensor *tensor,
                             uint32_t index, int64_t *extents) {
    wcast_tensor *kept = &binding->tensors.at[position];
    *kept = *tensor;
    kept->name = binding->layout->tensors[index].name + strlen(binding->prefix);
    kept->shape = extents;
    kept->strides = tensor->strides ? extents + tensor->rank : NULL;
    uint64_t digest = wc_mix(wc_mix(binding->digest, index), (uintptr_t)tensor->data);
    int64_t strides[WCAST_MAX_RANK];
    wc_tensor_strides(tensor, strides);
    const wcast_shard *shard = shard_at(binding, position, tensor->rank);
    for (int i = 0; i < tensor->rank; i++) {
        extents[i] = tensor->shape[i];
        extents[tensor->rank + i] = tensor->strides ? tensor->strides[i] : 0;
        digest = wc_mix(wc_mix(digest, (uint64_t)strides[i]), (uint64_t)tensor->shape[i]);
        digest = wc_mix(digest, shard ? (uint64_t)shard->offset[i] : 0);
    }
    binding->digest = wc_mix(digest, tensor->dtype);
}

/* Binds a destination that needs no op, if another name for the same tensor is stored. */
static bool bind_to_tied(wc_binding *binding, size_t position, const wcast_tensor *tensors,
                         int64_t *extents) {
    for (size_t i = 0; binding->direction == WC_OUT_OF_SLOT && i < binding->count; i++) {
        if (wc_tensor_compare_views(&tensors[position], &tensors[i]) != 0 ||
            !is_stored(binding, &tensors[i]))
            continue;
        uint32_t index = wc_layout_find(binding->layout, binding->prefix, tensors[i].name);
        copy_description(binding, position, &tensors[position], index, extents);
        binding->tensors.at[position].name = NULL;
        binding->bound.at[position] =
            (wc_bound){.index = index, .root = binding->layout->locations[index].root};
        return true;
    }
    return false;
}

static wcast_status bind_one(wc_binding *binding, size_t position, const wcast_tensor *tensors,
                             int64_t *extents) {
    const wcast_tensor *tensor = &tensors[position];
    uint32_t index = wc_layout_find(binding->layout, binding->prefix, tensor->name);
    if (index == WC_NO_TENSOR && bind_to_tied(binding, position, tensors, extents))
        return WCAST_OK;
    if (index == WC_NO_TENSOR)
        return wc_fail(WCAST_ERR_MISMATCH, "nothing is stored under the name \"%.100s%.200s\"%s",
                       binding->prefix, tensor->name,
                       wc_layout_nearest(binding->layout, binding->prefix, tensor->name).text);
    bool may_repeat = binding->has_shards && binding->direction == WC_OUT_OF_SLOT;
    if (binding->given.at[index] != WC_NO_TENSOR && !may_repeat)
        return wc_fail(WCAST_ERR_INVALID, "it is given twice");
    wc_box box;
    WC_TRY(find_box(binding, tensor, shard_at(binding, position, tensor->rank), index, &box));
    binding->given.at[index] = (uint32_t)position;
    copy_description(binding, position, tensor, index, extents);
    wc_bound *bound = &binding->bound.at[position];
    *bound = (wc_bound){.index = index, .root = binding->layout->locations[index].root};
    return wc_tensor_elements(tensor) ? make_op(binding, tensor, index, &box, &bound->op)
                                      : WCAST_OK;
}

/* Names that were tied at creation are stored once, so they must still be one tensor, and one op
 * serves them all. */
static wcast_status merge_tied_sources(wc_binding *binding) {
    uint32_t *given = binding->given.at;
    for (size_t i = 0; i < binding->count; i++) {
        uint32_t *writer = &given[binding->bound.at[i].root];
        if (*writer == WC_NO_TENSOR)
            *writer = (uint32_t)i;
        if (*writer == i)
            continue;
        const wcast_tensor *tensor = &binding->tensors.at[i], *twin = &binding->tensors.at[*writer];
        if (wc_tensor_elements(tensor) > 0 && wc_tensor_compare_views(tensor, twin) != 0)
            return wc_fail(WCAST_ERR_MISMATCH,
                           "tensors \"%.200s\" and \"%.200s\" were tied at creation and are stored "
                           "once, but now differ; tie them again or create it anew",
                           twin->name, tensor->name);
        binding->bound.at[i].op.count = 0;
    }
    return WCAST_OK;
}

static int compare_ranges(const void *left, const void *right) {
    const wc_address_range *a = left, *b = right;
    if (a->bounds.begin != b->bounds.begin)
        return a->bounds.begin < b->bounds.begin ? -1 : 1;
    int order = wc_tensor_compare_views(a->tensor, b->tensor);
    return order ? order : (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

static wc_bound *bound_of(wc_binding *binding, const wc_address_range *range) {
    return &binding->bound.at[range->tensor - binding->tensors.at];
}

/* Of two identical destinations only the second is written. */
static wcast_status merge_tied_destinations(wc_binding *binding, const wcast_tensor *first,
                                            const wcast_tensor *second) {
    wc_tie tie = {(uint32_t)(first - binding->tensors.at),
                  (uint32_t)(second - binding->tensors.at)};
    if (binding->has_shards &&
        !same_shard(&binding->shards.at[tie.first], &binding->shards.at[tie.second], first->rank))
        return wc_fail(WCAST_ERR_MISMATCH,
                       "tensors \"%.200s\" and \"%.200s\" are tied in the destination, but their "
                       "shards differ",
                       first->name, second->name);
    binding->bound.at[tie.first].op.count = 0;
    if (binding->bound.at[tie.first].root != binding->bound.at[tie.second].root)
        binding->ties.at[binding->tie_count++] = tie;
    return WCAST_OK;
}

/* Sorts the destinations by address, drops all but the last of identical ones, and counts them. */
static wcast_status sort_destinations(wc_binding *binding, size_t *distinct) {
    wc_address_range *ranges = binding->ranges.at;
    size_t count = 0;
    for (size_t i = 0; i < binding->count; i++) {
        const wcast_tensor *tensor = &binding->tensors.at[i];
        if (binding->bound.at[i].op.count > 0)
            ranges[count++] = (wc_address_range){wc_geometry_bounds(tensor), tensor};
    }
    qsort(ranges, count, sizeof *ranges, compare_ranges);
    for (size_t i = 0; i < count; i++) {
        if (i + 1 < count && wc_tensor_compare_views(ranges[i].tensor, ranges[i + 1].tensor) == 0)
            WC_TRY(merge_tied_destinations(binding, ranges[i].tensor, ranges[i + 1].tensor));
        else
            ranges[(*distinct)++] = ranges[i];
    }
    return WCAST_OK;
}

/* Where destinations share part of their memory the later name wins, as in load_state_dict. */
static wcast_status order_destinations(wc_binding *binding) {
    WC_TRY(wc_reserve(binding->ranges, binding->count));
    WC_TRY(wc_reserve(binding->ties, binding->count));
    const wc_address_range *ranges = binding->ranges.at;
    size_t count = 0;
    WC_TRY(sort_destinations(binding, &count));
    for (size_t first = 0, next; first < count; first = next) {
        uintptr_t end = ranges[first].bounds.end;
        const wcast_tensor *earliest = ranges[first].tensor;
        for (next = first + 1; next < count && ranges[next].bounds.begin < end; next++) {
            end = ranges[next].bounds.end > end ? ranges[next].bounds.end : end;
            earliest = ranges[next].tensor < earliest ? ranges[next].tensor : earliest;
        }
        for (size_t i = first; next - first > 1 && i < next; i++) {
            bound_of(binding, &ranges[i])->overlaps = true;
            bound_of(binding, &ranges[i])->follows = ranges[i].tensor != earliest;
        }
    }
    return WCAST_OK;
}

static uint32_t find_absent(const wc_binding *binding) {
    const wc_layout *layout = binding->layout;
    size_t prefix_length = strlen(binding->prefix);
    for (uint32_t i = 0; i < layout->count; i++)
        if (binding->given.at[i] == WC_NO_TENSOR &&
            strncmp(layout->tensors[i].name, binding->prefix, prefix_length) == 0)
            return i;
    return WC_NO_TENSOR;
}

/* A stream binds its tensors one by one, so this must not take a step for each of the layout's. */
static wcast_status clear_given(wc_binding *binding) {
    if (!binding->valid) {
        WC_TRY(wc_reserve(binding->given, binding->layout->count));
        memset(binding->given.at, 0xff, binding->layout->count * sizeof *binding->given.at);
        return WCAST_OK;
    }
    for (size_t i = 0; i < binding->count; i++) {
        const wc_bound *bound = &binding->bound.at[i];
        binding->given.at[bound->index] = binding->given.at[bound->root] = WC_NO_TENSOR;
    }
    return WCAST_OK;
}

static wcast_status reset(wc_binding *binding, const wcast_tensor *tensors,
                          const wcast_shard *shards, size_t count) {
    WC_TRY(clear_given(binding));
    binding->valid = binding->any_on_host = false;
    binding->serial++;
    binding->count = count;
    binding->gpu = WCAST_HOST;
    binding->gpu_count = binding->walk_count = binding->tie_count = binding->digest = 0;
    size_t extent_count = 0;
    for (size_t i = 0; i < count; i++)
        extent_count += 2 * (size_t)tensors[i].rank;
    WC_TRY(wc_reserve(binding->extents, extent_count));
    WC_TRY(wc_reserve(binding->tensors, count));
    WC_TRY(wc_reserve(binding->bound, count));
    binding->has_shards = shards != NULL;
    if (shards) {
        WC_TRY(wc_reserve(binding->shards, count));
        memcpy(binding->shards.at, shards, count * sizeof *shards);
    }
    return WCAST_OK;
}

wcast_status wc_bind(wc_binding *binding, const wcast_tensor *tensors, size_t count) {
    return wc_bind_regions(binding, tensors, NULL, count);
}

wcast_status wc_bind_regions(wc_binding *binding, const wcast_tensor *tensors,
                             const wcast_shard *shards, size_t count) {
    if (is_current(binding, tensors, shards, count))
        return WCAST_OK;
    WC_TRY(wc_tensors_check(tensors, count));
    WC_TRY(reset(binding, tensors, shards, count));
    int64_t *extents = binding->extents.at;
    for (size_t i = 0; i < count; i++) {
        WC_TRY(wc_about(bind_one(binding, i, tensors, extents), "tensor", tensors[i].name));
        extents += 2 * (size_t)tensors[i].rank;
    }
    binding->first_absent = find_absent(binding);
    WC_TRY(binding->direction == WC_INTO_SLOT ? merge_tied_sources(binding)
                                              : order_destinations(binding));
    binding->digest |= 1;
    binding->valid = true;
    return WCAST_OK;
}

wcast_status wc_binding_require(const wc_binding *binding, uint32_t index) {
    if (index == WC_NO_TENSOR ||
        (index != binding->first_absent && binding->given.at[index] != WC_NO_TENSOR))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH, "tensor \"%.200s\" is missing",
                   binding->layout->tensors[index].name + strlen(binding->prefix));
}

void wc_binding_free(wc_binding *binding) {
    free(binding->tensors.at);
    free(binding->gpus.at);
    free(binding->shards.at);
    free(binding->bound.at);
    free(binding->walks.at);
    free(binding->ties.at);
    free(binding->extents.at);
    free(binding->given.at);
    free(binding->ranges.at);
    *binding = (wc_binding){0};
}
