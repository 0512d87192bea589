/* Codes which of some values belong to a subset, for whichever instruction set's header was
 * included. The reader has the values too.
 *
 * A small weight is far more likely to change than a large one. So the values are sorted into
 * classes by their exponents, and each class has its own code for the gaps between its members. */
#ifndef WC_KERNELS_HOST_SUBSET_LOOPS_H
#define WC_KERNELS_HOST_SUBSET_LOOPS_H

#include "kernels/host/bit_stream.h"
#include "kernels/host/patch.h"

enum {
    CLASSES = WC_PATCH_CLASSES,
    COUNT_ORDER = 6, /* of the code for the number of a class's gaps */
    ORDER_BITS = 5,
    SAMPLES = 256,                 /* about as many members decide the classes and the orders */
    PATCH_FETCH_AHEAD_BYTES = 1024 /* the processor's own prefetcher stops at the end of a page */
};

/* An array in which the width of a value is a constant, once the loops are inlined. */
typedef struct values {
    const char *bytes;
    size_t count;
    wc_value_format format;
} values;

WC_INLINE unsigned fraction_bits(wc_value_format format) {
    return 8 * format.width - 1 - format.exponent_bits;
}

WC_INLINE unsigned exponent_at(values all, size_t index) {
    uint32_t value = wc_load_value(all.bytes, index, all.format.width);
    return (unsigned)wc_low_bits(value >> fraction_bits(all.format), all.format.exponent_bits);
}

WC_INLINE size_t words_for(size_t bits) {
    return (bits + 63) / 64;
}

/* The bits of a word that stand for values, where `count` values remain. */
WC_INLINE uint64_t valid_bits(size_t count) {
    return count < 64 ? wc_low_bits(UINT64_MAX, (unsigned)count) : UINT64_MAX;
}

/* The 64 values from `first` on. If there are fewer, they are padded with zeros in `room`. */
WC_INLINE const char *word_of_values(values all, size_t first, char room[4 * 64]) {
    const char *bytes = all.bytes + first * all.format.width;
    if (__builtin_expect(all.count - first >= 64, 1))
        return bytes;
    memset(room, 0, (size_t)64 * all.format.width);
    return memcpy(room, bytes, (all.count - first) * all.format.width);
}

WC_INLINE void fetch_ahead(values all, size_t first) {
#pragma GCC unroll 4
    for (size_t line = 0; line < all.format.width; line++)
        __builtin_prefetch(all.bytes + first * all.format.width + line * WC_LINE +
                           PATCH_FETCH_AHEAD_BYTES);
}

/* Writes four at a time whether they exist or not, which spares most branch mispredictions. */
WC_VECTOR size_t list_word(uint64_t bits, uint32_t first, uint32_t *list, size_t count) {
    if (bits == UINT64_MAX) {
        for (uint32_t i = 0; i < 64; i++)
            list[count + i] = first + i;
        return count + 64;
    }
    uint32_t *next = list + count;
    count += (size_t)__builtin_popcountll(bits);
    do {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, bits &= bits - 1) {
            *next++ = first + wc_trailing_zeros(bits);
            __asm__("" ::: "memory"); /* or GCC packs the four into a vector, which is slower */
        }
    } while (bits);
    return count;
}

/* Lists the set bits of a bitmap, each word of which is first XORed with `flip`. The empty words of
 * each batch are dropped first, without a branch. */
WC_TARGET static size_t list_bits(const uint64_t *bitmap, size_t size, uint64_t flip,
                                  uint32_t *list) {
    enum { BATCH = 256 };
    size_t count = 0, words = size / 64;
    for (size_t start = 0; start < words; start += BATCH) {
        uint32_t occupied[BATCH];
        size_t end = start + BATCH < words ? start + BATCH : words, found = 0;
#pragma GCC unroll 4
        for (size_t word = start; word < end; word++) {
            occupied[found] = (uint32_t)word;
            found += bitmap[word] != flip;
        }
        for (size_t i = 0; i < found; i++)
            count = list_word(bitmap[occupied[i]] ^ flip, 64 * occupied[i], list, count);
    }
    if (size % 64 == 0)
        return count;
    return list_word(wc_low_bits(bitmap[words] ^ flip, size % 64), 64 * (uint32_t)words, list,
                     count);
}

/* Gives each class a bit for those of the 64 values from `first` on that it has. */
WC_VECTOR void classify(values all, size_t first, const uint32_t *limits, uint64_t *masks) {
    char room[4 * 64];
    const char *bytes = word_of_values(all, first, room);
    unsigned width = all.format.width;
    uint64_t rest = valid_bits(all.count - first);
    fetch_ahead(all, first);
#pragma GCC unroll 4
    for (int c = 0; c < CLASSES - 1; c++) {
        uint64_t below = 0;
#pragma GCC unroll 4
        for (size_t line = 0; line < width; line++)
            below |= wc_line_below(bytes + line * WC_LINE, limits[c], width) << line * (64 / width);
        masks[c] = rest & below;
        rest &= ~below;
    }
    masks[CLASSES - 1] = rest;
}

/* Writing */

/* Puts about as many members in each class. That comes within 1% of the best limits. */
WC_VECTOR void write_limits(wc_bit_writer *writer, values all, const uint32_t *members,
                            size_t count, uint32_t *limits) {
    uint32_t histogram[256] = {0}, sampled = 0, below = 0, exponent = 0;
    for (size_t i = 0; i < count; i += count / SAMPLES + 1, sampled++)
        histogram[exponent_at(all, members[i])]++;
    uint32_t highest = (1U << all.format.exponent_bits) - 1;
    for (uint32_t c = 0; c < CLASSES - 1; c++) {
        while (exponent < highest &&
               (2 * below + histogram[exponent]) * CLASSES < 2 * (c + 1) * sampled)
            below += histogram[exponent++];
        wc_put_bits(writer, exponent, all.format.exponent_bits);
        limits[c] = exponent << fraction_bits(all.format);
    }
}

