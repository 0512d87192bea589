/* Polling for a moment before a sleep.
 *
 * When small sets pass quickly between two cores, a futex's sleep and wake cost more than all the
 * rest. Polling saves both, but is wasted when the other side is slow or needs this core. So after
 * each spin that ends in a sleep, the thread goes straight to sleep for twice as many waits. */
#ifndef WC_POOL_SPIN_H
#define WC_POOL_SPIN_H

#include "base/clock.h"

/* A little longer than it takes to wake an idle core of a virtual machine. */
#define WC_SPIN_NS (WCAST_SECOND / 20000)
enum { WC_SPIN_MOST_SKIPS = 255 };

/* How one thread's spins at one place have fared. Zeros at first. */
typedef struct wc_spin_history {
    unsigned skips, skips_left;
} wc_spin_history;

/* One wait's spin. */
typedef struct wc_spin {
    wc_spin_history *history;
    bool is_over;
    int64_t until_ns; /* 0 until it has begun */
} wc_spin;

static inline wc_spin wc_spin_for(wc_spin_history *history, int64_t timeout_ns) {
    return (wc_spin){.history = history, .is_over = timeout_ns >= 0 && timeout_ns < WC_SPIN_NS};
}

/* Whether to test the condition again at once, rather than sleep. */
static inline bool wc_spin_again(wc_spin *spin) {
    wc_spin_history *history = spin->history;
    if (spin->is_over)
        return false;
    if (history->skips_left > 0) {
        history->skips_left--;
        spin->is_over = true;
    } else if (spin->until_ns == 0) {
        spin->until_ns = wc_now_ns() + WC_SPIN_NS;
    } else if (wc_now_ns() > spin->until_ns) {
        history->skips_left = history->skips = (2 * history->skips + 1) & WC_SPIN_MOST_SKIPS;
        spin->is_over = true;
    }
    return !spin->is_over;
}

/* The condition has come true. */
static inline void wc_spin_end(const wc_spin *spin) {
    if (spin->until_ns != 0 && !spin->is_over)
        spin->history->skips /= 2;
}

#endif
