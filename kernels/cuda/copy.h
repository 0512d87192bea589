/* Executes a table of runs on the current GPU. Both calls return a cudaError_t. */
#ifndef WC_KERNELS_CUDA_COPY_H
#define WC_KERNELS_CUDA_COPY_H

#include "kernels/run.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loads the kernel, which the first launch would otherwise stop to do. */
int wc_cuda_copy_load(void);

/* Queues one launch on `stream`, sized for a GPU with that many multiprocessors. */
int wc_cuda_copy(const wc_copy *copy, int multiprocessors, void *stream);

#ifdef __cplusplus
}
#endif

#endif
