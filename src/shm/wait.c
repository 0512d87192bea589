/* Futex sleeps, deadlines and the interrupt check. */
#include "shm/wait.h"

#include "base/clock.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LONGEST_POLL_NS (WCAST_SECOND / 100)
#define FIRST_POLL_NS (WCAST_SECOND / 10000)

static _Thread_local bool (*interrupt_check)(void *);
static _Thread_local void *interrupt_context;

void wcast_set_interrupt_check(bool (*check)(void *context), void *context) {
    interrupt_check = check;
    interrupt_context = context;
}

wcast_status wc_check_interrupt(void) {
    bool stops = interrupt_check && interrupt_check(interrupt_context);
    return stops ? wc_fail(WCAST_ERR_INTERRUPTED, "interrupted") : WCAST_OK;
}

void wc_futex_wake(wc_futex *futex) {
    /* Pairs with the arming in wc_wait_on: either this sees the odd value, or the sleeper's next
     * test sees the new condition. Whoever makes the word even does the waking. */
    uint32_t value = atomic_load(futex);
    if (value & 1 && atomic_compare_exchange_strong(futex, &value, value + 1))
        syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void wc_futex_wake_one(wc_futex *futex) {
    syscall(SYS_futex, futex, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* Fails if the wait is over, and else gives the longest sleep that it allows. */
static wcast_status next_sleep(wc_wait *wait, const char *what, int64_t *sleep_ns) {
    int64_t now_ns = wc_now_ns();
    if (wait->started_ns == 0)
        wait->started_ns = wait->checked_ns = now_ns;
    if (now_ns - wait->checked_ns >= WC_WAIT_SLICE_NS) {
        wait->checked_ns = now_ns;
        if (interrupt_check && !wait->firm && interrupt_check(interrupt_context))
            return wc_fail(WCAST_ERR_INTERRUPTED, "interrupted while waiting for %s", what);
    }
    *sleep_ns = wait->checked_ns + WC_WAIT_SLICE_NS - now_ns;
    if (wait->wake_ns != 0 && wait->wake_ns - now_ns < *sleep_ns)
        *sleep_ns = wait->wake_ns > now_ns ? wait->wake_ns - now_ns : 0;
    if (wait->timeout_ns < 0)
        return WCAST_OK;
    int64_t left_ns = wait->timeout_ns - (now_ns - wait->started_ns);
    if (left_ns <= 0)
        return wc_fail(WCAST_ERR_TIMEOUT, "timed out after %.3g s waiting for %s",
                       (double)wait->timeout_ns / WCAST_SECOND, what);
    if (left_ns < *sleep_ns)
        *sleep_ns = left_ns;
    return WCAST_OK;
}

wcast_status wc_wait_check(wc_wait *wait, const char *what) {
    int64_t sleep_ns;
    return next_sleep(wait, what, &sleep_ns);
}

static void sleep_on(wc_wait *wait, wc_futex *futex, uint32_t value, int64_t sleep_ns) {
    struct timespec span = {.tv_nsec = sleep_ns};
    if (syscall(SYS_futex, futex, FUTEX_WAIT, value, &span, NULL, 0) != 0 && errno == EINTR)
        wait->checked_ns -= WC_WAIT_SLICE_NS; /* a signal makes the interrupt check due */
}

/* Calls alternate: one arms the futex and returns for a last test, and the next one sleeps. */
wcast_status wc_wait_on(wc_wait *wait, wc_futex *futex, const char *what) {
    int64_t sleep_ns;
    WC_TRY(next_sleep(wait, what, &sleep_ns));
    if (wait->armed == futex) {
        sleep_on(wait, futex, wait->armed_value, sleep_ns);
        wait->armed = NULL;
    } else {
        wait->armed_value = atomic_fetch_or(futex, 1) | 1;
        wait->armed = futex;
    }
    return WCAST_OK;
}

wcast_status wc_wait_poll(wc_wait *wait, const char *what) {
    int64_t sleep_ns;
    WC_TRY(next_sleep(wait, what, &sleep_ns));
    if (wait->pause_ns < LONGEST_POLL_NS / 2)
        wait->pause_ns = 2 * wait->pause_ns + FIRST_POLL_NS;
    wc_futex silent = 0;
    sleep_on(wait, &silent, 0, wait->pause_ns < sleep_ns ? wait->pause_ns : sleep_ns);
    return WCAST_OK;
}
