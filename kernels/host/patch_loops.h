/* Encodes and decodes one piece of a patch, for whichever instruction set's header was included.
 *
 * A change is a step, which is the difference between the bits of the new value and the old. The
 * code says which values change, which steps go down, which steps are larger than 1, and how large
 * those are. An optimizer moves all weights about equally far, so a step is about twice as large
 * for each exponent less, and the order of its code follows that. */
#ifndef WC_KERNELS_HOST_PATCH_LOOPS_H
#define WC_KERNELS_HOST_PATCH_LOOPS_H

#include "kernels/host/crc32c_loops.h"
#include "kernels/host/subset_loops.h"

enum {
    SCALE_BITS = 9,
    SCALES = 256 + 30, /* the highest exponent then has the highest order */
    PATCH_BLOCK_BYTES = 4 * WC_CRC32C_BLOCK_BYTES /* which stay in the first cache */
};

WC_INLINE values values_of(const char *bytes, size_t count, const wc_piece_coding *piece,
                           unsigned width) {
    return (values){bytes, count, {width, piece->format.exponent_bits}};
}

/* It suits a value that is replaced by any other. */
WC_INLINE unsigned highest_order(wc_value_format format) {
    return 8 * format.width - 2;
}

WC_INLINE unsigned order_for_step(values old, size_t change, unsigned scale) {
    unsigned exponent = exponent_at(old, change), order = scale > exponent ? scale - exponent : 0;
    return order < highest_order(old.format) ? order : highest_order(old.format);
}

/* Encoding */

WC_VECTOR uint64_t compare_word(const char *a, const char *b, unsigned width) {
    uint64_t bits = 0;
#pragma GCC unroll 4
    for (size_t line = 0; line < width; line++, a += WC_LINE, b += WC_LINE)
        bits |= wc_line_changes(a, b, width) << line * (64 / width);
    return bits;
}

/* Marks the values that differ, and continues the checksum of the result. */
WC_VECTOR uint32_t compare(values base, values result, uint64_t *changed, uint32_t crc) {
    unsigned width = base.format.width;
    size_t size_bytes = base.count * width, at = 0;
    for (; at + WC_CRC32C_BLOCK_BYTES <= size_bytes; at += WC_CRC32C_BLOCK_BYTES) {
        for (size_t word = at; word < at + WC_CRC32C_BLOCK_BYTES; word += (size_t)64 * width) {
            fetch_ahead(base, word / width);
            fetch_ahead(result, word / width);
            *changed++ = compare_word(base.bytes + word, result.bytes + word, width);
        }
        crc = crc32c_block(crc, result.bytes + at);
    }
    char rooms[2][4 * 64];
    for (size_t first = at / width; first < base.count; first += 64)
        *changed++ = compare_word(word_of_values(base, first, rooms[0]),
                                  word_of_values(result, first, rooms[1]), width);
    return crc32c(crc, result.bytes + at, size_bytes - at);
}

/* Fills in the bitmap of changes and the checksum, and the position, the old value and the
 * difference of each change. It goes by blocks, so that those values are still in the cache. */
WC_VECTOR size_t find_changes(wc_piece_coding *piece, wc_patch_workspace *space, unsigned width) {
    size_t total = piece->size_bytes / width, most = PATCH_BLOCK_BYTES / width, count = 0;
    piece->crc = 0;
    wc_crc32c_prepare();
    for (size_t first = 0; first < total; first += most) {
        size_t length = total - first < most ? total - first : most;
        values base = values_of(piece->base + first * width, length, piece, width);
        values result = values_of(piece->result + first * width, length, piece, width);
        uint64_t *changed = space->changed + first / 64;
        piece->crc = compare(base, result, changed, piece->crc);
        for (size_t end = count + list_bits(changed, length, 0, space->positions + count);
             count < end; count++) {
            uint32_t at = space->positions[count], old = wc_load_value(base.bytes, at, width);
            wc_store_value(space->old, count, old, width);
            wc_store_value(space->steps, count, wc_load_value(result.bytes, at, width) - old,
                           width);
            space->positions[count] = (uint32_t)first + at;
        }
    }
    return count;
}

