/* Matching by name, and the checks that come before anything is written. */
#include "tensor/binding.h"

#include "tensor/geometry.h"

#include <stdlib.h>
#include <string.h>

enum { NAMES_AHEAD = 16 };

/* The addresses that a destination spans. */
typedef struct wc_reach {
    wc_bounds bounds;
    const wcast_tensor *tensor;
} wc_reach;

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

static bool is_current(const wc_binding *binding, const wcast_tensor *tensors, size_t count) {
    if (!binding->valid || binding->count != count || (count > 0 && !tensors))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (i + NAMES_AHEAD < count) /* the caller's names may lie anywhere */
            __builtin_prefetch(tensors[i + NAMES_AHEAD].name);
        if (!same_description(binding, &binding->tensors.at[i], &tensors[i]))
            return false;
    }
    return true;
}

static wcast_status check_fit(const wc_binding *binding, const wcast_tensor *tensor,
                              uint32_t index) {
    wcast_tensor stored = binding->layout->tensors[index];
    if (binding->boxes)
        stored.shape = binding->boxes[index].shape;
    return wc_tensor_check_fit(tensor, &stored,
                               binding->boxes ? "this rank's shard is" : "is stored as");
}

static wcast_status note_device(wc_binding *binding, wcast_device device) {
    if (device == WCAST_HOST)
        binding->any_on_host = true;
    else if (binding->gpu == WCAST_HOST)
        binding->gpu = device;
    else if (binding->gpu != device)
        return wc_fail(WCAST_ERR_LIMIT,
                       "it is on cuda:%d and others are on cuda:%d; one call can use one GPU",
                       WCAST_CUDA_ORDINAL(device), WCAST_CUDA_ORDINAL(binding->gpu));
    return WCAST_OK;
}

/* Moves a run's destination to the shard's box, and says whether that takes the walk. */
static bool aim_at_box(const wc_binding *binding, const wcast_tensor *shard, uint32_t index,
                       wc_run *run, wc_walk *walk) {
    int64_t strides[WCAST_MAX_RANK];
    run->dst += run->dst_size *
                wc_box_view(&binding->boxes[index], &binding->layout->tensors[index], strides);
    wcast_tensor box = {.rank = shard->rank, .shape = shard->shape, .strides = strides};
    return wc_geometry_walk_between(shard, &box, walk);
}

wc_run wc_run_between(const wcast_tensor *tensor, wcast_dtype stored, uint64_t offset,
                      wc_direction direction) {
    bool into_slot = direction == WC_INTO_SLOT;
    wc_run run = {.count = wc_tensor_elements(tensor),
                  .src = into_slot ? (uintptr_t)tensor->data : offset,
                  .dst = into_slot ? offset : (uintptr_t)tensor->data,
                  .src_base = into_slot ? WC_BASE_ZERO : WC_BASE_SLOT,
                  .dst_base = into_slot ? WC_BASE_SLOT : WC_BASE_ZERO,
                  .src_dtype = (uint8_t)(into_slot ? tensor->dtype : stored),
                  .dst_dtype = (uint8_t)(into_slot ? stored : tensor->dtype)};
    run.src_size = (uint8_t)wcast_dtype_size(run.src_dtype);
    run.dst_size = (uint8_t)wcast_dtype_size(run.dst_dtype);
    return run;
}

static wcast_status make_run(wc_binding *binding, const wcast_tensor *tensor, uint32_t index,
                             wc_run *run) {
    WC_TRY(wc_geometry_check(tensor, binding->direction == WC_OUT_OF_SLOT));
    WC_TRY(note_device(binding, tensor->device));
    WC_TRY(wc_reserve(binding->walks, binding->walk_count + 1));
    *run = wc_run_between(tensor, binding->layout->tensors[index].dtype,
                          binding->layout->places[index].offset, binding->direction);
    bool into_slot = binding->direction == WC_INTO_SLOT;
    run->averaged = wc_tensor_is_adjustable(&binding->layout->tensors[index]);
    wc_walk *walk = &binding->walks.at[binding->walk_count];
    if (binding->boxes ? aim_at_box(binding, tensor, index, run, walk)
                       : wc_geometry_walk(tensor, into_slot, walk))
        run->walk = (uint32_t)++binding->walk_count;
    return WCAST_OK;
}

