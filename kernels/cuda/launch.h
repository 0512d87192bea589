/* How a kernel's work is spread over a GPU. */
#ifndef WC_KERNELS_CUDA_LAUNCH_H
#define WC_KERNELS_CUDA_LAUNCH_H

#include <stdint.h>

/* Loading a kernel gives the shape that suits it on the current GPU. No shape changes a result. */
typedef struct wc_launch_shape {
    uint32_t multiprocessors;
    uint32_t block_warps; /* at most; a kernel takes no more than it was loaded with */
    uint32_t chunk_bytes; /* of the line of work for one warp, at most; up to 1 GiB */
} wc_launch_shape;

#endif
