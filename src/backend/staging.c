/* Packing shards into pinned memory, and spreading them over a slot. */
#include "backend/staging.h"

#include <stdlib.h>

bool wc_staging_needed(const wc_copier *copier, wc_memory *slot) {
    const wc_binding *source = &copier->binding;
    return (source->any_on_host && !wc_memory_reach(slot, WCAST_HOST)) ||
           (source->gpu != WCAST_HOST && !wc_memory_reach(slot, source->gpu));
}

static wcast_status lay_out(wc_staging *staging, const wc_binding *source) {
    const wc_layout *whole = source->layout;
    WC_TRY(wc_reserve(staging->packed, whole->count));
    WC_TRY(wc_reserve(staging->selection, whole->count));
    for (uint32_t i = 0; i < whole->count; i++) {
        staging->packed.at[i] = whole->tensors[i];
        staging->packed.at[i].shape = source->boxes[i].shape;
    }
    return wc_layout_create(&staging->layout, staging->packed.at, whole->count, WCAST_DTYPE_NONE);
}

static wcast_status allocate(wc_staging *staging, const wc_copier *copier, const wc_memory *slot) {
    const wc_binding *source = &copier->binding;
    wcast_device device = source->gpu != WCAST_HOST ? source->gpu : slot->device;
    void *base;
    if (!staging->layout.table)
        WC_TRY(lay_out(staging, source));
    WC_TRY(wc_gpu_for(device, &staging->gpu));
    WC_TRY(staging->gpu->pinned_alloc(device, staging->layout.size_bytes, &base));
    staging->allocated_by = device;
    staging->buffer = wc_memory_on_host(base, staging->layout.size_bytes, true);
    staging->pack = wc_copier_for(&staging->layout, "", WC_INTO_SLOT);
    staging->spread = wc_copier_for(source->layout, "", WC_INTO_SLOT);
    staging->spread.binding.boxes = source->boxes;
    return WCAST_OK;
}

/* The buffer was born pinned, so this stands in for wc_memory_reach and its registration. */
static wcast_status reach_buffer(wc_staging *staging, wcast_device device, char **base) {
    void *address = staging->buffer.base;
    if (device != WCAST_HOST)
        WC_TRY(staging->gpu->pinned_address(device, staging->buffer.base, &address));
    staging->buffer.reached_from = device;
    *base = staging->buffer.reached_at = address;
    return WCAST_OK;
}

static wcast_status run_to_end(wc_copier *copier, const wc_transfer *transfer) {
    wc_wait wait = wc_wait_firmly();
    WC_TRY(wc_copier_run(copier, transfer));
    return wc_copier_drain(copier, &wait);
}

static wcast_status pack(wc_staging *staging, const wc_binding *source,
                         const wc_transfer *transfer) {
    char *base;
    for (uint32_t i = 0; i < staging->layout.count; i++) {
        bool moves = source->layout->places[i].root == i && transfer->selection[i] == WC_COPY;
        staging->selection.at[i] = moves ? WC_COPY : WC_SKIP;
    }
    WC_TRY(reach_buffer(staging, source->gpu, &base));
    WC_TRY(wc_bind(&staging->pack.binding, source->tensors.at, source->count));
    return run_to_end(&staging->pack, &(wc_transfer){.memory = &staging->buffer,
                                                     .selection = staging->selection.at,
                                                     .stream = transfer->stream});
}

static wcast_status spread(wc_staging *staging, wc_transfer transfer) {
    const wc_layout *whole = staging->spread.binding.layout;
    wcast_device device = transfer.memory->device;
    wcast_tensor *packed = staging->packed.at;
    char *base;
    WC_TRY(reach_buffer(staging, device, &base));
    wc_layout_describe(&staging->layout, "", base, device, packed);
    for (uint32_t i = 0; i < whole->count; i++)
        packed[i].data = packed[whole->places[i].root].data;
    WC_TRY(wc_bind(&staging->spread.binding, packed, whole->count));
    transfer.stream = WC_OWN_STREAM;
    transfer.completion = (wc_completion){0};
    return run_to_end(&staging->spread, &transfer);
}

wcast_status wc_staging_run(wc_staging *staging, const wc_copier *copier,
                            const wc_transfer *transfer) {
    if (!staging->buffer.base)
        WC_TRY(allocate(staging, copier, transfer->memory));
    WC_TRY(pack(staging, &copier->binding, transfer));
    WC_TRY(spread(staging, *transfer));
    transfer->completion.done(transfer->completion.context, true);
    return WCAST_OK;
}

void wc_staging_close(wc_staging *staging) {
    wc_copier_close(&staging->pack); /* both are drained, so neither fails */
    wc_copier_close(&staging->spread);
    if (staging->buffer.base)
        staging->gpu->pinned_free(staging->allocated_by, staging->buffer.base);
    wc_layout_free(&staging->layout);
    free(staging->packed.at);
    free(staging->selection.at);
    *staging = (wc_staging){0};
}
