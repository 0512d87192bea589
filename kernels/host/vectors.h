/* What every instruction set's header provides, and the casts of one element that they must match.
 *
 *   WC_TARGET, WC_VECTOR   attributes for a function that uses the set, and for an inlined one
 *   wc_floats, WC_LANES    a vector of float32, and its length, which divides 16
 *   wc_floats wc_load_floats(const void *src, wcast_dtype dtype)
 *   void wc_store_floats(void *dst, wc_floats values, wcast_dtype dtype, bool stream)
 *   void wc_copy_line(void *dst, const void *src, bool stream)      WC_LINE bytes
 *   void wc_stream_fence(void)                                      orders streaming stores
 *
 * These two give a bit for each value of a line, where a value has 1, 2 or 4 bytes. It is set if
 * the values differ, or if the value without its top bit is below the limit. A limit has no bits
 * but the eight below that top bit.
 *
 *   uint64_t wc_line_changes(const void *a, const void *b, unsigned width)
 *   uint64_t wc_line_below(const void *line, uint32_t limit, unsigned width)
 *
 * And these are x86's TZCNT, PEXT, PDEP and CRC32:
 *
 *   uint32_t wc_trailing_zeros(uint64_t bits)
 *   uint64_t wc_extract_bits(uint64_t bits, uint64_t mask)
 *   uint64_t wc_deposit_bits(uint64_t bits, uint64_t mask)
 *   uint32_t wc_crc32c_word(uint32_t crc, uint64_t word)
 *
 * A streaming store must be aligned to its size; nothing else need be. Pass constants for `dtype`,
 * `width` and `stream`, and the branches on them vanish.
 *
 * Every cast goes by way of float32. A NaN keeps its sign and leading payload bits and becomes
 * quiet, as in x86 and Arm hardware; only bfloat16 to float32, a shift, leaves it signalling. */
#ifndef WC_KERNELS_HOST_VECTORS_H
#define WC_KERNELS_HOST_VECTORS_H

#include <string.h>
#include <weightcast/tensor.h>

#define WC_LINE 64
#define WC_INLINE static inline __attribute__((always_inline))
#define WC_VECTOR WC_INLINE WC_TARGET

/* Elements at any address, as those of a mapped checkpoint may be. */
typedef double wc_unaligned_double __attribute__((aligned(1)));
typedef float wc_unaligned_float __attribute__((aligned(1)));
typedef uint32_t wc_unaligned_word __attribute__((aligned(1)));
typedef uint16_t wc_unaligned_half __attribute__((aligned(1)));

WC_INLINE uint32_t wc_load_value(const void *values, size_t index, unsigned width) {
    return width == 1   ? ((const uint8_t *)values)[index]
           : width == 2 ? ((const wc_unaligned_half *)values)[index]
                        : ((const wc_unaligned_word *)values)[index];
}

WC_INLINE void wc_store_value(void *values, size_t index, uint32_t value, unsigned width) {
    if (width == 1)
        ((uint8_t *)values)[index] = (uint8_t)value;
    else if (width == 2)
        ((wc_unaligned_half *)values)[index] = (uint16_t)value;
    else
        ((wc_unaligned_word *)values)[index] = value;
}

WC_INLINE size_t wc_float_size(wcast_dtype dtype) {
    return dtype == WCAST_FLOAT64 ? 8 : dtype == WCAST_FLOAT32 ? 4 : 2;
}

WC_INLINE uint32_t wc_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

WC_INLINE float wc_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

WC_INLINE float wc_widen_float16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x400)
        return wc_bits_float(sign | wc_float_bits((float)magnitude * 0x1p-24F));
    if (magnitude < 0x7c00)
        return wc_bits_float(sign | ((magnitude << 13) + ((127 - 15) << 23)));
    return wc_bits_float(sign | magnitude << 13 | (magnitude > 0x7c00 ? 0x7fc00000 : 0x7f800000));
}

/* Drops the low `count` bits, rounding to nearest even. */
WC_INLINE uint32_t wc_round_off(uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

WC_INLINE uint16_t wc_round_float16(float value) {
    uint32_t sign = wc_float_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = wc_float_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (magnitude >= wc_float_bits(0x1p16F))
        return (uint16_t)(sign | 0x7c00);
    if (magnitude >= wc_float_bits(0x1p-14F))
        return (uint16_t)(sign | wc_round_off(magnitude - ((127 - 15) << 23), 13));
    /* Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so the sum rounds alike. */
    return (uint16_t)(sign | (wc_float_bits(wc_bits_float(magnitude) + 0.5F) & 0x7ff));
}

WC_INLINE uint16_t wc_round_bfloat16(float value) {
    uint32_t bits = wc_float_bits(value);
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)(is_nan ? bits >> 16 | 0x40 : wc_round_off(bits, 16));
}

WC_INLINE float wc_load_float(const void *src, wcast_dtype dtype) {
    switch (dtype) {
    case WCAST_FLOAT64:
        return (float)*(const wc_unaligned_double *)src;
    case WCAST_FLOAT32:
        return *(const wc_unaligned_float *)src;
    case WCAST_FLOAT16:
        return wc_widen_float16(*(const wc_unaligned_half *)src);
    default:
        return wc_bits_float((uint32_t)(*(const wc_unaligned_half *)src) << 16);
    }
}

WC_INLINE void wc_store_float(void *dst, float value, wcast_dtype dtype) {
    switch (dtype) {
    case WCAST_FLOAT64:
        *(wc_unaligned_double *)dst = value;
        break;
    case WCAST_FLOAT32:
        *(wc_unaligned_float *)dst = value;
        break;
    case WCAST_FLOAT16:
        *(wc_unaligned_half *)dst = wc_round_float16(value);
        break;
    default:
        *(wc_unaligned_half *)dst = wc_round_bfloat16(value);
    }
}

#endif
