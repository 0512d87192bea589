/* Taking the writer lock, finding and claiming a slot, and committing it. */
#include "channel/writer/writer.h"

#include "base/clock.h"

#include <inttypes.h>
#include <stdio.h>

/* How long a publisher that has just had the writer lock leaves it to another that waits. */
#define YIELD_NS (WCAST_SECOND / 2000)

/* How many publishes may be queued on a GPU before the next waits for one, and adds no slot. */
enum { FEWEST_IN_FLIGHT = 2, MOST_IN_FLIGHT = 15 };
#define IN_FLIGHT_BYTES ((uint64_t)16 << 20)

/* The kernel may drop a dead process's locks before the driver has stopped its work on the GPU. No
 * bound on that is documented; this is meant to be several times what ending a context takes. */
#define UNSAFE_NS (10 * WCAST_SECOND)

/* The longest that an attached publisher waits for the owner to add a slot, so that it need not
 * take an unsafe one. */
#define OWNER_WAIT_NS WCAST_SECOND

/* The caller holds the writer lock, so nobody else writes a counter. */
static void add_to_counter(_Atomic int64_t *counter, int64_t amount) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

void wc_writer_suspect(wc_writer *writer, uint64_t slots, bool after_death) {
    wc_control *control = writer->channel->control;
    for (uint64_t each = after_death ? slots : 0; each; each &= each - 1)
        atomic_store(&control->unsafe_until_ns[wc_lowest_bit(each)], wc_now_ns() + UNSAFE_NS);
    atomic_fetch_or(&control->suspect, slots);
}

uint64_t wc_writer_unsafe_slots(const wc_writer *writer) {
    const wc_control *control = writer->channel->control;
    uint64_t unsafe = 0;
    for (uint64_t slots = atomic_load(&control->suspect); slots; slots &= slots - 1)
        if (wc_now_ns() < atomic_load(&control->unsafe_until_ns[wc_lowest_bit(slots)]))
            unsafe |= wc_bit(wc_lowest_bit(slots));
    return unsafe && wc_arena_is_used_by_gpu(&writer->arena) ? unsafe : 0;
}

/* Discards the claims of a publisher that died with the writer lock. It may have written a slot's
 * header and died before it moved the head. That number will be used again, so the header must not
 * be trusted. */
static void discard_dead_claims(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    uint64_t claimed = atomic_load(&control->writing);
    claimed &= ~wc_head_bit(atomic_load(&control->head));
    wc_writer_suspect(writer, claimed, true);
    atomic_fetch_and(&control->kept, ~claimed);
    atomic_store(&control->writing, 0);
}

bool wc_writer_add_hold(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    wc_robust_result writer_lock = WC_ROBUST_TAKEN;
    if (writer->holds == 0) {
        writer_lock = wc_robust_trylock(&writer->channel->segment, &control->writer_lock);
        if (writer_lock != WC_ROBUST_BUSY && atomic_load(&control->writing) != 0)
            discard_dead_claims(writer);
        writer->newest = atomic_load(&control->head);
        writer->needs_full_version = atomic_load(&control->needs_full_version);
    } else if (wc_head_slot(writer->newest) == WC_NO_SLOT) {
        writer->needs_full_version = true; /* the cancel of a single slot is still queued */
    }
    writer->holds += writer_lock != WC_ROBUST_BUSY;
    return writer_lock != WC_ROBUST_BUSY;
}

void wc_writer_drop_hold(wc_writer *writer) {
    if (--writer->holds == 0)
        wc_robust_unlock(&writer->channel->segment, &writer->channel->control->writer_lock);
}

static bool try_hold(wc_writer *writer) {
    pthread_mutex_lock(&writer->mutex);
    bool has_lock = wc_writer_add_hold(writer);
    pthread_mutex_unlock(&writer->mutex);
    return has_lock;
}

/* A publisher in a tight loop would have the lock back before a sleeping one could wake, so it
 * pauses for a moment. To hand the lock over instead could give it to a process that is stopped. */
