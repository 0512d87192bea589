/* Making, validating and mapping arenas. */
#include "channel/arena.h"

#include <string.h>

static uint64_t table_offset(const wc_arena_shape *shape) {
    return offsetof(wc_arena_header, stamps) + shape->tensor_count * sizeof(uint64_t);
}

static uint64_t notes_offset(const wc_arena_shape *shape) {
    return wc_round_up(table_offset(shape) + shape->table_size_bytes, 64);
}

static uint64_t slots_offset(const wc_arena_shape *shape) {
    return wc_round_up(notes_offset(shape) + shape->use.notes_bytes, WC_LARGEST_PAGE_BYTES);
}

static uint64_t memory_size(const wc_arena *arena) {
    return wc_arena_annex_offset(arena) + arena->shape.use.annex_bytes;
}

static uint64_t slots_size(const wc_arena *arena) {
    return wc_round_up(memory_size(arena), WC_LARGEST_PAGE_BYTES);
}

static uint64_t file_size(const wc_arena *arena) {
    return slots_offset(&arena->shape) + (arena->shape.on_gpu ? 0 : slots_size(arena));
}

static void locate_slots(wc_arena *arena, bool writable) {
    arena->header = (void *)arena->mapping.base;
    if (!arena->shape.on_gpu)
        arena->memory = wc_memory_on_host(arena->mapping.base + slots_offset(&arena->shape),
                                          slots_size(arena), writable);
}

static wcast_status allocate(wc_arena *arena, const wc_layout *layout, wcast_device memory) {
    const wc_segment *segment = &arena->channel->segment;
    wc_arena_shape *shape = &arena->shape;
    WC_TRY(wc_layout_decode(&arena->layout, layout->table, layout->table_size_bytes));
    bool has_places = shape->use.purpose == WC_REDUCER;
    if (shape->on_gpu)
        WC_TRY(wc_memory_export(&arena->memory, segment, memory, memory_size(arena),
                                has_places ? "use fewer workers or slots, or host memory"
                                           : "use fewer slots, a narrower dtype or host memory",
                                &shape->shared));
    WC_TRY(wc_part_create(segment, shape->serial, file_size(arena),
                          has_places ? "use fewer workers or slots"
                                     : "use fewer slots or a narrower dtype",
                          &arena->mapping));
    locate_slots(arena, true);
    arena->header->shape = *shape;
    memcpy(arena->mapping.base + table_offset(shape), layout->table, layout->table_size_bytes);
    return WCAST_OK;
}

wcast_status wc_arena_create(wc_arena *arena, wc_channel *channel, const wc_layout *layout,
                             wcast_device memory, uint32_t slot_count, wc_arena_use use) {
    *arena = (wc_arena){.channel = channel,
                        .shape = {.serial = atomic_load(&channel->control->arena) + 1,
                                  .tensor_count = layout->count,
                                  .table_size_bytes = layout->table_size_bytes,
                                  .slot_count = slot_count,
                                  .on_gpu = memory != WCAST_HOST,
                                  .use = use}};
    wcast_status status = allocate(arena, layout, memory);
    if (status != WCAST_OK)
        wc_arena_close(arena);
    return status;
}

static wcast_status validate(wc_arena *arena, const wc_path *path, uint64_t serial) {
    wc_arena_shape *shape = &arena->shape;
    size_t size_bytes = arena->mapping.size_bytes;
    memcpy(shape, arena->mapping.base, sizeof *shape); /* within the first page */
    shape->shared.uuid[sizeof shape->shared.uuid - 1] = '\0';
    if (shape->serial != serial || shape->slot_count < 2 || shape->slot_count > WCAST_MAX_SLOTS ||
        shape->tensor_count > WCAST_MAX_TENSORS || shape->table_size_bytes > size_bytes ||
        shape->use.notes_bytes > size_bytes || shape->use.annex_bytes > WC_MAX_BYTES ||
        slots_offset(shape) > size_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path->text);
    WC_TRY(wc_layout_decode(&arena->layout, arena->mapping.base + table_offset(shape),
                            shape->table_size_bytes));
    if (arena->layout.count != shape->tensor_count || file_size(arena) > size_bytes ||
        (shape->on_gpu && shape->shared.size_bytes != memory_size(arena)))
        return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated", path->text);
    return WCAST_OK;
}

