/* Putting sets in the queue, and getting the oldest. */
#include "pool/queue.h"

#include "pool/ends.h"
#include "pool/holds.h"
#include "pool/spin.h"

wcast_status wc_queue_put(const wc_storage *storage, wc_hold_id id) {
    wc_pool_control *control = wc_pool_control_of(storage);
    _Atomic uint64_t *word = &wc_queue_words(storage)[id.set];
    WC_TRY(wc_pool_check_running(storage));
    if (id.hold == WC_QUEUE_HOLD)
        return wc_fail(WCAST_ERR_LIMIT, "set %u had too many tickets to be put again", id.set);
    if (atomic_load(word) != 0) /* perhaps a consumer died before it had moved its hold */
        wc_holds_drop_dead(storage, id.set, &(uint64_t){0});
    uint64_t queued = WC_HOLD_SENT | atomic_fetch_add(&control->puts, 1);
    if (!wc_hold_replace(word, 0, queued))
        return wc_fail(WCAST_ERR_INVALID, "set %u is in the queue already", id.set);
    /* Pairs with wc_queue_get, which looks for a shutdown and then for a set: either it sees this
     * set, or this sees the shutdown and takes the set back, so that none is left behind. */
    wcast_status status = wc_pool_check_running(storage);
    if (status != WCAST_OK && wc_hold_replace(word, queued, 0))
        return status;
    wc_futex_wake(&control->queue_futex);
    return WCAST_OK;
}

/* The lowest queued number below `limit`, and its set; or `limit` if there is none. */
static uint64_t find_oldest(const wc_storage *storage, uint64_t limit, uint32_t *set) {
    const _Atomic uint64_t *queue = wc_queue_words(storage);
    for (uint32_t index = 0, count = wc_set_count(storage); index < count; index++) {
        uint64_t number = atomic_load(&queue[index]) ^ WC_HOLD_SENT; /* huge unless it is queued */
        if (number < limit) {
            limit = number;
            *set = index;
        }
    }
    return limit;
}

bool wc_queue_has_any(const wc_storage *storage) {
    return find_oldest(storage, WC_HOLD_SENT, &(uint32_t){0}) != WC_HOLD_SENT;
}

/* A scan can miss a set that is put behind it, and then find one that was put later. So it takes
 * only numbers that were drawn before it began: all sets put before those were already in view. */
static bool take_oldest(const wc_storage *storage, uint32_t *set) {
    const _Atomic uint64_t *puts = &wc_pool_control_of(storage)->puts;
    for (;;) {
        uint64_t drawn = atomic_load(puts) & ~WC_HOLD_SENT;
        uint64_t oldest = find_oldest(storage, drawn, set);
        if (oldest == drawn && (atomic_load(puts) & ~WC_HOLD_SENT) == drawn)
            return false;
        if (oldest < drawn && wc_hold_replace(&wc_queue_words(storage)[*set], WC_HOLD_SENT | oldest,
                                              storage->segment.participant_id))
            return true;
    }
}

/* If tickets fill all the ordinary holds, the consumer keeps the queue word instead. */
static wc_hold_id leave_queue_word(const wc_storage *storage, uint32_t set) {
    wc_hold_id id;
    if (wc_hold_add(storage, set, &id, &(uint64_t){0}) != WCAST_OK)
        return (wc_hold_id){set, WC_QUEUE_HOLD};
    atomic_store(&wc_queue_words(storage)[set], 0);
    return id;
}

wcast_status wc_queue_get(const wc_storage *storage, int64_t timeout_ns, wc_hold_id *id) {
    wc_pool_control *control = wc_pool_control_of(storage);
    static _Thread_local wc_spin_history history;
    wc_spin spin = wc_spin_for(&history, timeout_ns);
    bool is_shut_down = false, has_ended = false;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        uint32_t set = 0;
        wc_pool_take_role(storage, WC_POOL_CONSUMER);
        if (take_oldest(storage, &set)) {
            *id = leave_queue_word(storage, set);
            wc_spin_end(&spin);
            return WCAST_OK;
        }
        if (wc_spin_again(&spin))
            continue;
        if (is_shut_down)
            return wc_fail_peer(true, "it has been shut down, and its queue is empty");
        if (has_ended)
            return wc_fail_peer(true, "its owner and its producers have finished, and its queue "
                                      "is empty");
        is_shut_down = atomic_load(&control->is_shut_down);
        has_ended = wc_pool_role_has_ended(storage, WC_POOL_PRODUCER);
        if (is_shut_down || has_ended)
            continue; /* the last set may have been put since the scan */
        wcast_status status = wc_wait_on(&wait, &control->queue_futex, "a set to be put");
        if (status == WCAST_ERR_TIMEOUT)
            return wc_holds_explain_timeout(storage);
        WC_TRY(status);
    }
}