/* Turns each difference into a direction and a size. A step goes down if the two are not equal. */
WC_VECTOR void measure_steps(size_t count, wc_patch_workspace *space, unsigned width) {
    for (size_t first = 0; first < count; first += 64) {
        char *steps = space->steps + first * width, sizes[4 * 64], ones[4 * 64];
        for (size_t i = 0; i < 64; i++) {
            wc_store_value(sizes, i, wc_step_size(wc_load_value(steps, i, width), width), width);
            wc_store_value(ones, i, 1, width);
        }
        space->negative[first / 64] = compare_word(steps, sizes, width) & valid_bits(count - first);
        space->large[first / 64] = compare_word(sizes, ones, width) & valid_bits(count - first);
        memcpy(steps, sizes, (size_t)64 * width);
    }
}

/* As with gaps, a higher order costs a bit for each step that fits already and saves one for each
 * other. So the cost of a step falls and then rises with the scale, while its order is free to
 * follow. `bends` adds up where those slopes change. */
WC_VECTOR unsigned best_scale(values old, size_t large_count, const wc_patch_workspace *space) {
    int32_t bends[SCALES] = {0}, slope = 0, cost = 0, least = 0;
    unsigned highest = highest_order(old.format);
    for (size_t i = 0; i < large_count; i += large_count / SAMPLES + 1) {
        uint32_t change = space->positions[i], exponent = exponent_at(old, change);
        unsigned length = wc_bit_length(wc_load_value(space->steps, change, old.format.width) - 2);
        bends[exponent] -= 1;
        bends[exponent + (length < highest ? length : highest)] += 2;
        bends[exponent + highest] -= 1;
    }
    unsigned best = 0;
    for (unsigned scale = 1; scale < SCALES; scale++) {
        slope += bends[scale - 1];
        cost += slope;
        best = cost < least ? scale : best;
        least = cost < least ? cost : least;
    }
    return best;
}

WC_VECTOR void write_steps(wc_bit_writer *writer, values old, wc_patch_workspace *space) {
    for (size_t first = 0; first < old.count; first += 32)
        wc_put_bits(writer, (uint32_t)(space->negative[first / 64] >> first % 64),
                    old.count - first < 32 ? (unsigned)(old.count - first) : 32);
    size_t large_count = list_bits(space->large, old.count, 0, space->positions);
    write_subset(writer, old, space->large, space->positions, large_count, space);
    unsigned scale = large_count ? best_scale(old, large_count, space) : 0;
    wc_put_bits(writer, scale, SCALE_BITS);
    wc_bit_writer own = *writer; /* which stays in registers */
    for (size_t i = 0; i < large_count; i++) {
        uint32_t change = space->positions[i];
        wc_put_number(&own, wc_load_value(space->steps, change, old.format.width) - 2,
                      order_for_step(old, change, scale));
    }
    *writer = own;
}

WC_VECTOR void encode_values(wc_piece_coding *piece, wc_patch_workspace *space, unsigned width) {
    values base = values_of(piece->base, piece->size_bytes / width, piece, width);
    size_t count = find_changes(piece, space, width);
    piece->code_bytes = count ? piece->size_bytes : 0;
    if (count && piece->size_bytes > sizeof(uint64_t)) {
        wc_bit_writer writer = {.next = piece->code,
                                .last = piece->code + piece->size_bytes - sizeof(uint64_t)};
        measure_steps(count, space, width);
        write_subset(&writer, base, space->changed, space->positions, count, space);
        write_steps(&writer, values_of(space->old, count, piece, width), space);
        wc_put_bits(&writer, 0, 7);
        if (writer.next < writer.last)
            piece->code_bytes = (size_t)(writer.next - piece->code);
    }
    if (piece->code_bytes == piece->size_bytes)
        memcpy(piece->code, piece->result, piece->size_bytes);
}

WC_TARGET static void encode_piece(wc_piece_coding *piece, wc_patch_workspace *space) {
    if (piece->format.width == 1)
        encode_values(piece, space, 1);
    else if (piece->format.width == 2)
        encode_values(piece, space, 2);
    else
        encode_values(piece, space, 4);
}

/* Decoding */

