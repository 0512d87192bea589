/* Rank 0's half of a transfer. */
#include "relay/transfer.h"

#include "base/clock.h"

#include <string.h>

/* Whether to patch is decided for this many bytes at a time. A stretch of that length is also worth
 * a broadcast of its own. */
enum { BATCH_BYTES = WC_RELAY_CHUNK_BYTES / 4 };

/* The most calls of the link for one direct chunk. Their size can follow the link's speed only from
 * one chunk to the next. */
enum { DIRECT_CALLS = 16 };

/* A patch that is this much smaller is sent on any link, since others may need the link too. */
enum { ALWAYS_WORTH_A_PATCH = 25 };

void wc_transfer_unpin(wc_sending *send) {
    if (!send->arena)
        return;
    if (send->slot != WC_NO_SLOT && send->is_revocable)
        wc_channel_unpin_revocable(send->arena->channel, send->slot);
    else if (send->slot != WC_NO_SLOT)
        wc_channel_unpin(send->arena->channel, send->slot);
    send->slot = WC_NO_SLOT;
}

/* A link can send only from memory on its own device. If the slots are elsewhere, rank 0 first
 * copies the version to a mirror of its own on that device. */
static wcast_status move_to_own_mirror(wc_sending *send, wc_wait *wait) {
    wc_mirror *mirror = &send->relay->mirror;
    wcast_status status = WCAST_OK;
    if (mirror->claim) {
        wc_memory_reach(&send->arena->slots[send->slot],
                        mirror->copies.device); /* registers host slots with CUDA */
        status = wc_mirror_copy(mirror, send->arena, send->slot, send->is_kept);
    }
    wc_transfer_unpin(send);
    send->arena = &mirror->writer.arena;
    WC_TRY(status);
    return wc_arena_pin(send->arena, send->version.number, wait, &send->slot);
}

/* Pins the version. It succeeds without a slot if the version has gone meanwhile, if a publisher is
 * slow to write its only slot, or if the source is itself a mirror and has just changed its run. */
static wcast_status pin(wc_sending *send, uint64_t number) {
    wcast_relay *relay = send->relay;
    wc_wait wait = wc_wait_for(wc_relay_own_timeout_ns(relay));
    wcast_status status = wc_route_pin(&relay->source.route, number, &wait, &send->slot);
    if (send->slot == WC_NO_SLOT)
        return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
    wcast_kept kept = wc_relay_source_kept(&relay->source);
    send->version = wc_arena_version_in(send->arena, send->slot);
    if (send->version.channel_id != relay->session.run) {
        wc_transfer_unpin(send);
        return WCAST_OK;
    }
    send->is_kept = wc_kept_has(&kept, send->version.number);
    WC_TRY(wc_meta_read(send->arena, send->slot, &relay->meta));
    return wc_mirror_is_open(&relay->mirror) ? move_to_own_mirror(send, &wait) : WCAST_OK;
}

static bool is_overwritten(const wc_sending *send) {
    return send->is_revocable && !wc_channel_holds_revocable(send->arena->channel, send->slot);
}

/* Chooses the tensors to send, and the base that patches are made against. */
static void select_tensors(wc_sending *send) {
    wcast_relay *relay = send->relay;
    const wc_arena *arena = send->arena;
    bool has_base = !send->ranks.without_base && !relay->session.distrusts_base;
    wcast_version base = has_base ? relay->session.newest : (wcast_version){0};
    uint64_t since = wc_arena_common_ancestor(arena, &base, &send->version);
    if (!wc_arena_all_changed(arena, since)) {
        wc_arena_select_changed(arena, since, WC_COPY, relay->changed.at);
        send->changed = relay->changed.at;
    }
    send->rest = wc_transfer_list(relay, &arena->layout, send->changed);
    send->base = wc_relay_source_base(&relay->source, &base);
}

