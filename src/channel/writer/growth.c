/* A growing arena gains a slot when none is free, and a thread gives back those that lie idle. */
#include "channel/writer/writer.h"

#include "base/clock.h"
#include "base/workers.h"
#include "shm/reclaim.h"
#include "shm/room.h"

#include <errno.h>
#include <inttypes.h>

/* Adding a slot costs about as much as two publishes, which is little once in this long. */
#define IDLE_NS (3 * WCAST_SECOND)

/* Where a GPU uses the slots, freeing one waits for all the work on that GPU and holds up new
 * launches, and adding it again makes every process map or pin it anew. So an idle slot is kept for
 * longer than any training step takes. */
#define IDLE_WITH_GPU_NS (600 * WCAST_SECOND)

static wcast_status check_room(const wc_arena *arena) {
    wc_room room = {.where = "on the GPU"};
    if (arena->info.on_gpu)
        WC_TRY(wc_gpu_free_bytes(arena->device, &room.free_bytes));
    else
        room = wc_room_for(&arena->channel->segment.path);
    if (arena->layout.size_bytes <= room.free_bytes / 2)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_NO_MEMORY,
                   "it would take %" PRIu64 " bytes, over half of the %" PRIu64 " that are free %s",
                   arena->layout.size_bytes, room.free_bytes, room.where);
}

/* A snapshot of an earlier arena still pins its slot's index. A new slot with that index could not
 * be claimed, so such indices are skipped. */
static wcast_status add_slot(wc_writer *writer) {
    wc_arena *arena = &writer->arena;
    uint64_t unused = ~wc_arena_slots(arena) & ~wc_channel_pins(writer->channel);
    if (!unused)
        return wc_fail(WCAST_ERR_LIMIT, "it has the limit of %d", WCAST_MAX_SLOTS);
    if (check_room(arena) != WCAST_OK) {
        wc_reclaim(&writer->channel->segment.path);
        WC_TRY(check_room(arena));
    }
    uint32_t slot = wc_lowest_bit(unused);
    /* A slot of that index may have been suspect, but this one gets new memory. */
    atomic_fetch_and(&writer->channel->control->suspect, ~wc_bit(slot));
    return wc_arena_add_slot(arena, slot, NULL);
}

wcast_status wc_writer_grow(wc_writer *writer, int64_t timeout_ns) {
    wc_control *control = writer->channel->control;
    if (!wc_arena_is_imported(&writer->arena))
        return add_slot(writer);
    uint64_t slots = wc_arena_slots(&writer->arena);
    atomic_store(&control->slot_wanted, 1);
    wc_futex_wake(&control->slot_thread_futex);
    wc_wait wait = {.timeout_ns = timeout_ns, .firm = true};
    while (atomic_load(&control->slot_wanted) &&
           wc_wait_on(&wait, &control->freed, "its owner") == WCAST_OK) {
    }
    if (wc_arena_slots(&writer->arena) & ~slots)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_NO_MEMORY,
                   "only its owner can add device memory, and is stopped or lacks the room");
}

/* Adds a slot on the GPU for an attached publisher, which holds the writer lock and repeats its
 * request while it waits. An arena on the host ignores requests: they were meant for an earlier
 * arena, and it is not safe to add a host slot without the lock. */
static void serve_request(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    if (!writer->arena.info.on_gpu || !atomic_load(&control->slot_wanted))
        return;
    pthread_mutex_lock(&writer->mutex);
    uint64_t free = wc_writer_free_slots(writer);
    bool added = !(free & ~wc_writer_unsafe_slots(writer)) && add_slot(writer) == WCAST_OK;
    atomic_store(&control->slot_wanted, 0);
    pthread_mutex_unlock(&writer->mutex);
    if (added || free) /* otherwise the publisher would wake only to ask again */
        wc_futex_wake(&control->freed);
}

/* A free slot that has long been unused, or WC_NO_SLOT. One free slot stays, for the next publish.
 * A slot that a relay is sending counts as used. */