WC_VECTOR bool read_steps(wc_bit_reader *reader, values old, wc_patch_workspace *space) {
    unsigned width = old.format.width;
    for (size_t first = 0; first < old.count; first += 64) {
        unsigned count = old.count - first < 64 ? (unsigned)(old.count - first) : 64;
        uint64_t low = wc_get_bits(reader, count / 2);
        space->negative[first / 64] = low | wc_get_bits(reader, count - count / 2) << count / 2;
    }
    if (!read_subset(reader, old, space->large, space))
        return false;
    for (size_t i = 0; i < old.count; i++)
        wc_store_value(space->steps, i, 1, width);
    size_t large_count = list_bits(space->large, old.count, 0, space->members);
    wc_bit_reader own = *reader; /* which stays in registers */
    unsigned scale = (unsigned)wc_get_bits(&own, SCALE_BITS);
    for (size_t i = 0; i < large_count; i++) {
        uint32_t change = space->members[i];
        uint32_t step = 2 + wc_get_number(&own, order_for_step(old, change, scale));
        wc_store_value(space->steps, change, step, width);
    }
    return wc_has_read_all(&own);
}

WC_VECTOR uint32_t stream_block(char *to, const char *block, uint32_t crc) {
    for (size_t start = 0; start < PATCH_BLOCK_BYTES; start += WC_CRC32C_BLOCK_BYTES) {
        crc = crc32c_block(crc, block + start);
#pragma GCC unroll 12
        for (size_t at = start; at < start + WC_CRC32C_BLOCK_BYTES; at += WC_LINE)
            wc_copy_line(to + at, block + at, true);
    }
    return crc;
}

/* Writes the result as `source` with `count` changes, and gives its checksum. A streamed line can
 * only be written whole, so each block is then put together in the cache first. */
WC_VECTOR uint32_t write_result(const wc_piece_coding *piece, const char *source, size_t count,
                                const wc_patch_workspace *space, unsigned width) {
    _Alignas(WC_LINE) char own[PATCH_BLOCK_BYTES];
    bool stream =
        piece->stream && source != piece->result && (uintptr_t)piece->result % WC_LINE == 0;
    uint32_t crc = 0;
    wc_crc32c_prepare();
    for (size_t start = 0, i = 0; start < piece->size_bytes; start += PATCH_BLOCK_BYTES) {
        size_t size_bytes = piece->size_bytes - start;
        size_bytes = size_bytes < PATCH_BLOCK_BYTES ? size_bytes : PATCH_BLOCK_BYTES;
        char *to = piece->result + start;
        char *block = stream && size_bytes == PATCH_BLOCK_BYTES ? own : to;
        if (block != source + start)
            memcpy(block, source + start, size_bytes);
        for (; i < count && space->positions[i] < (start + size_bytes) / width; i++) {
            uint32_t sign = space->negative[i / 64] >> i % 64 & 1;
            uint32_t up = (wc_load_value(space->steps, i, width) ^ -sign) + sign;
            wc_store_value(block, space->positions[i] - start / width,
                           wc_load_value(space->old, i, width) + up, width);
        }
        crc = block == own ? stream_block(to, own, crc) : crc32c(crc, block, size_bytes);
    }
    wc_stream_fence();
    return crc;
}

WC_VECTOR bool decode_values(wc_piece_coding *piece, wc_patch_workspace *space, unsigned width) {
    bool is_whole = piece->code_bytes == piece->size_bytes;
    size_t count = 0;
    if (piece->code_bytes != 0 && !is_whole) {
        values base = values_of(piece->base, piece->size_bytes / width, piece, width);
        wc_bit_reader reader = {.bytes = piece->code, .size_bytes = piece->code_bytes};
        if (!read_subset(&reader, base, space->changed, space))
            return false;
        count = list_bits(space->changed, base.count, 0, space->positions);
        for (size_t i = 0; i < count; i++)
            wc_store_value(space->old, i, wc_load_value(base.bytes, space->positions[i], width),
                           width);
        if (!read_steps(&reader, values_of(space->old, count, piece, width), space))
            return false;
    }
    const char *source = is_whole ? (const char *)piece->code : piece->base;
    piece->crc = write_result(piece, source, count, space, width);
    return true;
}

WC_TARGET static bool decode_piece(wc_piece_coding *piece, wc_patch_workspace *space) {
    if (piece->format.width == 1)
        return decode_values(piece, space, 1);
    if (piece->format.width == 2)
        return decode_values(piece, space, 2);
    return decode_values(piece, space, 4);
}

#endif
