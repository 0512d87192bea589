/* What uploads and downloads of parts have in common. */
#include "remote/log/parts.h"

#include <stdlib.h>

wcast_status wc_parts_select(wc_parts *parts, const wc_layout *layout, const uint8_t *selection) {
    parts->piece_count = 0;
    WC_TRY(wc_reserve(parts->pieces, wc_list_pieces(layout, selection, NULL)));
    parts->piece_count = wc_list_pieces(layout, selection, parts->pieces.at);
    return WCAST_OK;
}

void wc_parts_progress(const wc_parts *parts, wcast_progress *progress) {
    uint64_t done_bytes = atomic_load_explicit(&parts->done_bytes, memory_order_relaxed);
    progress->total_bytes = atomic_load_explicit(&parts->total_bytes, memory_order_relaxed);
    progress->done_bytes = done_bytes < progress->total_bytes ? done_bytes : progress->total_bytes;
}

void wc_parts_close(wc_parts *parts) {
    wc_connections_close(&parts->connections);
    free(parts->pieces.at);
    free(parts->covered.at);
}
