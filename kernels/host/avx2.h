/* The operations of vectors.h for AVX2 with F16C and FMA. */
#ifndef WC_KERNELS_HOST_AVX2_H
#define WC_KERNELS_HOST_AVX2_H

#include "kernels/host/vectors.h"

#include <immintrin.h>

#define WC_TARGET __attribute__((target("avx2,f16c,fma")))
#define WC_LANES 8
typedef __m256 wc_floats;

WC_VECTOR void wc_store_16_bytes(void *dst, __m128i bytes, bool stream) {
    if (stream)
        _mm_stream_si128(dst, bytes);
    else
        _mm_storeu_si128(dst, bytes);
}

WC_VECTOR void wc_store_32_bytes(void *dst, __m256i bytes, bool stream) {
    if (stream)
        _mm256_stream_si256(dst, bytes);
    else
        _mm256_storeu_si256(dst, bytes);
}

WC_VECTOR __m128i wc_round_bfloat16s(wc_floats values) {
    __m256i bits = _mm256_castps_si256(values), high = _mm256_srli_epi32(bits, 16);
    __m256i bias =
        _mm256_add_epi32(_mm256_and_si256(high, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7fff));
    __m256i halves =
        _mm256_blendv_epi8(_mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16),
                           _mm256_or_si256(high, _mm256_set1_epi32(0x40)),
                           _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)));
    return _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

WC_VECTOR wc_floats wc_load_floats(const void *src, wcast_dtype dtype) {
    switch (dtype) {
    case WCAST_FLOAT64:
        return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd((const double *)src + 4)),
                               _mm256_cvtpd_ps(_mm256_loadu_pd(src)));
    case WCAST_FLOAT32:
        return _mm256_loadu_ps(src);
    case WCAST_FLOAT16:
        return _mm256_cvtph_ps(_mm_loadu_si128(src));
    default:
        return _mm256_castsi256_ps(
            _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(src)), 16));
    }
}

WC_VECTOR void wc_store_doubles(void *dst, __m128 values, bool stream) {
    wc_store_32_bytes(dst, _mm256_castpd_si256(_mm256_cvtps_pd(values)), stream);
}

WC_VECTOR void wc_store_floats(void *dst, wc_floats values, wcast_dtype dtype, bool stream) {
    switch (dtype) {
    case WCAST_FLOAT64:
        wc_store_doubles(dst, _mm256_castps256_ps128(values), stream);
        wc_store_doubles((double *)dst + 4, _mm256_extractf128_ps(values, 1), stream);
        break;
    case WCAST_FLOAT32:
        wc_store_32_bytes(dst, _mm256_castps_si256(values), stream);
        break;
    case WCAST_FLOAT16:
        wc_store_16_bytes(dst, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), stream);
        break;
    default:
        wc_store_16_bytes(dst, wc_round_bfloat16s(values), stream);
    }
}

WC_VECTOR void wc_copy_line(void *dst, const void *src, bool stream) {
    __m256i low = _mm256_loadu_si256(src);
    __m256i high = _mm256_loadu_si256((const void *)((const char *)src + 32));
    wc_store_32_bytes(dst, low, stream);
    wc_store_32_bytes((char *)dst + 32, high, stream);
}

WC_VECTOR __m256i wc_equal_halves(const void *a, const void *b) {
    return _mm256_cmpeq_epi16(_mm256_loadu_si256(a), _mm256_loadu_si256(b));
}

/* Packing works within each 128-bit lane, and the permutation undoes that. */
WC_VECTOR uint32_t wc_line_changes(const void *a, const void *b) {
    __m256i equal = _mm256_packs_epi16(wc_equal_halves(a, b),
                                       wc_equal_halves((const char *)a + 32, (const char *)b + 32));
    return ~(uint32_t)_mm256_movemask_epi8(_mm256_permute4x64_epi64(equal, 0xd8));
}

WC_VECTOR void wc_stream_fence(void) {
    _mm_sfence();
}

#endif
