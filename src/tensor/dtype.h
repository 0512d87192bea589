/* What the library knows of dtypes beyond their public name and size. */
#ifndef WC_TENSOR_DTYPE_H
#define WC_TENSOR_DTYPE_H

#include <weightcast/tensor.h>

/* Whether casts to and from it exist. */
static inline bool wc_dtype_casts(wcast_dtype dtype) {
    return dtype >= WCAST_FLOAT64 && dtype <= WCAST_BFLOAT16;
}

/* Whether it is a float of 8 bits or fewer, which is only ever copied. */
static inline bool wc_dtype_is_tiny_float(wcast_dtype dtype) {
    return wcast_dtype_size(dtype) == 1 && dtype != WCAST_INT8 && dtype != WCAST_UINT8 &&
           dtype != WCAST_BOOL;
}

/* The alignment that the CUDA kernels need of an element. */
static inline size_t wc_dtype_alignment(wcast_dtype dtype) {
    bool is_complex = dtype == WCAST_COMPLEX64 || dtype == WCAST_COMPLEX128;
    return wcast_dtype_size(dtype) >> is_complex;
}

#endif
