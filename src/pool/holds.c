/* Taking and dropping holds, and taking back those of the dead. */
#include "pool/holds.h"

#include "base/clock.h"

#include <stdio.h>

void wc_hold_drop(const wc_storage *storage, wc_hold_id id) {
    atomic_store(wc_hold_at(storage, id), 0);
    /* A queued set has not become free, and whoever gets it will drop a hold later. */
    if (!(atomic_load(&wc_queue_words(storage)[id.set]) & WC_HOLD_SENT))
        wc_futex_wake(&storage->body->futex);
}

/* The scan can find every ordinary hold empty in a set that is held: a holder may put the set, or
 * add a hold that the scan has passed, and drop its own before the scan gets there. So once hold 0
 * is taken, this looks at the queue word, and last at the generation, which rises for each added
 * hold before the hold that it came from is dropped. */
bool wc_hold_take_if_free(const wc_storage *storage, uint32_t index) {
    wc_set_control *set = wc_set_at(storage, index);
    uint64_t generations = atomic_load(&set->generations);
    for (int hold = 0; hold < WCAST_MAX_HOLDS; hold++)
        if (atomic_load(&set->holds[hold]) != 0)
            return false;
    if (!wc_hold_replace(&set->holds[0], 0, storage->segment.participant_id))
        return false;
    if (atomic_load(&wc_queue_words(storage)[index]) == 0 &&
        atomic_load(&set->generations) == generations)
        return true;
    wc_hold_drop(storage, (wc_hold_id){index, 0});
    return false;
}

void wc_holds_drop_dead(const wc_storage *storage, uint32_t set, uint64_t *alive) {
    for (wc_hold_id id = {set, 0}; id.hold < WC_HOLD_COUNT; id.hold++) {
        uint64_t word = atomic_load(wc_hold_at(storage, id));
        if (word == 0 || word & WC_HOLD_SENT || word == *alive)
            continue;
        if (wc_roster_alive(&storage->segment, word))
            *alive = word;
        else
            wc_hold_replace(wc_hold_at(storage, id), word, 0);
    }
}

static bool take_further_hold(const wc_storage *storage, wc_hold_id *id) {
    for (id->hold = 1; id->hold < WCAST_MAX_HOLDS; id->hold++)
        if (wc_hold_replace(wc_hold_at(storage, *id), 0, storage->segment.participant_id))
            return true;
    return false;
}

wcast_status wc_hold_add(const wc_storage *storage, uint32_t set, wc_hold_id *id,
                         uint64_t *generation) {
    id->set = set;
    if (!take_further_hold(storage, id)) {
        wc_holds_drop_dead(storage, set, &(uint64_t){0});
        if (!take_further_hold(storage, id))
            return wc_fail(WCAST_ERR_LIMIT,
                           "set %u already has the limit of %d tickets, redeemers or consumers",
                           set, WCAST_MAX_HOLDS - 1);
    }
    *generation = atomic_fetch_add(&wc_set_at(storage, set)->generations, 1);
    return WCAST_OK;
}

typedef struct hold_counts {
    uint16_t by_entry[WCAST_MAX_PARTICIPANTS];
    unsigned queued, tickets;
    int64_t oldest_ticket_ns;
} hold_counts;

static void count_hold(const wc_storage *storage, wc_hold_id id, hold_counts *counts) {
    uint64_t word = atomic_load(wc_hold_at(storage, id));
    if (!(word & WC_HOLD_SENT)) {
        counts->by_entry[word % WCAST_MAX_PARTICIPANTS] += wc_roster_alive(&storage->segment, word);
    } else if (id.hold == WC_QUEUE_HOLD) {
        counts->queued++;
    } else {
        int64_t sent_ns = atomic_load(&wc_set_at(storage, id.set)->sent_ns[id.hold]);
        counts->tickets++;
        if (sent_ns < counts->oldest_ticket_ns)
            counts->oldest_ticket_ns = sent_ns;
    }
}

wcast_status wc_holds_explain_timeout(const wc_storage *storage) {
    int64_t now_ns = wc_now_ns();
    hold_counts counts = {.oldest_ticket_ns = now_ns};
    for (uint32_t i = 0; i < wc_set_count(storage) * WC_HOLD_COUNT; i++)
        count_hold(storage, (wc_hold_id){i / WC_HOLD_COUNT, i % WC_HOLD_COUNT}, &counts);
    char text[WC_MESSAGE_SIZE / 2] = "";
    size_t used = 0;
    if (counts.queued > 0)
        used = (size_t)snprintf(text, sizeof text, "; the queue holds %u", counts.queued);
    if (counts.tickets > 0)
        used += (size_t)snprintf(text + used, sizeof text - used,
                                 "; unredeemed tickets hold %u, one for %.3g s", counts.tickets,
                                 (double)(now_ns - counts.oldest_ticket_ns) / WCAST_SECOND);
    for (uint32_t entry = 0; entry < WCAST_MAX_PARTICIPANTS && used < sizeof text - 32; entry++)
        if (counts.by_entry[entry])
            used +=
                (size_t)snprintf(text + used, sizeof text - used, "; pid %d holds %u",
                                 wc_roster_pid(&storage->segment, entry), counts.by_entry[entry]);
    bool is_owner_lost = atomic_load(&wc_pool_control_of(storage)->unfinished) & WC_POOL_OWNER &&
                         !wc_owner_alive(&storage->segment);
    return wc_fail(WCAST_ERR_TIMEOUT, "%s; it has %u set%s%s%s", wcast_last_error(),
                   wc_set_count(storage), wc_set_count(storage) == 1 ? "" : "s", text,
                   is_owner_lost ? "; its owner is lost, and has no successor yet" : "");
}
