/* Chooses who copies what, and in which order. */
#include "backend/copier.h"

#include "backend/ties.h"
#include "kernels/host/copy.h"

#include <stdlib.h>
#include <string.h>

/* Where the CPU or a GPU finds a transfer's slots. Both are NULL unless it reaches both. */
typedef struct reach {
    char *slot, *previous;
} reach;

/* One transfer, and who reaches its slots. */
typedef struct route {
    wc_copier *copier;
    const wc_transfer *transfer;
    reach from_host, from_gpu;
    bool bounces;
} route;

wcast_status wc_copier_drain(wc_copier *copier, wc_wait *wait) {
    return copier->queue ? copier->gpu->drain(copier->queue, wait) : WCAST_OK;
}

static wcast_status settle(wc_copier *copier) {
    wc_wait wait = wc_wait_firmly();
    return wc_copier_drain(copier, &wait);
}

bool wc_copier_has_failed(const wc_copier *copier) {
    return copier->queue && copier->gpu->failed(copier->queue);
}

wcast_status wc_copier_check(wc_copier *copier) {
    return wc_copier_has_failed(copier) ? settle(copier) : WCAST_OK;
}

static wcast_status leave_gpu(wc_copier *copier) {
    if (!copier->queue)
        return WCAST_OK;
    wc_failure failure = {0};
    wc_failure_keep(&failure, settle(copier));
    copier->gpu->queue_destroy(copier->queue);
    if (copier->bounce)
        copier->gpu->pinned_free(copier->device, copier->bounce);
    copier->queue = NULL;
    copier->bounce = copier->bounce_on_gpu = NULL;
    return wc_failure_take(&failure);
}

static wcast_status use_gpu(wc_copier *copier, wcast_device device) {
    if (copier->queue && copier->device == device)
        return WCAST_OK;
    WC_TRY(leave_gpu(copier));
    WC_TRY(wc_gpu_for(device, &copier->gpu));
    copier->device = device;
    return copier->gpu->queue_create(device, &copier->queue);
}

static wcast_status complete_here(wc_completion completion) {
    if (completion.done)
        completion.done(completion.context, true);
    return WCAST_OK;
}

static reach reach_from(const wc_transfer *transfer, wcast_device device) {
    char *memory = wc_memory_reach(transfer->memory, device);
    char *previous = transfer->previous ? wc_memory_reach(transfer->previous, device) : NULL;
    if (!memory || (transfer->previous && !previous))
        return (reach){0};
    return (reach){memory + transfer->offset, previous};
}

static void set_bases(uint64_t *bases, reach slots, const char *bounce) {
    bases[WC_BASE_ZERO] = 0;
    bases[WC_BASE_SLOT] = (uintptr_t)(slots.slot ? slots.slot : bounce);
    bases[WC_BASE_PREVIOUS] = (uintptr_t)slots.previous;
}

static void copy_on_host(const route *way) {
    const wc_plan *plan = &way->copier->host_plan;
    wc_copy copy = {.runs = plan->runs.at, .walks = plan->walks};
    set_bases(copy.bases, way->from_host, way->copier->bounce);
    while (wc_plan_next_pass(plan, &copy)) {
        if (way->transfer->averager)
            wc_averager_run(way->transfer->averager, &copy);
        else
            wc_host_copy(&copy);
    }
}

static wcast_status enqueue_spans(wc_copier *copier, uint8_t action, char *to, const char *from) {
    const wc_layout *layout = copier->binding.layout;
    for (wc_span span = {0}; wc_layout_next_span(layout, copier->bounced.at, action, &span);)
        WC_TRY(copier->gpu->enqueue_copy(copier->queue, to + span.offset, from + span.offset,
                                         span.size_bytes));
    return WCAST_OK;
}

static wcast_status enqueue(wc_queue *queue, void *context) {
    const route *way = context;
    wc_copier *copier = way->copier;
    char *slot = way->transfer->memory->base + way->transfer->offset;
    bool into_slot = copier->binding.direction == WC_INTO_SLOT;
    uint64_t bases[WC_BASES];
    set_bases(bases, way->from_gpu, copier->bounce_on_gpu);
    if (way->bounces && !into_slot)
        WC_TRY(enqueue_spans(copier, WC_COPY, copier->bounce, slot));
    if (way->transfer->averager)
        WC_TRY(wc_averager_enqueue(way->transfer->averager, queue, &copier->gpu_plan, bases));
    else
        WC_TRY(copier->gpu->enqueue_plan(queue, &copier->gpu_plan, bases));
    if (way->bounces && into_slot) {
        WC_TRY(enqueue_spans(copier, WC_COPY, slot, copier->bounce));
        if (way->transfer->previous)
            WC_TRY(enqueue_spans(copier, WC_CARRY, slot, way->transfer->previous->base));
    }
    /* Not before the GPU has accepted its share, or a refusal would leave half a version; and not
     * after the submit, whose completion may give the slot away. */
    if (!way->bounces && !into_slot)
        copy_on_host(way);
    return WCAST_OK;
}

