/* Finding a free set, and when there is none, making one free at the least cost to others. */
#include "pool/acquire.h"

#include "pool/ends.h"
#include "pool/holds.h"
#include "pool/queue.h"
#include "pool/spill.h"
#include "pool/spin.h"
#include "pool/tickets.h"

/* What an acquire tries, in this order. Voiding tickets is last, since it makes a redeem fail. */
typedef enum remedy { NONE, DROP_THE_DEAD, SPILL, VOID_TICKETS } remedy;

static bool take_after(const wc_storage *storage, remedy step, int64_t sent_by_ns,
                       uint32_t *taken) {
    const _Atomic uint64_t *queue = wc_queue_words(storage);
    uint64_t alive = 0;
    for (uint32_t set = 0, count = wc_set_count(storage); set < count; set++) {
        if (atomic_load(&queue[set]) & WC_HOLD_SENT)
            continue;
        if (step == DROP_THE_DEAD)
            wc_holds_drop_dead(storage, set, &alive);
        else if (step == SPILL)
            wc_spill_set(storage, set);
        else if (step == VOID_TICKETS)
            wc_tickets_void(storage, set, sent_by_ns);
        if (wc_hold_take_if_free(storage, set)) {
            *taken = set;
            return true;
        }
    }
    return false;
}

static bool take_from_tickets(const wc_storage *storage, bool is_timing_out, uint32_t *set) {
    int64_t sent_by_ns = wc_tickets_cutoff(storage, is_timing_out);
    return sent_by_ns > 0 && take_after(storage, VOID_TICKETS, sent_by_ns, set);
}

static bool take_any(const wc_storage *storage, uint32_t *set) {
    return take_after(storage, NONE, 0, set) || take_after(storage, DROP_THE_DEAD, 0, set) ||
           (atomic_load(&wc_pool_control_of(storage)->spills) &&
            take_after(storage, SPILL, 0, set)) ||
           take_from_tickets(storage, false, set);
}

wcast_status wc_acquire(const wc_storage *storage, int64_t timeout_ns, wc_hold_id *id) {
    static _Thread_local wc_spin_history history;
    wc_spin spin = wc_spin_for(&history, timeout_ns);
    id->hold = 0;
    bool has_ended = false;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        wc_pool_take_role(storage, WC_POOL_PRODUCER);
        WC_TRY(wc_pool_check_running(storage));
        if (take_any(storage, &id->set)) {
            wc_spin_end(&spin);
            return WCAST_OK;
        }
        if (wc_spin_again(&spin))
            continue;
        if (has_ended)
            return wc_fail_peer(true, "its owner has finished, no set is free, and no consumer is "
                                      "left to get those in the queue");
        has_ended = wc_pool_role_has_ended(storage, WC_POOL_CONSUMER) && wc_queue_has_any(storage);
        if (has_ended)
            continue; /* the last consumer may have freed a set since the scan */
        wcast_status status = wc_wait_on(&wait, &storage->body->futex, "a free set");
        if (status == WCAST_ERR_TIMEOUT)
            return take_from_tickets(storage, true, &id->set) ? WCAST_OK
                                                              : wc_holds_explain_timeout(storage);
        WC_TRY(status);
    }
}
