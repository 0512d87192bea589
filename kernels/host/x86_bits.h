/* The scalar operations of vectors.h by BMI2 and SSE4.2, which come with AVX2 and with AVX-512. */
#ifndef WC_KERNELS_HOST_X86_BITS_H
#define WC_KERNELS_HOST_X86_BITS_H

#include "kernels/host/vectors.h"

#include <immintrin.h>

#define WC_X86_BITS "bmi,bmi2,lzcnt,popcnt,sse4.2"
#define WC_SCALAR WC_INLINE __attribute__((target(WC_X86_BITS)))

/* Every CPU with BMI2 has the others. */
static inline bool wc_has_x86_bits(void) {
    return __builtin_cpu_supports("bmi2");
}

WC_SCALAR uint32_t wc_trailing_zeros(uint64_t bits) {
    return (uint32_t)_tzcnt_u64(bits);
}

WC_SCALAR uint64_t wc_extract_bits(uint64_t bits, uint64_t mask) {
    return _pext_u64(bits, mask);
}

WC_SCALAR uint64_t wc_deposit_bits(uint64_t bits, uint64_t mask) {
    return _pdep_u64(bits, mask);
}

WC_SCALAR uint32_t wc_crc32c_word(uint32_t crc, uint64_t word) {
    return (uint32_t)_mm_crc32_u64(crc, word);
}

#endif
