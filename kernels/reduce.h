/* The two passes that do arithmetic, as the host and a GPU both execute them.
 *
 * Floats are computed in float32, or in float64 if they are stored so. Each operation below is
 * rounded by itself, to nearest even, and a NaN result has all its bits set, so every instruction
 * set and every GPU gives the same bits. */
#ifndef WC_KERNELS_REDUCE_H
#define WC_KERNELS_REDUCE_H

#include "kernels/op.h"

#ifdef __CUDACC__
#define WC_ANYWHERE static __host__ __device__ __forceinline__
#else
#define WC_ANYWHERE static inline
#endif

/* One contribution to a fold. */
typedef struct __attribute__((aligned(16))) wc_term {
    uint64_t base; /* the address that an op's `src` is an offset from */
    double weight;
} wc_term;

/* Each op's destination, at bases[WC_BASE_SLOT] + dst, becomes
 *
 *     (x[0] * weight[0] + x[1] * weight[1] + ...) / divisor
 *
 * over its terms, summed from the left; with no term, 0. Integers go through wc_fold_integers.
 *
 * An op's dtypes are equal, or one is float32 and the other a 16-bit float. Complex numbers come as
 * floats. Every side is aligned to 64 bytes, and the rest of its last 64 may be read or written
 * too. The destination may be one of the sources. */
typedef struct wc_fold {
    wc_copy table;
    const wc_term *terms;
    double divisor;
    bool is_mean;
} wc_fold;

/* A sum wraps round, and a mean takes the largest, which is what a counter needs. Both take the
 * logical or of bools. The operands are zero-extended, and the result's high bits are of no use. */
WC_ANYWHERE uint64_t wc_fold_integers(uint64_t a, uint64_t b, int dtype, unsigned size,
                                      bool is_mean) {
    if (!is_mean && dtype != WCAST_BOOL)
        return a + b;
    uint64_t sign = (uint64_t)(dtype >= WCAST_INT8 && dtype <= WCAST_INT64) << (8 * size - 1);
    return (a ^ sign) < (b ^ sign) ? b : a;
}

/* A copy into a slot that, for the ops marked `averaged`, stores in place of each source x
 *
 *     average = average + (x - average) * rate
 *
 * or just x if `restarts`. Where x equals the average, infinities included, that stays as it is.
 * An op's averages lie at `averages` + (dst << spread), which is aligned to 64 bytes, as is its
 * destination; in an op with a walk, both need be aligned only alike. */
typedef struct wc_average {
    wc_copy table;
    uint64_t averages;
    double rate; /* 1 - decay */
    uint32_t spread;
    bool restarts;
} wc_average;

#endif
