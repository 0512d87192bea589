/* A growing arena gains a slot when none is spare, and a thread gives back those that lie idle.
 *
 * Fresh host memory takes many times longer to get than to fill, so the thread allocates that too.
 * It begins ahead of need if a commit leaves no spare slot, and none comes free early in the pause
 * before the next publish. A publish that finds no slot waits for the thread or for a reader to
 * leave, whichever comes first.
 *
 * Device memory is added only on demand. It has no pages to fault in, and a slot that proved
 * needless would be kept from the training for minutes. */
#include "channel/writer/writer.h"

#include "base/clock.h"
#include "base/workers.h"
#include "shm/reclaim.h"
#include "shm/room.h"

#include <errno.h>
#include <inttypes.h>

/* Adding a slot costs about as much as ten publishes, which is little once in this long. */
#define IDLE_NS (3 * WCAST_SECOND)

/* Where a GPU uses the slots, freeing one waits for all the work on that GPU and holds up new
 * launches, and adding it again makes every process map or pin it anew. So an idle slot is kept for
 * longer than any training step takes. */
#define IDLE_WITH_GPU_NS (600 * WCAST_SECOND)

/* Readers get this share of the expected pause to leave a slot, and the rest is for adding one. */
enum { PAUSE_DIVISOR = 4 };

/* But they get at least this long, so that a learner that never pauses seldom wakes the thread. */
#define SHORTEST_GRACE_NS (WCAST_SECOND / 100)

static wcast_status start_thread(wc_writer *writer);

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

static wcast_status make_room(const wc_arena *arena) {
    if (check_room(arena) == WCAST_OK)
        return WCAST_OK;
    wc_reclaim(&arena->channel->segment.path);
    return check_room(arena);
}

/* A snapshot of an earlier arena still pins its slot's index. A new slot with that index could not
 * be claimed, so such indices are skipped. */
static wcast_status choose_index(wc_writer *writer, uint32_t *slot) {
    uint64_t unused = ~wc_arena_slots(&writer->arena) & ~wc_channel_pins(writer->channel);
    if (!unused)
        return wc_fail(WCAST_ERR_LIMIT, "it has the limit of %d", WCAST_MAX_SLOTS);
    *slot = wc_lowest_bit(unused);
    /* A slot of that index may have been suspect, but this one gets new memory. */
    atomic_fetch_and(&writer->channel->control->suspect, ~wc_bit(*slot));
    return WCAST_OK;
}

/* Adds a slot on the calling thread, which keeps the mutex. */
static wcast_status add_slot(wc_writer *writer) {
    uint32_t slot = 0;
    WC_TRY(choose_index(writer, &slot));
    WC_TRY(make_room(&writer->arena));
    WC_TRY(wc_arena_add_slot(&writer->arena, slot, NULL));
    writer->growth.has_failed = false;
    return WCAST_OK;
}

/* With the writer lock and the mutex: begins a host slot, which the slot thread completes. */
static wcast_status begin_slot(wc_writer *writer) {
    uint32_t slot = 0;
    WC_TRY(choose_index(writer, &slot));
    WC_TRY(wc_new_slot_begin(&writer->growth.added, &writer->arena, slot));
    writer->growth.is_adding = true;
    return WCAST_OK;
}

/* Without a lock, so that publishes go on meanwhile. The slot is pinned if the last one was, which
 * would otherwise be left to the publish that first writes it. */
static wcast_status allocate_slot(const wc_arena *arena, wc_new_slot *added, wcast_device pinner) {
    WC_TRY(wc_new_slot_allocate(added, arena, NULL));
    const wc_gpu *gpu;
    if (pinner != WCAST_HOST && !wc_file_is_removed(added->fd) &&
        wc_gpu_for(pinner, &gpu) == WCAST_OK && gpu->adopt_thread(pinner) == WCAST_OK)
        wc_memory_reach(&added->memory, pinner);
    return WCAST_OK;
}

