/* Times patches between two checkpoints on one thread, beside two codings that trainers use.
 *
 * Those compress the XOR of the versions with zstd at level 1: all of it, or only its changed
 * values and the gaps between them. They work on the same pieces, so that their buffers stay in the
 * cache, and they have no checksum. patches.py makes the checkpoints by training. */
#include "measure.h"

#include "checkpoint/safetensors.h"
#include "kernels/host/vectors.h"
#include "patch/patch.h"

#include <stdio.h>
#include <stdlib.h>
#include <zstd.h>

enum { ROUNDS = 9, LONG_GAP = UINT16_MAX };

static wc_patcher patcher;
static ZSTD_CCtx *compressor;
static ZSTD_DCtx *decompressor;
static uint16_t gaps[WC_PIECE_BYTES];
static char xored[WC_PIECE_BYTES];

static size_t must_zstd(size_t result) {
    if (ZSTD_isError(result)) {
        fprintf(stderr, "zstd: %s\n", ZSTD_getErrorName(result));
        exit(1);
    }
    return result;
}

static void put_frame(wc_patch *patch, const void *data, size_t size_bytes) {
    uint8_t *frame = patch->bytes + patch->size_bytes;
    patch->size_bytes += must_zstd(
        ZSTD_compressCCtx(compressor, frame, ZSTD_compressBound(size_bytes), data, size_bytes, 1));
}

static size_t get_frame(const wc_patch *patch, size_t *at, void *data, size_t room_bytes) {
    const uint8_t *frame = patch->bytes + *at;
    size_t size_bytes = must_zstd(ZSTD_findFrameCompressedSize(frame, patch->size_bytes - *at));
    *at += size_bytes;
    return must_zstd(ZSTD_decompressDCtx(decompressor, data, room_bytes, frame, size_bytes));
}

#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
static void
xor_bytes(char *restrict to, const char *a, const char *b, size_t size_bytes) {
    for (size_t i = 0; i < size_bytes; i++)
        to[i] = (char)(a[i] ^ b[i]);
}

static void make_xor(wc_patch *patch) {
    patch->size_bytes = 0;
    for (const wc_piece *piece = patch->pieces; piece < patch->pieces + patch->piece_count;
         piece++) {
        xor_bytes(xored, patch->base + piece->offset, patch->result + piece->offset,
                  piece->size_bytes);
        put_frame(patch, xored, piece->size_bytes);
    }
}

static void apply_xor(wc_patch *patch) {
    size_t at = 0;
    for (const wc_piece *piece = patch->pieces; piece < patch->pieces + patch->piece_count; piece++)
        xor_bytes(patch->result + piece->offset, patch->base + piece->offset, xored,
                  get_frame(patch, &at, xored, sizeof xored));
}

/* Gaps have 16 bits, which makes a smaller patch than 32. A longer one gets a change of nothing. */
static void make_gaps(wc_patch *patch) {
    patch->size_bytes = 0;
    for (const wc_piece *piece = patch->pieces; piece < patch->pieces + patch->piece_count;
         piece++) {
        unsigned width = wc_value_format_of(piece->dtype).width;
        size_t count = 0, last = 0;
        for (size_t i = 0; i < piece->size_bytes / width; i++) {
            uint32_t bits = wc_load_value(patch->base + piece->offset, i, width) ^
                            wc_load_value(patch->result + piece->offset, i, width);
            if (bits == 0 && i - last < LONG_GAP)
                continue;
            gaps[count] = (uint16_t)(i - last);
            wc_store_value(xored, count++, bits, width);
            last = i;
        }
        put_frame(patch, gaps, count * sizeof *gaps);
        put_frame(patch, xored, count * width);
    }
}

static void apply_gaps(wc_patch *patch) {
    size_t at = 0;
    for (const wc_piece *piece = patch->pieces; piece < patch->pieces + patch->piece_count;
         piece++) {
        unsigned width = wc_value_format_of(piece->dtype).width;
        char *to =
            memcpy(patch->result + piece->offset, patch->base + piece->offset, piece->size_bytes);
        size_t count = get_frame(patch, &at, gaps, sizeof gaps) / sizeof *gaps;
        get_frame(patch, &at, xored, sizeof xored);
        for (size_t change = 0, i = 0; change < count; change++) {
            i += gaps[change];
            wc_store_value(to, i, wc_load_value(to, i, width) ^ wc_load_value(xored, change, width),
                           width);
        }
    }
}

static void make_ours(wc_patch *patch) {
    wc_patch_make(&patcher, patch);
}

static void apply_ours(wc_patch *patch) {
    must(wc_patch_apply(&patcher, patch));
}

