/* The operations of vectors.h for NEON. `stream` changes nothing: Arm cores notice a series of
 * whole lines being written, and bypass the cache by themselves. */
#ifndef WC_KERNELS_HOST_NEON_H
#define WC_KERNELS_HOST_NEON_H

#include "kernels/host/portable_bits.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define WC_TARGET
#define WC_LANES 4
typedef float32x4_t wc_floats;

WC_VECTOR uint16x4_t wc_round_bfloat16s(wc_floats values) {
    uint32x4_t bits = vreinterpretq_u32_f32(values);
    uint32x4_t is_odd = vtstq_u32(bits, vdupq_n_u32(0x10000)); /* -1 or 0 */
    uint32x4_t sum = vsubq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), is_odd);
    uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x400000));
    return vshrn_n_u32(vbslq_u32(vceqq_f32(values, values), sum, quiet), 16);
}

WC_VECTOR wc_floats wc_load_floats(const void *src, wcast_dtype dtype) {
    switch (dtype) {
    case WCAST_FLOAT64:
        return vcvt_high_f32_f64(vcvt_f32_f64(vld1q_f64(src)), vld1q_f64((const double *)src + 2));
    case WCAST_FLOAT32:
        return vld1q_f32(src);
    case WCAST_FLOAT16:
        return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(src)));
    default:
        return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(src), 16));
    }
}

WC_VECTOR void wc_store_floats(void *dst, wc_floats values, wcast_dtype dtype, bool stream) {
    (void)stream;
    switch (dtype) {
    case WCAST_FLOAT64:
        vst1q_f64(dst, vcvt_f64_f32(vget_low_f32(values)));
        vst1q_f64((double *)dst + 2, vcvt_high_f64_f32(values));
        break;
    case WCAST_FLOAT32:
        vst1q_f32(dst, values);
        break;
    case WCAST_FLOAT16:
        vst1_u16(dst, vreinterpret_u16_f16(vcvt_f16_f32(values)));
        break;
    default:
        vst1_u16(dst, wc_round_bfloat16s(values));
    }
}

WC_VECTOR void wc_copy_line(void *dst, const void *src, bool stream) {
    (void)stream;
    vst1q_u8_x4(dst, vld1q_u8_x4(src));
}

/* A bit for each value of four comparisons. Each value is narrowed to a byte, which keeps one bit,
 * and neighbours are then added up. */
WC_VECTOR uint64_t wc_line_bits(uint8x16x4_t line, unsigned width) {
    uint8x16_t a = line.val[0], b = line.val[1], c = line.val[2], d = line.val[3];
    for (; width > 1; width /= 2) {
        a = vuzp1q_u8(a, b);
        b = vuzp1q_u8(c, d);
        c = d = vdupq_n_u8(0);
    }
    uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t sums = vpaddq_u8(vpaddq_u8(a & bits, b & bits), vpaddq_u8(c & bits, d & bits));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

WC_VECTOR uint64_t wc_line_changes(const void *a, const void *b, unsigned width) {
    uint8x16x4_t x = vld1q_u8_x4(a), y = vld1q_u8_x4(b);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        uint8x16_t bits = x.val[i] ^ y.val[i];
        x.val[i] = width == 1   ? vtstq_u8(bits, bits)
                   : width == 2 ? (uint8x16_t)vtstq_u16((uint16x8_t)bits, (uint16x8_t)bits)
                                : (uint8x16_t)vtstq_u32((uint32x4_t)bits, (uint32x4_t)bits);
    }
    return wc_line_bits(x, width);
}

WC_VECTOR uint64_t wc_line_below(const void *line, uint32_t limit, unsigned width) {
    uint8x16x4_t x = vld1q_u8_x4(line);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        x.val[i] = width == 1   ? (uint8x16_t)((x.val[i] & INT8_MAX) < (uint8_t)limit)
                   : width == 2 ? (uint8x16_t)(((uint16x8_t)x.val[i] & INT16_MAX) < (uint16_t)limit)
                                : (uint8x16_t)(((uint32x4_t)x.val[i] & INT32_MAX) < limit);
    return wc_line_bits(x, width);
}

/* In assembly, since GCC and Clang disagree on how a function asks for the extension. */
WC_VECTOR uint32_t wc_crc32c_word(uint32_t crc, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}

WC_VECTOR void wc_stream_fence(void) {
}

#endif
#endif
