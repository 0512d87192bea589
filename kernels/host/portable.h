/* The operations of vectors.h in plain C, one lane wide and without streaming stores. */
#ifndef WC_KERNELS_HOST_PORTABLE_H
#define WC_KERNELS_HOST_PORTABLE_H

#include "kernels/host/vectors.h"

#define WC_TARGET
#define WC_LANES 1
typedef float wc_floats;

WC_VECTOR wc_floats wc_load_floats(const void *src, wcast_dtype dtype) {
    return wc_load_float(src, dtype);
}

WC_VECTOR void wc_store_floats(void *dst, wc_floats values, wcast_dtype dtype, bool stream) {
    (void)stream;
    wc_store_float(dst, values, dtype);
}

WC_VECTOR void wc_copy_line(void *dst, const void *src, bool stream) {
    (void)stream;
    memcpy(dst, src, WC_LINE);
}

WC_VECTOR uint32_t wc_line_changes(const void *a, const void *b) {
    uint32_t changes = 0;
    for (int i = 0; i < WC_LINE / 2; i++)
        changes |=
            (uint32_t)(((const wc_unaligned_half *)a)[i] != ((const wc_unaligned_half *)b)[i]) << i;
    return changes;
}

WC_VECTOR void wc_stream_fence(void) {
}

#endif
