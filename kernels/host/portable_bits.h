/* The operations of vectors.h on bits, in plain C. They are quickest when few bits are set. */
#ifndef WC_KERNELS_HOST_PORTABLE_BITS_H
#define WC_KERNELS_HOST_PORTABLE_BITS_H

#include "kernels/host/vectors.h"

WC_INLINE uint32_t wc_trailing_zeros(uint64_t bits) {
    return bits ? (uint32_t)__builtin_ctzll(bits) : 64;
}

WC_INLINE uint64_t wc_extract_bits(uint64_t bits, uint64_t mask) {
    uint64_t packed = 0;
    for (bits &= mask; bits; bits &= bits - 1)
        packed |= UINT64_C(1) << __builtin_popcountll(mask & (bits - 1) & ~bits);
    return packed;
}

WC_INLINE uint64_t wc_deposit_bits(uint64_t bits, uint64_t mask) {
    uint64_t spread = 0;
    if (~mask)
        bits &= (UINT64_C(1) << __builtin_popcountll(mask)) - 1;
    for (; bits; bits >>= 1, mask &= mask - 1)
        spread |= mask & -mask & -(bits & 1);
    return spread;
}

#endif
