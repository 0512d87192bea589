/* Keeps a moving average's memory beside the tensors, also when they move between devices. */
#include "backend/averager.h"

#include "kernels/host/reduce.h"

#include <stdlib.h>
#include <string.h>

static wcast_status check_tensor(const wcast_tensor *tensor) {
    bool is_integer = tensor->dtype >= WCAST_INT8 && tensor->dtype <= WCAST_BOOL;
    if (is_integer || wc_dtype_casts(tensor->dtype) || tensor->flags & WCAST_TENSOR_EXACT)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\" is %s, which has no moving average",
                   tensor->name, wcast_dtype_name(tensor->dtype));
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
    WC_TRY(wc_reserve(averager->sent, layout->count));
    memset(averager->sent.at, WC_SKIP, layout->count);
    averager->size_bytes = layout->size_bytes << averager->kernel.spread;
    return WCAST_OK;
}

static bool is_on_gpu(const wc_binding *binding, size_t index) {
    return binding->tensors.at[index].device != WCAST_HOST;
}

bool wc_averager_must_move(const wc_averager *averager, const wc_binding *binding) {
    for (size_t i = 0; i < binding->count; i++) {
        const wc_bound *bound = &binding->bound.at[i];
        if (bound->run.count > 0 &&
            (averager->sent.at[bound->root] == WC_COPY) != is_on_gpu(binding, i))
            return true;
    }
    return averager->device != binding->gpu;
}

/* Copies the averages that `sent` selects, unless there are none yet. */
static wcast_status move_sent(const wc_averager *averager, const wc_layout *layout, char *to,
                              const char *from) {
    unsigned spread = averager->kernel.spread;
    for (wc_span span = {0}; !averager->kernel.restarts &&
                             wc_layout_next_span(layout, averager->sent.at, WC_COPY, &span);)
        WC_TRY(averager->gpu->copy(averager->device, to + (span.offset << spread),
                                   from + (span.offset << spread), span.size_bytes << spread));
    return WCAST_OK;
}

static void leave_gpu(wc_averager *averager) {
    if (averager->on_gpu)
        averager->gpu->free(averager->device, averager->on_gpu);
    if (averager->sent.at)
        memset(averager->sent.at, WC_SKIP, averager->sent.room);
    averager->on_gpu = NULL;
    averager->device = WCAST_HOST;
}

static wcast_status enter_gpu(wc_averager *averager, const wc_binding *binding) {
    void *memory;
    WC_TRY(wc_gpu_for(binding->gpu, &averager->gpu));
    WC_TRY(averager->gpu->alloc(binding->gpu, averager->size_bytes,
                                "the moving average is kept beside the tensors", &memory));
    averager->on_gpu = memory;
    averager->device = binding->gpu;
    for (size_t i = 0; i < binding->count; i++)
        if (binding->bound.at[i].run.count > 0 && is_on_gpu(binding, i))
            averager->sent.at[binding->bound.at[i].root] = WC_COPY;
    wcast_status status = move_sent(averager, binding->layout, averager->on_gpu, averager->on_host);
    if (status != WCAST_OK)
        leave_gpu(averager);
    return status;
}

/* A move goes by way of the host, so that after a failure every average is still somewhere. */
wcast_status wc_averager_place(wc_averager *averager, const wc_binding *binding) {
    bool moves = wc_averager_must_move(averager, binding);
    if (!averager->on_host && (binding->any_on_host || (moves && !averager->kernel.restarts)) &&
        !(averager->on_host = aligned_alloc(64, averager->size_bytes)))
        return wc_fail_memory();
    if (moves) {
        WC_TRY(move_sent(averager, binding->layout, averager->on_host, averager->on_gpu));
        leave_gpu(averager);
        averager->binding_serial = 0;
        if (binding->gpu != WCAST_HOST)
            WC_TRY(enter_gpu(averager, binding));
    }
    averager->binding_serial = binding->serial;
    return WCAST_OK;
}

void wc_averager_run(const wc_averager *averager, const wc_copy *copy) {
    wc_average average = averager->kernel;
    average.table = *copy;
    average.averages = (uintptr_t)averager->on_host;
    wc_host_average(&average);
}

wcast_status wc_averager_enqueue(const wc_averager *averager, wc_queue *queue, const wc_plan *plan,
                                 const uint64_t *bases) {
    wc_average average = averager->kernel;
    average.averages = (uintptr_t)averager->on_gpu;
    return plan->run_count ? averager->gpu->enqueue_average(queue, plan, bases, &average)
                           : WCAST_OK;
}

void wc_averager_close(wc_averager *averager) {
    leave_gpu(averager);
    free(averager->on_host);
    free(averager->sent.at);
    *averager = (wc_averager){0};
}