/* Completes the slot that has been begun, if there is one. It gives up if the slot's file has been
 * removed, or if another publisher has the writer lock. */
static void complete_slot(wc_writer *writer) {
    wc_growth *growth = &writer->growth;
    pthread_mutex_lock(&writer->mutex);
    wc_growth begun = *growth;
    pthread_mutex_unlock(&writer->mutex);
    if (!begun.is_adding)
        return;
    wcast_status status = allocate_slot(&writer->arena, &begun.added, begun.pinner);
    pthread_mutex_lock(&writer->mutex);
    growth->was_needless |= wc_writer_spare_slots(writer) != 0;
    if (wc_writer_add_hold(writer)) {
        if (wc_new_slot_stands(&begun.added, &writer->arena))
            wc_new_slot_finish(&begun.added, &writer->arena, status);
        wc_writer_drop_hold(writer);
    }
    pthread_mutex_unlock(&writer->mutex);
    wc_new_slot_close(&begun.added); /* before a publish that waits looks at the room again */
    pthread_mutex_lock(&writer->mutex);
    growth->is_adding = false;
    growth->has_failed = !begun.added.is_present;
    pthread_mutex_unlock(&writer->mutex);
    wc_futex_wake(&writer->channel->control->freed);
}

/* Has the thread add a slot, and waits for that one or another. After the thread has failed, the
 * publisher adds the slot itself, and so learns the reason if it fails too. */
static wcast_status grow_on_host(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    wc_growth *growth = &writer->growth;
    growth->was_needless = false;
    if (!growth->is_adding) {
        if (growth->has_failed || start_thread(writer) != WCAST_OK)
            return add_slot(writer);
        WC_TRY(make_room(&writer->arena));
        WC_TRY(begin_slot(writer));
        wc_futex_wake(&control->slot_thread_futex);
    }
    for (wc_wait wait = wc_wait_firmly(); growth->is_adding && !wc_writer_spare_slots(writer);) {
        pthread_mutex_unlock(&writer->mutex);
        wc_wait_on(&wait, &control->freed, "a new slot");
        pthread_mutex_lock(&writer->mutex);
    }
    return WCAST_OK;
}

/* The next pause is expected to be the shorter of the last two, since a long one may have been for
 * a checkpoint. An arena with only one slot gets no plan: it may never have a second version. */
void wc_writer_plan_growth(wc_writer *writer, int64_t pause_ns, wcast_device pinner) {
    const wc_arena *arena = &writer->arena;
    wc_growth *growth = &writer->growth;
    int64_t grace_ns = (pause_ns < growth->pause_ns ? pause_ns : growth->pause_ns) / PAUSE_DIVISOR;
    growth->pause_ns = pause_ns;
    growth->pinner = pinner;
    if (arena->info.on_gpu || arena->info.slot_count != WC_GROWING || growth->was_needless ||
        growth->has_failed || wc_bit_count(wc_arena_slots(arena)) < WC_SLOTS_AT_REST ||
        wc_writer_spare_slots(writer) || start_thread(writer) != WCAST_OK)
        return;
    /* The thread wakes by itself for an earlier plan, and after each slice of its wait. */
    bool looks_in_time = growth->due_ns != 0 || grace_ns >= WC_WAIT_SLICE_NS;
    growth->due_ns = wc_now_ns() + (grace_ns > SHORTEST_GRACE_NS ? grace_ns : SHORTEST_GRACE_NS);
    growth->due_head = atomic_load(&writer->channel->control->head);
    if (!looks_in_time)
        wc_futex_wake(&writer->channel->control->slot_thread_futex);
}

/* Whether the next publish would have to add a slot, and no other has begun since `head`. */
static bool lacks_spare_slot(const wc_writer *writer, uint64_t head) {
    const wc_control *control = writer->channel->control;
    return wc_arena_is_current(&writer->arena) && atomic_load(&control->head) == head &&
           atomic_load(&control->writing) == 0 && !wc_writer_spare_slots(writer);
}

