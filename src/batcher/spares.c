/* Spare buffers, which stand in for those that stopped clients hold. The rows of each are in a side
 * file, which stays for as long as the batcher does. */
#include "batcher/batcher.h"

#include <stdio.h>

#define DATA_FILE 1 /* the storage's */

static wc_path spare_path(const wcast_batcher *batcher, uint32_t label, uint32_t spare) {
    char suffix[32];
    snprintf(suffix, sizeof suffix, "%u-%u", label, spare);
    wc_path data_file = wc_path_data_file(&batcher->storage.segment.path, DATA_FILE);
    return wc_path_side_file(&data_file, suffix);
}

static wcast_status map_spare(wcast_batcher *batcher, uint32_t label, uint32_t spare) {
    wc_mapping *mapping = &batcher->states[label].spares[spare];
    wc_path path = spare_path(batcher, label, spare);
    WC_TRY(wc_file_map(&path, true, mapping));
    if (mapping->size_bytes >= batcher->storage.groups[label].layout.size_bytes)
        return WCAST_OK;
    wc_file_unmap(mapping);
    return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path.text);
}

wcast_status wc_buffer_memory(wcast_batcher *batcher, uint32_t label, uint32_t buffer,
                              char **rows) {
    const wc_buffer_group *group = &batcher->storage.groups[label];
    if (buffer < wc_label_buffers(group)) {
        uint32_t set = buffer + wc_buffer_is_staged(group, buffer);
        *rows = wc_storage_set(&batcher->storage, group, set);
        return WCAST_OK;
    }
    uint32_t spare = buffer - wc_label_buffers(group);
    const wc_mapping *mapping = &batcher->states[label].spares[spare];
    pthread_mutex_lock(&batcher->spares_mutex);
    wcast_status status = mapping->base ? WCAST_OK : map_spare(batcher, label, spare);
    *rows = mapping->base;
    pthread_mutex_unlock(&batcher->spares_mutex);
    return status;
}

static bool create_spare(const wcast_batcher *batcher, uint32_t label, uint32_t spare) {
    wc_path path = spare_path(batcher, label, spare);
    wc_mapping mapping = {0};
    wcast_status status = wc_file_create(&path, batcher->storage.groups[label].layout.size_bytes,
                                         "resume or end the stopped clients", &mapping);
    wc_file_unmap(&mapping);
    return status == WCAST_OK;
}

/* Where there is no room for a spare, the clients wait for the stopped ones, and the next check
 * tries again. The lock keeps out a server that was shut down on its way here. */
static void add_spares(const wcast_batcher *batcher, uint32_t label, uint32_t wanted) {
    const wc_segment *segment = &batcher->storage.segment;
    wc_request_queue *queue = wc_request_queue_of(&batcher->storage.groups[label]);
    if (wc_robust_trylock(segment, &queue->adder) == WC_ROBUST_BUSY)
        return;
    for (uint32_t spare = atomic_load(&queue->spares);
         spare < wanted && spare < WCAST_MAX_SPARE_BUFFERS && create_spare(batcher, label, spare);)
        atomic_store(&queue->spares, ++spare);
    wc_robust_unlock(segment, &queue->adder);
    wc_futex_wake(&queue->room);
}

/* How many buffers were held at the last check too, and have not been filled since. */
static uint32_t count_held(wcast_batcher *batcher, uint32_t label) {
    const wc_buffer_group *group = &batcher->storage.groups[label];
    uint32_t held = 0;
    for (uint32_t buffer = 0; buffer < wc_buffer_count(group); buffer++) {
        wc_buffer_history *history = &batcher->states[label].history[buffer];
        bool is_held = wc_buffer_is_held(&batcher->storage, group, buffer);
        uint64_t hint = atomic_load(&wc_buffer_of(group, buffer)->hint);
        held += is_held && history->was_held && hint == history->hint;
        history->was_held = is_held;
        history->hint = hint;
    }
    return held;
}

void wc_replace_held_buffers(wcast_batcher *batcher, int64_t now_ns) {
    if (now_ns - batcher->checked_ns < WC_PATIENCE_NS)
        return;
    batcher->checked_ns = now_ns;
    for (uint32_t label = 0; label < batcher->storage.group_count; label++) {
        uint32_t held = count_held(batcher, label);
        if (held > atomic_load(&wc_request_queue_of(&batcher->storage.groups[label])->spares))
            add_spares(batcher, label, held);
    }
}
