/* Cuts each stored tensor into pieces, from its start. */
#include "patch/pieces.h"

#include "kernels/host/patch.h"

uint32_t wc_list_pieces(const wc_layout *layout, const uint8_t *selection, wc_piece *pieces) {
    uint32_t count = 0, number = 0;
    for (uint32_t i = 0; i < layout->count; i++) {
        const wc_location *location = &layout->locations[i];
        if (location->root != i)
            continue;
        for (uint64_t at = 0; at < location->size_bytes; at += WC_PIECE_BYTES, number++) {
            if (selection && selection[i] != WC_COPY)
                continue;
            uint64_t rest = location->size_bytes - at;
            if (pieces)
                pieces[count] = (wc_piece){location->offset + at,
                                           rest < WC_PIECE_BYTES ? (uint32_t)rest : WC_PIECE_BYTES,
                                           number, layout->tensors[i].dtype};
            count++;
        }
    }
    return count;
}
