/* Guesses what a patch would save, without reading a version twice in which all has changed. */
#include "patch/patch.h"

#include "kernels/host/bit_stream.h"

enum {
    SAMPLED_LINES = 32,
    BITS_PER_CHANGE = 3 /* about as many as a change takes beyond the length of its step */
};

wc_patch_estimate wc_estimate_patch(const wc_patch *patch) {
    size_t lines = 0, seen = 0, changed = 0, bits = 0;
    for (uint32_t i = 0; i < patch->piece_count; i++)
        lines += (patch->pieces[i].size_bytes + WC_LINE - 1) / WC_LINE;
    /* An odd stride does not fall on the same column of every row. */
    size_t stride = (lines / SAMPLED_LINES | 1) * WC_LINE, start = 0;
    for (const wc_piece *piece = patch->pieces; piece < patch->pieces + patch->piece_count;
         piece++) {
        for (; start < piece->size_bytes; start += stride) {
            unsigned width = wc_value_format_of(piece->dtype).width, spare_bits = 32 - 8 * width;
            for (size_t at = start; at < start + WC_LINE && at < piece->size_bytes; at += width) {
                uint32_t up = (wc_load_value(patch->result + piece->offset + at, 0, width) -
                               wc_load_value(patch->base + piece->offset + at, 0, width))
                              << spare_bits;
                seen += width;
                changed += up ? width : 0;
                bits +=
                    up ? wc_bit_length((up >> 31 ? -up : up) >> spare_bits) + BITS_PER_CHANGE : 0;
            }
        }
        start -= wc_round_up(piece->size_bytes, WC_LINE);
    }
    return (wc_patch_estimate){(double)changed / (double)seen, (double)bits / 8 / (double)seen};
}