static struct contender {
    const char *name;
    void (*make)(wc_patch *), (*apply)(wc_patch *);
    series making, applying;
    size_t size_bytes;
} contenders[] = {{.name = "weightcast", make_ours, apply_ours},
                  {.name = "XOR, zstd -1", make_xor, apply_xor},
                  {.name = "gaps, XOR, zstd -1", make_gaps, apply_gaps}};

enum { CONTENDERS = sizeof contenders / sizeof *contenders };

static char *allocate(size_t size_bytes) {
    char *bytes = aligned_alloc(WC_LINE, wc_round_up(size_bytes, WC_LINE));
    must_system(bytes, "aligned_alloc");
    return memset(bytes, 0, size_bytes);
}

static char *load_slot(const char *path, wc_layout *layout) {
    wc_safetensors file;
    must(wc_safetensors_open(&file, path));
    must(wc_layout_create_untied(layout, file.tensors, file.count));
    char *slot = allocate(layout->size_bytes);
    for (size_t i = 0; i < file.count; i++)
        memcpy(slot + layout->locations[i].offset, file.tensors[i].data,
               layout->locations[i].size_bytes);
    wc_safetensors_close(&file);
    return slot;
}

static void take_turn(struct contender *who, wc_patch patch, char *copy, size_t slot_bytes) {
    const char *wanted = patch.result;
    memset(copy, 0, slot_bytes);
    double started = now_seconds();
    who->make(&patch);
    double made = now_seconds();
    patch.result = copy;
    who->apply(&patch);
    series_add(&who->applying, now_seconds() - made);
    series_add(&who->making, made - started);
    who->size_bytes = patch.size_bytes;
    if (memcmp(copy, wanted, slot_bytes) != 0) {
        fprintf(stderr, "%s gave wrong bytes\n", who->name);
        exit(1);
    }
}

static void report(const wc_patch *patch) {
    double size_bytes = 0, count = 0, changes = 0;
    for (const wc_piece *piece = patch->pieces; piece < patch->pieces + patch->piece_count;
         piece++) {
        size_t width = wcast_dtype_size(piece->dtype);
        size_bytes += piece->size_bytes;
        count += piece->size_bytes / (double)width;
        for (size_t at = piece->offset; at < piece->offset + piece->size_bytes; at += width)
            changes += memcmp(patch->base + at, patch->result + at, width) != 0;
    }
    printf("%.4g MB, %.2f%% of the elements changed, %s, %d rounds, none wrong\n", size_bytes / 1e6,
           100 * changes / count, wcast_host_isa(), ROUNDS);
    printf("%-20s%9s%9s%7s%11s%7s%11s%7s\n", "", "of model", "B/change", "/ours", "make GB/s",
           "ours/", "apply GB/s", "ours/");
    for (const struct contender *who = contenders; who < contenders + CONTENDERS; who++)
        printf("%-20s%8.2f%%%9.3f%7.2f%11.2f%7.2f%11.2f%7.2f\n", who->name,
               100 * (double)who->size_bytes / size_bytes, (double)who->size_bytes / changes,
               (double)who->size_bytes / (double)contenders->size_bytes,
               size_bytes / series_median(&who->making) / 1e9,
               median_ratio(&who->making, &contenders->making),
               size_bytes / series_median(&who->applying) / 1e9,
               median_ratio(&who->applying, &contenders->applying));
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s BASE.safetensors RESULT.safetensors\n", argv[0]);
        return 2;
    }
    wc_layout layout, other;
    wc_patch patch = {.base = load_slot(argv[1], &layout), .result = load_slot(argv[2], &other)};
    if (!wc_layout_identical(&layout, &other)) {
        fprintf(stderr, "the two files must have the same tensors in the same order\n");
        return 2;
    }
    wc_piece *pieces = (void *)allocate(wc_list_pieces(&layout, NULL, NULL) * sizeof *pieces);
    patch.pieces = pieces;
    patch.piece_count = wc_list_pieces(&layout, NULL, pieces);
    patch.bytes = (void *)allocate(4 * wc_patch_room(pieces, patch.piece_count) + WC_PIECE_BYTES);
    patch.stream = wc_host_should_stream(2 * layout.size_bytes);
    wcast_set_threads(1);
    must(wc_patcher_reserve(&patcher, patch.piece_count, layout.size_bytes));
    compressor = ZSTD_createCCtx();
    decompressor = ZSTD_createDCtx();
    char *copy = allocate(layout.size_bytes);
    for (int round = 0; round < ROUNDS; round++)
        for (int turn = 0; turn < CONTENDERS; turn++)
            take_turn(&contenders[(round + turn) % CONTENDERS], patch, copy, layout.size_bytes);
    report(&patch);
    return 0;
}
