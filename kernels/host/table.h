/* Finds places in a table of runs that is in host memory. */
#ifndef WC_KERNELS_HOST_TABLE_H
#define WC_KERNELS_HOST_TABLE_H

#include "kernels/run.h"

static inline char *wc_host_address(uint64_t address) {
    return (char *)(uintptr_t)address;
}

/* The last of `count` runs, at least one, that starts at or before `work`; or else the first. */
static inline const wc_run *wc_find_run(const wc_run *runs, uint64_t count, uint64_t work) {
    while (count > 1) {
        uint64_t half = count / 2;
        runs += runs[half].start <= work ? half : 0;
        count -= half;
    }
    return runs;
}

/* How many of a run's elements lie before that point on the line of work. */
static inline uint64_t wc_run_elements_before(const wc_run *run, uint64_t work) {
    if (work <= run->start)
        return 0;
    unsigned wider = run->src_size > run->dst_size ? run->src_size : run->dst_size;
    uint64_t elements = (work - run->start) >> __builtin_ctz(wider);
    return elements < run->count ? elements : run->count;
}

#endif