/* Copies a description so that it outlives the call, and folds it into the digest. */
static void keep(wc_binding *binding, size_t position, const wcast_tensor *tensor, uint32_t index,
                 int64_t *extents) {
    wcast_tensor *kept = &binding->tensors.at[position];
    *kept = *tensor;
    kept->name = binding->layout->tensors[index].name + strlen(binding->prefix);
    kept->shape = extents;
    kept->strides = tensor->strides ? extents + tensor->rank : NULL;
    uint64_t digest = wc_mix(wc_mix(binding->digest, index), (uintptr_t)tensor->data);
    int64_t strides[WCAST_MAX_RANK];
    wc_tensor_strides(tensor, strides);
    for (int i = 0; i < tensor->rank; i++) {
        extents[i] = tensor->shape[i];
        extents[tensor->rank + i] = tensor->strides ? tensor->strides[i] : 0;
        digest = wc_mix(digest, (uint64_t)strides[i]);
    }
    binding->digest = wc_mix(digest, tensor->dtype);
}

/* Binds a destination that needs no run, if another name for the same tensor is stored. */
static bool bind_to_twin(wc_binding *binding, size_t position, const wcast_tensor *tensors,
                         int64_t *extents) {
    for (size_t i = 0; binding->direction == WC_OUT_OF_SLOT && i < binding->count; i++) {
        if (wc_tensor_compare_views(&tensors[position], &tensors[i]) != 0 ||
            !is_stored(binding, &tensors[i]))
            continue;
        uint32_t index = wc_layout_find(binding->layout, binding->prefix, tensors[i].name);
        keep(binding, position, &tensors[position], index, extents);
        binding->tensors.at[position].name = NULL;
        binding->bound.at[position] = (wc_bound){.root = binding->layout->places[index].root};
        return true;
    }
    return false;
}

static wcast_status bind_one(wc_binding *binding, size_t position, const wcast_tensor *tensors,
                             int64_t *extents) {
    const wcast_tensor *tensor = &tensors[position];
    uint32_t index = wc_layout_find(binding->layout, binding->prefix, tensor->name);
    if (index == WC_NO_TENSOR && bind_to_twin(binding, position, tensors, extents))
        return WCAST_OK;
    if (index == WC_NO_TENSOR)
        return wc_fail(WCAST_ERR_MISMATCH, "nothing is stored under the name \"%.100s%.200s\"%s",
                       binding->prefix, tensor->name,
                       wc_layout_nearest(binding->layout, binding->prefix, tensor->name).text);
    if (binding->given.at[index] != WC_NO_TENSOR)
        return wc_fail(WCAST_ERR_INVALID, "it is given twice");
    WC_TRY(check_fit(binding, tensor, index));
    binding->given.at[index] = (uint32_t)position;
    keep(binding, position, tensor, index, extents);
    wc_bound *bound = &binding->bound.at[position];
    *bound = (wc_bound){.root = binding->layout->places[index].root};
    return wc_tensor_elements(tensor) ? make_run(binding, tensor, index, &bound->run) : WCAST_OK;
}

/* Names that share a place must still be one tensor, and one run serves them all. */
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
        binding->bound.at[i].run.count = 0;
    }
    return WCAST_OK;
}

static int compare_reaches(const void *left, const void *right) {
    const wc_reach *a = left, *b = right;
    if (a->bounds.begin != b->bounds.begin)
        return a->bounds.begin < b->bounds.begin ? -1 : 1;
    int order = wc_tensor_compare_views(a->tensor, b->tensor);
    return order ? order : (a->tensor > b->tensor) - (a->tensor < b->tensor);
}

