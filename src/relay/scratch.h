/* A rank's private memory on its link's device, for what cannot go straight from slot to slot. */
#ifndef WC_RELAY_SCRATCH_H
#define WC_RELAY_SCRATCH_H

#include "device/gpu.h"

/* A zeroed one is empty. */
typedef struct wc_scratch {
    char *data;
    size_t size_bytes;
    wcast_device device;
    const wc_gpu *gpu;
} wc_scratch;

/* Does nothing if it already has that size. On a GPU it never shrinks, since freeing memory there
 * waits for all the work on that GPU. */
wcast_status wc_scratch_reserve(wc_scratch *scratch, wcast_device device, size_t size_bytes);
void wc_scratch_free(wc_scratch *scratch);

/* Copies between the scratch and host memory, either way, and waits for the end. */
wcast_status wc_scratch_copy(const wc_scratch *scratch, void *to, const void *from,
                             size_t size_bytes);

#endif
