/* The GPUs that this process can use. Both calls initialise CUDA, but create no context. */
#ifndef WEIGHTCAST_GPU_H
#define WEIGHTCAST_GPU_H

#include "tensor.h"

typedef struct wcast_gpu_info {
    char name[256];
    char uuid[48]; /* as nvidia-smi prints it; the same in every process */
} wcast_gpu_info;

/* Counts the visible GPUs. With none, *count is 0 and the call fails with WCAST_ERR_UNAVAILABLE
 * and the reason: a build without CUDA, no driver, or no device. */
WCAST_API wcast_status wcast_gpu_count(int *count);

WCAST_API wcast_status wcast_gpu_describe(wcast_device device, wcast_gpu_info *info);

#endif
