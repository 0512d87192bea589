/* Rank 0's half of a transfer. */
#include "relay/transfer.h"

#include <string.h>

/* A stretch this long is worth a broadcast of its own. It is also what one set of samples judges.
 */
enum { DIRECT_BYTES = 4 << 20 };

typedef struct sending {
    wcast_relay *relay;
    wc_arena *arena;   /* the feed's, or that of rank 0's own mirror */
    uint32_t slot;     /* pinned, or WC_NO_SLOT */
    bool is_revocable; /* its pin */
    bool is_kept;
    wcast_version version;
    const char *base;           /* where the base lies, while patches can be made */
    uint64_t most_direct_bytes; /* a rank that does not take the version drops it in its scratch */
    wc_cursor cursor;
} sending;

static void unpin(sending *send) {
    if (send->slot != WC_NO_SLOT && send->is_revocable)
        wc_channel_unpin_revocable(send->arena->channel, send->slot);
    else if (send->slot != WC_NO_SLOT)
        wc_channel_unpin(send->arena->channel, send->slot);
    send->slot = WC_NO_SLOT;
}

/* A link takes memory on its own device alone, so slots elsewhere go by way of a mirror there. */
static wcast_status move_to_own_mirror(sending *send, wc_wait *wait) {
    wc_mirror *mirror = &send->relay->mirror;
    wcast_status status = WCAST_OK;
    if (mirror->claim) {
        wc_memory_reach(&send->arena->slots[send->slot],
                        mirror->moves.device); /* pins host slots */
        status = wc_mirror_copy(mirror, send->arena, send->slot, send->is_kept);
    }
    unpin(send);
    send->arena = &mirror->writer.arena;
    WC_TRY(status);
    return wc_arena_pin(send->arena, send->version.number, wait, &send->slot);
}

/* Finds no slot if the version has gone meanwhile, or a publisher is slow to write its only one. */
static wcast_status pin(sending *send, uint64_t number) {
    wcast_relay *relay = send->relay;
    wc_wait wait = wc_wait_for(wc_relay_own_timeout_ns(relay));
    wcast_status status = wc_route_pin(&relay->feed.route, number, &wait, &send->slot);
    if (send->slot == WC_NO_SLOT)
        return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
    wcast_kept kept = wc_feed_kept(&relay->feed);
    send->version = wc_arena_version_in(send->arena, send->slot);
    send->is_kept = wc_kept_has(&kept, send->version.number);
    WC_TRY(wc_meta_read(send->arena, send->slot, &relay->meta));
    return wc_mirror_is_open(&relay->mirror) ? move_to_own_mirror(send, &wait) : WCAST_OK;
}

static bool is_overwritten(const sending *send) {
    return send->is_revocable && !wc_channel_holds_revocable(send->arena->channel, send->slot);
}

/* Settles what is to be sent, and against what. */
static void plan(sending *send, const wc_readiness *ranks) {
    wcast_relay *relay = send->relay;
    const wc_arena *arena = send->arena;
    wcast_version base = ranks->baseless ? (wcast_version){0} : relay->session.newest;
    uint64_t since = wc_arena_common_ancestor(arena, &base, &send->version);
    bool is_partial = !wc_arena_all_changed(arena, since);
    if (is_partial)
        wc_arena_select_changed(arena, since, WC_COPY, relay->changed.at);
    send->cursor = wc_cursor_start(&arena->layout, is_partial ? relay->changed.at : NULL);
    send->base = wc_feed_base(&relay->feed, &base);
    bool all_take = ranks->takers == relay->session.link.rank_count - 1;
    send->most_direct_bytes = all_take ? UINT64_MAX : WC_PARCEL_BYTES;
}

/* `own` is how the packing has gone. */
static wcast_status post(wcast_relay *relay, wcast_status own, wc_parcel parcel, void *data) {
    size_t size_bytes = parcel.size_bytes;
    WC_TRY(WC_VOTE(relay, own, &parcel));
    return wc_broadcast(relay, data, size_bytes);
}

static wcast_status send_notes(const sending *send) {
    wcast_relay *relay = send->relay;
    const wc_cursor *cursor = &send->cursor;
    size_t meta_bytes = relay->meta.text ? strlen(relay->meta.text) : 0;
    size_t size_bytes = meta_bytes + (cursor->changed ? wc_bits_bytes(cursor->layout) : 0);
    if (size_bytes == 0)
        return WCAST_OK;
    if (meta_bytes)
        memcpy(relay->notes.at, relay->meta.text, meta_bytes);
    uint8_t *bits = memset(relay->notes.at + meta_bytes, 0, size_bytes - meta_bytes);
    for (uint32_t i = 0; cursor->changed && i < cursor->layout->count; i++)
        bits[i / 8] |= (uint8_t)((cursor->changed[i] == WC_COPY) << i % 8);
    char *data = relay->scratch.data;
    return post(relay, wc_scratch_copy(&relay->scratch, data, relay->notes.at, size_bytes),
                (wc_parcel){.size_bytes = size_bytes, .meta_bytes = meta_bytes}, data);
}

