/* Every wait in the library: a loop that tests its own condition and sleeps in between.
 *
 *     wc_wait wait = wc_wait_for(timeout_ns);
 *     while (!ready())
 *         WC_TRY(wc_wait_on(&wait, &futex, "readiness"));
 *
 * No sleep lasts more than a tenth of a second, so a condition may also be one that nobody
 * announces, such as a death, and a waker that is killed before its system call delays the sleeper
 * by only that long. */
#ifndef WC_SHM_WAIT_H
#define WC_SHM_WAIT_H

#include "base/status.h"

#include <stdatomic.h>

#define WC_WAIT_SLICE_NS (WCAST_SECOND / 10)

/* A futex word, in shared or private memory; 0 at first. It is odd while someone may be asleep.
 * There is no count of sleepers, which a killed one would leave wrong for ever. */
typedef _Atomic uint32_t wc_futex;

/* Wakes all sleepers, with no system call if there are none. Change the condition first, with a
 * sequentially consistent store or under a mutex that its test takes too. */
void wc_futex_wake(wc_futex *futex);

static inline bool wc_futex_has_sleeper(const wc_futex *futex) {
    return atomic_load(futex) & 1;
}

/* Wakes at most one sleeper, which is no substitute for wc_futex_wake. */
void wc_futex_wake_one(wc_futex *futex);

/* One timeout, which may span several loops. It runs from the first time it is needed. */
typedef struct wc_wait {
    int64_t timeout_ns;
    bool firm;       /* ignores the thread's interrupt check */
    int64_t wake_ns; /* unless 0, a time on the clock that no sleep outlasts */
    int64_t started_ns, checked_ns, pause_ns;
    wc_futex *armed;
    uint32_t armed_value;
} wc_wait;

static inline wc_wait wc_wait_for(int64_t timeout_ns) {
    return (wc_wait){.timeout_ns = timeout_ns};
}

/* A wait that neither times out nor can be interrupted, for work that must end before its memory is
 * given back. */
static inline wc_wait wc_wait_firmly(void) {
    return (wc_wait){.timeout_ns = WCAST_FOREVER, .firm = true};
}

/* Returns when the condition is worth testing again, or fails with WCAST_ERR_TIMEOUT or
 * WCAST_ERR_INTERRUPTED and a message that ends in "waiting for <what>". */
wcast_status wc_wait_on(wc_wait *wait, wc_futex *futex, const char *what);

/* Fails in the same way, but never sleeps. */
wcast_status wc_wait_check(wc_wait *wait, const char *what);

/* The same as wc_wait_on where there is no futex: sleeps a little longer each time. */
wcast_status wc_wait_poll(wc_wait *wait, const char *what);

/* For long work that has no wait: fails with WCAST_ERR_INTERRUPTED if the thread's check says so.
 */
wcast_status wc_check_interrupt(void);

#endif
