/* Who holds each of a pool's sets: the whole protocol, with no lock.
 *
 * A set has a few holds, each one word: 0, its holder's participant id, or WC_HOLD_SENT and the
 * generation of a ticket on its way. Hold 0 is the acquirer's, and only a holder adds another. A
 * set is free when all are 0. All accesses here are sequentially consistent. */
#ifndef WC_POOL_HOLDS_H
#define WC_POOL_HOLDS_H

#include "pool/storage.h"

#include <weightcast/pool.h>

#define WC_HOLD_SENT (UINT64_C(1) << 63)

typedef struct wc_set_control {
    _Alignas(64) _Atomic uint64_t sends; /* how many tickets it has had: the next generation */
    _Atomic uint64_t holds[WCAST_MAX_HOLDS];
    _Atomic uint64_t expired; /* the hold of the last ticket that expired, for a message */
    _Atomic int64_t sent_ns[WCAST_MAX_HOLDS];
} wc_set_control;
static_assert(sizeof(wc_set_control) == 128, "shared layout");

typedef struct wc_pool_control {
    _Atomic int64_t expiry_ns;
    _Atomic uint64_t is_shut_down;
    _Atomic uint64_t consumer;    /* who redeemed last, and before that who created the pool */
    _Atomic int64_t restarted_ns; /* when a new handle last found that the consumer had gone */
    wc_set_control sets[];
} wc_pool_control;
static_assert(sizeof(wc_pool_control) == 64, "shared layout");

/* Which hold of which set. */
typedef struct wc_hold_id {
    uint32_t set, hold;
} wc_hold_id;

static inline wc_pool_control *wc_pool_control_of(const wc_storage *storage) {
    return storage->groups->control;
}

/* Called for each new handle. If the consumer has gone, this handle may be its successor, and the
 * tickets sent so far may have been lost with the consumer's queue. Acquires are told the time. */
void wc_holds_detect_restart(const wc_storage *storage);

wcast_status wc_hold_acquire(const wc_storage *storage, int64_t timeout_ns, wc_hold_id *id);

/* The caller must hold the set. */
wcast_status wc_hold_send(const wc_storage *storage, uint32_t set, uint64_t *ticket);

wcast_status wc_hold_redeem(const wc_storage *storage, uint64_t ticket, wc_hold_id *id);

void wc_hold_drop(const wc_storage *storage, wc_hold_id id);

#endif
