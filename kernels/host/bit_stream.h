/* Writes and reads a patch's bits, lowest first, and the one code that it has for numbers.
 *
 * The code of order k for a number v begins with n zeros and a one, where n is the bit length of
 * v >> k. The bits of v follow: k of them if n is 0, and otherwise all below its highest. */
#ifndef WC_KERNELS_HOST_BIT_STREAM_H
#define WC_KERNELS_HOST_BIT_STREAM_H

#include "kernels/host/vectors.h"

enum { WC_MOST_BITS = 56 /* that one call moves */ };

WC_INLINE uint64_t wc_low_bits(uint64_t bits, unsigned count) {
    return bits & ((UINT64_C(1) << count) - 1);
}

WC_INLINE unsigned wc_bit_length(uint32_t number) {
    return 63 - (unsigned)__builtin_clzll((uint64_t)number * 2 + 1);
}

/* A writer stores eight bytes at a time. It stays at `last` once it has got there, and is full. */
typedef struct wc_bit_writer {
    uint8_t *next, *last;
    uint64_t bits; /* those of the unfinished byte at `next` */
    unsigned count;
} wc_bit_writer;

WC_INLINE void wc_put_bits(wc_bit_writer *writer, uint64_t bits, unsigned count) {
    writer->bits |= bits << writer->count;
    writer->count += count;
    memcpy(writer->next, &writer->bits, sizeof writer->bits);
    size_t bytes = writer->count / 8;
    writer->next =
        bytes < (size_t)(writer->last - writer->next) ? writer->next + bytes : writer->last;
    writer->bits >>= writer->count & ~7U;
    writer->count %= 8;
}

/* A reader refuses a number of 2^31 or more. */
WC_INLINE void wc_put_number(wc_bit_writer *writer, uint32_t number, unsigned order) {
    unsigned zeros = wc_bit_length(number >> order), rest = order + zeros - (zeros != 0);
    uint64_t code = (wc_low_bits(number, rest) * 2 + 1) << zeros;
    unsigned count = zeros + 1 + rest;
    if (__builtin_expect(count > WC_MOST_BITS, 0)) {
        wc_put_bits(writer, (uint32_t)code, 32);
        code >>= 32;
        count -= 32;
    }
    wc_put_bits(writer, code, count);
}

/* A reader gives zeros past the end of its bytes, and never reads there. */
typedef struct wc_bit_reader {
    const uint8_t *bytes;
    size_t size_bytes, next;
    uint64_t bits; /* read ahead; the lowest `count` come before the byte at `next` */
    unsigned count;
    bool is_damaged; /* it met a code for a number of more than 31 bits */
} wc_bit_reader;

WC_INLINE void wc_refill(wc_bit_reader *reader) {
    uint64_t word = 0;
    if (__builtin_expect(reader->next + sizeof word <= reader->size_bytes, 1))
        memcpy(&word, reader->bytes + reader->next, sizeof word);
    else
        for (size_t at = reader->size_bytes; at > reader->next; at--)
            word = word << 8 | reader->bytes[at - 1];
    reader->bits |= word << reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= WC_MOST_BITS;
}

WC_INLINE uint64_t wc_take_bits(wc_bit_reader *reader, unsigned count) {
    uint64_t bits = wc_low_bits(reader->bits, count);
    reader->bits >>= count;
    reader->count -= count;
    return bits;
}

WC_INLINE uint64_t wc_get_bits(wc_bit_reader *reader, unsigned count) {
    wc_refill(reader);
    return wc_take_bits(reader, count);
}

/* The bounds on `zeros` and `rest` only keep the shifts defined when the code is damaged. */
WC_INLINE uint32_t wc_get_number(wc_bit_reader *reader, unsigned order) {
    wc_refill(reader);
    unsigned zeros = (unsigned)__builtin_ctzll(reader->bits | UINT64_C(1) << 32);
    unsigned rest = order + zeros - (zeros != 0);
    wc_take_bits(reader, zeros + 1);
    if (__builtin_expect(order + zeros > WC_MOST_BITS / 2, 0)) {
        wc_refill(reader);
        reader->is_damaged |= order + zeros > 31;
        rest %= 32;
    }
    return (uint32_t)wc_take_bits(reader, rest) | (uint32_t)(zeros != 0) << rest;
}

/* Whether all that was read was sound, and ended within the last byte. */
WC_INLINE bool wc_has_read_all(const wc_bit_reader *reader) {
    return !reader->is_damaged && reader->next - reader->count / 8 == reader->size_bytes;
}

#endif
