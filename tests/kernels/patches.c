/* The code of one piece of a patch, and its checksum, with every instruction set that this CPU has.
 * PATCH_SEED chooses other versions. */
#include "steps.h"

#include "kernels/host/isa.h"
#include "support/memory.h"

#include <stdlib.h>

enum { GUARD_BYTES = 128, GUARD = 0x5a };

static wc_patch_workspace space;

static void require_host(void) {
    if (test_device() != WCAST_HOST)
        skip("patches are for the host");
}

static uint32_t crc_bit_by_bit(const void *data, size_t size_bytes) {
    uint32_t crc = UINT32_MAX;
    for (const uint8_t *byte = data; size_bytes-- > 0; byte++) {
        crc ^= *byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    return ~crc;
}

TEST(the_checksum_is_crc32c_at_every_length_and_can_be_continued) {
    require_host();
    CHECK_EQ(crc_bit_by_bit("123456789", 9), 0xe3069283);
    char bytes[2400];
    uint64_t random = 1;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (char)next_random(&random);
    for (size_t size = 0; size < sizeof bytes - 8; size++) {
        const char *start = bytes + size % 8;
        uint32_t wanted = crc_bit_by_bit(start, size);
        for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
            if (!(*isa)->is_supported())
                continue;
            uint32_t first = (*isa)->crc32c(0, start, size / 3);
            CHECK_EQ((*isa)->crc32c(0, start, size), wanted);
            CHECK_EQ((*isa)->crc32c(first, start + size / 3, size - size / 3), wanted);
        }
    }
}

/* Of exactly that size, so that a sanitizer sees any access past the end. */
static void *allocate(size_t size_bytes) {
    void *bytes = malloc(size_bytes ? size_bytes : 1);
    CHECK(bytes);
    return bytes;
}

/* Through the cache, past it, at an odd address, and in place. */
static void check_decoding(const wc_isa *isa, const wc_piece_coding *made) {
    size_t room_bytes = (made->size_bytes / GUARD_BYTES + 3) * GUARD_BYTES;
    char *room = aligned_alloc(GUARD_BYTES, room_bytes);
    CHECK(room);
    wc_piece_coding piece = *made;
    piece.code = memcpy(allocate(made->code_bytes), made->code, made->code_bytes);
    for (int way = 0; way < 4; way++) {
        piece.result = (char *)memset(room, GUARD, room_bytes) + GUARD_BYTES + (way == 2);
        piece.base = way == 3 ? memcpy(piece.result, made->base, made->size_bytes) : made->base;
        piece.stream = way > 0;
        piece.crc = 0;
        CHECK(isa->decode_piece(&piece, &space));
        CHECK(memcmp(piece.result, made->result, made->size_bytes) == 0);
        CHECK_EQ(piece.crc, made->crc);
        for (int i = 0; i < GUARD_BYTES; i++)
            CHECK(piece.result[-1 - i] == GUARD && piece.result[piece.size_bytes + i] == GUARD);
    }
    free(piece.code);
    free(room);
}

/* Gives the size of the code. */
static size_t round_trip(wcast_dtype dtype, size_t count, step_kind kind, uint64_t one_in,
                         uint64_t *random) {
    size_t size_bytes = count * wcast_dtype_size(dtype);
    char *base = allocate(size_bytes), *result = allocate(size_bytes);
    fill_versions(base, result, size_bytes, dtype, kind, one_in, random);
    wc_piece_coding first = {wc_value_format_of(dtype), size_bytes, base, result,
                             .code = allocate(size_bytes)};
    wc_isa_portable.encode_piece(&first, &space);
    CHECK_EQ(first.crc, wc_isa_portable.crc32c(0, result, size_bytes));
    CHECK_EQ(first.code_bytes == 0, memcmp(base, result, size_bytes) == 0);
    CHECK(first.code_bytes <= size_bytes);
    wc_piece_coding other = first;
    other.code = allocate(size_bytes);
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        if (!(*isa)->is_supported())
            continue;
        (*isa)->encode_piece(&other, &space);
        if (other.code_bytes != first.code_bytes || other.crc != first.crc ||
            memcmp(other.code, first.code, first.code_bytes) != 0)
            FAIL("%s writes other bytes for %zu %s, steps of kind %d, one in %d", (*isa)->name,
                 count, wcast_dtype_name(dtype), kind, (int)one_in);
        check_decoding(*isa, &other);
    }
    free(other.code);
    free(first.code);
    free(result);
    free(base);
    return first.code_bytes;
}

TEST(every_dtype_size_and_density_comes_back_exactly_and_with_the_same_code_everywhere) {
    require_host();
    static const uint64_t one_in[] = {0, 1, 2, 10, 200, 5000};
    uint64_t random = (uint64_t)setting("PATCH_SEED", 1);
    for (wcast_dtype dtype = WCAST_FLOAT64; wcast_dtype_size(dtype); dtype++)
        for (step_kind kind = 0; (int)kind < STEP_KINDS; kind++)
            for (size_t i = 0; i < sizeof one_in / sizeof *one_in; i++) {
                round_trip(dtype, 1 + next_random(&random) % 130, kind, one_in[i], &random);
                round_trip(dtype, 64 << next_random(&random) % 6, kind, one_in[i], &random);
                round_trip(dtype, 1 + next_random(&random) % 7000, kind, one_in[i], &random);
            }
}

TEST(so_do_the_largest_pieces_of_each_width) {
    require_host();
    static const wcast_dtype dtypes[] = {WCAST_FLOAT8_E4M3FN, WCAST_BFLOAT16, WCAST_FLOAT32};
    uint64_t random = (uint64_t)setting("PATCH_SEED", 1);
    for (size_t i = 0; i < sizeof dtypes / sizeof *dtypes; i++) {
        size_t count = WC_PIECE_BYTES / wcast_dtype_size(dtypes[i]);
        CHECK_EQ(round_trip(dtypes[i], count, RANDOM_STEPS, 1, &random), WC_PIECE_BYTES);
        CHECK(round_trip(dtypes[i], count, RANDOM_STEPS, 100000, &random) < 200);
        CHECK(round_trip(dtypes[i], count - 1, TRAINING_STEPS, 1, &random) < WC_PIECE_BYTES / 2);
    }
}

/* As int16, the same bits have no exponent to tell which of them are likely to change. */
TEST(the_exponent_makes_a_training_step_smaller) {
    require_host();
    enum { COUNT = 1 << 18 };
    static char base[2 * COUNT], result[2 * COUNT];
    static uint8_t code[2 * COUNT];
    uint64_t random = 1;
    fill_versions(base, result, sizeof base, WCAST_BFLOAT16, TRAINING_STEPS, 300, &random);
    size_t changes = 0;
    for (size_t at = 0; at < sizeof base; at += 2)
        changes += memcmp(base + at, result + at, 2) != 0;
    wc_piece_coding floats = {wc_value_format_of(WCAST_BFLOAT16), sizeof base, base, result,
                              .code = code};
    wc_piece_coding plain = {wc_value_format_of(WCAST_INT16), sizeof base, base, result,
                             .code = code};
    wc_host_isa()->encode_piece(&floats, &space);
    wc_host_isa()->encode_piece(&plain, &space);
    CHECK(changes > COUNT / 100 && changes < COUNT / 40);
    CHECK(floats.code_bytes < changes && floats.code_bytes < plain.code_bytes * 5 / 6);
}
