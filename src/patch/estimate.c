/* Guesses what a patch would save and cost. It reads only samples, so that a version in which
 * everything has changed is not read twice. */
#include "patch/patch.h"

#include "kernels/host/bit_stream.h"

enum {
    SAMPLED_LINES = 32,
    BITS_PER_CHANGE = 5 /* about as many as a change takes beyond the length of its step */
};

/* What one thread takes to make and apply a patch, fitted to bench/patch.c with AVX2. */
#define NS_PER_BYTE 0.4
#define NS_PER_CHANGE 14.0
#define NS_PER_PIECE 500.0

typedef struct sample {
    size_t size_bytes, changes, bits;
} sample;

static void sample_line(sample *seen, const wc_patch *patch, const wc_piece *piece, size_t start) {
    unsigned width = wc_value_format_of(piece->dtype).width;
    for (size_t at = start; at < start + WC_LINE && at < piece->size_bytes; at += width) {
        uint32_t old = wc_load_value(patch->base + piece->offset + at, 0, width);
        uint32_t now = wc_load_value(patch->result + piece->offset + at, 0, width);
        seen->size_bytes += width;
        seen->changes += now != old;
        seen->bits +=
            now != old ? wc_bit_length(wc_step_size(now - old, width)) + BITS_PER_CHANGE : 0;
    }
}

wc_patch_estimate wc_estimate_patch(const wc_patcher *patcher, const wc_patch *patch) {
    const wc_piece *end = patch->pieces + patch->piece_count;
    size_t size_bytes = 0, lines = 0;
    for (const wc_piece *piece = patch->pieces; piece < end; piece++) {
        size_bytes += piece->size_bytes;
        lines += (piece->size_bytes + WC_LINE - 1) / WC_LINE;
    }
    /* An odd stride does not fall on the same column of every row. */
    size_t stride = (lines / SAMPLED_LINES | 1) * WC_LINE, start = 0;
    sample seen = {0};
    for (const wc_piece *piece = patch->pieces; piece < end; piece++) {
        for (; start < piece->size_bytes; start += stride)
            sample_line(&seen, patch, piece, start);
        start -= wc_round_up(piece->size_bytes, WC_LINE);
    }
    double whole_bytes = (double)size_bytes, factor = whole_bytes / (double)seen.size_bytes;
    double coding_ns = NS_PER_BYTE * whole_bytes + NS_PER_CHANGE * factor * (double)seen.changes +
                       NS_PER_PIECE * patch->piece_count;
    return (wc_patch_estimate){whole_bytes,
                               factor * (double)seen.bits / 8 +
                                   (double)patch->piece_count * WC_PATCH_ENTRY_BYTES,
                               coding_ns / patcher->space_count};
}
