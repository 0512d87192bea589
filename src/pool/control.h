/* What lies in a pool's shared memory, and its whole protocol, which has no lock.
 *
 * Holds. A set has a few holds, each one word: 0, its holder's participant id, or WC_HOLD_SENT and
 * the generation of a ticket on its way. Hold 0 is the acquirer's, and only a holder adds another.
 * Anyone may clear the hold of a dead participant.
 *
 * The queue. Each set has one more hold, its queue word. A put draws the next number, and turns
 * that word from 0 into WC_HOLD_SENT and the number. A get turns the word with the lowest number
 * into its own participant id. Each of those is one compare-and-swap, so a set is at all times
 * either queued or the hold of a participant that can be found dead. Numbers may have gaps, so
 * nobody waits for a producer that has drawn one. The consumer then moves its hold to an ordinary
 * word, which lets the set be put again.
 *
 * A set is free when all its holds are 0. Every access here is sequentially consistent.
 * tests/model/queue.pml is a model of this. */
#ifndef WC_POOL_CONTROL_H
#define WC_POOL_CONTROL_H

#include "pool/storage.h"

#include <weightcast/pool.h>

extern const wc_storage_kind wc_pool_kind;

#define WC_HOLD_SENT (UINT64_C(1) << 63)

/* The index of the queue word among a set's holds, and how many holds there are with it. */
enum { WC_QUEUE_HOLD = WCAST_MAX_HOLDS, WC_HOLD_COUNT };

/* What a handle has done. Each open handle keeps these bits in one word of its roster entry. */
enum {
    WC_POOL_OWNER = 1,
    WC_POOL_PRODUCER = 2, /* it has called acquire */
    WC_POOL_CONSUMER = 4, /* it has called get */
    WC_POOL_REDEEMER = 8
};
enum { WC_POOL_ROLES_WORD = 0 };

typedef struct wc_set_control {
    _Alignas(64) _Atomic uint64_t generations; /* one for each hold that a holder has added */
    _Atomic uint64_t holds[WCAST_MAX_HOLDS];
    _Atomic uint64_t expired; /* the hold of the last ticket that expired, for a message */
    _Atomic int64_t sent_ns[WCAST_MAX_HOLDS];
    _Atomic uint64_t senders[WCAST_MAX_HOLDS]; /* of the tickets; robust locks, for spill.c */
} wc_set_control;
static_assert(sizeof(wc_set_control) == 192, "shared layout");

/* The queue words follow the sets' controls, side by side so that a scan of them is short. */
typedef struct wc_pool_control {
    _Atomic int64_t expiry_ns;
    _Atomic uint32_t spills; /* the option of that name */
    _Atomic uint32_t is_shut_down;
    _Atomic uint64_t unfinished;    /* roles whose last taker has not closed normally; see ends.c */
    _Atomic uint64_t redeemer;      /* who redeemed last, and before that who created the pool */
    _Atomic uint64_t lost_redeemer; /* the last one that a new handle found gone */
    _Atomic int64_t first_restart_ns, last_restart_ns; /* when new handles found that */

    _Alignas(64) _Atomic uint64_t puts; /* how many numbers have been drawn */
    wc_futex queue_futex;               /* for gets. Acquires sleep on the storage's futex */

    wc_set_control sets[];
} wc_pool_control;
static_assert(sizeof(wc_pool_control) == 128, "shared layout");

static inline size_t wc_pool_control_size(uint32_t sets) {
    return sizeof(wc_pool_control) + sets * (sizeof(wc_set_control) + sizeof(uint64_t));
}

/* Which hold of which set. */
typedef struct wc_hold_id {
    uint32_t set, hold;
} wc_hold_id;

/* A hold's word, in a pool of that many sets. */
static inline _Atomic uint64_t *wc_hold_word(wc_pool_control *control, uint32_t sets,
                                             wc_hold_id id) {
    _Atomic uint64_t *queue = (_Atomic uint64_t *)(control->sets + sets);
    return id.hold == WC_QUEUE_HOLD ? &queue[id.set] : &control->sets[id.set].holds[id.hold];
}

typedef enum wc_set_state { WC_SET_FREE, WC_SET_SENT, WC_SET_HELD, WC_SET_QUEUED } wc_set_state;

/* A set's state, for reports: the last in that list that applies. A set that only the dead hold is
 * free. `holder` gets the id of a live participant that holds it, or 0. This writes nothing and
 * trusts no word, so an observer may call it. */
static inline wc_set_state wc_set_state_of(const wc_segment *segment,
                                           const wc_pool_control *control, uint32_t sets,
                                           uint32_t set, uint64_t *holder) {
    wc_set_state state = WC_SET_FREE;
    *holder = 0;
    for (wc_hold_id id = {set, 0}; id.hold < WC_HOLD_COUNT; id.hold++) {
        uint64_t word = atomic_load(wc_hold_word((wc_pool_control *)control, sets, id));
        if (word & WC_HOLD_SENT)
            state = id.hold == WC_QUEUE_HOLD ? WC_SET_QUEUED : WC_SET_SENT;
        else if (wc_roster_alive(segment, word))
            *holder = word;
    }
    return *holder && state != WC_SET_QUEUED ? WC_SET_HELD : state;
}

/* The rest is for participants. */

static inline wc_pool_control *wc_pool_control_of(const wc_storage *storage) {
    return storage->groups->control;
}

static inline uint32_t wc_set_count(const wc_storage *storage) {
    return storage->groups->shape.sets;
}

static inline wc_set_control *wc_set_at(const wc_storage *storage, uint32_t set) {
    return &wc_pool_control_of(storage)->sets[set];
}

static inline _Atomic uint64_t *wc_hold_at(const wc_storage *storage, wc_hold_id id) {
    return wc_hold_word(wc_pool_control_of(storage), wc_set_count(storage), id);
}

/* The queue words of all sets. */
static inline _Atomic uint64_t *wc_queue_words(const wc_storage *storage) {
    return wc_hold_at(storage, (wc_hold_id){0, WC_QUEUE_HOLD});
}

static inline bool wc_hold_replace(_Atomic uint64_t *word, uint64_t expected, uint64_t value) {
    return atomic_compare_exchange_strong(word, &expected, value);
}

#endif
