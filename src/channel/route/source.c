/* Opening a source, and making and releasing snapshots of its slots. */
#include "channel/route/source.h"

#include "copy/ties.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

wcast_status wc_source_open(wc_channel *channel, wc_source **out) {
    WC_TRY(wc_fork_copy_start());
    wc_source *source = calloc(1, sizeof *source);
    if (!source)
        return wc_fail_memory();
    wcast_status status = wc_arena_open(&source->arena, channel, false);
    if (status != WCAST_OK) {
        free(source);
        return status;
    }
    wc_channel_retain(channel);
    atomic_init(&source->references, 1);
    *out = source;
    return WCAST_OK;
}

void wc_source_release(wc_source *source) {
    if (!source || atomic_fetch_sub(&source->references, 1) > 1)
        return;
    wc_channel *channel = source->arena.channel;
    if (source->queue)
        source->gpu->queue_destroy(source->queue);
    for (int slot = 0; slot < WCAST_MAX_SLOTS; slot++) {
        free((void *)source->snapshots[slot].snapshot.tensors);
        wc_meta_free(&source->snapshots[slot].meta);
    }
    free(source->prefix);
    wc_arena_close(&source->arena);
    wc_channel_release(channel);
    free(source);
}

static void find_extent(wcast_snapshot *snapshot) {
    const char *begin = snapshot->tensors[0].data, *end = begin;
    for (size_t i = 0; i < snapshot->count; i++) {
        const char *first = snapshot->tensors[i].data;
        const char *past = first + wcast_tensor_size(&snapshot->tensors[i]);
        begin = first < begin ? first : begin;
        end = past > end ? past : end;
    }
    snapshot->data = begin;
    snapshot->size_bytes = (size_t)(end - begin);
}

/* Describes the tensors of a slot that is new to this source, or was removed and added again.
 * Nobody holds a snapshot of it. */
static wcast_status describe(wc_source *source, const char *prefix, uint32_t slot) {
    const wc_arena *arena = &source->arena;
    struct wc_slot_snapshot *held = &source->snapshots[slot];
    if (!source->prefix && !(source->prefix = strdup(prefix)))
        return wc_fail_memory();
    wcast_tensor *tensors = calloc(arena->layout.count + 1, sizeof *tensors);
    if (!tensors)
        return wc_fail_memory();
    char *base = arena->slots[slot].base;
    size_t count = wc_layout_describe(&arena->layout, prefix, base, arena->device, tensors);
    free((void *)held->snapshot.tensors);
    held->snapshot = (wcast_snapshot){
        .tensors = tensors, .count = count, .is_only_slot = arena->info.slot_count == 1};
    find_extent(&held->snapshot);
    held->source = source;
    held->pages = (wc_fork_copy){.base = base,
                                 .size_bytes = arena->slots[slot].size_bytes,
                                 .tensors = tensors,
                                 .count = count};
    return WCAST_OK;
}

wcast_status wc_source_snapshot(wc_source *source, const char *prefix, uint32_t slot,
                                const wcast_snapshot **out) {
    const wc_memory *memory = &source->arena.slots[slot];
    wcast_snapshot *snapshot = &source->snapshots[slot].snapshot;
    if (memory->device != WCAST_HOST && !source->queue) {
        source->gpu = memory->gpu;
        WC_TRY(memory->gpu->queue_create(memory->device, &source->queue));
    }
    if (source->snapshots[slot].pages.base != memory->base)
        WC_TRY(describe(source, prefix, slot));
    /* Other threads may be reading this snapshot. But then the slot has been pinned all along, so
     * its version is the same and nothing is written here. */
    wcast_version version = wc_arena_version_in(&source->arena, slot);
    if (memcmp(&snapshot->version, &version, sizeof version) != 0) {
        WC_TRY(wc_meta_read(&source->arena, slot, &source->snapshots[slot].meta));
        snapshot->meta = source->snapshots[slot].meta.text;
        snapshot->version = version;
    }
    atomic_fetch_add(&source->snapshots[slot].pins, 1);
    atomic_fetch_add(&source->references, 1);
    if (!source->queue) {
        wc_fork_lock();
        wc_fork_copy_hold(&source->snapshots[slot].pages);
        wc_fork_unlock();
    }
    *out = snapshot;
    return WCAST_OK;
}

bool wcast_snapshot_find(const wcast_snapshot *snapshot, const char *name, wcast_tensor *tensor) {
    if (!snapshot || !name || !tensor)
        return false;
    const struct wc_slot_snapshot *held = (const struct wc_slot_snapshot *)snapshot;
    const wc_arena *arena = &held->source->arena;
    uint32_t index = wc_layout_find(&arena->layout, held->source->prefix, name);
    if (index == WC_NO_TENSOR)
        return false;
    *tensor = wc_layout_tensor(&arena->layout, index, strlen(held->source->prefix),
                               held->pages.base, arena->device);
    return true;
}

