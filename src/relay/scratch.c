/* Scratch memory on the host or a GPU. */
#include "relay/scratch.h"

#include <stdlib.h>
#include <string.h>

wcast_status wc_scratch_reserve(wc_scratch *scratch, wcast_device device, size_t size_bytes) {
    if (scratch->size_bytes == size_bytes || (scratch->gpu && scratch->size_bytes > size_bytes))
        return WCAST_OK;
    wc_scratch_free(scratch);
    const wc_gpu *gpu = NULL;
    void *data = NULL;
    if (device == WCAST_HOST) {
        data = malloc(size_bytes);
        if (!data)
            return wc_fail(WCAST_ERR_NO_MEMORY, "no memory for a buffer of %zu bytes", size_bytes);
    } else {
        WC_TRY(wc_gpu_for(device, &gpu));
        WC_TRY(gpu->alloc(device, size_bytes, NULL, &data));
    }
    *scratch = (wc_scratch){data, size_bytes, device, gpu};
    return WCAST_OK;
}

void wc_scratch_free(wc_scratch *scratch) {
    if (scratch->gpu)
        scratch->gpu->free(scratch->device, scratch->data);
    else
        free(scratch->data);
    *scratch = (wc_scratch){0};
}

wcast_status wc_scratch_copy(const wc_scratch *scratch, void *to, const void *from,
                             size_t size_bytes) {
    if (scratch->gpu)
        return scratch->gpu->copy(scratch->device, to, from, size_bytes);
    memcpy(to, from, size_bytes);
    return WCAST_OK;
}