static void yield_to_waiter(wc_control *control) {
    if (!atomic_load(&control->lock_wanted) || atomic_load(&control->writer_lock) != 0)
        return;
    atomic_store(&control->lock_wanted, 0);
    wc_wait wait = wc_wait_for(YIELD_NS);
    wait.firm = true; /* the status is ignored, so it must not swallow an interrupt */
    uint64_t head = atomic_load(&control->head);
    while (atomic_load(&control->head) == head &&
           wc_wait_on(&wait, &control->freed, "another publisher") == WCAST_OK) {
    }
}

wcast_status wc_writer_lock(wc_writer *writer, wc_wait *wait) {
    wc_control *control = writer->channel->control;
    yield_to_waiter(control);
    if (try_hold(writer))
        return WCAST_OK;
    wcast_status status;
    do {
        atomic_store(&control->lock_wanted, 1);
        status = wc_wait_on(wait, &control->freed, "another publisher to finish");
    } while (status == WCAST_OK && !try_hold(writer));
    atomic_store(&control->lock_wanted, 0);
    if (status == WCAST_ERR_TIMEOUT)
        wc_set_message(
            "%s (pid %d)", wcast_last_error(),
            wc_roster_pid(&writer->channel->segment, atomic_load(&control->writer_lock)));
    return status;
}

void wc_writer_unlock(wc_writer *writer) {
    pthread_mutex_lock(&writer->mutex);
    wc_writer_drop_hold(writer);
    pthread_mutex_unlock(&writer->mutex);
    wc_futex_wake(&writer->channel->control->freed);
}

uint64_t wc_writer_free_slots(const wc_writer *writer) {
    uint64_t taken = atomic_load(&writer->channel->control->writing);
    taken |= wc_channel_in_use(writer->channel);
    return wc_arena_slots(&writer->arena) & ~taken;
}

uint64_t wc_writer_spare_slots(const wc_writer *writer) {
    uint64_t slots = wc_writer_free_slots(writer); /* first, since a relay trades its pin in */
    return slots ? slots & ~wc_writer_unsafe_slots(writer) &
                       ~wc_channel_revocable_pins(writer->channel)
                 : 0;
}

void wc_writer_unmark(wc_writer *writer, uint32_t slot) {
    atomic_fetch_and(&writer->channel->control->writing, ~wc_bit(slot));
}

bool wc_writer_mark(wc_writer *writer, uint32_t slot) {
    atomic_fetch_or(&writer->channel->control->writing, wc_bit(slot));
    if (!(wc_channel_pins(writer->channel) & wc_bit(slot))) {
        wc_channel_revoke_pins(writer->channel, slot);
        return true;
    }
    wc_writer_unmark(writer, slot);
    wc_futex_wake(&writer->channel->control->freed);
    return false;
}

/* Chooses among free slots. The one with the newest contents is likeliest to be in cache, and has
 * least to catch up on. Slots that a relay is reading come after the others, and of those the
 * oldest comes first, since the relay needs it least. A dead publisher's GPU work may outlive its
 * locks, so its slots come last of all. */
static uint32_t choose_slot(const wc_writer *writer, uint64_t slots) {
    const wc_slot_header *slot_headers = writer->arena.header->slot_headers;
    uint64_t suspect = atomic_load(&writer->channel->control->suspect);
    if (slots & ~suspect)
        slots &= ~suspect;
    uint64_t revocable = slots & (slots - 1) ? wc_channel_revocable_pins(writer->channel) : 0;
    bool wants_newest = (slots & ~revocable) != 0;
    if (wants_newest)
        slots &= ~revocable;
    uint32_t best = wc_lowest_bit(slots);
    while (slots &= slots - 1)
        if (wants_newest == (atomic_load(&slot_headers[wc_lowest_bit(slots)].version) >
                             atomic_load(&slot_headers[best].version)))
            best = wc_lowest_bit(slots);
    return best;
}

static bool may_run_further_ahead(const wc_writer *writer, uint32_t in_flight) {
    return in_flight < FEWEST_IN_FLIGHT ||
           (in_flight < MOST_IN_FLIGHT &&
            in_flight < IN_FLIGHT_BYTES / writer->arena.layout.size_bytes);
}

