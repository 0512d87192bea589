/* The other ranks' half of a transfer. Every size and index from the link is checked before use. */
#include "relay/transfer.h"

#include "base/clock.h"

#include <string.h>

typedef struct receiving {
    wcast_relay *relay;
    wc_claim *claim; /* NULL if this rank only takes part in the broadcasts */
    bool has_begun;
    wc_failure refusal;     /* why the first patch failed, if one did */
    const uint8_t *changed; /* NULL for all tensors */
    wc_pieces rest;
} receiving;

static wcast_status adopt_preamble(receiving *receive, const wc_chunk *chunk) {
    wcast_relay *relay = receive->relay;
    const wc_layout *layout = &relay->mirror.writer.arena.layout;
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
        receive->changed = relay->changed.at;
        receive->rest = wc_transfer_list(relay, layout, receive->changed);
        WC_TRY(wc_mirror_carry(&relay->mirror, relay->changed.at));
    }
    preamble[chunk->meta_bytes] = '\0';
    const char *meta = chunk->meta_bytes ? preamble : NULL;
    if (wc_meta_check(meta) != WCAST_OK)
        return wc_fail_damaged("a version's meta");
    return wc_meta_write(&relay->mirror.writer.arena, receive->claim->slot, meta);
}

static wcast_status apply_patch(receiving *receive, wc_pieces pieces, size_t size_bytes) {
    wcast_relay *relay = receive->relay;
    const wc_claim *claim = receive->claim;
    if (!claim->previous || relay->options.device != WCAST_HOST)
        return wc_fail_damaged("a version");
    wc_patch patch = {.pieces = pieces.at,
                      .piece_count = pieces.count,
                      .base = claim->previous->base,
                      .result = claim->memory->base,
                      .base_version = relay->mirror.head,
                      .bytes = (uint8_t *)relay->scratch.data,
                      .size_bytes = size_bytes,
                      .stream = wc_host_should_stream(2 * claim->memory->size_bytes)};
    int64_t started_ns = wc_now_ns();
    wc_failure_keep(&receive->refusal, wc_patch_apply(&relay->patcher, &patch));
    relay->session.coding_ns = wc_now_ns() - started_ns;
    return WCAST_OK;
}

/* Takes part in the chunk's broadcast. A failure to unpack it goes in *own, for the next all-reduce
 * to report. */
static wcast_status receive_chunk(receiving *receive, const wc_chunk *chunk, wcast_status *own) {
    wcast_relay *relay = receive->relay;
    if (chunk->meta_bytes > chunk->size_bytes ||
        (receive->claim && chunk->piece_count > receive->rest.count))
        return wc_fail_damaged("a version's size");
    char *slot = receive->claim ? receive->claim->memory->base : NULL;
    wc_pieces pieces =
        slot ? wc_take_pieces(&receive->rest, (uint32_t)chunk->piece_count) : (wc_pieces){0};
    bool is_plain = pieces.count > 0 && !chunk->is_patch;
    bool is_direct = is_plain && wc_is_one_stretch(pieces);
    if ((is_plain && chunk->size_bytes != wc_stretches_bytes(pieces)) ||
        (!is_direct && chunk->size_bytes > relay->scratch.size_bytes))
        return wc_fail_damaged("a version's size");
    WC_TRY(wc_broadcast(relay, is_direct ? slot + pieces.at->offset : relay->scratch.data,
                        chunk->size_bytes));
    if (slot && !is_direct)
        *own = pieces.count == 0 ? adopt_preamble(receive, chunk)
               : is_plain        ? wc_copy_stretches(relay, pieces, slot, WC_SCATTER)
                                 : apply_patch(receive, pieces, chunk->size_bytes);
    receive->has_begun = true;
    return WCAST_OK;
}

static wcast_status finish(receiving *receive, const wc_chunk_message *outcome) {
    wc_mirror *mirror = &receive->relay->mirror;
    wcast_version version = outcome->version;
    /* A slot that was overwritten while it was read explains a bad patch, and is no fault. */
    if (wc_failure_take(&receive->refusal) != WCAST_OK && !outcome->was_overwritten) {
        wc_set_message("%s; the next version to be sent will be whole", wcast_last_error());
        wc_warn_about("relay", wc_path_name(&receive->relay->path));
    }
    if (!receive->claim || version.number == 0 || outcome->refusals)
        return WCAST_OK;
    if (receive->rest.count != 0 || version.number > WC_MAX_VERSION ||
        version.channel_id != wc_numbering_of(mirror->writer.channel).id)
        return wc_fail_damaged("a version");
    wc_mirror_commit(mirror, version, outcome->is_kept != 0, receive->changed);
    return WCAST_OK;
}

/* A chunk that comes with the step's message counts on every open mirror to take it. */
wcast_status wc_transfer_receive(wcast_relay *relay, const wc_chunk *first,
                                 wc_chunk_message *outcome) {
    receiving receive = {.relay = relay, .claim = relay->mirror.claim};
    if (receive.claim)
        receive.rest = wc_transfer_list(relay, &relay->mirror.writer.arena.layout, NULL);
    bool lacks_slot = first && wc_mirror_is_open(&relay->mirror) && !receive.claim;
    wcast_status own = WCAST_OK;
    if (first)
        WC_TRY(receive_chunk(&receive, first, &own));
    for (;;) {
        *outcome = (wc_chunk_message){.refusals = lacks_slot || receive.refusal.status != WCAST_OK};
        WC_TRY(WC_ALL_REDUCE(relay, own, outcome));
        if (outcome->chunk.size_bytes == 0)
            return finish(&receive, outcome);
        WC_TRY(receive_chunk(&receive, &outcome->chunk, &own));
    }
}
