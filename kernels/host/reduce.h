/* Executes folds, moving averages and norms on the CPU. Any thread may call these. */
#ifndef WC_KERNELS_HOST_REDUCE_H
#define WC_KERNELS_HOST_REDUCE_H

#include "kernels/host/isa.h"
#include "kernels/reduce.h"

/* As wc_host_copy, these choose the instruction set, the kind of store and the threads. */
void wc_host_fold(const wc_fold *fold);
void wc_host_average(const wc_average *average);

/* The 2-norm of all the floats that a fold has written. */
double wc_host_norm(const wc_fold *fold);

#endif
