/* Taking, passing on and dropping holds, and taking back those of the dead. */
#include "pool/holds.h"

#include "base/clock.h"

#include <stdio.h>

/* A ticket from before a restart is safe for this fraction of the expiry: 30 s by default. */
enum { RESTART_GRACE_DIVISOR = 20 };

static uint32_t set_count(const wc_storage *storage) {
    return storage->groups->shape.sets;
}

static wc_set_control *set_at(const wc_storage *storage, uint32_t index) {
    return &wc_pool_control_of(storage)->sets[index];
}

static bool replace(_Atomic uint64_t *word, uint64_t expected, uint64_t value) {
    return atomic_compare_exchange_strong(word, &expected, value);
}

void wc_hold_drop(const wc_storage *storage, wc_hold_id id) {
    atomic_store(&set_at(storage, id.set)->holds[id.hold], 0);
    wc_futex_wake(&storage->body->futex);
}

/* The scan can find every hold empty in a set that is held: a holder may add a ticket in a hold
 * that the scan has passed, and drop its own before the scan gets there. Each ticket is counted
 * before its sender lets go, so an unchanged count rules that out. */
static bool take_if_free(const wc_storage *storage, uint32_t index) {
    wc_set_control *set = set_at(storage, index);
    uint64_t sends = atomic_load(&set->sends);
    for (int hold = 0; hold < WCAST_MAX_HOLDS; hold++)
        if (atomic_load(&set->holds[hold]) != 0)
            return false;
    if (!replace(&set->holds[0], 0, storage->segment.participant_id))
        return false;
    if (atomic_load(&set->sends) == sends)
        return true;
    wc_hold_drop(storage, (wc_hold_id){index, 0});
    return false;
}

static void drop_dead(const wc_storage *storage, wc_set_control *set) {
    for (_Atomic uint64_t *hold = set->holds; hold < set->holds + WCAST_MAX_HOLDS; hold++) {
        uint64_t word = atomic_load(hold);
        if (word && !(word & WC_HOLD_SENT) && !wc_roster_alive(&storage->segment, word))
            replace(hold, word, 0);
    }
}

/* Voids a set's tickets if all were sent by that time and nothing else holds the set. Otherwise it
 * voids none, since the set would not become free. */
static void drop_tickets(wc_set_control *set, int64_t sent_by_ns) {
    uint64_t words[WCAST_MAX_HOLDS];
    for (int hold = 0; hold < WCAST_MAX_HOLDS; hold++) {
        words[hold] = atomic_load(&set->holds[hold]);
        if (words[hold] &&
            (!(words[hold] & WC_HOLD_SENT) || atomic_load(&set->sent_ns[hold]) > sent_by_ns))
            return;
    }
    for (int hold = 0; hold < WCAST_MAX_HOLDS; hold++)
        if (words[hold] && replace(&set->holds[hold], words[hold], 0))
            atomic_store(&set->expired, words[hold]);
}

static void drop_expired(const wc_storage *storage, wc_set_control *set) {
    int64_t expiry_ns = atomic_load(&wc_pool_control_of(storage)->expiry_ns);
    if (expiry_ns >= 0)
        drop_tickets(set, wc_now_ns() - expiry_ns);
}

/* Voids old tickets from before the consumer's restart, and returns false if there was no restart.
 * They may still be in a queue that survived, so only an acquire that would time out does this. */
static bool drop_from_before_restart(const wc_storage *storage) {
    int64_t expiry_ns = atomic_load(&wc_pool_control_of(storage)->expiry_ns);
    int64_t restarted_ns = atomic_load(&wc_pool_control_of(storage)->restarted_ns);
    if (expiry_ns < 0 || restarted_ns == 0)
        return false;
    int64_t old_ns = wc_now_ns() - expiry_ns / RESTART_GRACE_DIVISOR;
    for (uint32_t index = 0; index < set_count(storage); index++)
        drop_tickets(set_at(storage, index), old_ns < restarted_ns ? old_ns : restarted_ns);
    return true;
}

void wc_holds_detect_restart(const wc_storage *storage) {
    wc_pool_control *control = wc_pool_control_of(storage);
    if (!replace(&control->consumer, 0, storage->segment.participant_id) &&
        !wc_roster_alive(&storage->segment, atomic_load(&control->consumer)))
        atomic_store(&control->restarted_ns, wc_now_ns());
}

/* Looks for a set that is free, then for one held by the dead, and last for one whose tickets have
 * expired, since taking that makes a later redeem fail. */
static bool take_any(const wc_storage *storage, uint32_t *index) {
    static void (*const reclaim[])(const wc_storage *, wc_set_control *) = {NULL, drop_dead,
                                                                            drop_expired};
    for (size_t pass = 0; pass < sizeof reclaim / sizeof *reclaim; pass++) {
        for (*index = 0; *index < set_count(storage); ++*index) {
            if (reclaim[pass])
                reclaim[pass](storage, set_at(storage, *index));
            if (take_if_free(storage, *index))
                return true;
        }
    }
    return false;
}

