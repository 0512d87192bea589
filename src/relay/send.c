/* Rank 0's half of a transfer. */
#include "relay/transfer.h"

#include <string.h>

/* A stretch this long is worth a broadcast of its own. Whether to patch is also decided for this
 * many bytes at a time. */
enum { DIRECT_BYTES = 4 << 20 };

/* The most pieces in a long direct chunk. Their size can follow the link's speed only from one
 * chunk to the next. */
enum { DIRECT_PIECES = 16 };

typedef struct sending {
    wcast_relay *relay;
    wc_arena *arena;   /* the source's, or that of rank 0's own mirror */
    uint32_t slot;     /* pinned, or WC_NO_SLOT */
    bool is_revocable; /* the pin is one that a publisher may revoke */
    bool is_kept;
    wcast_version version;
    const char *base; /* where the base lies, while patches can be made */
    bool all_receive; /* no rank must discard chunks in its scratch */
    wc_cursor cursor;
} sending;

static void unpin(sending *send) {
    if (send->slot != WC_NO_SLOT && send->is_revocable)
        wc_channel_unpin_revocable(send->arena->channel, send->slot);
    else if (send->slot != WC_NO_SLOT)
        wc_channel_unpin(send->arena->channel, send->slot);
    send->slot = WC_NO_SLOT;
}

/* A link can send only from memory on its own device. If the slots are elsewhere, rank 0 first
 * copies the version to a mirror of its own on that device. */
static wcast_status move_to_own_mirror(sending *send, wc_wait *wait) {
    wc_mirror *mirror = &send->relay->mirror;
    wcast_status status = WCAST_OK;
    if (mirror->claim) {
        wc_memory_reach(&send->arena->slots[send->slot],
                        mirror->copies.device); /* registers host slots with CUDA */
        status = wc_mirror_copy(mirror, send->arena, send->slot, send->is_kept);
    }
    unpin(send);
    send->arena = &mirror->writer.arena;
    WC_TRY(status);
    return wc_arena_pin(send->arena, send->version.number, wait, &send->slot);
}

/* Pins the version. It succeeds without a slot if the version has gone meanwhile, if a publisher is
 * slow to write its only slot, or if the source is itself a mirror and has just changed its run. */
static wcast_status pin(sending *send, uint64_t number) {
    wcast_relay *relay = send->relay;
    wc_wait wait = wc_wait_for(wc_relay_own_timeout_ns(relay));
    wcast_status status = wc_route_pin(&relay->source.route, number, &wait, &send->slot);
    if (send->slot == WC_NO_SLOT)
        return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
    wcast_kept kept = wc_relay_source_kept(&relay->source);
    send->version = wc_arena_version_in(send->arena, send->slot);
    if (send->version.channel_id != relay->session.run) {
        unpin(send);
        return WCAST_OK;
    }
    send->is_kept = wc_kept_has(&kept, send->version.number);
    WC_TRY(wc_meta_read(send->arena, send->slot, &relay->meta));
    return wc_mirror_is_open(&relay->mirror) ? move_to_own_mirror(send, &wait) : WCAST_OK;
}

static bool is_overwritten(const sending *send) {
    return send->is_revocable && !wc_channel_holds_revocable(send->arena->channel, send->slot);
}

/* Chooses the tensors to send, and the base that patches are made against. */
static void select_tensors(sending *send, const wc_readiness *ranks) {
    wcast_relay *relay = send->relay;
    const wc_arena *arena = send->arena;
    wcast_version base = ranks->without_base ? (wcast_version){0} : relay->session.newest;
    uint64_t since = wc_arena_common_ancestor(arena, &base, &send->version);
    bool is_partial = !wc_arena_all_changed(arena, since);
    if (is_partial)
        wc_arena_select_changed(arena, since, WC_COPY, relay->changed.at);
    send->cursor = wc_cursor_start(&arena->layout, is_partial ? relay->changed.at : NULL);
    send->base = wc_relay_source_base(&relay->source, &base);
    send->all_receive = ranks->receivers == relay->session.link.rank_count - 1;
}