static wcast_status check_tie(const wcast_snapshot *snapshot, const char *const names[2]) {
    const wc_arena *arena = wc_snapshot_arena(snapshot);
    WC_TRY(wc_segment_usable(&arena->channel->segment));
    wcast_tensor tensors[2];
    for (int i = 0; i < 2; i++)
        if (!wcast_snapshot_find(snapshot, names[i], &tensors[i]))
            return wc_fail(WCAST_ERR_MISMATCH, "nothing is stored under \"%.200s\"", names[i]);
    return wc_tie_check(&arena->slots[wc_snapshot_slot(snapshot)], &tensors[0], &tensors[1]);
}

wcast_status wcast_snapshot_check_tie(const wcast_snapshot *snapshot, const char *first,
                                      const char *second) {
    WC_REQUIRE(snapshot && first && second);
    return wc_about(check_tie(snapshot, (const char *[]){first, second}), "channel",
                    wc_snapshot_arena(snapshot)->channel->name);
}

void wc_snapshot_add_pin(const wcast_snapshot *snapshot) {
    wc_source *source = ((const struct wc_slot_snapshot *)snapshot)->source;
    wc_channel_pin_slot(source->arena.channel, wc_snapshot_slot(snapshot));
    atomic_fetch_add(&source->snapshots[wc_snapshot_slot(snapshot)].pins, 1);
    atomic_fetch_add(&source->references, 1);
}

/* A quarter of the slots is set aside for the learner, and for readers that pin only while they
 * copy. The learner needs two of them, the head and one to write. Of fewer than eight slots a
 * quarter is too little to promise anything, so nothing is set aside.
 *
 * Each reader pins before it counts. So of the readers that keep their slots, the last to count
 * has seen the pins of all the others, and together they never pass the allowance. */
bool wcast_snapshot_can_be_kept(const wcast_snapshot *snapshot) {
    if (!snapshot || snapshot->is_only_slot)
        return false;
    const wc_arena *arena = wc_snapshot_arena(snapshot);
    if (wc_segment_usable(&arena->channel->segment) != WCAST_OK)
        return false;
    uint32_t limit =
        arena->info.slot_count == WC_GROWING ? WCAST_MAX_SLOTS : arena->info.slot_count;
    uint32_t set_aside = limit / 4, allowance = limit - set_aside;
    if (set_aside < WC_SLOTS_AT_REST || wc_bit_count(wc_arena_slots(arena)) <= allowance)
        return true;
    uint64_t held = atomic_load(&arena->channel->control->kept) | wc_channel_pins(arena->channel);
    return wc_bit_count(held) <= allowance;
}

/* For host slots. Returns whether the slot's snapshot had a pin left. */
static bool drop_pin(wc_source *source, uint32_t slot) {
    _Atomic size_t *pins = &source->snapshots[slot].pins;
    size_t count = atomic_load(pins);
    while (count && !atomic_compare_exchange_weak(pins, &count, count - 1))
        continue;
    if (count)
        wc_channel_unpin(source->arena.channel, slot);
    return count != 0;
}

void wc_source_unpin_if_replaced(wc_source *source) {
    if (source->queue || atomic_load(&source->references) == 1 ||
        wc_arena_is_current(&source->arena))
        return;
    for (uint32_t slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        while (drop_pin(source, slot))
            continue;
}

static bool is_inherited(const wc_source *source) {
    return !source->arena.channel->segment.locks.open;
}

void wc_snapshot_drop_pin(const wcast_snapshot *snapshot) {
    wc_source *source = ((const struct wc_slot_snapshot *)snapshot)->source;
    if (is_inherited(source))
        return;
    drop_pin(source, wc_snapshot_slot(snapshot));
    wc_source_release(source);
}

/* In a forked child the pages are a private copy, whose memory the last release gives back. */
static void release_on_host(struct wc_slot_snapshot *held) {
    wc_fork_lock();
    wc_fork_copy_release(&held->pages);
    if (held->pages.holds == 0 && is_inherited(held->source))
        madvise(held->pages.base, held->pages.size_bytes, MADV_DONTNEED);
    wc_fork_unlock();
    wc_snapshot_drop_pin(&held->snapshot);
}

static wcast_status release_on_gpu(wc_source *source, uint32_t slot, void *stream) {
    wc_channel *channel = source->arena.channel;
    if (is_inherited(source))
        return WCAST_OK;
    WC_TRY(wc_about(
        source->gpu->submit(source->queue, stream, NULL, NULL, wc_channel_unpinner(channel, slot)),
        "channel", channel->name));
    wc_source_release(source);
    return WCAST_OK;
}

wcast_status wcast_snapshot_release(const wcast_snapshot *snapshot, void *stream) {
    struct wc_slot_snapshot *held = (struct wc_slot_snapshot *)snapshot;
    if (held && held->source->queue)
        return release_on_gpu(held->source, wc_snapshot_slot(snapshot), stream);
    if (held)
        release_on_host(held);
    return WCAST_OK;
}