/* Adds to a timeout's message who has the sets: each handle's count, and the tickets' count. */
static wcast_status name_holders(const wc_storage *storage) {
    uint16_t held[WCAST_MAX_PARTICIPANTS] = {0};
    unsigned tickets = 0;
    int64_t now_ns = wc_now_ns(), oldest_ns = now_ns;
    for (uint32_t i = 0; i < set_count(storage) * WCAST_MAX_HOLDS; i++) {
        const wc_set_control *set = set_at(storage, i / WCAST_MAX_HOLDS);
        uint64_t word = atomic_load(&set->holds[i % WCAST_MAX_HOLDS]);
        int64_t sent_ns = atomic_load(&set->sent_ns[i % WCAST_MAX_HOLDS]);
        if (word & WC_HOLD_SENT) {
            tickets++;
            oldest_ns = sent_ns < oldest_ns ? sent_ns : oldest_ns;
        } else if (word) {
            held[word % WCAST_MAX_PARTICIPANTS]++;
        }
    }
    char text[WC_MESSAGE_SIZE / 2] = "";
    size_t used = 0;
    if (tickets > 0)
        used = (size_t)snprintf(text, sizeof text, "; unredeemed tickets hold %u, one for %.3g s",
                                tickets, (double)(now_ns - oldest_ns) / WCAST_SECOND);
    for (uint32_t entry = 0; entry < WCAST_MAX_PARTICIPANTS && used < sizeof text - 32; entry++)
        if (held[entry])
            used += (size_t)snprintf(text + used, sizeof text - used, "; pid %d holds %u",
                                     wc_roster_pid(&storage->segment, entry), held[entry]);
    return wc_fail(WCAST_ERR_TIMEOUT, "%s, of which it has %u%s", wcast_last_error(),
                   set_count(storage), text);
}

wcast_status wc_hold_acquire(const wc_storage *storage, int64_t timeout_ns, wc_hold_id *id) {
    id->hold = 0;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        if (atomic_load(&wc_pool_control_of(storage)->is_shut_down))
            return wc_fail(WCAST_ERR_PEER_LOST, "it has been shut down");
        if (take_any(storage, &id->set))
            return WCAST_OK;
        wcast_status status = wc_wait_on(&wait, &storage->body->futex, "a free set");
        if (status == WCAST_ERR_TIMEOUT)
            return drop_from_before_restart(storage) && take_any(storage, &id->set)
                       ? WCAST_OK
                       : name_holders(storage);
        WC_TRY(status);
    }
}

static int add_hold(const wc_storage *storage, wc_set_control *set) {
    for (int hold = 1; hold < WCAST_MAX_HOLDS; hold++)
        if (replace(&set->holds[hold], 0, storage->segment.participant_id))
            return hold;
    return 0;
}

wcast_status wc_hold_send(const wc_storage *storage, uint32_t index, uint64_t *ticket) {
    wc_set_control *set = set_at(storage, index);
    int hold = add_hold(storage, set);
    if (hold == 0) {
        drop_dead(storage, set);
        hold = add_hold(storage, set);
    }
    if (hold == 0)
        return wc_fail(WCAST_ERR_LIMIT, "set %u already has the limit of %d tickets or redeemers",
                       index, WCAST_MAX_HOLDS - 1);
    uint64_t generation = atomic_fetch_add(&set->sends, 1);
    *ticket = atomic_load(&storage->body->id) + index + generation * set_count(storage);
    atomic_store(&set->sent_ns[hold], wc_now_ns());
    atomic_store(&set->holds[hold], WC_HOLD_SENT | generation);
    return WCAST_OK;
}

wcast_status wc_hold_redeem(const wc_storage *storage, uint64_t ticket, wc_hold_id *id) {
    uint64_t number = ticket - atomic_load(&storage->body->id);
    uint64_t generation = number / set_count(storage), word = WC_HOLD_SENT | generation;
    id->set = (uint32_t)(number % set_count(storage));
    wc_set_control *set = set_at(storage, id->set);
    if (generation >= atomic_load(&set->sends))
        return wc_fail(WCAST_ERR_INVALID, "the ticket is not one of this pool's");
    _Atomic uint64_t *consumer = &wc_pool_control_of(storage)->consumer;
    if (atomic_load(consumer) !=
        storage->segment.participant_id) /* a needless store would slow every acquire */
        atomic_store(consumer, storage->segment.participant_id);
    for (id->hold = 1; id->hold < WCAST_MAX_HOLDS; id->hold++)
        if (replace(&set->holds[id->hold], word, storage->segment.participant_id))
            return WCAST_OK;
    if (atomic_load(&set->expired) == word)
        return wc_fail(WCAST_ERR_INVALID,
                       "the ticket for set %u expired while the pool was exhausted; redeem "
                       "tickets sooner, or raise the expiry",
                       id->set);
    return wc_fail(WCAST_ERR_INVALID, "the ticket for set %u is stale: each is good only once",
                   id->set);
}