/* What one call of find_slot found. */
typedef struct search {
    uint32_t slot;       /* marked and mapped, or WC_NO_SLOT */
    bool is_in_flight;   /* one of the writer's own claims will free a slot */
    wc_failure shortage; /* why no slot could be added */
} search;

/* Steps 1 to 4 of control.h, with the mutex held. It would rather add a slot than take one from a
 * relay, or one that a dead publisher's GPU may be writing. */
static wcast_status find_slot(wc_writer *writer, int64_t owner_wait_ns, search *found) {
    wc_arena *arena = &writer->arena;
    if (!arena->info.on_gpu && !writer->growth.is_adding) /* or it would remove its own new slot */
        wc_arena_repair(arena);
    wc_arena_drop_removed(arena);
    bool may_grow = arena->info.slot_count == WC_GROWING;
    for (found->slot = WC_NO_SLOT;;) {
        uint32_t in_flight = wc_bit_count(atomic_load(&writer->channel->control->writing));
        uint64_t slots = may_grow ? wc_writer_spare_slots(writer) : wc_writer_free_slots(writer);
        found->is_in_flight = in_flight > 0;
        if (slots) {
            uint32_t slot = choose_slot(writer, slots);
            WC_TRY(wc_arena_map_slot(arena, slot));
            if (!wc_writer_mark(writer, slot))
                continue;
            found->slot = slot;
            writer->holds++;
            return WCAST_OK;
        }
        if (wc_channel_drop_dead_pins(writer->channel))
            continue;
        if (wc_arena_is_orphaned(
                arena)) /* its successor would wait for the writer lock meanwhile */
            return wc_fail(WCAST_ERR_PEER_LOST, "the owner of its device memory is gone");
        if (!may_grow || !may_run_further_ahead(writer, in_flight))
            return WCAST_OK;
        bool has_unsafe = wc_writer_free_slots(writer) & wc_writer_unsafe_slots(writer);
        wcast_status status = wc_writer_grow(writer, has_unsafe ? owner_wait_ns : 0);
        if (status == WCAST_OK)
            continue;
        found->shortage.status = WCAST_OK;
        wc_failure_keep(&found->shortage, status);
        may_grow = false; /* so any free slot will have to do */
    }
}

/* Adds to the thread's message who holds the slots, and what would help. */
static wcast_status explain_shortage(const wc_writer *writer, const search *found,
                                     wcast_status status) {
    const wc_arena *arena = &writer->arena;
    uint32_t kept = wc_bit_count(atomic_load(&writer->channel->control->kept));
    char list[400] = "";
    size_t used =
        kept ? (size_t)snprintf(list, sizeof list, "%u kept version%s", kept, kept > 1 ? "s" : "")
             : 0;
    for (wc_participant each = {0}; wc_channel_next_participant(writer->channel, &each);) {
        if (!each.pins || used >= sizeof list ||
            !wc_roster_alive(&writer->channel->segment, each.id))
            continue;
        for (uint64_t pins = each.pins; pins && used < sizeof list; pins &= pins - 1)
            used += (size_t)snprintf(list + used, sizeof list - used,
                                     "%spid %d pins version %" PRIu64, used ? ", " : "", each.pid,
                                     wc_arena_version_in(arena, wc_lowest_bit(pins)).number);
    }
    if (arena->info.slot_count == WC_GROWING)
        return wc_fail(status, "%s: %s; no slot can be added, since %s", wcast_last_error(), list,
                       found->shortage.message);
    return wc_fail(status, "%s: %s; release those, or create it with more than %u slot%s",
                   wcast_last_error(), list, arena->info.slot_count,
                   arena->info.slot_count > 1 ? "s" : "");
}

/* Whether no slot could come free however long it waited. That is so if all are kept or the head,
 * since only the holder of the writer lock can release a kept one. */
static bool is_full_for_good(const wc_writer *writer, const search *found) {
    const wc_arena *arena = &writer->arena;
    uint64_t held = wc_head_bit(atomic_load(&writer->channel->control->head));
    held |= atomic_load(&writer->channel->control->kept);
    return !found->is_in_flight && !(wc_arena_slots(arena) & ~held) &&
           (arena->info.slot_count != WC_GROWING || wc_arena_slots(arena) == UINT64_MAX);
}