static wcast_status pack_preamble(wc_sending *send) {
    wcast_relay *relay = send->relay;
    const wc_layout *layout = &send->arena->layout;
    size_t meta_bytes = relay->meta.text ? strlen(relay->meta.text) : 0;
    size_t size_bytes = meta_bytes + (send->changed ? wc_bits_bytes(layout) : 0);
    if (size_bytes == 0)
        return WCAST_OK;
    if (meta_bytes)
        memcpy(relay->preamble.at, relay->meta.text, meta_bytes);
    uint8_t *bits = memset(relay->preamble.at + meta_bytes, 0, size_bytes - meta_bytes);
    for (uint32_t i = 0; send->changed && i < layout->count; i++)
        bits[i / 8] |= (uint8_t)((send->changed[i] == WC_COPY) << i % 8);
    send->chunk = (wc_chunk){.size_bytes = size_bytes, .meta_bytes = meta_bytes};
    return wc_scratch_copy(&relay->scratch, relay->scratch.data, relay->preamble.at, size_bytes);
}

static char *slot_of(const wc_sending *send) {
    return send->arena->slots[send->slot].base;
}

static wc_patch patch_of(const wc_sending *send, wc_pieces pieces) {
    return (wc_patch){.pieces = pieces.at,
                      .piece_count = pieces.count,
                      .base = send->base,
                      .result = slot_of(send),
                      .base_version = send->relay->session.newest,
                      .result_version = send->version,
                      .bytes = (uint8_t *)send->relay->scratch.data};
}

static wc_pieces take_batch(wc_pieces *list) {
    uint32_t count = 0;
    for (uint64_t room_bytes = 0; count < list->count; count++) {
        room_bytes += list->at[count].size_bytes + WC_RELAY_PIECE_EXTRA;
        if (room_bytes > BATCH_BYTES)
            break;
    }
    return wc_take_pieces(list, count);
}

static bool is_worth_a_patch(const wc_sending *send, wc_pieces batch) {
    if (!send->base)
        return false;
    wc_patch patch = patch_of(send, batch);
    wc_patch_estimate estimate = wc_estimate_patch(&send->relay->patcher, &patch);
    double bytes_per_ns = send->relay->session.bytes_per_ns;
    if (estimate.patch_bytes * ALWAYS_WORTH_A_PATCH < estimate.whole_bytes)
        return true;
    if (bytes_per_ns == 0) /* the model is too small to measure the link by */
        return estimate.patch_bytes * 2 < estimate.whole_bytes;
    return estimate.whole_bytes - estimate.patch_bytes > estimate.coding_ns * bytes_per_ns;
}

/* Takes the next batch, and as many after it as can go in the same way. */
static wc_pieces take_chunk(wc_sending *send, bool *is_patch) {
    wc_pieces chunk = take_batch(&send->rest);
    *is_patch = is_worth_a_patch(send, chunk);
    bool is_direct = !*is_patch && wc_is_one_stretch(chunk);
    uint64_t most_bytes = *is_patch ? WC_RELAY_PATCHED_BYTES : WC_RELAY_CHUNK_BYTES;
    uint64_t direct_bytes = DIRECT_CALLS * send->relay->session.call_bytes;
    /* A rank without a slot must discard each chunk in its scratch. */
    bool all_receive = send->ranks.receivers == send->relay->session.link.rank_count - 1;
    if (is_direct && all_receive && direct_bytes > most_bytes)
        most_bytes = direct_bytes;
    for (uint64_t batches = most_bytes / BATCH_BYTES; batches > 1 && send->rest.count > 0;
         batches--) {
        wc_pieces rest = send->rest, batch = take_batch(&rest);
        wc_pieces longer = {chunk.at, chunk.count + batch.count};
        if ((is_direct && !wc_is_one_stretch(longer)) || is_worth_a_patch(send, batch) != *is_patch)
            break;
        chunk = longer;
        send->rest = rest;
    }
    return chunk;
}

/* Makes a patch in the scratch and gives its size. If a publisher has taken the base's slot back,
 * the patch is worthless: the result is SIZE_MAX, and the rest of the version goes unpatched. */
static size_t make_patch(wc_sending *send, wc_pieces pieces) {
    wcast_relay *relay = send->relay;
    wc_patch patch = patch_of(send, pieces);
    int64_t started_ns = wc_now_ns();
    wc_patch_make(&relay->patcher, &patch);
    relay->session.coding_ns = wc_now_ns() - started_ns;
    send->base = wc_relay_source_base(&relay->source, &relay->session.newest);
    return send->base ? patch.size_bytes : SIZE_MAX;
}

