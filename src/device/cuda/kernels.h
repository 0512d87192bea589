/* The library's kernels as one GPU has them. */
#ifndef WC_DEVICE_CUDA_KERNELS_H
#define WC_DEVICE_CUDA_KERNELS_H

#include "device/cuda/runtime.h"
#include "kernels/cuda/launch.h"

typedef struct wc_launch_shapes {
    wc_launch_shape copy[WC_OP_KINDS], average[WC_OP_KINDS], fold;
} wc_launch_shapes;

/* Loads every kernel on the current GPU, unless it is there already, and finds their shapes. */
wcast_status wc_cuda_load_kernels(wc_launch_shapes *shapes);

#endif
