/* The other ranks' half of a transfer. Every size and index from the link is checked before use. */
#include "relay/transfer.h"

#include <string.h>

typedef struct receiving {
    wcast_relay *relay;
    wc_claim *claim; /* NULL if this rank only passes the version on */
    bool has_begun;
    wc_cursor cursor;
} receiving;

static wcast_status adopt_notes(receiving *receive, const wc_parcel *parcel) {
    wcast_relay *relay = receive->relay;
    const wc_layout *layout = receive->cursor.layout;
    size_t bits_bytes = parcel->size_bytes - parcel->meta_bytes;
    if (receive->has_begun || parcel->meta_bytes > WCAST_MAX_META ||
        (bits_bytes != 0 && (bits_bytes != wc_bits_bytes(layout) || !receive->claim->previous)))
        return wc_fail_damaged("a version's list of tensors");
    char *notes = relay->notes.at;
    WC_TRY(wc_scratch_copy(&relay->scratch, notes, relay->scratch.data, parcel->size_bytes));
    if (bits_bytes) {
        const uint8_t *bits = (const uint8_t *)notes + parcel->meta_bytes;
        for (uint32_t i = 0; i < layout->count; i++)
            relay->changed.at[i] = bits[i / 8] >> i % 8 & 1 ? WC_COPY : WC_SKIP;
        receive->cursor = wc_cursor_start(layout, relay->changed.at);
        WC_TRY(wc_mirror_carry(&relay->mirror, relay->changed.at));
    }
    notes[parcel->meta_bytes] = '\0';
    const char *meta = parcel->meta_bytes ? notes : NULL;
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
        WC_TRY(wc_moves_add(&relay->moves, slot + piece->offset, from, piece->size_bytes));
    return wc_moves_run(&relay->moves);
}

/* For a parcel that is in the scratch. */
static wcast_status unpack(receiving *receive, const wc_parcel *parcel) {
    wcast_relay *relay = receive->relay;
    if (parcel->covered_bytes == 0)
        return adopt_notes(receive, parcel);
    uint32_t count;
    if (wc_cursor_cut(&receive->cursor, parcel->covered_bytes, relay->pieces.at, &count) !=
        parcel->covered_bytes)
        return wc_fail_damaged("a version");
    if (parcel->size_bytes < parcel->covered_bytes)
        return apply_patch(receive, count, parcel->size_bytes);
    return scatter(relay, receive->claim->memory->base, count);
}

static bool is_direct(const receiving *receive, const wc_parcel *parcel) {
    return receive->claim && parcel->size_bytes == parcel->covered_bytes &&
           parcel->size_bytes <= receive->cursor.span.size_bytes;
}

static bool is_sound(const receiving *receive, const wc_parcel *parcel) {
    return parcel->covered_bytes % WC_PATCH_ALIGNMENT == 0 &&
           parcel->meta_bytes <= parcel->size_bytes &&
           (parcel->covered_bytes == 0 || parcel->size_bytes <= parcel->covered_bytes) &&
           (is_direct(receive, parcel) || parcel->size_bytes <= receive->relay->scratch.size_bytes);
}

/* Takes part in the parcel's broadcast. Sets *own to how this rank fared with what it brought. */
static wcast_status take(receiving *receive, const wc_parcel *parcel, wcast_status *own) {
    wcast_relay *relay = receive->relay;
    if (!is_sound(receive, parcel))
        return wc_fail_damaged("a version's size");
    if (is_direct(receive, parcel)) {
        char *to = receive->claim->memory->base + receive->cursor.span.offset;
        WC_TRY(wc_broadcast(relay, to, parcel->size_bytes));
        wc_cursor_advance(&receive->cursor, parcel->size_bytes);
    } else {
        WC_TRY(wc_broadcast(relay, relay->scratch.data, parcel->size_bytes));
        *own = receive->claim ? unpack(receive, parcel) : WCAST_OK;
    }
    receive->has_begun = true;
    return WCAST_OK;
}

static wcast_status commit(const receiving *receive, const wc_parcel *outcome) {
    wc_mirror *mirror = &receive->relay->mirror;
    wcast_version version = outcome->version;
    if (receive->cursor.span.size_bytes != 0 || version.number > WC_MAX_VERSION ||
        version.channel_id != wc_numbering_of(mirror->writer.channel).id)
        return wc_fail_damaged("a version");
    wc_mirror_commit(mirror, version, outcome->is_kept != 0, receive->cursor.changed);
    return WCAST_OK;
}

wcast_status wc_transfer_receive(wcast_relay *relay, wc_parcel *outcome) {
    receiving receive = {.relay = relay, .claim = relay->mirror.claim};
    if (receive.claim)
        receive.cursor = wc_cursor_start(&relay->mirror.writer.arena.layout, NULL);
    for (wcast_status own = WCAST_OK;;) {
        *outcome = (wc_parcel){0};
        WC_TRY(WC_VOTE(relay, own, outcome));
        if (outcome->size_bytes == 0)
            return receive.claim && outcome->version.number ? commit(&receive, outcome) : WCAST_OK;
        WC_TRY(take(&receive, outcome, &own));
    }
}
