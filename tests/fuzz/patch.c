/* Any bytes as a patch. Every instruction set must judge them alike, and write the same bytes and
 * only within the pieces. Whatever they write must then survive a patch of its own. */
#include "target.h"

#include "patch/patch.h"

#include <string.h>

enum { TOTAL_BYTES = 8192, PIECES = 4, GUARD = 0x5a };

long fuzz_accepted;

static _Alignas(64) char base[TOTAL_BYTES], first[TOTAL_BYTES], other[TOTAL_BYTES];
static const wc_piece pieces[PIECES] = {{64, 3202, 0, WCAST_BFLOAT16},
                                        {3328, 1028, 1, WCAST_FLOAT32},
                                        {4416, 300, 3, WCAST_FLOAT8_E4M3FN},
                                        {4736, 128, 4, WCAST_INT64}};
static wc_patcher patcher;

/* The seeds are patches of this base. */
static wc_patch prepare(void) {
    REQUIRE(wc_patcher_reserve(&patcher, PIECES, TOTAL_BYTES) == WCAST_OK);
    for (uint32_t i = 0; i < TOTAL_BYTES; i++)
        base[i] = (char)(i * i * 0x9e3779b1U >> 24);
    patcher.isa = &wc_isa_portable;
    return (wc_patch){pieces, PIECES, base, .base_version = {.number = 1, .channel_id = 2}};
}

static wcast_status apply(wc_patch patch, char *result) {
    patch.result = memset(result, GUARD, TOTAL_BYTES);
    wcast_status status = wc_patch_apply(&patcher, &patch);
    for (size_t at = 0, next = 0; at < TOTAL_BYTES; at++) {
        if (next < PIECES && at == pieces[next].offset)
            at += pieces[next++].size_bytes;
        REQUIRE(result[at] == GUARD);
    }
    if (status != WCAST_OK)
        require_printable(wcast_last_error());
    return status;
}

/* A fuzzer would never get an edit past the header's checksum, or past the sum of the sizes. So the
 * first code takes what the others leave, and the checksum is made right. */
static void repair_header(wc_patch patch) {
    enum { CRC_AT = WC_PATCH_HEADER_BYTES - 4 + PIECES * WC_PATCH_ENTRY_BYTES };
    uint32_t table[PIECES][3];
    if (patch.size_bytes < CRC_AT + sizeof(uint32_t))
        return;
    memcpy(table, patch.bytes + CRC_AT - sizeof table, sizeof table);
    table[0][1] = (uint32_t)(patch.size_bytes - CRC_AT - sizeof(uint32_t));
    for (int i = 1; i < PIECES; i++)
        table[0][1] -= table[i][1];
    memcpy(patch.bytes + CRC_AT - sizeof table, table, sizeof table);
    uint32_t crc = patcher.isa->crc32c(0, patch.bytes, CRC_AT);
    memcpy(patch.bytes + CRC_AT, &crc, sizeof crc);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wc_patch patch = prepare();
    uint8_t *exact = malloc(size ? size : 1); /* so that a sanitizer sees a read past its end */
    REQUIRE(exact);
    patch.bytes = memcpy(exact, data, size);
    patch.size_bytes = size;
    apply(patch, first);
    repair_header(patch);
    wcast_status status = apply(patch, first);
    fuzz_accepted += status == WCAST_OK;
    patch.stream = true;
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        if (!(*isa)->is_supported())
            continue;
        patcher.isa = *isa;
        REQUIRE(apply(patch, other) == status && memcmp(first, other, TOTAL_BYTES) == 0);
    }
    free(exact);

    static uint8_t again[TOTAL_BYTES];
    patcher.isa = wc_host_isa();
    patch.bytes = again;
    patch.result = first;
    wc_patch_make(&patcher, &patch);
    REQUIRE(apply(patch, other) == WCAST_OK && memcmp(first, other, TOTAL_BYTES) == 0);
    return 0;
}
