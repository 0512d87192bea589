/* One process's view of a channel's slots, with their layout, labels and stamps. */
#ifndef WC_CHANNEL_ARENA_H
#define WC_CHANNEL_ARENA_H

#include "channel/channel.h"

#include <weightcast/subscriber.h>

/* Must not move while a copier uses it. A zeroed one is closed. */
typedef struct wc_arena {
    wc_channel *channel;  /* borrowed */
    wc_arena_shape shape; /* a private copy, validated */
    wc_arena_header *header;
    wc_layout layout;
    wc_mapping mapping;
    wc_memory memory; /* the slots; on a GPU, without a base until they are imported */
} wc_arena;

/* For the owner: makes the channel's next arena, which is not yet in use. Copies the layout. */
wcast_status wc_arena_create(wc_arena *arena, wc_channel *channel, const wc_layout *layout,
                             wcast_device memory, uint32_t slot_count, wc_arena_use use);

/* Maps the arena in use. Makes no CUDA call. */
wcast_status wc_arena_open(wc_arena *arena, wc_channel *channel, bool writable);

/* Maps slots that are in device memory, for `device`. */
wcast_status wc_arena_import(wc_arena *arena, wcast_device device);

/* The same unless they are mapped: for `device` if it can be done, and else for their own GPU. */
wcast_status wc_arena_map(wc_arena *arena, wcast_device device);

/* Keeps the thread's message. */
void wc_arena_close(wc_arena *arena);

static inline bool wc_arena_is_current(const wc_arena *arena) {
    return atomic_load(&arena->channel->control->arena) == arena->shape.serial;
}

/* Whether its slots ended with their owner. One system call if they are on a GPU. */
static inline bool wc_arena_is_orphaned(const wc_arena *arena) {
    return arena->shape.on_gpu && !wc_owned_by(&arena->channel->segment, arena->shape.shared.owner);
}

/* What a writer is then told. */
static inline wcast_status wc_arena_fail_orphaned(void) {
    return wc_fail(WCAST_ERR_PEER_LOST,
                   "the owner of its device memory is gone; create it again to take it over");
}

static inline uint64_t wc_arena_offset(const wc_arena *arena, uint32_t slot) {
    return slot * arena->layout.size_bytes;
}

static inline char *wc_arena_slot(const wc_arena *arena, uint32_t slot) {
    return arena->memory.base + wc_arena_offset(arena, slot);
}

/* Aligned to 64 bytes. */
void *wc_arena_notes(const wc_arena *arena);

static inline uint64_t wc_arena_annex_offset(const wc_arena *arena) {
    return wc_arena_offset(arena, arena->shape.slot_count);
}

/* Fails, saying why, unless publishers other than the owner may write to it. */
wcast_status wc_arena_require_plain(const wc_arena *arena);

/* What a slot holds. To be relied on only while it is the head or pinned. */
wcast_version wc_arena_label(const wc_arena *arena, uint32_t slot);

/* What the head holds, or all zeros, without a pin. Check afterwards that the arena is current. */
wcast_version wc_arena_newest(const wc_arena *arena);

static inline bool wc_same_version(const wcast_version *a, const wcast_version *b) {
    return a->number == b->number && a->channel_id == b->channel_id;
}

/* Pins the head, or returns WC_NO_SLOT if this arena has none. */
uint32_t wc_arena_pin(wc_arena *arena);

/* Marks with `action` the tensors that changed after version `since`, and the rest WC_SKIP. */
void wc_arena_select_changed(const wc_arena *arena, uint64_t since, uint8_t action,
                             uint8_t *selection);

/* Whether all did, which is quicker to know. */
static inline bool wc_arena_all_changed(const wc_arena *arena, uint64_t since) {
    return since == 0 || atomic_load(&arena->header->all_changed) > since;
}

/* For the holder of the turn: the tensors marked WC_COPY, or all for NULL, change in `version`. */
void wc_arena_stamp(wc_arena *arena, uint64_t version, const uint8_t *selection);

#endif
