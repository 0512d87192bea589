/* The operations of vectors.h in plain C, one lane wide and without streaming stores. */
#ifndef WC_KERNELS_HOST_PORTABLE_H
#define WC_KERNELS_HOST_PORTABLE_H

#include "kernels/host/crc32c.h"
#include "kernels/host/portable_bits.h"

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

WC_VECTOR uint64_t wc_line_changes(const void *a, const void *b, unsigned width) {
    uint64_t bits = 0;
    for (size_t i = 0; i < WC_LINE / width; i++)
        bits |= (uint64_t)(wc_load_value(a, i, width) != wc_load_value(b, i, width)) << i;
    return bits;
}

WC_VECTOR uint64_t wc_line_below(const void *line, uint32_t limit, unsigned width) {
    uint64_t bits = 0;
    for (size_t i = 0; i < WC_LINE / width; i++)
        bits |= (uint64_t)((wc_load_value(line, i, width) & INT32_MAX >> (32 - 8 * width)) < limit)
                << i;
    return bits;
}

WC_VECTOR uint32_t wc_crc32c_word(uint32_t crc, uint64_t word) {
    uint32_t sum = 0;
    for (int i = 0; i < 8; i++)
        sum ^= wc_crc32c.word[i][(word ^ crc) >> 8 * i & 0xff];
    return sum;
}

WC_VECTOR void wc_stream_fence(void) {
}

#endif
