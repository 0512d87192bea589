/* The operations of vectors.h for AVX-512 (F, BW, DQ and VL). The set's own bfloat16 conversion is
 * of no use here: it flushes subnormals. */
#ifndef WC_KERNELS_HOST_AVX512_H
#define WC_KERNELS_HOST_AVX512_H

#include "kernels/host/x86_bits.h"

#define WC_TARGET                                                                                  \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,prfchw," WC_X86_BITS)))
#define WC_LANES 16
typedef __m512 wc_floats;

WC_VECTOR void wc_store_halves(void *dst, __m256i halves, bool stream) {
    if (stream)
        _mm256_stream_si256(dst, halves);
    else
        _mm256_storeu_si256(dst, halves);
}

WC_VECTOR void wc_store_line(void *dst, __m512i line, bool stream) {
    if (stream)
        _mm512_stream_si512(dst, line);
    else
        _mm512_storeu_si512(dst, line);
}

WC_VECTOR __m256i wc_round_bfloat16s(wc_floats values) {
    __m512i bits = _mm512_castps_si512(values);
    __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    __mmask16 is_nan = _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
    __m512i sum = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
    sum = _mm512_mask_add_epi32(sum, is_odd, bits, _mm512_set1_epi32(0x8000));
    sum = _mm512_mask_or_epi32(sum, is_nan, bits, _mm512_set1_epi32(0x400000));
    __m256i high_halves =
        _mm256_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    return _mm512_castsi512_si256(
        _mm512_permutexvar_epi16(_mm512_castsi256_si512(high_halves), sum));
}

WC_VECTOR wc_floats wc_load_floats(const void *src, wcast_dtype dtype) {
    switch (dtype) {
    case WCAST_FLOAT64:
        return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(_mm512_loadu_pd(src))),
                                  _mm512_cvtpd_ps(_mm512_loadu_pd((const double *)src + 8)), 1);
    case WCAST_FLOAT32:
        return _mm512_loadu_ps(src);
    case WCAST_FLOAT16:
        return _mm512_cvtph_ps(_mm256_loadu_si256(src));
    default:
        return _mm512_castsi512_ps(
            _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(src)), 16));
    }
}

WC_VECTOR void wc_store_doubles(void *dst, __m256 values, bool stream) {
    wc_store_line(dst, _mm512_castpd_si512(_mm512_cvtps_pd(values)), stream);
}

WC_VECTOR void wc_store_floats(void *dst, wc_floats values, wcast_dtype dtype, bool stream) {
    switch (dtype) {
    case WCAST_FLOAT64:
        wc_store_doubles(dst, _mm512_castps512_ps256(values), stream);
        wc_store_doubles((double *)dst + 8, _mm512_extractf32x8_ps(values, 1), stream);
        break;
    case WCAST_FLOAT32:
        wc_store_line(dst, _mm512_castps_si512(values), stream);
        break;
    case WCAST_FLOAT16:
        wc_store_halves(dst, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT),
                        stream);
        break;
    default:
        wc_store_halves(dst, wc_round_bfloat16s(values), stream);
    }
}

WC_VECTOR void wc_copy_line(void *dst, const void *src, bool stream) {
    wc_store_line(dst, _mm512_loadu_si512(src), stream);
}

WC_VECTOR uint64_t wc_line_changes(const void *a, const void *b, unsigned width) {
    __m512i x = _mm512_loadu_si512(a), y = _mm512_loadu_si512(b);
    if (width == 1)
        return _mm512_cmpneq_epi8_mask(x, y);
    if (width == 2)
        return _mm512_cmpneq_epi16_mask(x, y);
    return _mm512_cmpneq_epi32_mask(x, y);
}

WC_VECTOR uint64_t wc_line_below(const void *line, uint32_t limit, unsigned width) {
    __m512i x = _mm512_loadu_si512(line);
    if (width == 1)
        return _mm512_cmpgt_epi8_mask(_mm512_set1_epi8((char)limit),
                                      x & _mm512_set1_epi8(INT8_MAX));
    if (width == 2)
        return _mm512_cmpgt_epi16_mask(_mm512_set1_epi16((short)limit),
                                       x & _mm512_set1_epi16(INT16_MAX));
    return _mm512_cmpgt_epi32_mask(_mm512_set1_epi32((int)limit), x & _mm512_set1_epi32(INT32_MAX));
}

WC_VECTOR void wc_stream_fence(void) {
    _mm_sfence();
}

#endif
