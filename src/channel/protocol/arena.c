/* Making, validating and mapping an arena and its slots. */
#include "channel/protocol/arena.h"

#include "base/clock.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t table_offset(const wc_arena_info *info) {
    return offsetof(wc_arena_header, modified_versions) + info->tensor_count * sizeof(uint64_t);
}

static uint64_t file_size(const wc_arena_info *info) {
    return table_offset(info) + info->table_size_bytes;
}

wc_path wc_arena_path(const wc_arena *arena, const char *suffix) {
    wc_path data_file = wc_path_data_file(&arena->channel->segment.path, arena->info.serial);
    return wc_path_side_file(&data_file, suffix);
}

static wcast_status allocate(wc_arena *arena, const wc_layout *layout) {
    wc_arena_info *info = &arena->info;
    wc_path path = wc_path_data_file(&arena->channel->segment.path, info->serial);
    wcast_gpu_info gpu = {0};
    if (info->on_gpu)
        WC_TRY(wcast_gpu_describe(arena->device, &gpu));
    memcpy(info->uuid, gpu.uuid, sizeof info->uuid);
    WC_TRY(wc_layout_decode(&arena->layout, layout->table, layout->table_size_bytes));
    WC_TRY(wc_file_create(&path, file_size(info), NULL, &arena->mapping));
    arena->header = (void *)arena->mapping.base;
    arena->header->info = *info;
    memcpy(arena->mapping.base + table_offset(info), layout->table, layout->table_size_bytes);
    return WCAST_OK;
}

wcast_status wc_arena_create(wc_arena *arena, wc_channel *channel, const wc_arena_config *config) {
    *arena = (wc_arena){.channel = channel,
                        .info = {.serial = atomic_load(&channel->control->arena) + 1,
                                 .owner = channel->segment.participant_id,
                                 .tensor_count = config->layout->count,
                                 .table_size_bytes = config->layout->table_size_bytes,
                                 .slot_count = config->slot_count,
                                 .on_gpu = config->memory != WCAST_HOST,
                                 .gpu_was_full = config->gpu_was_full,
                                 .purpose = config->purpose},
                        .writable = true,
                        .is_mapped = true,
                        .device = config->memory,
                        .mutex = PTHREAD_MUTEX_INITIALIZER};
    wcast_status status = allocate(arena, config->layout);
    if (status != WCAST_OK)
        wc_arena_close(arena);
    return status;
}

static wcast_status validate(wc_arena *arena, const wc_path *path, uint64_t serial) {
    wc_arena_info *info = &arena->info;
    size_t size_bytes = arena->mapping.size_bytes;
    arena->header = (void *)arena->mapping.base;
    *info = arena->header->info; /* within the first page */
    info->uuid[sizeof info->uuid - 1] = '\0';
    info->purpose.refusal[sizeof info->purpose.refusal - 1] = '\0';
    bool is_sound = info->serial == serial && info->slot_count <= WCAST_MAX_SLOTS &&
                    info->tensor_count <= WCAST_MAX_TENSORS &&
                    info->table_size_bytes <= size_bytes && file_size(info) <= size_bytes;
    if (is_sound)
        WC_TRY(wc_layout_decode(&arena->layout, arena->mapping.base + table_offset(info),
                                info->table_size_bytes));
    if (!is_sound || arena->layout.count != info->tensor_count)
        return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path->text);
    return WCAST_OK;
}

wcast_status wc_arena_open(wc_arena *arena, wc_channel *channel, bool writable) {
    *arena =
        (wc_arena){.channel = channel, .writable = writable, .mutex = PTHREAD_MUTEX_INITIALIZER};
    wcast_status status;
    uint64_t serial;
    wc_path path;
    do { /* a successor unlinks the old data file only after it has announced the new one */
        serial = atomic_load(&channel->control->arena);
        path = wc_path_data_file(&channel->segment.path, serial);
        status = wc_file_map(&path, writable, &arena->mapping);
    } while (status == WCAST_ERR_NOT_FOUND && atomic_load(&channel->control->arena) != serial);
    if (status == WCAST_OK)
        status = validate(arena, &path, serial);
    if (status != WCAST_OK)
        wc_arena_close(arena);
    return status;
}

static wc_memory_spec spec_of(const wc_arena *arena, uint32_t slot) {
    char digits[12];
    snprintf(digits, sizeof digits, "%u", slot);
    return (wc_memory_spec){.segment = &arena->channel->segment,
                            .path = wc_arena_path(arena, digits),
                            .descriptor = &arena->header->descriptors[slot],
                            .device = arena->device,
                            .size_bytes = arena->layout.size_bytes,
                            .was_pinned = &arena->channel->control->was_pinned};
}

static wc_path meta_path(const wc_arena *arena, uint32_t slot) {
    char suffix[20];
    snprintf(suffix, sizeof suffix, "%u.meta", slot);
    return wc_arena_path(arena, suffix);
}

