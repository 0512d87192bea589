/* The word `coming` holds a version's number, and in its low byte the publisher's CPU. Nothing else
 * is read on the strength of it, so its accesses are relaxed. */
#include "channel/protocol/early_wake.h"

#include "base/clock.h"

#include <sched.h>

#define LONGEST_POLL_NS (WCAST_SECOND / 1000)

void wc_wake_early(wc_control *control, uint64_t number) {
    if (!wc_futex_has_sleeper(&control->published))
        return;
    atomic_store_explicit(&control->coming, number << 8 | (uint8_t)sched_getcpu(),
                          memory_order_relaxed);
    wc_futex_wake_one(&control->published);
}

/* On the publisher's CPU, a reader that polled would only hold up the copy. */
wcast_status wc_poll_for_coming(const wc_control *control, uint64_t *polled, wc_wait *wait,
                                const char *what) {
    uint64_t coming = atomic_load_explicit(&control->coming, memory_order_relaxed);
    uint64_t head = atomic_load(&control->head);
    if (coming >> 8 != wc_head_version(head) + 1 || coming == *polled ||
        (uint8_t)coming == (uint8_t)sched_getcpu())
        return WCAST_OK;
    *polled = coming;
    int64_t deadline_ns = wc_now_ns() + LONGEST_POLL_NS;
    while (atomic_load(&control->head) == head && wc_now_ns() < deadline_ns)
        WC_TRY(wc_wait_check(wait, what));
    return WCAST_OK;
}