static wcast_status make_bounce(wc_copier *copier) {
    void *memory;
    if (!copier->bounce) {
        WC_TRY(
            copier->gpu->pinned_alloc(copier->device, copier->binding.layout->size_bytes, &memory));
        copier->bounce = memory;
    }
    if (!copier->bounce_on_gpu) {
        WC_TRY(copier->gpu->pinned_address(copier->device, copier->bounce, &memory));
        copier->bounce_on_gpu = memory;
    }
    return wc_reserve(copier->bounced, copier->binding.layout->count);
}

/* Marks what plain copies must move: the share of whoever cannot reach the slot. */
static void select_bounced(const route *way) {
    const wc_binding *binding = &way->copier->binding;
    const uint8_t *selection = way->transfer->selection;
    uint8_t *bounced = way->copier->bounced.at;
    for (uint32_t i = 0; i < binding->layout->count; i++)
        bounced[i] =
            selection && selection[i] == WC_CARRY && !way->from_gpu.slot ? WC_CARRY : WC_SKIP;
    for (size_t i = 0; i < binding->count; i++) {
        bool reaches =
            binding->tensors.at[i].device == WCAST_HOST ? way->from_host.slot : way->from_gpu.slot;
        if (!reaches && wc_plan_moves(&binding->bound.at[i], selection))
            bounced[binding->bound.at[i].root] = WC_COPY;
    }
}

static wcast_status run_bounced(route *way) {
    wc_copier *copier = way->copier;
    bool into_slot = copier->binding.direction == WC_INTO_SLOT;
    WC_TRY(make_bounce(copier));
    select_bounced(way);
    if (into_slot)
        copy_on_host(way);
    void *stream = copier->binding.gpu == WCAST_HOST ? WC_OWN_STREAM : way->transfer->stream;
    WC_TRY(copier->gpu->submit(copier->queue, stream, enqueue, way, (wc_completion){0}));
    WC_TRY(settle(copier));
    if (!into_slot)
        copy_on_host(way);
    return complete_here(way->transfer->completion);
}

static wcast_status run_with_gpu(route *way, wcast_device device) {
    wc_copier *copier = way->copier;
    const wc_transfer *transfer = way->transfer;
    WC_TRY(use_gpu(copier, device));
    way->from_gpu = reach_from(transfer, device);
    way->bounces = !way->from_gpu.slot || (copier->binding.any_on_host && !way->from_host.slot);
    /* The GPU carries over, since the previous slot may still be in flight there. */
    WC_TRY(wc_plan_update(&copier->gpu_plan, &copier->binding, true, transfer->selection,
                          way->from_gpu.slot));
    WC_TRY(wc_plan_update(&copier->host_plan, &copier->binding, false, transfer->selection, false));
    if (way->bounces)
        return run_bounced(way);
    if (copier->binding.direction == WC_INTO_SLOT)
        copy_on_host(way);
    return copier->gpu->submit(copier->queue, transfer->stream, enqueue, way, transfer->completion);
}

static wcast_status place_averages(wc_copier *copier, wc_averager *averager) {
    if (wc_averager_must_move(averager, &copier->binding))
        WC_TRY(settle(copier));
    return wc_averager_place(averager, &copier->binding);
}

wcast_status wc_copier_run(wc_copier *copier, const wc_transfer *transfer) {
    WC_TRY(
        wc_ties_check(&copier->binding, transfer->memory, transfer->offset, transfer->selection));
    if (transfer->averager && transfer->averager->binding_serial != copier->binding.serial)
        WC_TRY(place_averages(copier, transfer->averager));
    route way = {copier, transfer, reach_from(transfer, WCAST_HOST), {0}, false};
    wcast_device device = copier->binding.gpu ? copier->binding.gpu : transfer->memory->device;
    if (device != WCAST_HOST)
        return run_with_gpu(&way, device);
    WC_TRY(settle(copier));
    WC_TRY(wc_plan_update(&copier->host_plan, &copier->binding, false, transfer->selection, true));
    copy_on_host(&way);
    return complete_here(transfer->completion);
}

wcast_status wc_copier_run_to_end(wc_copier *copier, const wc_transfer *transfer) {
    WC_TRY(wc_copier_run(copier, transfer));
    return settle(copier);
}

wcast_status wc_copier_after(wc_copier *copier, wcast_device device, void *stream,
                             wc_completion completion) {
    if (device == WCAST_HOST) {
        WC_TRY(settle(copier));
        return complete_here(completion);
    }
    WC_TRY(use_gpu(copier, device));
    return copier->gpu->submit(copier->queue, stream, NULL, NULL, completion);
}

wcast_status wc_copier_close(wc_copier *copier) {
    wcast_status status = leave_gpu(copier);
    wc_binding_free(&copier->binding);
    wc_plan_free(&copier->host_plan);
    wc_plan_free(&copier->gpu_plan);
    free(copier->bounced.at);
    *copier = (wc_copier){0};
    return status;
}
