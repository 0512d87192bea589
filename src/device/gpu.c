/* Finding GPUs, by ordinal and by UUID. */
#include "device/gpu.h"

#include <string.h>

char wc_own_stream;

wcast_status wcast_gpu_count(int *count) {
    WC_REQUIRE(count);
    *count = 0;
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_load(&gpu));
    return gpu->count(count);
}

wcast_status wc_gpu_for(wcast_device device, const wc_gpu **gpu) {
    int count;
    if (device <= WCAST_HOST)
        return wc_fail(WCAST_ERR_INVALID, "device %d is no GPU", device);
    WC_TRY(wc_gpu_load(gpu));
    WC_TRY((*gpu)->count(&count));
    if (WCAST_CUDA_ORDINAL(device) >= count)
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "there is no cuda:%d: this process sees %d GPUs (see CUDA_VISIBLE_DEVICES)",
                       WCAST_CUDA_ORDINAL(device), count);
    return WCAST_OK;
}

wcast_status wc_gpu_prepare(const wcast_tensor *tensors, size_t count, wcast_device memory) {
    wcast_device last = WCAST_HOST;
    for (size_t i = 0; i <= count; i++) {
        wcast_device device = i < count ? tensors[i].device : memory;
        if (device <= WCAST_HOST || device == last)
            continue;
        const wc_gpu *gpu;
        WC_TRY(wc_gpu_for(device, &gpu));
        WC_TRY(gpu->load_kernels(device));
        last = device;
    }
    return WCAST_OK;
}

wcast_status wcast_gpu_describe(wcast_device device, wcast_gpu_info *info) {
    WC_REQUIRE(info);
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(device, &gpu));
    return gpu->describe(device, info);
}

wcast_status wc_gpu_free_bytes(wcast_device device, uint64_t *free_bytes) {
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(device, &gpu));
    return gpu->free_bytes(device, free_bytes);
}

wcast_status wc_gpu_find(const char *uuid, wcast_device *device) {
    int count;
    WC_TRY(wcast_gpu_count(&count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        wcast_gpu_info info;
        WC_TRY(wcast_gpu_describe(WCAST_CUDA(ordinal), &info));
        if (strcmp(info.uuid, uuid) == 0) {
            *device = WCAST_CUDA(ordinal);
            return WCAST_OK;
        }
    }
    return wc_fail(WCAST_ERR_UNAVAILABLE, "this process cannot see %s (see CUDA_VISIBLE_DEVICES)",
                   uuid);
}
