/* Transposes a square block in registers, with the 16-byte vectors that every x86-64 and aarch64
 * CPU has. Wider ones would gain little, since a transposition waits for memory. */
#ifndef WC_KERNELS_HOST_TRANSPOSE_H
#define WC_KERNELS_HOST_TRANSPOSE_H

#include "kernels/host/vectors.h"

#define WC_BLOCK_BYTES 16

#ifdef __x86_64__
#include <emmintrin.h>
typedef __m128i wc_block_row;
#define WC_ZIP(bits, a, b, high)                                                                   \
    ((high) ? _mm_unpackhi_epi##bits(a, b) : _mm_unpacklo_epi##bits(a, b))
#else
#include <arm_neon.h>
typedef uint8x16_t wc_block_row;
#define WC_ZIP_AS(type, zip, a, b) ((wc_block_row)zip((type)(a), (type)(b)))
#define WC_ZIP(bits, a, b, high)                                                                   \
    ((high) ? WC_ZIP_AS(wc_lanes##bits, vzip2q_u##bits, a, b)                                      \
            : WC_ZIP_AS(wc_lanes##bits, vzip1q_u##bits, a, b))
typedef uint8x16_t wc_lanes8;
typedef uint16x8_t wc_lanes16;
typedef uint32x4_t wc_lanes32;
typedef uint64x2_t wc_lanes64;
#endif

/* Alternates the elements of the low or high halves. */
WC_INLINE wc_block_row wc_zip(wc_block_row a, wc_block_row b, bool high, int64_t size) {
    return size == 1   ? WC_ZIP(8, a, b, high)
           : size == 2 ? WC_ZIP(16, a, b, high)
           : size == 4 ? WC_ZIP(32, a, b, high)
                       : WC_ZIP(64, a, b, high);
}

/* `size` is a constant, at most 8. Each round of zips rotates the bits of an element's row and
 * column number by one, so the rounds together swap the two. */
WC_INLINE void wc_transpose_block(char *dst, int64_t dst_step, const char *src, int64_t src_step,
                                  int64_t size) {
    int side = (int)(WC_BLOCK_BYTES / size), rounds = __builtin_ctz(side);
    wc_block_row rows[2][WC_BLOCK_BYTES];
#pragma GCC unroll 16
    for (int i = 0; i < side; i++)
        memcpy(&rows[0][i], src + i * src_step, WC_BLOCK_BYTES);
#pragma GCC unroll 4
    for (int round = 0; round < rounds; round++) {
        const wc_block_row *from = rows[round % 2];
#pragma GCC unroll 16
        for (int i = 0; i < side; i++)
            rows[1 - round % 2][i] = wc_zip(from[i / 2], from[(i + side) / 2], i % 2, size);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; i++)
        memcpy(dst + i * dst_step, &rows[rounds % 2][i], WC_BLOCK_BYTES);
}

#endif
