/* Executes a table of ops on the current GPU. Both calls return a cudaError_t. */
#ifndef WC_KERNELS_CUDA_COPY_H
#define WC_KERNELS_CUDA_COPY_H

#include "kernels/cuda/launch.h"
#include "kernels/op.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads the kernel for that kind of op, which its first launch would otherwise stop to do. */
int wc_cuda_copy_load(wc_op_kind kind, wc_launch_shape *shape);

/* Queues one launch on `stream`, of the kernel for the copy's kind. */
int wc_cuda_copy(const wc_copy *copy, const wc_launch_shape *shape, void *stream);

#ifdef __cplusplus
}
#endif

#endif
