/* The operations of vectors.h for NEON. `stream` changes nothing: Arm cores notice a series of
 * whole lines being written, and bypass the cache by themselves. */
#ifndef WC_KERNELS_HOST_NEON_H
#define WC_KERNELS_HOST_NEON_H

#include "kernels/host/vectors.h"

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

WC_VECTOR uint32_t wc_line_changes(const void *a, const void *b) {
    static const uint16_t bits[8] = {1, 2, 4, 8, 16, 32, 64, 128};
    uint32_t changes = 0;
    for (size_t i = 0; i < 4; i++) {
        uint16x8_t equal = vceqq_u16(vld1q_u16((const uint16_t *)a + 8 * i),
                                     vld1q_u16((const uint16_t *)b + 8 * i));
        changes |= (uint32_t)vaddvq_u16(vbicq_u16(vld1q_u16(bits), equal)) << 8 * i;
    }
    return changes;
}

WC_VECTOR void wc_stream_fence(void) {
}

#endif
#endif