wcast_status wc_arena_open(wc_arena *arena, wc_channel *channel, bool writable) {
    *arena = (wc_arena){.channel = channel};
    wcast_status status;
    uint64_t serial;
    wc_path path;
    do { /* a successor unlinks the old part only after it has announced the new one */
        serial = atomic_load(&channel->control->arena);
        path = wc_path_part(&channel->segment.path, serial);
        status = wc_file_map(&path, writable, &arena->mapping);
    } while (status == WCAST_ERR_NOT_FOUND && atomic_load(&channel->control->arena) != serial);
    if (status == WCAST_OK)
        status = validate(arena, &path, serial);
    if (status == WCAST_OK)
        locate_slots(arena, writable);
    else
        wc_arena_close(arena);
    return status;
}

wcast_status wc_arena_import(wc_arena *arena, wcast_device device) {
    return wc_memory_import(&arena->memory, &arena->channel->segment, &arena->shape.shared, device);
}

wcast_status wc_arena_map(wc_arena *arena, wcast_device device) {
    if (arena->memory.base || (device != WCAST_HOST && wc_arena_import(arena, device) == WCAST_OK))
        return WCAST_OK;
    WC_TRY(wc_gpu_find(arena->shape.shared.uuid, &device));
    return wc_arena_import(arena, device);
}

void wc_arena_close(wc_arena *arena) {
    wc_memory_close(&arena->memory);
    wc_file_unmap(&arena->mapping);
    wc_layout_free(&arena->layout);
    *arena = (wc_arena){0};
}

void *wc_arena_notes(const wc_arena *arena) {
    return arena->mapping.base + notes_offset(&arena->shape);
}

wcast_status wc_arena_require_plain(const wc_arena *arena) {
    if (arena->shape.use.purpose == WC_PLAIN)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID, "%s",
                   arena->shape.use.purpose == WC_REDUCER
                       ? "its versions are a reducer's folds; attach to it as a worker"
                       : "it has an ema_decay, so only its owner can publish to it");
}

wcast_version wc_arena_label(const wc_arena *arena, uint32_t slot) {
    const wc_label *label = &arena->header->labels[slot];
    return (wcast_version){.number = atomic_load(&label->version),
                           .step = atomic_load(&label->step),
                           .channel_id = atomic_load(&label->id)};
}

wcast_version wc_arena_newest(const wc_arena *arena) {
    for (;;) {
        uint64_t head = atomic_load(&arena->channel->control->head);
        if (wc_head_slot(head) >= arena->shape.slot_count)
            return (wcast_version){0};
        wcast_version version = wc_arena_label(arena, wc_head_slot(head));
        if (atomic_load(&arena->channel->control->head) == head)
            return version;
    }
}

uint32_t wc_arena_pin(wc_arena *arena) {
    uint32_t slot = wc_channel_pin(arena->channel);
    if (slot == WC_NO_SLOT || (slot < arena->shape.slot_count && wc_arena_is_current(arena)))
        return slot;
    wc_channel_unpin(arena->channel, slot);
    return WC_NO_SLOT;
}

/* Stamps need no order of their own: the head's move, or the turn's, carries them. */
void wc_arena_select_changed(const wc_arena *arena, uint64_t since, uint8_t action,
                             uint8_t *selection) {
    bool all = wc_arena_all_changed(arena, since);
    for (uint32_t i = 0; i < arena->layout.count; i++) {
        uint64_t stamp = atomic_load_explicit(&arena->header->stamps[i], memory_order_relaxed);
        selection[i] = all || stamp > since ? action : WC_SKIP;
    }
}

static void raise_stamp(_Atomic uint64_t *stamp, uint64_t version) {
    if (atomic_load_explicit(stamp, memory_order_relaxed) < version)
        atomic_store_explicit(stamp, version, memory_order_relaxed);
}

void wc_arena_stamp(wc_arena *arena, uint64_t version, const uint8_t *selection) {
    if (!selection)
        raise_stamp(&arena->header->all_changed, version);
    for (uint32_t i = 0; selection && i < arena->layout.count; i++)
        if (selection[i] == WC_COPY)
            raise_stamp(&arena->header->stamps[i], version);
}
