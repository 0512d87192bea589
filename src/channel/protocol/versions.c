/* Which versions an arena's slots hold, pinning the newest or one by its number, and which tensors
 * have changed since a version. */
#include "channel/protocol/arena.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

wcast_version wc_arena_version_in(const wc_arena *arena, uint32_t slot) {
    const wc_slot_header *slot_header = &arena->header->slot_headers[slot];
    return (wcast_version){.number = atomic_load(&slot_header->version),
                           .step = atomic_load(&slot_header->step),
                           .channel_id = atomic_load(&slot_header->id)};
}

wcast_version wc_arena_newest(const wc_arena *arena) {
    for (;;) {
        uint64_t head = atomic_load(&arena->channel->control->head);
        if (wc_head_slot(head) >= WCAST_MAX_SLOTS)
            return (wcast_version){0};
        wcast_version version = wc_arena_version_in(arena, wc_head_slot(head));
        if (atomic_load(&arena->channel->control->head) == head)
            return version;
    }
}

static int compare_numbers(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* The number of the version that a slot holds, or 0 if readers may not have it. A header is written
 * before the head moves, so it may be ahead of the head. And a mirror may still have slots from
 * another job, with another id. */
static uint64_t number_in(const wc_arena *arena, uint32_t slot) {
    wcast_version version = wc_arena_version_in(arena, slot);
    bool counts = version.number <= wc_channel_version(arena->channel) &&
                  version.channel_id == atomic_load(&arena->channel->control->id);
    return counts ? version.number : 0;
}

size_t wc_arena_list(const wc_arena *arena, uint64_t slots, uint64_t numbers[WCAST_MAX_SLOTS]) {
    size_t count = 0;
    for (; slots; slots &= slots - 1)
        if ((numbers[count] = number_in(arena, wc_lowest_bit(slots))) != 0)
            count++;
    qsort(numbers, count, sizeof *numbers, compare_numbers);
    return count;
}

/* A slot that is released during the listing may already hold a version that was never kept, so
 * then the listing starts over. */
size_t wc_arena_kept(const wc_arena *arena, uint64_t numbers[WCAST_MAX_SLOTS]) {
    while (!wc_arena_is_orphaned(arena)) {
        uint64_t kept = atomic_load(&arena->channel->control->kept);
        size_t count = wc_arena_list(arena, kept, numbers);
        if (!(kept & ~atomic_load(&arena->channel->control->kept)))
            return count;
    }
    return 0;
}

wcast_status wc_arena_fail_missing(const wc_arena *arena, uint64_t number) {
    uint64_t numbers[WCAST_MAX_SLOTS];
    uint64_t slots = wc_arena_is_orphaned(arena) ? 0 : wc_channel_in_use(arena->channel);
    size_t count = wc_arena_list(arena, slots, numbers), used = 0;
    char list[600] = "none";
    for (size_t i = 0; i < count && used < sizeof list; i++)
        used += (size_t)snprintf(list + used, sizeof list - used, "%s%" PRIu64, i ? ", " : "",
                                 numbers[i]);
    return wc_fail(WCAST_ERR_NOT_FOUND,
                   "version %" PRIu64 " is not the newest, kept or pinned; those that are: %s",
                   number, list);
}

static bool is_head(const wc_arena *arena, uint32_t slot) {
    return wc_head_slot(atomic_load(&arena->channel->control->head)) == slot;
}

/* Step c of control.h, for a pinned slot that need not be the head. Sets *held to the version in
 * it, which cannot change from here on, or to 0 if there is none to trust.
 *
 * A publisher that has marked the slot either finds the pin and backs off, or has missed it and
 * writes a newer version. This waits to see which. It gives up if that publisher is dead, or if the
 * slot's header no longer has the `number` that is wanted. */
static wcast_status await_steady(const wc_arena *arena, uint32_t slot, uint64_t number,
                                 wc_wait *wait, uint64_t *held) {
    wc_control *control = arena->channel->control;
    *held = 0;
    while (!is_head(arena, slot)) {
        uint64_t writer_lock = atomic_load(&control->writer_lock);
        if (!(atomic_load(&control->writing) & wc_bit(slot))) {
            if (atomic_load(&control->suspect) & wc_bit(slot))
                return WCAST_OK;
            break;
        }
        if ((number && number_in(arena, slot) != number) ||
            (!wc_roster_alive(&arena->channel->segment, writer_lock) &&
             atomic_load(&control->writer_lock) == writer_lock))
            return WCAST_OK;
        WC_TRY(wc_wait_on(wait, &control->freed, "a publish to end"));
    }
    *held = number_in(arena, slot);
    return WCAST_OK;
}

static wcast_status pin_unless_claimed(wc_arena *arena, uint32_t candidate, uint64_t number,
                                       wc_wait *wait, uint32_t *slot) {
    uint64_t held;
    wc_channel_pin_slot(arena->channel, candidate);
    wcast_status status = await_steady(arena, candidate, number, wait, &held);
    if (held != 0 && (number == 0 || held == number))
        *slot = candidate;
    else
        wc_channel_unpin(arena->channel, candidate);
    return status;
}

static wcast_status pin_number(wc_arena *arena, uint64_t number, wc_wait *wait, uint32_t *slot) {
    *slot = WC_NO_SLOT;
    for (uint64_t slots = wc_channel_in_use(arena->channel); slots; slots &= slots - 1)
        if (*slot == WC_NO_SLOT && number_in(arena, wc_lowest_bit(slots)) == number)
            WC_TRY(pin_unless_claimed(arena, wc_lowest_bit(slots), number, wait, slot));
    return WCAST_OK;
}

/* Whether a publisher has taken the head off the single slot, and is waiting for the slot's readers
 * to leave. */
static bool is_being_vacated(const wc_arena *arena) {
    const wc_channel *channel = arena->channel;
    return atomic_load(&arena->header->slot_headers[0].version) != 0 &&
           wc_arena_is_current(arena) &&
           wc_roster_alive(&channel->segment, atomic_load(&channel->control->writer_lock));
}

/* A new pin holds up a publisher that waits for its single slot, so a subscriber gets one only if
 * it has one already. Whoever fills a mirror always gets one, and takes each version only once: the
 * reader that holds the slot may be waiting for another of its ranks to get that very version. */
static bool may_pin_vacated(wc_channel *channel) {
    return !channel->is_subscriber || wc_channel_own_pins(channel, 0) != 0;
}

/* A single slot is pinned while it is still being overwritten. Otherwise a learner that never
 * pauses would have claimed it again before its readers woke. */
static wcast_status pin_single(wc_arena *arena, wc_wait *wait, uint32_t *slot) {
    wc_channel *channel = arena->channel;
    for (;;) {
        uint64_t head = atomic_load(&channel->control->head);
        *slot = wc_channel_pin(channel);
        if (*slot != WC_NO_SLOT)
            return WCAST_OK;
        bool is_vacated = is_being_vacated(arena);
        if (atomic_load(&channel->control->writing) != 0 ||
            (is_vacated && may_pin_vacated(channel))) {
            WC_TRY(pin_unless_claimed(arena, 0, 0, wait, slot));
        } else if (is_vacated) {
            WC_TRY(wc_wait_on(wait, &channel->control->freed, "a publish to end"));
            continue;
        }
        if (*slot != WC_NO_SLOT || atomic_load(&channel->control->head) == head)
            return WCAST_OK;
    }
}

/* A timeout is given as WC_NO_SLOT, since the caller has its own message for having no version. */
static wcast_status pin_head(wc_arena *arena, wc_wait *wait, uint32_t *slot) {
    if (arena->info.slot_count != 1) {
        *slot = wc_channel_pin(arena->channel);
        return WCAST_OK;
    }
    wcast_status status = pin_single(arena, wait, slot);
    return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
}

static wcast_status map_version(wc_arena *arena, uint32_t slot) {
    if (!arena->is_mapped)
        return WCAST_OK;
    WC_TRY(wc_arena_is_current(arena) ? wc_arena_map_slot(arena, slot) : WCAST_ERR_NOT_FOUND);
    /* Map the meta now, since a take-over could remove its file before the caller reads it. */
    bool has_meta = atomic_load(&arena->header->slot_headers[slot].meta_bytes) != 0;
    return has_meta ? wc_arena_map_meta(arena, slot) : WCAST_OK;
}

/* It is no failure that an arena which has been replaced or lost cannot be mapped. */
static wcast_status unless_gone(const wc_arena *arena, wcast_status status) {
    return wc_arena_is_current(arena) && status != WCAST_ERR_PEER_LOST ? status : WCAST_OK;
}

wcast_status wc_arena_pin(wc_arena *arena, uint64_t number, wc_wait *wait, uint32_t *slot) {
    WC_TRY(number ? pin_number(arena, number, wait, slot) : pin_head(arena, wait, slot));
    wcast_status status = *slot == WC_NO_SLOT ? WCAST_OK : map_version(arena, *slot);
    if (status == WCAST_OK)
        return WCAST_OK;
    wc_channel_unpin(arena->channel, *slot);
    *slot = WC_NO_SLOT;
    return unless_gone(arena, status);
}

uint32_t wc_arena_find_slot(const wc_arena *arena, uint64_t number) {
    wc_control *control = arena->channel->control;
    uint32_t head = wc_head_slot(atomic_load(&control->head));
    if (number == 0)
        return head < WCAST_MAX_SLOTS ? head : WC_NO_SLOT;
    for (uint64_t slots = atomic_load(&control->kept); slots; slots &= slots - 1)
        if (number_in(arena, wc_lowest_bit(slots)) == number)
            return wc_lowest_bit(slots);
    return WC_NO_SLOT;
}

/* A claim marks the slot and then revokes its pins. So either the mark is seen here, or the pin is
 * revoked. A successor moves a dead publisher's marks to `suspect`, which is why that comes last.
 */
wcast_status wc_arena_pin_revocable(wc_arena *arena, uint32_t slot, wcast_version *version) {
    wc_channel *channel = arena->channel;
    wc_channel_pin_revocable(channel, slot);
    bool is_steady =
        is_head(arena, slot) || (!(atomic_load(&channel->control->writing) & wc_bit(slot)) &&
                                 !(atomic_load(&channel->control->suspect) & wc_bit(slot)));
    *version = is_steady ? wc_arena_version_in(arena, slot) : (wcast_version){0};
    wcast_status status = version->number != 0 ? map_version(arena, slot) : WCAST_OK;
    bool is_held = version->number != 0 && wc_channel_holds_revocable(channel, slot);
    if (status == WCAST_OK && is_held)
        return WCAST_OK;
    wc_channel_unpin_revocable(channel, slot);
    *version = (wcast_version){0};
    return is_held ? unless_gone(arena, status) : WCAST_OK;
}

/* The modified versions say nothing about a version that this arena has not had yet, as when it is
 * a mirror that lags. */
uint64_t wc_arena_common_ancestor(const wc_arena *arena, const wcast_version *held,
                                  const wcast_version *wanted) {
    if (held->channel_id != wanted->channel_id || held->number > wc_channel_version(arena->channel))
        return 0;
    return held->number < wanted->number ? held->number : wanted->number;
}

/* Relaxed order is enough for the modified versions. A reader gets them through the head's move,
 * and a publisher through the writer lock. */
void wc_arena_select_changed(const wc_arena *arena, uint64_t since, uint8_t action,
                             uint8_t *selection) {
    bool all = wc_arena_all_changed(arena, since);
    for (uint32_t i = 0; i < arena->layout.count; i++) {
        uint64_t modified =
            atomic_load_explicit(&arena->header->modified_versions[i], memory_order_relaxed);
        selection[i] = all || modified > since ? action : WC_SKIP;
    }
}

static void raise_modified(_Atomic uint64_t *modified, uint64_t version) {
    if (atomic_load_explicit(modified, memory_order_relaxed) < version)
        atomic_store_explicit(modified, version, memory_order_relaxed);
}

void wc_arena_note_modified(wc_arena *arena, uint64_t version, const uint8_t *selection) {
    if (!selection)
        raise_modified(&arena->header->all_changed, version);
    for (uint32_t i = 0; selection && i < arena->layout.count; i++)
        if (selection[i] == WC_COPY)
            raise_modified(&arena->header->modified_versions[i], version);
}
