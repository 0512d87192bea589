/* Reads an entry's parts, and believes nothing in them until it is checked. Each patch must name
 * the entry's base and version, and together they must cover whole tensors, each piece once. */
#include "remote/log/parts.h"

#include "base/clock.h"

#include <inttypes.h>
#include <string.h>

typedef struct job {
    wc_parts *parts;
    const wc_download *download;
    const wc_log_entry *entry;
    _Atomic uint32_t next_part, piece_count;
    bool has_begun[WC_MAX_CONNECTIONS];
} job;

/* Says which object the thread's message is about. */
static wcast_status fail_damaged(const wc_store *store, const wc_key *key) {
    return wc_fail(WCAST_ERR_REFUSED, "%s/%s is damaged: %s", store->shown, key->text,
                   wcast_last_error());
}

static uint32_t index_of(const wc_connection *connection) {
    return (uint32_t)(connection - connection->all->at);
}

static wcast_status get_part(wc_parts *parts, wc_connection *connection, const wc_key *key,
                             size_t prefix_bytes) {
    wc_key *held = &parts->held[index_of(connection)];
    bool has_it = strcmp(held->text, key->text) == 0;
    *held->text = '\0';
    if (has_it)
        return WCAST_OK;
    WC_TRY(wc_store_get(&connection->store, key->text, prefix_bytes + WC_MAX_PART_BYTES,
                        &connection->bytes, NULL));
    _Atomic int64_t *heard_ns = connection->store.config.heard_ns;
    if (heard_ns)
        atomic_store_explicit(heard_ns, wc_now_ns(), memory_order_relaxed);
    return WCAST_OK;
}

static size_t prefix_bytes_of(const wc_log_entry *entry) {
    return (size_t)entry->table_bytes + entry->meta_bytes;
}

static wcast_status get_first_part(wc_parts *parts, const wc_key *key, const wc_log_entry *entry) {
    wc_connection *connection = &parts->connections.at[0];
    const wc_bytes *part = &connection->bytes;
    size_t prefix_bytes = prefix_bytes_of(entry);
    WC_TRY(get_part(parts, connection, key, prefix_bytes));
    if (part->size >= prefix_bytes &&
        wc_host_isa()->crc32c(0, part->buffer.at, prefix_bytes) == entry->prefix_crc)
        return WCAST_OK;
    wc_set_message("its tensors' names or its meta do not have their checksum");
    return fail_damaged(&connection->store, key);
}

/* A table could ask for any amount of memory, so the keyframe must be large enough to fill it. */
static wcast_status check_size(const wc_layout *layout, const wc_log_entry *keyframe) {
    uint64_t size_bytes = 0;
    for (uint32_t i = 0; i < layout->count; i++)
        size_bytes += layout->locations[i].root == i ? layout->locations[i].size_bytes : 0;
    bool is_filled = size_bytes <= keyframe->size_bytes &&
                     size_bytes <= (uint64_t)keyframe->part_count * WC_MAX_PART_BYTES;
    if (layout->count == 0 || (keyframe->number != 0 && !is_filled))
        return wc_fail(WCAST_ERR_REFUSED, "its tensors do not fit its size");
    return WCAST_OK;
}

wcast_status wc_parts_read_layout(wc_parts *parts, uint64_t log_id, const wc_log_entry *keyframe,
                                  wc_layout *layout) {
    *layout = (wc_layout){0};
    wc_key key = wc_part_key(log_id, keyframe->id, 0);
    WC_TRY(get_first_part(parts, &key, keyframe));
    wcast_status status =
        wc_layout_decode(layout, parts->connections.at[0].bytes.buffer.at, keyframe->table_bytes);
    if (status == WCAST_OK)
        status = check_size(layout, keyframe);
    if (status == WCAST_OK && keyframe->number != 0)
        parts->held[0] = key;
    return status == WCAST_ERR_REFUSED ? fail_damaged(wc_parts_store(parts), &key) : status;
}

typedef struct reading_ahead {
    wc_parts *parts;
    uint64_t log_id, id;
    wcast_status (*prepare)(void *context);
    void *context;
} reading_ahead;

static wcast_status get_own_part(wc_connection *connection, void *context) {
    const reading_ahead *ahead = context;
    uint32_t index = index_of(connection);
    if (index == 0)
        return ahead->prepare(ahead->context);
    wc_key key = wc_part_key(ahead->log_id, ahead->id, index);
    WC_TRY(get_part(ahead->parts, connection, &key, 0));
    ahead->parts->held[index] = key;
    return WCAST_OK;
}

wcast_status wc_parts_read_ahead(wc_parts *parts, uint64_t log_id, const wc_log_entry *keyframe,
                                 wcast_status (*prepare)(void *context), void *context) {
    reading_ahead ahead = {parts, log_id, keyframe->id, prepare, context};
    return wc_connections_run(&parts->connections, keyframe->part_count, get_own_part, &ahead);
}