wcast_status wc_arena_map_meta(wc_arena *arena, uint32_t slot) {
    wc_mapping *mapping = &arena->metas[slot];
    if (mapping->base)
        return WCAST_OK;
    wc_path path = meta_path(arena, slot);
    WC_TRY(wc_file_map(&path, arena->writable, mapping));
    if (mapping->size_bytes >= WCAST_MAX_META)
        return WCAST_OK;
    wc_file_unmap(mapping);
    return wc_fail(WCAST_ERR_REFUSED, "%s is truncated", path.text);
}

static void unmap_slot(wc_arena *arena, uint32_t slot) {
    if (arena->slots[slot].id)
        wc_memory_close(&arena->slots[slot]);
    wc_file_unmap(&arena->metas[slot]);
}

/* Whether the slot's mapping is of memory that has since been removed. An id of 0 alone does not
 * show that: the owner's close clears the ids too, and snapshots may outlive it. */
static bool is_outdated(const wc_arena *arena, uint32_t slot) {
    if (!arena->slots[slot].id)
        return false;
    bool is_present = wc_arena_slots(arena) & wc_bit(slot);
    uint64_t id = atomic_load(&arena->header->descriptors[slot].id);
    return !is_present || (id != 0 && id != arena->slots[slot].id);
}

/* An outdated mapping is replaced, unless this handle has another pin on the slot besides the
 * caller's. A pinned slot is never removed, so that can only be a damaged file, and a snapshot may
 * still point into the old mapping. */
static wcast_status map_slot(wc_arena *arena, uint32_t slot) {
    wc_memory *memory = &arena->slots[slot];
    if (is_outdated(arena, slot) && wc_channel_own_pins(arena->channel, slot) <= 1)
        unmap_slot(arena, slot);
    if (memory->id)
        return WCAST_OK;
    wc_memory_spec spec = spec_of(arena, slot);
    return wc_memory_open(memory, &spec, arena->writable);
}

wcast_status wc_arena_map_slot(wc_arena *arena, uint32_t slot) {
    pthread_mutex_lock(&arena->mutex);
    wcast_status status = map_slot(arena, slot);
    pthread_mutex_unlock(&arena->mutex);
    return status;
}

/* Unmaps the slots that have been removed, or all of them, except those that this handle pins. The
 * caller holds the mutex. */
