/* What both halves of a transfer share: the walk over the changed bytes, and the room they need. */
#include "relay/transfer.h"

#include <stdlib.h>

static uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* A stretch includes the padding after it. That never reaches into the next tensor, which is
 * aligned too. */
static void next_stretch(wc_cursor *cursor) {
    if (cursor->changed)
        wc_layout_next_span(cursor->layout, cursor->changed, WC_COPY, &cursor->span);
    cursor->span.size_bytes = wc_round_up(cursor->span.size_bytes, WC_PATCH_ALIGNMENT);
}

wc_cursor wc_cursor_start(const wc_layout *layout, const uint8_t *changed) {
    wc_cursor cursor = {layout, changed, {.size_bytes = layout->size_bytes}};
    next_stretch(&cursor);
    return cursor;
}

void wc_cursor_advance(wc_cursor *cursor, uint64_t size_bytes) {
    cursor->span.offset += size_bytes;
    cursor->span.size_bytes -= size_bytes;
    if (cursor->span.size_bytes == 0)
        next_stretch(cursor);
}

uint64_t wc_cursor_cut(wc_cursor *cursor, uint64_t most_bytes, wc_patch_piece *pieces,
                       uint32_t *count) {
    uint64_t covered_bytes = 0;
    for (*count = 0; *count < WC_RELAY_CHUNK_PIECES; ++*count) {
        uint64_t size_bytes =
            least(least(cursor->span.size_bytes, WC_PATCH_PIECE_BYTES), most_bytes - covered_bytes);
        if (size_bytes == 0)
            break;
        pieces[*count] = (wc_patch_piece){.offset = cursor->span.offset, .size_bytes = size_bytes};
        covered_bytes += size_bytes;
        wc_cursor_advance(cursor, size_bytes);
    }
    return covered_bytes;
}

wcast_status wc_transfer_reserve(wcast_relay *relay, const wc_layout *layout) {
    size_t preamble_bytes = WCAST_MAX_META + wc_bits_bytes(layout);
    size_t room_bytes =
        wc_patch_room(least(layout->size_bytes, WC_RELAY_CHUNK_BYTES), WC_RELAY_CHUNK_PIECES);
    WC_TRY(wc_reserve(relay->preamble, preamble_bytes + 1));
    WC_TRY(wc_reserve(relay->changed, layout->count));
    WC_TRY(wc_reserve(relay->pieces, WC_RELAY_CHUNK_PIECES));
    relay->copies.device = relay->options.device;
    return wc_scratch_reserve(&relay->scratch, relay->options.device,
                              room_bytes > preamble_bytes ? room_bytes : preamble_bytes);
}

void wc_transfer_free(wcast_relay *relay) {
    wc_scratch_free(&relay->scratch);
    wc_copy_list_close(&relay->copies);
}
