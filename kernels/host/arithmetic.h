/* What folds and averages need beyond the + - * / that the compiler gives every set's vectors. */
#ifndef WC_KERNELS_HOST_ARITHMETIC_H
#define WC_KERNELS_HOST_ARITHMETIC_H

#ifndef WC_LANES
#include "kernels/host/portable.h"
#endif
#include "kernels/reduce.h"

WC_INLINE double wc_canonical_double(double value) {
    double nan;
    memset(&nan, 0xff, sizeof nan);
    return value == value ? value : nan;
}

/* wc_canonical sets all the bits of a NaN. wc_difference is a - b, but 0 for equal infinities. */
#if WC_LANES == 1
WC_VECTOR wc_floats wc_canonical(wc_floats values) {
    return values == values ? values : wc_bits_float(UINT32_MAX);
}

WC_VECTOR wc_floats wc_difference(wc_floats a, wc_floats b) {
    return a != b ? a - b : 0;
}
#else
typedef int32_t wc_masks __attribute__((vector_size(sizeof(wc_floats))));

WC_VECTOR wc_floats wc_canonical(wc_floats values) {
    wc_floats same = values; /* to which only a NaN is unequal */
    return (wc_floats)((wc_masks)values | (values != same));
}

WC_VECTOR wc_floats wc_difference(wc_floats a, wc_floats b) {
    return (wc_floats)((wc_masks)(a - b) & (a != b));
}
#endif

#endif
