/* Executes folds and moving averages on the current GPU. Each call returns a cudaError_t. */
#ifndef WC_KERNELS_CUDA_REDUCE_H
#define WC_KERNELS_CUDA_REDUCE_H

#include "kernels/cuda/launch.h"
#include "kernels/reduce.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each loads its kernel, which the first launch would otherwise stop to do. */
int wc_cuda_fold_load(wc_launch_shape *shape);
int wc_cuda_average_load(wc_op_kind kind, wc_launch_shape *shape);

/* Each queues one launch on `stream`. */
int wc_cuda_fold(const wc_fold *fold, const wc_launch_shape *shape, void *stream);
int wc_cuda_average(const wc_average *average, const wc_launch_shape *shape, void *stream);

#ifdef __cplusplus
}
#endif

#endif