static void unmap_unpinned(wc_arena *arena, bool all) {
    for (uint32_t slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        if (arena->slots[slot].id && (all || is_outdated(arena, slot)) &&
            wc_channel_own_pins(arena->channel, slot) == 0)
            unmap_slot(arena, slot);
}

/* Runs on the cleanup thread. */
static bool unmap_given_up(void *context) {
    wc_arena *arena = context;
    pthread_mutex_lock(&arena->mutex);
    if (!wc_channel_has_writer_lock(arena->channel))
        unmap_unpinned(arena, wc_arena_is_orphaned(arena));
    pthread_mutex_unlock(&arena->mutex);
    return true;
}

static void unmap_slots(wc_arena *arena) {
    wc_cleanup_remove(&arena->cleanup);
    for (uint32_t slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        unmap_slot(arena, slot);
    arena->is_mapped = false;
}

/* Nothing is pinned here, so a slot may be removed at any moment. Such a slot is skipped. */
static wcast_status map_present(wc_arena *arena) {
    for (uint64_t slots = wc_arena_slots(arena); slots; slots &= slots - 1) {
        wcast_status status = wc_arena_map_slot(arena, wc_lowest_bit(slots));
        if (status != WCAST_ERR_NOT_FOUND)
            WC_TRY(status);
    }
    /* A relay gets no cleanup. It reads under revocable pins, which the cleanup thread would not
     * see, and it is never idle for long, so it drops old mappings itself. */
    if (!arena->info.on_gpu ||
        atomic_load(&arena->channel->segment.entry->participant_kind) == WC_PARTICIPANT_RELAY)
        return WCAST_OK;
    return wc_cleanup_add(&arena->cleanup, unmap_given_up, arena);
}

wcast_status wc_arena_map(wc_arena *arena, wcast_device device) {
    arena->device = arena->info.on_gpu ? device : WCAST_HOST;
    wcast_status status = map_present(arena);
    if (status == WCAST_OK)
        arena->is_mapped = true;
    else
        unmap_slots(arena);
    return status;
}

wcast_status wc_arena_map_near(wc_arena *arena, wcast_device device) {
    if (arena->is_mapped)
        return WCAST_OK;
    if (!arena->info.on_gpu)
        return wc_arena_map(arena, WCAST_HOST);
    if (device != WCAST_HOST && wc_arena_map(arena, device) == WCAST_OK)
        return WCAST_OK;
    WC_TRY(wc_gpu_find(arena->info.uuid, &device));
    return wc_arena_map(arena, device);
}

void wc_arena_drop_removed(wc_arena *arena) {
    if (!wc_arena_has_removed(arena))
        return;
    arena->removals_seen = atomic_load(&arena->header->removals);
    pthread_mutex_lock(&arena->mutex);
    unmap_unpinned(arena, false);
    pthread_mutex_unlock(&arena->mutex);
}

/* Readers choose their route by the slots that they first meet, so if other processes can map
 * those, they must be able to map a new one too. */
static bool is_out_of_reach(const wc_arena *arena, uint32_t slot) {
    const wc_export_descriptor *descriptors = arena->header->descriptors;
    uint64_t others = wc_arena_slots(arena);
    return others && descriptors[wc_lowest_bit(others)].has_handle && !descriptors[slot].has_handle;
}

wcast_status wc_new_slot_begin(wc_new_slot *added, wc_arena *arena, uint32_t slot) {
    *added = (wc_new_slot){.slot = slot, .fd = -1};
    wc_arena_repair(arena);
    atomic_store(&arena->header->changing, slot + 1);
    wc_memory_spec spec = spec_of(arena, slot);
    wcast_status status =
        arena->info.on_gpu ? WCAST_OK : wc_file_create_empty(&spec.path, &added->fd);
    if (status != WCAST_OK)
        wc_arena_repair(arena);
    return status;
}

wcast_status wc_new_slot_allocate(wc_new_slot *added, const wc_arena *arena, const char *remedy) {
    wc_memory_spec spec = spec_of(arena, added->slot);
    if (!arena->info.on_gpu)
        return wc_memory_create_in_file(&added->memory, &spec, added->fd, remedy);
    WC_TRY(wc_memory_create(&added->memory, &spec, remedy));
    if (is_out_of_reach(arena, added->slot))
        return wc_fail(WCAST_ERR_DEVICE, "it cannot be shared: %s", wcast_last_error());
    return WCAST_OK;
}

/* `changing` alone would not tell, since another publisher may be adding a slot of that index. */
bool wc_new_slot_stands(const wc_new_slot *added, const wc_arena *arena) {
    struct stat file;
    return wc_arena_is_current(arena) && atomic_load(&arena->header->changing) == added->slot + 1 &&
           fstat(added->fd, &file) == 0 && file.st_nlink != 0;
}

wcast_status wc_new_slot_finish(wc_new_slot *added, wc_arena *arena, wcast_status status) {
    wc_arena_header *header = arena->header;
    uint32_t slot = added->slot;
    wc_path meta = meta_path(arena, slot);
    if (added->fd >= 0) /* first, so that it never needs two descriptors */
        close(added->fd);
    added->fd = -1;
    unmap_slot(arena, slot);
    if (status == WCAST_OK)
        status = wc_file_create(&meta, WCAST_MAX_META, NULL, &arena->metas[slot]);
    if (status == WCAST_OK) {
        arena->slots[slot] = added->memory;
        added->is_present = true;
        atomic_store(&header->descriptors[slot].id, added->memory.id);
        atomic_store_explicit(&header->slot_headers[slot].used_ns, wc_now_ns(),
                              memory_order_relaxed);
        atomic_fetch_or(&header->present, wc_bit(slot));
    }
    wc_arena_repair(arena);
    return status;
}

/* An unfinished slot's file is emptied, since only the lock's holder may remove it. */
void wc_new_slot_close(wc_new_slot *added) {
    if (!added->is_present)
        wc_memory_close(&added->memory);
    if (added->fd < 0)
        return;
    int ignored = ftruncate(added->fd, 0); /* if it fails, the pages go with the file */
    (void)ignored;
    close(added->fd);
}

wcast_status wc_arena_add_slot(wc_arena *arena, uint32_t slot, const char *remedy) {
    wc_new_slot added;
    WC_TRY(wc_new_slot_begin(&added, arena, slot));
    wcast_status status =
        wc_new_slot_finish(&added, arena, wc_new_slot_allocate(&added, arena, remedy));
    wc_new_slot_close(&added);
    return status;
}

wc_memory wc_arena_remove_slot(wc_arena *arena, uint32_t slot) {
    wc_arena_header *header = arena->header;
    wc_memory memory = arena->slots[slot];
    arena->slots[slot] = (wc_memory){0};
    wc_file_unmap(&arena->metas[slot]);
    atomic_store(&header->changing, slot + 1);
    atomic_fetch_and(&header->present, ~wc_bit(slot));
    wc_memory_withdraw(&memory);
    wc_arena_repair(arena);
    return memory;
}

void wc_arena_repair(wc_arena *arena) {
    wc_arena_header *header = arena->header;
    uint32_t slot = atomic_load(&header->changing) - 1;
    if (slot >= WCAST_MAX_SLOTS)
        return;
    if (!(wc_arena_slots(arena) & wc_bit(slot))) {
        atomic_store(&header->descriptors[slot].id, 0);
        atomic_fetch_add(&header->removals, 1);
        /* A file that cannot be removed now goes with the arena. */
        unlink(meta_path(arena, slot).text);
        if (!arena->info.on_gpu)
            unlink(spec_of(arena, slot).path.text);
    }
    atomic_store(&header->changing, 0);
}

void wc_arena_close(wc_arena *arena) {
    unmap_slots(arena);
    wc_file_unmap(&arena->mapping);
    wc_layout_free(&arena->layout);
    *arena = (wc_arena){0};
}