/* Begins the slot that a commit has planned, if it is due and still lacking. Each plan gets one
 * attempt. Returns when to look again, or 0 if there is no plan. */
static int64_t begin_planned_slot(wc_writer *writer) {
    wc_growth *growth = &writer->growth;
    pthread_mutex_lock(&writer->mutex);
    int64_t due_ns = growth->due_ns;
    uint64_t head = growth->due_head;
    pthread_mutex_unlock(&writer->mutex);
    if (due_ns == 0 || wc_now_ns() < due_ns)
        return due_ns;
    wc_channel_drop_dead_pins(writer->channel);
    bool is_wanted = lacks_spare_slot(writer, head) && check_room(&writer->arena) == WCAST_OK;
    pthread_mutex_lock(&writer->mutex);
    if (is_wanted && !growth->is_adding && !atomic_load(&writer->slot_thread_stops) &&
        wc_writer_add_hold(writer)) {
        if (lacks_spare_slot(writer, head))
            begin_slot(writer);
        wc_writer_drop_hold(writer);
        wc_futex_wake(&writer->channel->control->freed);
    }
    if (growth->due_ns == due_ns)
        growth->due_ns = 0;
    due_ns = growth->due_ns;
    pthread_mutex_unlock(&writer->mutex);
    return due_ns;
}

wcast_status wc_writer_grow(wc_writer *writer, int64_t timeout_ns) {
    wc_control *control = writer->channel->control;
    if (!writer->arena.info.on_gpu)
        return grow_on_host(writer);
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
    if (atomic_exchange(&arena->header->slot_headers[slot].version, 0) == 0)
        writer->growth.was_needless = true;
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
    if (!writer->growth.is_adding && wc_writer_add_hold(writer)) {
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
        wait.wake_ns = begin_planned_slot(writer);
        complete_slot(writer);
        if (!free_one_idle_slot(writer))
            wc_wait_on(&wait, &writer->channel->control->slot_thread_futex, "work");
    }
    complete_slot(writer); /* a publish may have begun one, and then found another */
    return NULL;
}

/* With the mutex. */
static wcast_status start_thread(wc_writer *writer) {
    if (writer->has_slot_thread)
        return WCAST_OK;
    atomic_store(&writer->slot_thread_stops, false);
    errno = wc_thread_start(&writer->slot_thread, "wcast-slots", manage_slots, writer);
    writer->has_slot_thread = errno == 0;
    return writer->has_slot_thread ? WCAST_OK
                                   : wc_fail_errno("cannot start the thread for its slots");
}

wcast_status wc_slot_thread_start(wc_writer *writer) {
    const wc_arena *arena = &writer->arena;
    if (arena->info.slot_count != WC_GROWING || wc_arena_is_imported(arena) ||
        !(arena->info.on_gpu || has_extra_slots(arena)))
        return WCAST_OK;
    pthread_mutex_lock(&writer->mutex);
    wcast_status status = start_thread(writer);
    pthread_mutex_unlock(&writer->mutex);
    return status;
}

/* Removes the file of a slot that is being added, which cuts its allocation short. */
static void cancel_slot(wc_writer *writer) {
    pthread_mutex_lock(&writer->mutex);
    if (writer->growth.is_adding && wc_writer_add_hold(writer)) {
        wc_arena_repair(&writer->arena);
        wc_writer_drop_hold(writer);
        wc_futex_wake(&writer->channel->control->freed);
    }
    pthread_mutex_unlock(&writer->mutex);
}

void wc_slot_thread_stop(wc_writer *writer) {
    if (!writer->has_slot_thread)
        return;
    atomic_store(&writer->slot_thread_stops, true);
    cancel_slot(writer);
    wc_futex_wake(&writer->channel->control->slot_thread_futex);
    pthread_join(writer->slot_thread, NULL);
    writer->has_slot_thread = false;
    writer->growth = (wc_growth){0};
}