static wcast_status await_slot(wc_writer *writer, wc_wait *wait, uint32_t *slot) {
    wc_control *control = writer->channel->control;
    wc_wait own = wc_wait_for(WCAST_FOREVER);
    bool is_hurried = wait->timeout_ns >= 0 && wait->timeout_ns < OWNER_WAIT_NS;
    int64_t started_ns = 0;
    wcast_status status;
    search found;
    found.shortage.message[0] = '\0';
    do {
        pthread_mutex_lock(&writer->mutex);
        status = find_slot(writer, is_hurried ? wait->timeout_ns : OWNER_WAIT_NS, &found);
        pthread_mutex_unlock(&writer->mutex);
        if (status != WCAST_OK || found.slot != WC_NO_SLOT)
            break;
        if (is_full_for_good(writer, &found))
            return explain_shortage(writer, &found,
                                    wc_fail(WCAST_ERR_LIMIT, "no slot can come free"));
        started_ns = started_ns ? started_ns : wc_now_ns();
        status = wc_wait_on(found.is_in_flight ? &own : wait, &control->freed, "a free slot");
    } while (status == WCAST_OK);
    if (started_ns)
        add_to_counter(&control->slot_wait_ns, wc_now_ns() - started_ns);
    *slot = found.slot;
    return status == WCAST_ERR_TIMEOUT ? explain_shortage(writer, &found, status) : status;
}

/* The head leaves the slot first, so that no new reader comes. If the publisher dies after that
 * there is no version to build on, so the next must be a full one. If the wait fails, the head is
 * put back. */
static wcast_status await_single_slot(wc_writer *writer, wc_wait *wait, uint32_t *slot) {
    wc_control *control = writer->channel->control;
    for (wc_wait own = wc_wait_for(WCAST_FOREVER); atomic_load(&control->writing) != 0;)
        WC_TRY(wc_wait_on(&own, &control->freed, "the publish before"));
    if (atomic_load(&control->kept) != 0)
        return wc_fail(WCAST_ERR_LIMIT, "its only slot holds a kept version; release that first");
    uint32_t needs_full_version = atomic_exchange(&control->needs_full_version, 1);
    uint64_t head = atomic_load(&control->head);
    atomic_store(&control->head, wc_head(wc_head_version(head), WC_NO_SLOT));
    wcast_status status = await_slot(writer, wait, slot);
    if (status == WCAST_OK) {
        writer->newest = wc_head(wc_head_version(writer->newest), WC_NO_SLOT);
    } else {
        atomic_store(&control->head, head);
        atomic_store(&control->needs_full_version, needs_full_version);
        wc_futex_wake(&control->published);
    }
    wc_futex_wake(&control->freed); /* for readers that came meanwhile */
    return status;
}

/* The start of step 5: from here on nobody trusts what the slot holds. */
static wc_claim *begin_claim(wc_writer *writer, uint32_t slot, wc_memory *previous) {
    wc_control *control = writer->channel->control;
    wc_slot_header *slot_header = &writer->arena.header->slot_headers[slot];
    wc_claim *claim = &writer->claims[slot];
    *claim = (wc_claim){.writer = writer,
                        .slot = slot,
                        .memory = &writer->arena.slots[slot],
                        .previous = previous,
                        .stale = wc_arena_version_in(&writer->arena, slot),
                        .version = {.number = wc_head_version(writer->newest) + 1,
                                    .channel_id = atomic_load(&control->id)},
                        .claimed_ns = wc_now_ns()};
    atomic_store(&slot_header->version, 0);
    /* Relaxed order is enough for these two, since readers see them only through the commit. */
    atomic_store_explicit(&slot_header->meta_bytes, 0, memory_order_relaxed);
    atomic_store_explicit(&slot_header->used_ns, claim->claimed_ns, memory_order_relaxed);
    if (claim->stale.channel_id != claim->version.channel_id)
        claim->stale.number = 0; /* another run's number says nothing about what has changed */
    if (atomic_load(&control->suspect) & wc_bit(slot)) {
        claim->stale.number = 0;
        atomic_fetch_and(&control->suspect, ~wc_bit(slot));
    }
    return claim;
}

