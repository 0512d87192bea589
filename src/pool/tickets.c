/* A ticket is the pool's id, plus its set's index, plus its generation times the number of sets. */
#include "pool/tickets.h"

#include "base/clock.h"
#include "pool/ends.h"
#include "pool/holds.h"

/* Tickets from before a restart may be in a queue that survived, so they stay good for a grace
 * period: this fraction of the expiry, but short enough that sets flow again within 30 s. */
enum { GRACE_DIVISOR = 20 };
#define LONGEST_GRACE_NS (25 * WCAST_SECOND)

uint64_t wc_ticket_of(const wc_storage *storage, uint32_t set, uint64_t word) {
    uint64_t generation = word & ~WC_HOLD_SENT;
    return (atomic_load(&storage->body->id) + set + generation * wc_set_count(storage)) %
           WC_TICKET_LIMIT;
}

wcast_status wc_ticket_send(const wc_storage *storage, uint32_t index, uint64_t *ticket) {
    wc_set_control *set = wc_set_at(storage, index);
    wc_hold_id id;
    uint64_t generation;
    WC_TRY(wc_hold_add(storage, index, &id, &generation));
    uint64_t word = WC_HOLD_SENT | generation % (WC_TICKET_LIMIT / wc_set_count(storage));
    *ticket = wc_ticket_of(storage, index, word);
    atomic_store(&set->senders[id.hold], storage->segment.participant_id);
    atomic_store(&set->sent_ns[id.hold], wc_now_ns());
    atomic_store(&set->holds[id.hold], word);
    return WCAST_OK;
}

static void note_redeemer(const wc_storage *storage) {
    _Atomic uint64_t *redeemer = &wc_pool_control_of(storage)->redeemer;
    wc_pool_take_role(storage, WC_POOL_REDEEMER);
    /* A needless store would slow every acquire. */
    if (atomic_load(redeemer) != storage->segment.participant_id)
        atomic_store(redeemer, storage->segment.participant_id);
}

wcast_status wc_ticket_redeem(const wc_storage *storage, uint64_t ticket, wc_hold_id *id) {
    uint64_t number = (ticket - atomic_load(&storage->body->id)) % WC_TICKET_LIMIT;
    uint64_t generation = number / wc_set_count(storage), word = WC_HOLD_SENT | generation;
    id->set = (uint32_t)(number % wc_set_count(storage));
    wc_set_control *set = wc_set_at(storage, id->set);
    if (ticket >= WC_TICKET_LIMIT || generation >= atomic_load(&set->generations))
        return wc_fail(WCAST_ERR_INVALID, "the ticket is not one of this pool's");
    note_redeemer(storage);
    for (id->hold = 1; id->hold < WCAST_MAX_HOLDS; id->hold++)
        if (wc_hold_replace(&set->holds[id->hold], word, storage->segment.participant_id))
            return WCAST_OK;
    if (atomic_load(&set->expired) == word)
        return wc_fail(WCAST_ERR_INVALID,
                       "the ticket for set %u expired while the pool was exhausted; redeem "
                       "tickets sooner, raise the expiry, or use put and get",
                       id->set);
    return wc_fail(WCAST_ERR_INVALID, "the ticket for set %u is stale: each is good only once",
                   id->set);
}

void wc_tickets_detect_restart(const wc_storage *storage, bool is_owner) {
    wc_pool_control *control = wc_pool_control_of(storage);
    uint64_t redeemer = atomic_load(&control->redeemer);
    if (redeemer ? wc_roster_alive(&storage->segment, redeemer) : !is_owner)
        return;
    /* The grace period runs from the first new handle, or workers that come and go could prolong it
     * for ever. */
    int64_t now_ns = wc_now_ns();
    if (redeemer == 0 || redeemer != atomic_load(&control->lost_redeemer))
        atomic_store(&control->first_restart_ns, now_ns);
    atomic_store(&control->lost_redeemer, redeemer);
    atomic_store(&control->last_restart_ns, now_ns);
    if (is_owner)
        wc_hold_replace(&control->redeemer, 0, storage->segment.participant_id);
}

void wc_tickets_excuse(const wc_storage *storage) {
    wc_hold_replace(&wc_pool_control_of(storage)->redeemer, storage->segment.participant_id, 0);
}

static int64_t earlier(int64_t a_ns, int64_t b_ns) {
    return a_ns < b_ns ? a_ns : b_ns;
}

/* The successor has the whole grace period to redeem what survived, unless an acquire would time
 * out first. Then it is enough that the ticket is as old as that period. */
int64_t wc_tickets_cutoff(const wc_storage *storage, bool is_timing_out) {
    const wc_pool_control *control = wc_pool_control_of(storage);
    int64_t expiry_ns = atomic_load(&control->expiry_ns), now_ns = wc_now_ns();
    if (expiry_ns < 0)
        return 0;
    int64_t expired_ns = now_ns - expiry_ns;
    int64_t old_ns = now_ns - earlier(expiry_ns / GRACE_DIVISOR, LONGEST_GRACE_NS);
    if (!is_timing_out && atomic_load(&control->first_restart_ns) > old_ns)
        return expired_ns;
    int64_t lost_ns = earlier(old_ns, atomic_load(&control->last_restart_ns));
    return lost_ns > expired_ns ? lost_ns : expired_ns;
}

void wc_tickets_void(const wc_storage *storage, uint32_t index, int64_t sent_by_ns) {
    wc_set_control *set = wc_set_at(storage, index);
    uint64_t words[WCAST_MAX_HOLDS];
    if (atomic_load(&wc_queue_words(storage)[index]) != 0)
        return;
    for (int hold = 0; hold < WCAST_MAX_HOLDS; hold++) {
        words[hold] = atomic_load(&set->holds[hold]);
        if (words[hold] &&
            (!(words[hold] & WC_HOLD_SENT) || atomic_load(&set->sent_ns[hold]) > sent_by_ns))
            return;
    }
    for (int hold = 0; hold < WCAST_MAX_HOLDS; hold++)
        if (words[hold] && wc_hold_replace(&set->holds[hold], words[hold], 0))
            atomic_store(&set->expired, words[hold]);
}