static wcast_status read_meta(wc_meta *meta, const wc_bytes *part, const wc_log_entry *entry) {
    meta->text = NULL;
    if (entry->meta_bytes == 0)
        return WCAST_OK;
    WC_TRY(wc_reserve(meta->buffer, entry->meta_bytes + 1));
    memcpy(meta->buffer.at, part->buffer.at + entry->table_bytes, entry->meta_bytes);
    meta->buffer.at[entry->meta_bytes] = '\0';
    meta->text = meta->buffer.at;
    return wc_meta_check(meta->text);
}

/* Applies the patch at the offset *at of the connection's part, and moves past it. */
static wcast_status apply_patch(wc_connection *connection, job *shared, size_t *at) {
    const wc_log_entry *entry = shared->entry;
    const wc_download *download = shared->download;
    wc_parts *parts = shared->parts;
    wc_patch patch = {
        .base = entry->base ? download->base : NULL,
        .result = download->result,
        .base_version = {.number = entry->base, .channel_id = entry->base ? entry->run : 0},
        .bytes = connection->bytes.buffer.at + *at,
        .size_bytes = connection->bytes.size - *at,
        .stream = wc_host_should_stream(2 * download->layout->size_bytes)};
    WC_TRY(
        wc_patch_find_pieces(&connection->patcher, &patch, parts->pieces.at, parts->piece_count));
    for (uint32_t i = 0; i < patch.piece_count; i++)
        if (atomic_exchange(&parts->covered.at[patch.pieces[i].number], 1))
            return wc_fail(WCAST_ERR_REFUSED, "it has a piece that has come before");
    WC_TRY(wc_patch_apply(&connection->patcher, &patch));
    if (!wc_entry_is_of(entry, patch.result_version.channel_id, patch.result_version.number))
        return wc_fail(WCAST_ERR_REFUSED, "it is of another version");
    atomic_fetch_add(&shared->piece_count, patch.piece_count);
    *at += patch.size_bytes;
    return WCAST_OK;
}

static wcast_status read_part(wc_connection *connection, job *shared, uint32_t index) {
    const wc_log_entry *entry = shared->entry;
    wc_key key = wc_part_key(shared->download->log_id, entry->id, index);
    WC_TRY(index == 0 ? get_first_part(shared->parts, &key, entry)
                      : get_part(shared->parts, connection, &key, 0));
    size_t at = index == 0 ? prefix_bytes_of(entry) : 0;
    wcast_status status = index == 0 ? read_meta(shared->download->meta, &connection->bytes, entry)
                          : connection->bytes.size == 0 ? wc_fail(WCAST_ERR_REFUSED, "it is empty")
                                                        : WCAST_OK;
    while (status == WCAST_OK && at < connection->bytes.size)
        status = apply_patch(connection, shared, &at);
    atomic_fetch_add_explicit(&shared->parts->done_bytes, at, memory_order_relaxed);
    if (status == WCAST_OK || status == WCAST_ERR_NO_MEMORY)
        return status;
    return fail_damaged(&connection->store, &key);
}

/* Each connection begins with the part of its own index, which it may hold already. */
static wcast_status read_parts(wc_connection *connection, void *context) {
    job *shared = context;
    shared->has_begun[index_of(connection)] = true;
    for (uint32_t i = index_of(connection); i < shared->entry->part_count;
         i = atomic_fetch_add(&shared->next_part, 1))
        WC_TRY(read_part(connection, shared, i));
    return WCAST_OK;
}

/* Fills `changed`, unless it is NULL. Returns false if a tensor is covered only in part. */
static bool find_changed(const wc_parts *parts, const wc_layout *layout, uint8_t *changed) {
    for (uint32_t i = 0, piece = 0; i < layout->count; i++) {
        const wc_location *location = &layout->locations[i];
        uint32_t count = 0, covered = 0;
        for (uint64_t at = 0; location->root == i && at < location->size_bytes; count++) {
            covered += atomic_load(&parts->covered.at[piece]);
            at += parts->pieces.at[piece++].size_bytes;
        }
        if (covered != 0 && covered != count)
            return false;
        if (changed)
            changed[i] = location->root != i ? changed[location->root]
                         : covered           ? WC_COPY
                                             : WC_SKIP;
    }
    return true;
}

wcast_status wc_parts_download(wc_parts *parts, const wc_download *download,
                               const wc_log_entry *entry) {
    WC_TRY(wc_parts_select(parts, download->layout, NULL));
    WC_TRY(wc_reserve(parts->covered, parts->piece_count));
    for (uint32_t i = 0; i < parts->piece_count; i++)
        atomic_init(&parts->covered.at[i], 0);
    job shared = {parts, download, entry, WC_MAX_CONNECTIONS, 0, {false}};
    WC_TRY(wc_connections_run(&parts->connections, entry->part_count, read_parts, &shared));
    for (uint32_t i = 1; i < entry->part_count && i < WC_MAX_CONNECTIONS; i++)
        if (!shared.has_begun[i]) /* its connection could not get a thread */
            WC_TRY(read_part(&parts->connections.at[0], &shared, i));
    uint32_t piece_count = atomic_load(&shared.piece_count);
    if (piece_count == entry->piece_count && (entry->base || piece_count == parts->piece_count) &&
        find_changed(parts, download->layout, download->changed))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_REFUSED, "%s: version %" PRIu64 " is damaged: some pieces are missing",
                   wc_parts_store(parts)->shown, entry->number);
}