static uint32_t find_idle(wc_writer *writer) {
    wc_arena *arena = &writer->arena;
    uint64_t free = wc_writer_free_slots(writer);
    free &=
        ~wc_channel_revocable_pins(writer->channel); /* after the pins, which a relay trades in */
    int64_t now_ns = wc_now_ns();
    int64_t idle_since_ns = now_ns - (wc_arena_is_used_by_gpu(arena) ? IDLE_WITH_GPU_NS : IDLE_NS);
    uint32_t idlest = WC_NO_SLOT;
    for (uint64_t slots = wc_arena_slots(arena); slots; slots &= slots - 1) {
        uint32_t slot = wc_lowest_bit(slots);
        _Atomic int64_t *used_ns = &arena->header->slot_headers[slot].used_ns;
        if (!(free & wc_bit(slot))) {
            atomic_store_explicit(used_ns, now_ns, memory_order_relaxed);
        } else if (atomic_load_explicit(used_ns, memory_order_relaxed) <= idle_since_ns) {
            idle_since_ns = atomic_load_explicit(used_ns, memory_order_relaxed);
            idlest = slot;
        }
    }
    return wc_bit_count(free) > 1 ? idlest : WC_NO_SLOT;
}

static bool has_extra_slots(const wc_arena *arena) {
    return wc_bit_count(wc_arena_slots(arena)) > WC_SLOTS_AT_REST && wc_arena_is_current(arena);
}

/* The caller holds the writer lock. The slot is claimed as for a publish, so no reader can have
 * it. */
static wc_memory remove_idle(wc_writer *writer) {
    wc_arena *arena = &writer->arena;
    uint32_t slot = has_extra_slots(arena) ? find_idle(writer) : WC_NO_SLOT;
    if (slot == WC_NO_SLOT || wc_arena_map_slot(arena, slot) != WCAST_OK ||
        !wc_writer_mark(writer, slot))
        return (wc_memory){0};
    atomic_store(&arena->header->slot_headers[slot].version, 0);
    wc_arena_repair(arena);
    wc_memory memory = wc_arena_remove_slot(arena, slot);
    wc_writer_unmark(writer, slot);
    return memory;
}

/* Returns whether it freed a slot. It takes the writer lock only once it has seen an idle slot, and
 * frees the memory, which is slow, after it has let go of the lock. */
static bool free_one_idle_slot(wc_writer *writer) {
    if (!has_extra_slots(&writer->arena))
        return false;
    wc_channel_drop_dead_pins(writer->channel);
    if (find_idle(writer) == WC_NO_SLOT)
        return false;
    wc_memory memory = {0};
    pthread_mutex_lock(&writer->mutex);
    if (wc_writer_add_hold(writer)) {
        memory = remove_idle(writer);
        wc_writer_drop_hold(writer);
    }
    pthread_mutex_unlock(&writer->mutex);
    wc_futex_wake(&writer->channel->control->freed);
    if (!memory.id)
        return false;
    wc_futex_wake(&writer->channel->control->published); /* sleeping readers unmap it */
    wc_memory_destroy(&memory);
    return true;
}

static void *manage_slots(void *argument) {
    wc_writer *writer = argument;
    const wc_gpu *gpu = NULL;
    if (writer->arena.info.on_gpu && wc_gpu_for(writer->arena.device, &gpu) == WCAST_OK)
        gpu->adopt_thread(writer->arena.device); /* each call sets its device in any case */
    for (wc_wait wait = wc_wait_firmly(); !atomic_load(&writer->slot_thread_stops);) {
        serve_request(writer);
        if (!free_one_idle_slot(writer))
            wc_wait_on(&wait, &writer->channel->control->slot_thread_futex, "work");
    }
    return NULL;
}

wcast_status wc_slot_thread_start(wc_writer *writer) {
    const wc_arena *arena = &writer->arena;
    if (writer->has_slot_thread || arena->info.slot_count != WC_GROWING ||
        wc_arena_is_imported(arena) || !(arena->info.on_gpu || has_extra_slots(arena)))
        return WCAST_OK;
    atomic_store(&writer->slot_thread_stops, false);
    errno = wc_thread_start(&writer->slot_thread, "wcast-slots", manage_slots, writer);
    writer->has_slot_thread = errno == 0;
    return writer->has_slot_thread ? WCAST_OK
                                   : wc_fail_errno("cannot start the thread for its slots");
}

void wc_slot_thread_stop(wc_writer *writer) {
    if (!writer->has_slot_thread)
        return;
    atomic_store(&writer->slot_thread_stops, true);
    wc_futex_wake(&writer->channel->control->slot_thread_futex);
    pthread_join(writer->slot_thread, NULL);
    writer->has_slot_thread = false;
}
