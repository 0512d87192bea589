/* The functions behind gpu.h's calls for folds, moving averages and norms, which are documented
 * there. */
#ifndef WC_DEVICE_CUDA_REDUCE_H
#define WC_DEVICE_CUDA_REDUCE_H

#include "device/cuda/queue.h"

wcast_status wc_queue_average(wc_queue *queue, const wc_plan *plan, const uint64_t *bases,
                              const wc_average *average);
wcast_status wc_queue_fold(wc_queue *queue, const wc_fold *fold, size_t term_count);
wcast_status wc_queue_norm(wc_queue *queue, const void *floats, uint64_t count, wcast_dtype dtype,
                           void *result);

/* Opens cuBLAS, which needs no GPU. */
wcast_status wc_cublas_load(void);

/* Destroys the queue's cuBLAS handle, if it has one. */
void wc_queue_close_blas(wc_queue *queue);

#endif
