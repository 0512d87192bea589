/* CRC-32C, for whichever instruction set's header was included. */
#ifndef WC_KERNELS_HOST_CRC32C_LOOPS_H
#define WC_KERNELS_HOST_CRC32C_LOOPS_H

#include "kernels/host/crc32c.h"
#include "kernels/host/vectors.h"

WC_VECTOR uint32_t add_word(uint32_t crc, const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return wc_crc32c_word(crc, word);
}

/* The register after a lane of zeros. */
WC_INLINE uint32_t skip_lane(uint32_t crc) {
    return wc_crc32c.lane[0][crc & 0xff] ^ wc_crc32c.lane[1][crc >> 8 & 0xff] ^
           wc_crc32c.lane[2][crc >> 16 & 0xff] ^ wc_crc32c.lane[3][crc >> 24];
}

/* Continues a checksum by WC_CRC32C_BLOCK_BYTES. The tables must be prepared. Inside a loop that
 * reads or writes memory, this overlaps with the wait for it. */
WC_VECTOR uint32_t crc32c_block(uint32_t crc, const char *block) {
    enum { LANE = WC_CRC32C_LANE_BYTES };
    uint32_t a = 0, b = 0, c = 0;
#pragma GCC unroll 8
    for (const char *at = block; at < block + LANE; at += 8) {
        a = add_word(a, at);
        b = add_word(b, at + LANE);
        c = add_word(c, at + LANE + LANE);
    }
    return ~(skip_lane(skip_lane(skip_lane(~crc) ^ a) ^ b) ^ c);
}

WC_TARGET static uint32_t crc32c(uint32_t crc, const void *data, size_t size_bytes) {
    const char *next = data, *end = next + size_bytes;
    wc_crc32c_prepare();
    for (; end - next >= WC_CRC32C_BLOCK_BYTES; next += WC_CRC32C_BLOCK_BYTES)
        crc = crc32c_block(crc, next);
    crc = ~crc;
    for (; end - next >= 8; next += 8)
        crc = add_word(crc, next);
    for (; next < end; next++)
        crc = crc >> 8 ^ wc_crc32c.word[7][(crc ^ (uint8_t)*next) & 0xff];
    return ~crc;
}

#endif