/* How much of the present stretch comes before a part that is worth a patch. Samples decide, so
 * that a version in which everything has changed is not read twice. */
static uint64_t unpatchable_bytes(const sending *send, const char *slot) {
    const wc_span *span = &send->cursor.span;
    uint64_t end =
        span->size_bytes < send->most_direct_bytes ? span->size_bytes : send->most_direct_bytes;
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

/* Gives the size of the patch that it leaves in the scratch. A base that a publisher has taken
 * back, before or meanwhile, makes it void; the rest of the version then goes as it is. */
static size_t make_patch(sending *send, char *slot, uint32_t piece_count) {
    wcast_relay *relay = send->relay;
    wc_patch patch = {.pieces = relay->pieces.at,
                      .piece_count = piece_count,
                      .base = send->base,
                      .now = slot,
                      .bytes = (uint8_t *)relay->scratch.data,
                      .isa = wc_host_isa()};
    wc_patch_make(&patch);
    send->base = wc_feed_base(&relay->feed, &relay->session.newest);
    return send->base ? patch.size_bytes : SIZE_MAX;
}

static wcast_status gather(wcast_relay *relay, const char *slot, uint32_t piece_count) {
    char *to = relay->scratch.data;
    for (const wc_patch_piece *piece = relay->pieces.at; piece_count-- > 0;
         to += piece++->size_bytes)
        WC_TRY(wc_moves_add(&relay->moves, to, slot + piece->offset, piece->size_bytes));
    return wc_moves_run(&relay->moves);
}

static wcast_status send_parcel(sending *send) {
    wcast_relay *relay = send->relay;
    char *slot = send->arena->slots[send->slot].base;
    wc_span stretch = send->cursor.span;
    wc_parcel parcel = {.size_bytes = unpatchable_bytes(send, slot)};
    if (parcel.size_bytes >= DIRECT_BYTES || is_last_stretch(send->cursor, parcel.size_bytes)) {
        parcel.covered_bytes = parcel.size_bytes;
        wc_cursor_advance(&send->cursor, parcel.size_bytes);
        return post(relay, WCAST_OK, parcel, slot + stretch.offset);
    }
    uint32_t piece_count;
    parcel.covered_bytes =
        wc_cursor_cut(&send->cursor, WC_PARCEL_BYTES, relay->pieces.at, &piece_count);
    parcel.size_bytes = send->base ? make_patch(send, slot, piece_count) : SIZE_MAX;
    if (parcel.size_bytes < parcel.covered_bytes)
        return post(relay, WCAST_OK, parcel, relay->scratch.data);
    parcel.size_bytes = parcel.covered_bytes;
    return post(relay, gather(relay, slot, piece_count), parcel, relay->scratch.data);
}

static wcast_status send_parcels(sending *send, const wc_readiness *ranks) {
    plan(send, ranks);
    WC_TRY(send_notes(send));
    while (send->cursor.span.size_bytes != 0 && !is_overwritten(send))
        WC_TRY(send_parcel(send));
    return WCAST_OK;
}

static void make_revocable(sending *send) {
    wc_channel_make_revocable(send->arena->channel, send->slot);
    send->is_revocable = true;
}

/* The slot of the mirrors' newest version stays under a revocable pin, as the base of the next
 * patch. */
static void keep_as_base(sending *send) {
    wc_feed *feed = &send->relay->feed;
    wc_feed_drop_base(feed);
    if (!send->is_revocable)
        make_revocable(send);
    feed->base = &send->arena->slots[send->slot];
    send->slot = WC_NO_SLOT;
}

static wcast_status send_pinned(sending *send, const wc_readiness *ranks, bool insists,
                                wc_parcel *outcome) {
    wcast_relay *relay = send->relay;
    if (relay->feed.base ==
        &send->arena->slots[send->slot]) /* they would share one revocable pin */
        wc_feed_drop_base(&relay->feed);
    if (!insists)
        make_revocable(send);
    if (ranks->takers)
        WC_TRY(send_parcels(send, ranks));
    outcome->was_overwritten = is_overwritten(send);
    if (outcome->was_overwritten || wc_arena_has_lost(send->arena, send->slot))
        return WCAST_OK;
    outcome->version = send->version;
    outcome->is_kept = send->is_kept;
    if (!ranks->on_gpu && (ranks->takers || ranks->holders) &&
        send->version.number >= relay->session.newest.number)
        keep_as_base(send);
    return WCAST_OK;
}

wcast_status wc_transfer_send(wcast_relay *relay, const wc_readiness *ranks, uint64_t number,
                              bool insists, wc_parcel *outcome) {
    sending send = {.relay = relay, .arena = wc_feed_arena(&relay->feed), .slot = WC_NO_SLOT};
    *outcome = (wc_parcel){0};
    wcast_status pinning = pin(&send, number), status = WCAST_OK;
    if (pinning == WCAST_OK && send.slot != WC_NO_SLOT)
        status = send_pinned(&send, ranks, insists, outcome);
    unpin(&send);
    WC_TRY(status);
    return WC_VOTE(relay, pinning, outcome);
}
