/* The GPU back end of a build without nvcc. */
#include "device/gpu.h"

wcast_status wc_gpu_load(const wc_gpu **gpu) {
    *gpu = NULL;
    return wc_fail(WCAST_ERR_UNAVAILABLE,
                   "this build has no CUDA back end; build weightcast again with nvcc on PATH");
}
