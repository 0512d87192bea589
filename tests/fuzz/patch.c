/* Any bytes as a patch from a relay's link. Every instruction set must judge them alike and write
 * only within the pieces, and what an accepted patch gives must survive a patch of its own. */
#include "target.h"

#include "kernels/host/patch.h"

#include <string.h>

enum { TOTAL_BYTES = 2048, PIECES = 3, GUARD = 0x5a };

long fuzz_accepted;

static _Alignas(64) char base[TOTAL_BYTES], first[TOTAL_BYTES], other[TOTAL_BYTES];
static wc_patch_piece pieces[PIECES] = {{.offset = 64, .size_bytes = 64},
                                        {.offset = 192, .size_bytes = 1152},
                                        {.offset = 1408, .size_bytes = 128}};

static bool apply(wc_patch patch, char *now) {
    patch.now = memset(now, GUARD, TOTAL_BYTES);
    bool is_sound = wc_patch_apply(&patch);
    for (size_t at = 0, next = 0; at < TOTAL_BYTES; at++) {
        if (next < PIECES && at == pieces[next].offset)
            at += pieces[next++].size_bytes;
        REQUIRE(now[at] == GUARD);
    }
    return is_sound;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t *exact = malloc(size ? size : 1); /* so that a sanitizer sees a read past its end */
    REQUIRE(exact);
    wc_patch patch = {pieces, PIECES,           base, first, memcpy(exact, data, size),
                      size,   &wc_isa_portable, false};
    bool is_sound = apply(patch, first);
    patch.stream = true;
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        patch.isa = *isa;
        if ((*isa)->is_supported())
            REQUIRE(apply(patch, other) == is_sound &&
                    (!is_sound || memcmp(first, other, TOTAL_BYTES) == 0));
    }
    free(exact);
    if (!is_sound)
        return 0;
    fuzz_accepted++;
    static uint8_t again[2 * TOTAL_BYTES];
    patch.bytes = again;
    wc_patch_make(&patch);
    REQUIRE(patch.size_bytes <= size && apply(patch, other) &&
            memcmp(first, other, TOTAL_BYTES) == 0);
    return 0;
}