/* Leaves the chunk empty if there is nothing more to send. */
static wcast_status pack_chunk(wc_sending *send) {
    send->chunk = (wc_chunk){0};
    send->data = send->relay->scratch.data;
    send->is_announced = false;
    if (send->rest.count == 0 || send->is_refused || is_overwritten(send))
        return WCAST_OK;
    bool is_patch;
    wc_pieces pieces = take_chunk(send, &is_patch);
    send->chunk = (wc_chunk){.size_bytes = wc_stretches_bytes(pieces), .piece_count = pieces.count};
    size_t patch_bytes = is_patch ? make_patch(send, pieces) : SIZE_MAX;
    if (patch_bytes < send->chunk.size_bytes) {
        send->chunk.size_bytes = patch_bytes;
        send->chunk.is_patch = true;
        return WCAST_OK;
    }
    if (!wc_is_one_stretch(pieces))
        return wc_copy_stretches(send->relay, pieces, slot_of(send), WC_GATHER);
    send->data = slot_of(send) + pieces.at->offset;
    return WCAST_OK;
}

static void make_revocable(wc_sending *send) {
    wc_channel_make_revocable(send->arena->channel, send->slot);
    send->is_revocable = true;
}

/* The slot of the mirrors' newest version stays under a revocable pin, as the base of the next
 * patch. */
static void keep_as_base(wc_sending *send) {
    wc_relay_source *source = &send->relay->source;
    wc_relay_source_drop_base(source);
    if (!send->is_revocable)
        make_revocable(send);
    source->base = &send->arena->slots[send->slot];
    send->slot = WC_NO_SLOT;
}

wcast_status wc_transfer_prepare(wcast_relay *relay, const wc_readiness *ranks, uint64_t number,
                                 bool irrevocable, wc_sending *send) {
    *send = (wc_sending){.relay = relay,
                         .ranks = *ranks,
                         .arena = wc_relay_source_arena(&relay->source),
                         .slot = WC_NO_SLOT,
                         .data = relay->scratch.data};
    WC_TRY(pin(send, number));
    if (send->slot == WC_NO_SLOT)
        return WCAST_OK;
    /* The base and this transfer cannot share the slot's one revocable pin. */
    if (relay->source.base == &send->arena->slots[send->slot])
        wc_relay_source_drop_base(&relay->source);
    if (!irrevocable)
        make_revocable(send);
    if (!ranks->receivers)
        return WCAST_OK;
    select_tensors(send);
    WC_TRY(pack_preamble(send));
    return send->chunk.size_bytes ? WCAST_OK : pack_chunk(send);
}

/* Fills in the last message, which says whether the chunks made a whole version. */
static void conclude(wc_sending *send, wc_chunk_message *outcome) {
    const wc_readiness *ranks = &send->ranks;
    outcome->was_overwritten = is_overwritten(send);
    if (outcome->was_overwritten || send->is_refused || wc_arena_has_lost(send->arena, send->slot))
        return;
    outcome->version = send->version;
    outcome->is_kept = send->is_kept;
    if (!ranks->on_gpu && (ranks->receivers || ranks->up_to_date) &&
        send->version.number >= send->relay->session.newest.number)
        keep_as_base(send);
}

/* If a chunk cannot be packed, the last message comes in its place and fails on every rank. */
wcast_status wc_transfer_send(wc_sending *send, wcast_status own, wc_chunk_message *outcome) {
    for (; own == WCAST_OK && send->chunk.size_bytes != 0; own = pack_chunk(send)) {
        wc_chunk_message message = {.chunk = send->chunk};
        if (!send->is_announced)
            WC_TRY(WC_ALL_REDUCE(send->relay, WCAST_OK, &message));
        send->is_refused = message.refusals != 0;
        WC_TRY(wc_broadcast(send->relay, send->data, send->chunk.size_bytes));
    }
    *outcome = (wc_chunk_message){0};
    if (own == WCAST_OK && send->slot != WC_NO_SLOT)
        conclude(send, outcome);
    wc_transfer_unpin(send);
    return WC_ALL_REDUCE(send->relay, own, outcome);
}
