/* Executes folds and moving averages on the current GPU. Each call returns a cudaError_t. */
#ifndef WC_KERNELS_CUDA_REDUCE_H
#define WC_KERNELS_CUDA_REDUCE_H

#include "kernels/reduce.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each queues one launch on `stream`, sized for a GPU with that many multiprocessors. */
int wc_cuda_fold(const wc_fold *fold, int multiprocessors, void *stream);
int wc_cuda_average(const wc_average *average, int multiprocessors, void *stream);

#ifdef __cplusplus
}
#endif

#endif
