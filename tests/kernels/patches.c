/* Patches between two versions, with every instruction set that this CPU has. */
#include "kernels/host/patch.h"
#include "support/memory.h"

#include <stdlib.h>

enum { TOTAL_BYTES = 5 << 20, MOST_PIECES = 64, GAP = 0x5a };

static uint32_t choose_pieces(wc_patch_piece *pieces, size_t total_bytes, uint64_t *random) {
    uint32_t count = 0;
    for (uint64_t at = 0; count < MOST_PIECES; count++) {
        uint64_t size_bytes =
            count % 2 ? WC_PATCH_PIECE_BYTES : 64 * (1 + next_random(random) % 20);
        at += 64 * (next_random(random) % 2);
        if (at + size_bytes > total_bytes)
            break;
        pieces[count] = (wc_patch_piece){.offset = at, .size_bytes = size_bytes};
        at += size_bytes;
    }
    return count;
}

/* From the format's description, a unit at a time. */
static size_t expected_size(const wc_patch *patch) {
    size_t total = 0;
    for (uint32_t i = 0; i < patch->piece_count; i++) {
        size_t own = 0, changes = 0, end = patch->pieces[i].offset + patch->pieces[i].size_bytes;
        for (size_t block = patch->pieces[i].offset; block < end; block += 512) {
            size_t length = end - block < 512 ? end - block : 512, count = 0;
            for (size_t at = block; at < block + length; at += 2)
                count += memcmp(patch->now + at, patch->base + at, 2) != 0;
            own += 1 + (3 * count < length ? 3 * count : length);
            changes += count;
        }
        total += 4 + (changes ? own : 0);
    }
    return total;
}

static void check_round_trip(const wc_isa *isa, size_t total_bytes, uint64_t one_in,
                             uint64_t *random) {
    wc_patch_piece pieces[MOST_PIECES];
    char *base = aligned_alloc(64, 3 * total_bytes), *now = base + total_bytes,
         *got = now + total_bytes;
    uint8_t *bytes = malloc(wc_patch_room(total_bytes, MOST_PIECES));
    CHECK(base && bytes);
    wc_patch patch = {pieces,    choose_pieces(pieces, total_bytes, random), base, now, bytes,
                      .isa = isa};
    memset(base, GAP, 3 * total_bytes);
    for (uint32_t i = 0; i < patch.piece_count; i++) {
        size_t at = pieces[i].offset, end = at + pieces[i].size_bytes;
        for (size_t word = at; word < end; word += 8)
            *(uint64_t *)(now + word) = *(uint64_t *)(base + word) = word * 0x9e3779b97f4a7c15U;
        for (; (at += next_random(random) % (2 * one_in)) < end; at++)
            now[at] = (char)(now[at] ^ 1 << at % 8);
    }
    wc_patch_make(&patch);
    CHECK_EQ(patch.size_bytes, expected_size(&patch));
    for (int way = 0; way < 3; way++) { /* through the cache, past it, and in place */
        patch.now = way < 2 ? memset(got, GAP, total_bytes) : base;
        patch.stream = way > 0;
        CHECK(wc_patch_apply(&patch));
        CHECK(memcmp(patch.now, now, total_bytes) == 0);
    }
    free(bytes);
    free(base);
}

TEST(a_patch_has_the_size_that_its_format_says_and_restores_every_bit) {
    if (test_device() != WCAST_HOST)
        skip("patches are for the host");
    uint64_t random = 1;
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        if (!(*isa)->is_supported())
            continue;
        for (uint64_t one_in = 1; one_in < 2000000; one_in *= 5)
            check_round_trip(*isa, 300 << 10, one_in, &random);
        check_round_trip(*isa, TOTAL_BYTES, 400, &random); /* on several threads */
    }
}
