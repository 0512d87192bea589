/* One monotonic clock, the same in every process of a host. */
#ifndef WC_BASE_CLOCK_H
#define WC_BASE_CLOCK_H

#include <time.h>
#include <weightcast/base.h>

static inline int64_t wc_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * WCAST_SECOND + now.tv_nsec;
}

#endif
