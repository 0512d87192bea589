/* Writes an entry's parts. Each connection codes batches of pieces into a part of its own, and
 * stores that part once it is full, so the coding of one overlaps the sending of another. */
#include "remote/log/parts.h"

#include <string.h>

/* A part ends after the batch that fills it, so small batches keep the parts near their size. */
enum { BATCH_BYTES = WC_PART_BYTES / 4, ESTIMATED_GROUPS = 16 };

typedef struct job {
    wc_parts *parts;
    const wc_upload *upload;
    const wc_log_entry *entry;
    _Atomic uint32_t next_piece, next_part;
    _Atomic uint64_t size_bytes;
} job;

uint64_t wc_parts_estimate(const wc_parts *parts, const wc_upload *upload) {
    uint32_t group = parts->piece_count / ESTIMATED_GROUPS + 1;
    wc_patch patch = {.base = upload->base, .result = (char *)upload->result};
    double bytes = 0;
    for (uint32_t first = 0; first < parts->piece_count; first += group) {
        patch.pieces = parts->pieces.at + first;
        patch.piece_count = parts->piece_count - first < group ? parts->piece_count - first : group;
        bytes += wc_estimate_patch(&(wc_patcher){.space_count = 1}, &patch).patch_bytes;
    }
    return (uint64_t)bytes;
}

/* Returns false once every piece has been taken. */
static bool take_batch(job *shared, wc_patch *patch) {
    const wc_parts *parts = shared->parts;
    uint32_t first = atomic_load(&shared->next_piece), end;
    do {
        uint64_t bytes = 0;
        for (end = first; end < parts->piece_count && bytes < BATCH_BYTES; end++)
            bytes += parts->pieces.at[end].size_bytes + WC_PATCH_ENTRY_BYTES;
    } while (!atomic_compare_exchange_weak(&shared->next_piece, &first, end));
    if (end == first)
        return false;
    patch->pieces = parts->pieces.at + first;
    patch->piece_count = end - first;
    return true;
}

/* Adds patches to the connection's part until it is full or no piece is left. */
static wcast_status fill_part(wc_connection *connection, job *shared, uint64_t *covered_bytes) {
    const wc_log_entry *entry = shared->entry;
    wc_bytes *part = &connection->bytes;
    wc_patch patch = {
        .base = shared->upload->base,
        .result = (char *)shared->upload->result,
        .base_version = {.number = entry->base, .channel_id = entry->base ? entry->run : 0},
        .result_version = wc_entry_version(entry)};
    for (size_t end = part->size + WC_PART_BYTES; part->size < end && take_batch(shared, &patch);) {
        size_t room_bytes = wc_patch_room(patch.pieces, patch.piece_count);
        WC_TRY(wc_reserve(part->buffer, part->size + room_bytes));
        WC_TRY(wc_patcher_reserve(&connection->patcher, patch.piece_count, 0));
        patch.bytes = part->buffer.at + part->size;
        wc_patch_make(&connection->patcher, &patch);
        part->size += patch.size_bytes;
        *covered_bytes += room_bytes;
    }
    return WCAST_OK;
}

/* The first connection begins with the table and the meta in its part, which is the part 0. */
static wcast_status store_parts(wc_connection *connection, void *context) {
    job *shared = context;
    const wc_upload *upload = shared->upload;
    wc_bytes *part = &connection->bytes;
    for (bool is_first = connection == connection->all->at;; is_first = false) {
        uint64_t covered_bytes = 0;
        part->size = is_first ? part->size : 0;
        WC_TRY(fill_part(connection, shared, &covered_bytes));
        if (!is_first && part->size == 0)
            return WCAST_OK;
        if (upload->is_intact && !upload->is_intact(upload->context))
            return wc_fail(WCAST_ERR_MISMATCH, "the learner has overwritten the version");
        uint32_t index = is_first ? 0 : atomic_fetch_add(&shared->next_part, 1);
        WC_TRY(wc_store_put(&connection->store,
                            wc_part_key(upload->log_id, shared->entry->id, index).text,
                            part->buffer.at, part->size));
        atomic_fetch_add(&shared->size_bytes, part->size);
        atomic_fetch_add_explicit(&shared->parts->done_bytes, covered_bytes, memory_order_relaxed);
    }
}

static wcast_status write_prefix(wc_bytes *part, const wc_upload *upload, wc_log_entry *entry) {
    size_t table_bytes = entry->base ? 0 : upload->layout->table_size_bytes;
    if (table_bytes > WC_MAX_TABLE_BYTES)
        return wc_fail(WCAST_ERR_LIMIT,
                       "the tensors' names and shapes are past the limit of 256 MiB");
    entry->table_bytes = (uint32_t)table_bytes;
    entry->meta_bytes = upload->meta ? (uint32_t)strlen(upload->meta) : 0;
    part->size = table_bytes + entry->meta_bytes;
    WC_TRY(wc_reserve(part->buffer, part->size));
    memcpy(part->buffer.at, upload->layout->table, table_bytes);
    if (upload->meta)
        memcpy(part->buffer.at + table_bytes, upload->meta, entry->meta_bytes);
    entry->prefix_crc = wc_host_isa()->crc32c(0, part->buffer.at, part->size);
    return WCAST_OK;
}

/* A keyframe waits for the network, and a patch for the CPUs. */
static uint64_t connections_for(const wc_log_entry *entry, uint64_t size_bytes) {
    uint64_t count = size_bytes / WC_PART_BYTES;
    return entry->base && count > wcast_threads() ? wcast_threads() : count;
}

wcast_status wc_parts_upload(wc_parts *parts, const wc_upload *upload, wc_log_entry *entry) {
    entry->piece_count = upload->result ? parts->piece_count : 0;
    entry->part_count = 0;
    WC_TRY(write_prefix(&parts->connections.at[0].bytes, upload, entry));
    job shared = {parts, upload, entry, parts->piece_count - entry->piece_count, 1, 0};
    uint64_t size_bytes = wc_patch_room(parts->pieces.at, entry->piece_count);
    wc_parts_expect(parts, size_bytes);
    wcast_status status = wc_connections_run(
        &parts->connections, connections_for(entry, size_bytes), store_parts, &shared);
    wc_parts_expect(parts, 0);
    entry->part_count = atomic_load(&shared.next_part);
    entry->size_bytes = atomic_load(&shared.size_bytes);
    return status;
}