static wc_bound *bound_of(wc_binding *binding, const wc_reach *reach) {
    return &binding->bound.at[reach->tensor - binding->tensors.at];
}

/* Of two identical destinations only the second is written. */
static void merge_tied_destinations(wc_binding *binding, wc_bound *first, const wc_bound *second) {
    first->run.count = 0;
    if (first->root != second->root)
        binding->ties.at[binding->tie_count++] =
            (wc_tie){(uint32_t)(first - binding->bound.at), (uint32_t)(second - binding->bound.at)};
}

/* Sorts the destinations by address, drops all but the last of identical ones, and counts them. */
static size_t sort_destinations(wc_binding *binding) {
    wc_reach *reaches = binding->reaches.at;
    size_t count = 0, distinct = 0;
    for (size_t i = 0; i < binding->count; i++) {
        const wcast_tensor *tensor = &binding->tensors.at[i];
        if (binding->bound.at[i].run.count > 0)
            reaches[count++] = (wc_reach){wc_geometry_bounds(tensor), tensor};
    }
    qsort(reaches, count, sizeof *reaches, compare_reaches);
    for (size_t i = 0; i < count; i++) {
        if (i + 1 < count && wc_tensor_compare_views(reaches[i].tensor, reaches[i + 1].tensor) == 0)
            merge_tied_destinations(binding, bound_of(binding, &reaches[i]),
                                    bound_of(binding, &reaches[i + 1]));
        else
            reaches[distinct++] = reaches[i];
    }
    return distinct;
}

/* Where destinations share part of their memory the later name wins, as in load_state_dict. */
static wcast_status order_destinations(wc_binding *binding) {
    WC_TRY(wc_reserve(binding->reaches, binding->count));
    WC_TRY(wc_reserve(binding->ties, binding->count));
    const wc_reach *reaches = binding->reaches.at;
    size_t count = sort_destinations(binding);
    for (size_t first = 0, next; first < count; first = next) {
        uintptr_t end = reaches[first].bounds.end;
        const wcast_tensor *earliest = reaches[first].tensor;
        for (next = first + 1; next < count && reaches[next].bounds.begin < end; next++) {
            end = reaches[next].bounds.end > end ? reaches[next].bounds.end : end;
            earliest = reaches[next].tensor < earliest ? reaches[next].tensor : earliest;
        }
        for (size_t i = first; next - first > 1 && i < next; i++) {
            bound_of(binding, &reaches[i])->overlaps = true;
            bound_of(binding, &reaches[i])->follows = reaches[i].tensor != earliest;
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

static wcast_status start_over(wc_binding *binding, const wcast_tensor *tensors, size_t count) {
    binding->valid = binding->any_on_host = false;
    binding->serial++;
    binding->count = count;
    binding->gpu = WCAST_HOST;
    binding->walk_count = binding->tie_count = binding->digest = 0;
    size_t extent_count = 0;
    for (size_t i = 0; i < count; i++)
        extent_count += 2 * (size_t)tensors[i].rank;
    WC_TRY(wc_reserve(binding->extents, extent_count));
    WC_TRY(wc_reserve(binding->tensors, count));
    WC_TRY(wc_reserve(binding->bound, count));
    WC_TRY(wc_reserve(binding->given, binding->layout->count));
    memset(binding->given.at, 0xff, binding->layout->count * sizeof *binding->given.at);
    return WCAST_OK;
}

wcast_status wc_bind(wc_binding *binding, const wcast_tensor *tensors, size_t count) {
    if (is_current(binding, tensors, count))
        return WCAST_OK;
    WC_TRY(wc_tensors_check(tensors, count));
    WC_TRY(start_over(binding, tensors, count));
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
    free(binding->bound.at);
    free(binding->walks.at);
    free(binding->ties.at);
    free(binding->extents.at);
    free(binding->given.at);
    free(binding->reaches.at);
    *binding = (wc_binding){0};
}