/* `own` is the status of packing the chunk. If that failed, every rank fails and nothing is
 * sent. */
static wcast_status announce_and_send(wcast_relay *relay, wcast_status own, wc_chunk_message chunk,
                                      void *data) {
    size_t size_bytes = chunk.size_bytes;
    WC_TRY(WC_ALL_REDUCE(relay, own, &chunk));
    return wc_broadcast(relay, data, size_bytes);
}

static wcast_status send_preamble(const sending *send) {
    wcast_relay *relay = send->relay;
    const wc_cursor *cursor = &send->cursor;
    size_t meta_bytes = relay->meta.text ? strlen(relay->meta.text) : 0;
    size_t size_bytes = meta_bytes + (cursor->changed ? wc_bits_bytes(cursor->layout) : 0);
    if (size_bytes == 0)
        return WCAST_OK;
    if (meta_bytes)
        memcpy(relay->preamble.at, relay->meta.text, meta_bytes);
    uint8_t *bits = memset(relay->preamble.at + meta_bytes, 0, size_bytes - meta_bytes);
    for (uint32_t i = 0; cursor->changed && i < cursor->layout->count; i++)
        bits[i / 8] |= (uint8_t)((cursor->changed[i] == WC_COPY) << i % 8);
    char *data = relay->scratch.data;
    return announce_and_send(
        relay, wc_scratch_copy(&relay->scratch, data, relay->preamble.at, size_bytes),
        (wc_chunk_message){.size_bytes = size_bytes, .meta_bytes = meta_bytes}, data);
}

static uint64_t most_direct_bytes(const sending *send) {
    uint64_t size_bytes = DIRECT_PIECES * send->relay->session.piece_bytes;
    return send->all_receive && size_bytes > WC_RELAY_CHUNK_BYTES ? size_bytes
                                                                  : WC_RELAY_CHUNK_BYTES;
}

/* How many bytes of the current stretch come before the first that are worth a patch. It looks only
 * at samples, so that a version in which everything has changed is not read twice. */
static uint64_t unpatchable_bytes(const sending *send, const char *slot) {
    const wc_span *span = &send->cursor.span;
    uint64_t most_bytes = most_direct_bytes(send);
    uint64_t end = span->size_bytes < most_bytes ? span->size_bytes : most_bytes;
    for (uint64_t at = 0; send->base && at < end; at += DIRECT_BYTES)
        if (wc_patch_looks_short(slot + span->offset + at, send->base + span->offset + at,
                                 end - at < DIRECT_BYTES ? end - at : DIRECT_BYTES))
            return at;
    return end;
}

static bool is_last_stretch(wc_cursor cursor, uint64_t size_bytes) {
    wc_cursor_advance(&cursor, size_bytes);
    return cursor.span.size_bytes == 0;
}

/* Makes a patch in the scratch and gives its size. If a publisher has taken the base's slot back,
 * the patch is worthless: the result is SIZE_MAX, and the rest of the version goes unpatched. */
static size_t make_patch(sending *send, char *slot, uint32_t piece_count) {
    wcast_relay *relay = send->relay;
    wc_patch patch = {.pieces = relay->pieces.at,
                      .piece_count = piece_count,
                      .base = send->base,
                      .now = slot,
                      .bytes = (uint8_t *)relay->scratch.data,
                      .isa = wc_host_isa()};
    wc_patch_make(&patch);
    send->base = wc_relay_source_base(&relay->source, &relay->session.newest);
    return send->base ? patch.size_bytes : SIZE_MAX;
}

static wcast_status gather(wcast_relay *relay, const char *slot, uint32_t piece_count) {
    char *to = relay->scratch.data;
    for (const wc_patch_piece *piece = relay->pieces.at; piece_count-- > 0;
         to += piece++->size_bytes)
        WC_TRY(wc_copy_list_add(&relay->copies, to, slot + piece->offset, piece->size_bytes));
    return wc_copy_list_run(&relay->copies);
}