wcast_status wc_writer_claim(wc_writer *writer, wc_wait *wait, wc_claim **out) {
    wc_arena *arena = &writer->arena;
    uint32_t slot, previous = wc_head_slot(writer->newest);
    if (!writer->needs_full_version && previous >= WCAST_MAX_SLOTS)
        return wc_fail(WCAST_ERR_REFUSED, "its head is damaged");
    if (!writer->needs_full_version)
        WC_TRY(wc_arena_map_slot(arena, previous));
    WC_TRY((arena->info.slot_count == 1 ? await_single_slot : await_slot)(writer, wait, &slot));
    *out = begin_claim(writer, slot, writer->needs_full_version ? NULL : &arena->slots[previous]);
    wc_slot_thread_start(writer); /* if it cannot be started now, the next claim tries again */
    return WCAST_OK;
}

wcast_status wc_writer_release(wc_writer *writer, uint64_t number) {
    wc_control *control = writer->channel->control;
    for (uint64_t kept = atomic_load(&control->kept); kept; kept &= kept - 1) {
        if (wc_arena_version_in(&writer->arena, wc_lowest_bit(kept)).number == number) {
            atomic_fetch_and(&control->kept, ~wc_bit(wc_lowest_bit(kept)));
            wc_futex_wake(&control->published); /* mirrors let it go too */
            return WCAST_OK;
        }
    }
    return wc_fail(WCAST_ERR_NOT_FOUND, "version %" PRIu64 " is not kept", number);
}

/* This needs the mutex, since the claim may have finished already and the slot thread may be taking
 * the writer lock. */
void wc_writer_advance(wc_writer *writer, const wc_claim *claim) {
    pthread_mutex_lock(&writer->mutex);
    writer->newest = wc_head(claim->version.number, claim->slot);
    writer->needs_full_version = false;
    pthread_mutex_unlock(&writer->mutex);
}

static void count_commit(wc_control *control, int64_t claimed_ns, int64_t now_ns) {
    if (atomic_fetch_add_explicit(&control->publishes, 1, memory_order_relaxed) == 0)
        atomic_store_explicit(&control->first_commit_ns, now_ns, memory_order_relaxed);
    add_to_counter(&control->publish_ns, now_ns - claimed_ns);
}

static void make_visible(const wc_claim *claim) {
    wc_control *control = claim->writer->channel->control;
    WC_RANGE("commit", claim->writer->channel->name, claim->version.number);
    wc_slot_header_write(&claim->writer->arena.header->slot_headers[claim->slot], claim->version);
    if (claim->keep)
        atomic_fetch_or(&control->kept, wc_bit(claim->slot));
    if (claim->is_behind) {
        wc_futex_wake(&control->published);
        return;
    }
    int64_t now_ns = wc_now_ns();
    atomic_store_explicit(&control->last_commit_ns, now_ns, memory_order_release); /* as the head */
    atomic_store(&control->head, wc_head(claim->version.number, claim->slot));
    wc_futex_wake(&control->published);
    atomic_store_explicit(&control->needs_full_version, 0, memory_order_release);
    count_commit(control, claim->claimed_ns, now_ns);
}

void wc_claim_finish(wc_claim *claim, bool commit) {
    wc_writer *writer = claim->writer;
    wc_control *control = writer->channel->control;
    wcast_device pinner = claim->memory->pinned_by;
    int64_t pause_ns =
        (int64_t)((uint64_t)claim->claimed_ns -
                  (uint64_t)atomic_load_explicit(&control->last_commit_ns, memory_order_relaxed));
    if (commit)
        make_visible(claim);
    wc_writer_unmark(writer, claim->slot);
    pthread_mutex_lock(&writer->mutex);
    if (commit)
        wc_writer_plan_growth(writer, pause_ns, pinner);
    wc_writer_drop_hold(writer);
    pthread_mutex_unlock(&writer->mutex);
    wc_futex_wake(&control->freed);
}

static void finish_when_done(void *claim, bool ok) {
    wc_claim_finish(claim, ok);
}

wc_completion wc_claim_committer(wc_claim *claim) {
    return (wc_completion){finish_when_done, claim};
}
