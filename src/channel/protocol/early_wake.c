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

/* On the publisher's CPU, a reader that polled would only hold up the copy. And if the futex has
 * moved since the reader armed it, the version that it waits for may be there already. */
wcast_status wc_poll_for_coming(const wc_control *control, uint64_t *polled, wc_wait *wait,
                                const char *what) {
    uint64_t coming = atomic_load_explicit(&control->coming, memory_order_relaxed);
    uint64_t head = atomic_load(&control->head);
    if (coming >> 8 != wc_head_version(head) + 1 || coming == *polled ||
        atomic_load(&control->published) != wait->armed_value ||
        (uint8_t)coming == (uint8_t)sched_getcpu())
        return WCAST_OK;
    *polled = coming;
    int64_t deadline_ns = wc_now_ns() + LONGEST_POLL_NS;
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK && atomic_load(&control->head) == head && wc_now_ns() < deadline_ns)
        status = wc_wait_check(wait, what);
    return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
}
