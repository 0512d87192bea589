/* Stages a tensor by treating private memory as a slot that has only that tensor. */
#include "reducer/staging.h"

#include "tensor/geometry.h"

#include <stdlib.h>

void wc_staging_init(wc_staging *staging, wc_direction direction) {
    *staging = (wc_staging){.copier = wc_copier_for(&staging->layout, "", direction)};
}

static void free_memory(wc_memory *memory) {
    char *base = memory->base;
    wc_memory_close(memory); /* a GPU may have pinned it */
    free(base);
}

static wcast_status make_room(wc_memory *memory, size_t size_bytes) {
    if (size_bytes <= memory->size_bytes)
        return WCAST_OK;
    free_memory(memory);
    size_bytes = wc_round_up(size_bytes, WC_LARGEST_PAGE_BYTES);
    char *base = aligned_alloc(WC_LARGEST_PAGE_BYTES, size_bytes);
    if (!base)
        return wc_fail_memory();
    *memory = wc_memory_on_host(base, size_bytes, true);
    return WCAST_OK;
}

static wcast_status lay_out(wc_staging *staging, const wcast_tensor *tensor) {
    const wc_layout *layout = &staging->layout;
    if (layout->count == 1 && layout->tensors->dtype == tensor->dtype &&
        wc_tensor_same_shape(layout->tensors, tensor))
        return WCAST_OK;
    staging->copier.binding.valid = false;
    wc_layout_free(&staging->layout);
    return wc_layout_create_untied(&staging->layout, tensor, 1);
}

wcast_status wc_staging_bind(wc_staging *staging, const wcast_tensor *tensor, char **data) {
    bool is_written = staging->copier.binding.direction == WC_OUT_OF_SLOT;
    wc_walk walk;
    WC_TRY(wc_about(wc_geometry_check(tensor, is_written), "tensor", tensor->name));
    staging->is_needed = tensor->device != WCAST_HOST || wc_geometry_walk(tensor, true, &walk);
    *data = tensor->data;
    if (!staging->is_needed)
        return WCAST_OK;
    WC_TRY(lay_out(staging, tensor));
    WC_TRY(make_room(&staging->memory, staging->layout.size_bytes));
    *data = staging->memory.base;
    return wc_bind(&staging->copier.binding, tensor, 1);
}

wcast_status wc_staging_copy(wc_staging *staging, void *stream) {
    wc_transfer transfer = {.memory = &staging->memory, .stream = stream};
    return staging->is_needed ? wc_copier_run_to_end(&staging->copier, &transfer) : WCAST_OK;
}

/* Each copy has been waited for, so the copier has no failure to report. */
void wc_staging_close(wc_staging *staging) {
    wc_copier_close(&staging->copier);
    free_memory(&staging->memory);
    wc_layout_free(&staging->layout);
}
