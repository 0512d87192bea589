/* Keeps a moving average's memory beside the tensors, also when they move between devices. */
#include "copy/averager.h"

#include <stdlib.h>

static wcast_status check_tensor(const wcast_tensor *tensor) {
    bool is_integer = tensor->dtype >= WCAST_INT8 && tensor->dtype <= WCAST_BOOL;
    if (is_integer || wc_dtype_casts(tensor->dtype) || tensor->flags & WCAST_TENSOR_EXACT)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\" is %s, which has no moving average",
                   tensor->name, wcast_dtype_name(tensor->dtype));
}

static void free_gpu_memory(wc_averager *averager) {
    for (size_t i = 0; i < averager->gpu_count; i++)
        averager->gpu->free(averager->on_gpus.at[i].device, averager->on_gpus.at[i].memory);
    averager->gpu_count = 0;
    for (size_t i = 0; i < averager->devices.room; i++)
        averager->devices.at[i] = WCAST_HOST;
}

wcast_status wc_averager_open(wc_averager *averager, const wc_layout *layout, double decay) {
    *averager = (wc_averager){.kernel.rate = 1 - decay};
    if (decay == 0)
        return WCAST_OK;
    if (!(decay > 0 && decay < 1))
        return wc_fail(WCAST_ERR_INVALID, "ema_decay must be at least 0 and below 1, not %g",
                       decay);
    for (const wcast_tensor *tensor = layout->tensors; tensor < layout->tensors + layout->count;
         tensor++) {
        WC_TRY(check_tensor(tensor));
        if (wc_tensor_is_adjustable(tensor) && wcast_dtype_size(tensor->dtype) < sizeof(float))
            averager->kernel.spread = 1;
    }
    WC_TRY(wc_reserve(averager->selection, layout->count));
    WC_TRY(wc_reserve(averager->devices, layout->count));
    free_gpu_memory(averager);
    averager->size_bytes = layout->size_bytes << averager->kernel.spread;
    return WCAST_OK;
}

bool wc_averager_must_move(const wc_averager *averager, const wc_binding *binding) {
    for (size_t i = 0; i < binding->count; i++) {
        const wc_bound *bound = &binding->bound.at[i];
        if (bound->op.count > 0 &&
            averager->devices.at[bound->root] != binding->tensors.at[i].device)
            return true;
    }
    return false;
}

static void select_at(wc_averager *averager, const wc_layout *layout, wcast_device device) {
    for (uint32_t i = 0; i < layout->count; i++)
        averager->selection.at[i] = averager->devices.at[i] == device ? WC_COPY : WC_SKIP;
}

/* Copies a GPU's averages to it from the host, or back, unless there are none yet. */
static wcast_status move(wc_averager *averager, const wc_layout *layout, const wc_averages *there,
                         bool to_gpu) {
    unsigned spread = averager->kernel.spread;
    select_at(averager, layout, there->device);
    for (wc_span span = {0}; !averager->kernel.restarts &&
                             wc_layout_next_span(layout, averager->selection.at, WC_COPY, &span);) {
        char *on_host = averager->on_host + (span.offset << spread);
        char *on_gpu = there->memory + ((span.offset << spread) - there->skipped_bytes);
        WC_TRY(averager->gpu->copy(there->device, to_gpu ? on_gpu : on_host,
                                   to_gpu ? on_host : on_gpu, span.size_bytes << spread));
    }
    return WCAST_OK;
}

static wcast_status move_to_gpu(wc_averager *averager, const wc_binding *binding,
                                wcast_device device) {
    uint64_t begin = UINT64_MAX, end = 0;
    for (size_t i = 0; i < binding->count; i++) {
        if (binding->bound.at[i].op.count == 0 || binding->tensors.at[i].device != device)
            continue;
        const wc_location *location = &binding->layout->locations[binding->bound.at[i].root];
        averager->devices.at[location->root] = device;
        begin = location->offset < begin ? location->offset : begin;
        end = location->offset + location->size_bytes > end
                  ? location->offset + location->size_bytes
                  : end;
    }
    void *memory;
    unsigned spread = averager->kernel.spread;
    WC_TRY(wc_gpu_for(device, &averager->gpu));
    WC_TRY(averager->gpu->alloc(device, wc_round_up(end - begin, 256) << spread,
                                "the moving average is kept beside the tensors", &memory));
    wc_averages *there = &averager->on_gpus.at[averager->gpu_count++];
    *there = (wc_averages){device, memory, begin << spread};
    return move(averager, binding->layout, there, true);
}

/* A move goes by way of the host, so that after a failure every average is still somewhere. */
static wcast_status move_all(wc_averager *averager, const wc_binding *binding) {
    WC_TRY(wc_reserve(averager->on_gpus, binding->gpu_count));
    for (size_t i = 0; i < averager->gpu_count; i++)
        WC_TRY(move(averager, binding->layout, &averager->on_gpus.at[i], false));
    free_gpu_memory(averager);
    averager->binding_serial = 0;
    wcast_status status = WCAST_OK;
    for (size_t i = 0; status == WCAST_OK && i < binding->gpu_count; i++)
        status = move_to_gpu(averager, binding, binding->gpus.at[i]);
    if (status != WCAST_OK)
        free_gpu_memory(averager);
    return status;
}

wcast_status wc_averager_follow_tensors(wc_averager *averager, const wc_binding *binding) {
    bool moves = wc_averager_must_move(averager, binding);
    if (!averager->on_host && (binding->any_on_host || (moves && !averager->kernel.restarts)) &&
        !(averager->on_host = aligned_alloc(64, averager->size_bytes)))
        return wc_fail_memory();
    if (moves)
        WC_TRY(move_all(averager, binding));
    averager->binding_serial = binding->serial;
    return WCAST_OK;
}

wc_average wc_averager_on(const wc_averager *averager, wcast_device device) {
    wc_average average = averager->kernel;
    average.averages = (uintptr_t)averager->on_host;
    for (size_t i = 0; i < averager->gpu_count; i++) {
        const wc_averages *there = &averager->on_gpus.at[i];
        if (there->device == device)
            average.averages = (uintptr_t)there->memory - there->skipped_bytes;
    }
    return average;
}

uint64_t wc_averager_skew(const wc_averager *averager, const wc_op *op, uint64_t first) {
    uint64_t kept_size = op->dst_size < sizeof(float) ? sizeof(float) : op->dst_size;
    return op->averaged ? first * (((uint64_t)op->dst_size << averager->kernel.spread) - kept_size)
                        : 0;
}

void wc_averager_close(wc_averager *averager) {
    free_gpu_memory(averager);
    free(averager->on_host);
    free(averager->on_gpus.at);
    free(averager->devices.at);
    free(averager->selection.at);
    *averager = (wc_averager){0};
}
