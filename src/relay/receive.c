/* The other ranks' half of a transfer. Every size and index from the link is checked before use. */
#include "relay/transfer.h"

#include <string.h>

typedef struct receiving {
    wcast_relay *relay;
    wc_claim *claim; /* NULL if this rank only takes part in the broadcasts */
    bool has_begun;
    wc_cursor cursor;
} receiving;

static wcast_status adopt_preamble(receiving *receive, const wc_chunk_message *chunk) {
    wcast_relay *relay = receive->relay;
    const wc_layout *layout = receive->cursor.layout;
    size_t bits_bytes = chunk->size_bytes - chunk->meta_bytes;
    if (receive->has_begun || chunk->meta_bytes > WCAST_MAX_META ||
        (bits_bytes != 0 && (bits_bytes != wc_bits_bytes(layout) || !receive->claim->previous)))
        return wc_fail_damaged("a version's list of tensors");
    char *preamble = relay->preamble.at;
    WC_TRY(wc_scratch_copy(&relay->scratch, preamble, relay->scratch.data, chunk->size_bytes));
    if (bits_bytes) {
        const uint8_t *bits = (const uint8_t *)preamble + chunk->meta_bytes;
        for (uint32_t i = 0; i < layout->count; i++)
            relay->changed.at[i] = bits[i / 8] >> i % 8 & 1 ? WC_COPY : WC_SKIP;
        receive->cursor = wc_cursor_start(layout, relay->changed.at);
        WC_TRY(wc_mirror_carry(&relay->mirror, relay->changed.at));
    }
    preamble[chunk->meta_bytes] = '\0';
    const char *meta = chunk->meta_bytes ? preamble : NULL;
    if (wc_meta_check(meta) != WCAST_OK)
        return wc_fail_damaged("a version's meta");
    return wc_meta_write(&relay->mirror.writer.arena, receive->claim->slot, meta);
}

static wcast_status apply_patch(const receiving *receive, uint32_t piece_count, size_t size_bytes) {
    const wcast_relay *relay = receive->relay;
    const wc_claim *claim = receive->claim;
    if (!claim->previous || relay->options.device != WCAST_HOST)
        return wc_fail_damaged("a version");
    wc_patch patch = {.pieces = relay->pieces.at,
                      .piece_count = piece_count,
                      .base = claim->previous->base,
                      .now = claim->memory->base,
                      .bytes = (uint8_t *)relay->scratch.data,
                      .size_bytes = size_bytes,
                      .isa = wc_host_isa(),
                      .stream = wc_host_should_stream(2 * claim->memory->size_bytes)};
    return wc_patch_apply(&patch) ? WCAST_OK : wc_fail_damaged("a patch");
}

static wcast_status scatter(wcast_relay *relay, char *slot, uint32_t piece_count) {
    const char *from = relay->scratch.data;
    for (const wc_patch_piece *piece = relay->pieces.at; piece_count-- > 0;
         from += piece++->size_bytes)
        WC_TRY(wc_copy_list_add(&relay->copies, slot + piece->offset, from, piece->size_bytes));
    return wc_copy_list_run(&relay->copies);
}

/* Moves a chunk from the scratch to where it belongs. */
static wcast_status unpack(receiving *receive, const wc_chunk_message *chunk) {
    wcast_relay *relay = receive->relay;
    if (chunk->covered_bytes == 0)
        return adopt_preamble(receive, chunk);
    uint32_t count;
    if (wc_cursor_cut(&receive->cursor, chunk->covered_bytes, relay->pieces.at, &count) !=
        chunk->covered_bytes)
        return wc_fail_damaged("a version");
    if (chunk->size_bytes < chunk->covered_bytes)
        return apply_patch(receive, count, chunk->size_bytes);
    return scatter(relay, receive->claim->memory->base, count);
}

static bool is_direct(const receiving *receive, const wc_chunk_message *chunk) {
    return receive->claim && chunk->size_bytes == chunk->covered_bytes &&
           chunk->size_bytes <= receive->cursor.span.size_bytes;
}

static bool is_valid(const receiving *receive, const wc_chunk_message *chunk) {
    return chunk->covered_bytes % WC_PATCH_ALIGNMENT == 0 &&
           chunk->meta_bytes <= chunk->size_bytes &&
           (chunk->covered_bytes == 0 || chunk->size_bytes <= chunk->covered_bytes) &&
           (is_direct(receive, chunk) || chunk->size_bytes <= receive->relay->scratch.size_bytes);
}

/* Takes part in the chunk's broadcast. A failure to unpack it goes in *own, for the next all-reduce
 * to report. */
static wcast_status receive_chunk(receiving *receive, const wc_chunk_message *chunk,
                                  wcast_status *own) {
    wcast_relay *relay = receive->relay;
    if (!is_valid(receive, chunk))
        return wc_fail_damaged("a version's size");
    if (is_direct(receive, chunk)) {
        char *to = receive->claim->memory->base + receive->cursor.span.offset;
        WC_TRY(wc_broadcast(relay, to, chunk->size_bytes));
        wc_cursor_advance(&receive->cursor, chunk->size_bytes);
    } else {
        WC_TRY(wc_broadcast(relay, relay->scratch.data, chunk->size_bytes));
        *own = receive->claim ? unpack(receive, chunk) : WCAST_OK;
    }
    receive->has_begun = true;
    return WCAST_OK;
}

static wcast_status commit(const receiving *receive, const wc_chunk_message *outcome) {
    wc_mirror *mirror = &receive->relay->mirror;
    wcast_version version = outcome->version;
    if (receive->cursor.span.size_bytes != 0 || version.number > WC_MAX_VERSION ||
        version.channel_id != wc_numbering_of(mirror->writer.channel).id)
        return wc_fail_damaged("a version");
    wc_mirror_commit(mirror, version, outcome->is_kept != 0, receive->cursor.changed);
    return WCAST_OK;
}

wcast_status wc_transfer_receive(wcast_relay *relay, wc_chunk_message *outcome) {
    receiving receive = {.relay = relay, .claim = relay->mirror.claim};
    if (receive.claim)
        receive.cursor = wc_cursor_start(&relay->mirror.writer.arena.layout, NULL);
    for (wcast_status own = WCAST_OK;;) {
        *outcome = (wc_chunk_message){0};
        WC_TRY(WC_ALL_REDUCE(relay, own, outcome));
        if (outcome->size_bytes == 0)
            return receive.claim && outcome->version.number ? commit(&receive, outcome) : WCAST_OK;
        WC_TRY(receive_chunk(&receive, outcome, &own));
    }
}