WC_INLINE uint32_t gap_before(const uint32_t *members, size_t i) {
    return i ? members[i] - members[i - 1] - 1 : members[0];
}

/* A higher order costs a bit for each number that fits already, and saves one for each other. So
 * the best order is the median of their bit lengths. */
WC_INLINE unsigned order_for_gaps(const uint32_t *members, size_t count) {
    uint32_t histogram[33] = {0}, sampled = 0, order = 0;
    for (size_t i = 0; i < count; i += count / SAMPLES + 1, sampled++)
        histogram[wc_bit_length(gap_before(members, i))]++;
    for (uint32_t fitting = histogram[0]; 2 * fitting < sampled;)
        fitting += histogram[++order];
    return order;
}

/* A class in which most values are members lists the others instead. */
WC_TARGET static wc_bit_writer write_class(wc_bit_writer writer, const uint64_t *bitmap,
                                           size_t size, uint32_t *list) {
    size_t count = 0;
    for (size_t word = 0; word < words_for(size); word++)
        count += (size_t)__builtin_popcountll(bitmap[word]);
    bool is_inverted = 2 * count > size;
    count = list_bits(bitmap, size, is_inverted ? UINT64_MAX : 0, list);
    unsigned order = order_for_gaps(list, count);
    wc_put_bits(&writer, is_inverted, 1);
    wc_put_number(&writer, (uint32_t)count, COUNT_ORDER);
    wc_put_bits(&writer, order, count ? ORDER_BITS : 0);
    for (size_t i = 0; i < count; i++)
        wc_put_number(&writer, gap_before(list, i), order);
    return writer;
}

/* The subset comes both as a bitmap and as a list. */
WC_VECTOR void write_subset(wc_bit_writer *writer, values all, const uint64_t *bitmap,
                            const uint32_t *members, size_t count, wc_patch_workspace *space) {
    uint32_t limits[CLASSES - 1];
    write_limits(writer, all, members, count, limits);
    size_t sizes[CLASSES] = {0};
    for (int c = 0; c < CLASSES; c++)
        space->classes[c][0] = 0;
    for (size_t first = 0; first < all.count; first += 64) {
        uint64_t masks[CLASSES], word = bitmap[first / 64];
        classify(all, first, limits, masks);
#pragma GCC unroll 4
        for (int c = 0; c < CLASSES; c++) {
            uint64_t bits = wc_extract_bits(word, masks[c]);
            uint64_t *to = &space->classes[c][sizes[c] / 64];
            to[0] |= bits << sizes[c] % 64;
            to[1] = bits >> 1 >> (63 - sizes[c] % 64);
            sizes[c] += (size_t)__builtin_popcountll(masks[c]);
        }
    }
    for (int c = 0; c < CLASSES; c++)
        *writer = write_class(*writer, space->classes[c], sizes[c], space->members);
}

/* Reading */

/* Fills the bitmap for a class of up to `most` values, and gives the least size that it needs.
 * That is SIZE_MAX if the code is malformed. */
WC_TARGET static size_t read_class(wc_bit_reader *from, uint64_t *bitmap, size_t most) {
    wc_bit_reader reader = *from;
    memset(bitmap, wc_get_bits(&reader, 1) ? 0xff : 0, (words_for(most) + 2) * sizeof *bitmap);
    uint32_t count = wc_get_number(&reader, COUNT_ORDER);
    unsigned order = (unsigned)wc_get_bits(&reader, count ? ORDER_BITS : 0);
    uint64_t next = 0;
    for (; count > 0; count--, next++) {
        next += wc_get_number(&reader, order);
        if (next >= most)
            return SIZE_MAX;
        bitmap[next / 64] ^= UINT64_C(1) << next % 64;
    }
    *from = reader;
    return next;
}

/* False if the code names a value that its class does not have. */
WC_VECTOR bool read_subset(wc_bit_reader *reader, values all, uint64_t *bitmap,
                           wc_patch_workspace *space) {
    uint32_t limits[CLASSES - 1];
    for (int c = 0; c < CLASSES - 1; c++)
        limits[c] = (uint32_t)wc_get_bits(reader, all.format.exponent_bits)
                    << fraction_bits(all.format);
    size_t sizes[CLASSES] = {0}, needed[CLASSES];
    for (int c = 0; c < CLASSES; c++)
        needed[c] = read_class(reader, space->classes[c], all.count);
    for (size_t first = 0; first < all.count; first += 64) {
        uint64_t masks[CLASSES], word = 0;
        classify(all, first, limits, masks);
#pragma GCC unroll 4
        for (int c = 0; c < CLASSES; c++) {
            const uint64_t *from = &space->classes[c][sizes[c] / 64];
            uint64_t bits = from[0] >> sizes[c] % 64 | from[1] << 1 << (63 - sizes[c] % 64);
            word |= wc_deposit_bits(bits, masks[c]);
            sizes[c] += (size_t)__builtin_popcountll(masks[c]);
        }
        bitmap[first / 64] = word;
    }
    bool fits = true;
    for (int c = 0; c < CLASSES; c++)
        fits &= needed[c] <= sizes[c];
    return fits;
}

#endif