static wcast_status send_chunk(sending *send) {
    wcast_relay *relay = send->relay;
    char *slot = send->arena->slots[send->slot].base;
    wc_span stretch = send->cursor.span;
    wc_chunk_message chunk = {.size_bytes = unpatchable_bytes(send, slot)};
    if (chunk.size_bytes >= DIRECT_BYTES || is_last_stretch(send->cursor, chunk.size_bytes)) {
        chunk.covered_bytes = chunk.size_bytes;
        wc_cursor_advance(&send->cursor, chunk.size_bytes);
        return announce_and_send(relay, WCAST_OK, chunk, slot + stretch.offset);
    }
    uint32_t piece_count;
    chunk.covered_bytes =
        wc_cursor_cut(&send->cursor, WC_RELAY_CHUNK_BYTES, relay->pieces.at, &piece_count);
    chunk.size_bytes = send->base ? make_patch(send, slot, piece_count) : SIZE_MAX;
    if (chunk.size_bytes < chunk.covered_bytes)
        return announce_and_send(relay, WCAST_OK, chunk, relay->scratch.data);
    chunk.size_bytes = chunk.covered_bytes;
    return announce_and_send(relay, gather(relay, slot, piece_count), chunk, relay->scratch.data);
}

static wcast_status send_chunks(sending *send, const wc_readiness *ranks) {
    select_tensors(send, ranks);
    WC_TRY(send_preamble(send));
    while (send->cursor.span.size_bytes != 0 && !is_overwritten(send))
        WC_TRY(send_chunk(send));
    return WCAST_OK;
}

static void make_revocable(sending *send) {
    wc_channel_make_revocable(send->arena->channel, send->slot);
    send->is_revocable = true;
}

/* The slot of the mirrors' newest version stays under a revocable pin, as the base of the next
 * patch. */
static void keep_as_base(sending *send) {
    wc_relay_source *source = &send->relay->source;
    wc_relay_source_drop_base(source);
    if (!send->is_revocable)
        make_revocable(send);
    source->base = &send->arena->slots[send->slot];
    send->slot = WC_NO_SLOT;
}

static wcast_status send_pinned(sending *send, const wc_readiness *ranks, bool irrevocable,
                                wc_chunk_message *outcome) {
    wcast_relay *relay = send->relay;
    /* The base and this transfer cannot share the slot's one revocable pin. */
    if (relay->source.base == &send->arena->slots[send->slot])
        wc_relay_source_drop_base(&relay->source);
    if (!irrevocable)
        make_revocable(send);
    if (ranks->receivers)
        WC_TRY(send_chunks(send, ranks));
    outcome->was_overwritten = is_overwritten(send);
    if (outcome->was_overwritten || wc_arena_has_lost(send->arena, send->slot))
        return WCAST_OK;
    outcome->version = send->version;
    outcome->is_kept = send->is_kept;
    if (!ranks->on_gpu && (ranks->receivers || ranks->up_to_date) &&
        send->version.number >= relay->session.newest.number)
        keep_as_base(send);
    return WCAST_OK;
}

wcast_status wc_transfer_send(wcast_relay *relay, const wc_readiness *ranks, uint64_t number,
                              bool irrevocable, wc_chunk_message *outcome) {
    sending send = {
        .relay = relay, .arena = wc_relay_source_arena(&relay->source), .slot = WC_NO_SLOT};
    *outcome = (wc_chunk_message){0};
    wcast_status pinning = pin(&send, number), status = WCAST_OK;
    if (pinning == WCAST_OK && send.slot != WC_NO_SLOT)
        status = send_pinned(&send, ranks, irrevocable, outcome);
    unpin(&send);
    WC_TRY(status);
    return WC_ALL_REDUCE(relay, pinning, outcome);
}
