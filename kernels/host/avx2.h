/* The operations of vectors.h for AVX2 with F16C and FMA. */
#ifndef WC_KERNELS_HOST_AVX2_H
#define WC_KERNELS_HOST_AVX2_H

#include "kernels/host/x86_bits.h"

#define WC_TARGET __attribute__((target("avx2,f16c,fma," WC_X86_BITS)))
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

/* A bit for each value of two comparisons. Packing works within each 128-bit lane, and the
 * permutation undoes that. */
WC_VECTOR uint64_t wc_line_bits(__m256i low, __m256i high, unsigned width) {
    if (width == 1)
        return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)_mm256_movemask_epi8(high) << 32;
    if (width == 2)
        return (uint32_t)_mm256_movemask_epi8(
            _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8));
    return (uint32_t)(_mm256_movemask_ps(_mm256_castsi256_ps(low)) |
                      _mm256_movemask_ps(_mm256_castsi256_ps(high)) << 8);
}

WC_VECTOR __m256i wc_equal(const void *a, const void *b, unsigned width) {
    __m256i x = _mm256_loadu_si256(a), y = _mm256_loadu_si256(b);
    return width == 1   ? _mm256_cmpeq_epi8(x, y)
           : width == 2 ? _mm256_cmpeq_epi16(x, y)
                        : _mm256_cmpeq_epi32(x, y);
}

WC_VECTOR uint64_t wc_line_changes(const void *a, const void *b, unsigned width) {
    __m256i high = wc_equal((const char *)a + 32, (const char *)b + 32, width);
    return wc_line_bits(wc_equal(a, b, width), high, width) ^ UINT64_MAX >> (64 - 64 / width);
}

/* The eight bits below the top bit of each half, less 128, since only signed bytes compare. */
WC_VECTOR __m256i wc_leading_bytes(__m256i low, __m256i high) {
    __m256i bytes = _mm256_packus_epi16(_mm256_srli_epi16(_mm256_add_epi16(low, low), 8),
                                        _mm256_srli_epi16(_mm256_add_epi16(high, high), 8));
    return _mm256_permute4x64_epi64(bytes, 0xd8) ^ _mm256_set1_epi8(INT8_MIN);
}

WC_VECTOR uint64_t wc_line_below(const void *line, uint32_t limit, unsigned width) {
    __m256i low = _mm256_loadu_si256(line);
    __m256i high = _mm256_loadu_si256((const void *)((const char *)line + 32));
    if (width == 2)
        return (uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi8(
            _mm256_set1_epi8((char)((int)(limit >> 7) - 128)), wc_leading_bytes(low, high)));
    if (width == 1) {
        __m256i limits = _mm256_set1_epi8((char)limit), rest = _mm256_set1_epi8(INT8_MAX);
        return wc_line_bits(_mm256_cmpgt_epi8(limits, low & rest),
                            _mm256_cmpgt_epi8(limits, high & rest), 1);
    }
    __m256i limits = _mm256_set1_epi32((int)limit), rest = _mm256_set1_epi32(INT32_MAX);
    return wc_line_bits(_mm256_cmpgt_epi32(limits, low & rest),
                        _mm256_cmpgt_epi32(limits, high & rest), 4);
}

WC_VECTOR void wc_stream_fence(void) {
    _mm_sfence();
}

#endif
