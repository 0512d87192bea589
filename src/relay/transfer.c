/* What both halves of a transfer share: the list of pieces, and the room they need. */
#include "relay/transfer.h"

wc_pieces wc_transfer_list(wcast_relay *relay, const wc_layout *layout, const uint8_t *changed) {
    return (wc_pieces){relay->pieces.at, wc_list_pieces(layout, changed, relay->pieces.at)};
}

wc_pieces wc_take_pieces(wc_pieces *list, uint32_t count) {
    wc_pieces taken = {list->at, count};
    *list = (wc_pieces){list->at + count, list->count - count};
    return taken;
}

/* A stretch ends on a cache line. That never reaches into the next tensor, which is aligned too. */
static wc_span take_stretch(wc_pieces *list) {
    uint32_t count = 1;
    while (count < list->count && wc_is_one_stretch((wc_pieces){list->at, count + 1}))
        count++;
    const wc_piece *first = wc_take_pieces(list, count).at, *last = first + count - 1;
    return (wc_span){.offset = first->offset,
                     .size_bytes =
                         wc_round_up(last->offset + last->size_bytes - first->offset, 64)};
}

uint64_t wc_stretches_bytes(wc_pieces pieces) {
    uint64_t size_bytes = 0;
    while (pieces.count > 0)
        size_bytes += take_stretch(&pieces).size_bytes;
    return size_bytes;
}

wcast_status wc_copy_stretches(wcast_relay *relay, wc_pieces pieces, char *slot, wc_packing way) {
    for (char *packed = relay->scratch.data; pieces.count > 0;) {
        wc_span stretch = take_stretch(&pieces);
        char *placed = slot + stretch.offset;
        WC_TRY(wc_copy_list_add(&relay->copies, way == WC_GATHER ? packed : placed,
                                way == WC_GATHER ? placed : packed, stretch.size_bytes));
        packed += stretch.size_bytes;
    }
    return wc_copy_list_run(&relay->copies);
}

wcast_status wc_transfer_reserve(wcast_relay *relay, const wc_layout *layout) {
    uint32_t piece_count = wc_list_pieces(layout, NULL, NULL);
    size_t preamble_bytes = WCAST_MAX_META + wc_bits_bytes(layout);
    size_t room_bytes = layout->size_bytes + (size_t)piece_count * WC_RELAY_PIECE_EXTRA;
    bool has_patches = relay->options.device == WCAST_HOST;
    size_t most_bytes = has_patches ? WC_RELAY_PATCHED_BYTES : WC_RELAY_CHUNK_BYTES;
    room_bytes = room_bytes < most_bytes ? room_bytes : most_bytes;
    WC_TRY(wc_reserve(relay->preamble, preamble_bytes + 1));
    WC_TRY(wc_reserve(relay->changed, layout->count));
    WC_TRY(wc_reserve(relay->pieces, piece_count));
    if (has_patches)
        WC_TRY(wc_patcher_reserve(&relay->patcher, piece_count, room_bytes));
    relay->copies.device = relay->options.device;
    return wc_scratch_reserve(&relay->scratch, relay->options.device,
                              room_bytes > preamble_bytes ? room_bytes : preamble_bytes);
}

void wc_transfer_free(wcast_relay *relay) {
    wc_scratch_free(&relay->scratch);
    wc_copy_list_close(&relay->copies);
    wc_patcher_free(&relay->patcher);
}
