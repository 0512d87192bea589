/* Named ranges for profilers: NVTX in the domain "weightcast", and Chrome trace files in the folder
 * that WEIGHTCAST_TRACE names. With neither in use a range costs two loads. */
#ifndef WC_BASE_TRACE_H
#define WC_BASE_TRACE_H

#include "base/status.h"

#include <stdatomic.h>

/* Looks for a profiler, and opens this process's file if one is asked for. Every open calls it. */
wcast_status wc_trace_start(void);

/* Ranges nest, and end on the thread that began them. The strings must last until then. */
typedef struct wc_range {
    const char *name, *object;
    uint64_t version;
    int64_t started_ns; /* 0 if nobody is listening */
} wc_range;

extern _Atomic bool wc_tracing;
void wc_trace_push(wc_range *range);
void wc_trace_pop(const wc_range *range);

static inline wc_range wc_range_begin(const char *name, const char *object, uint64_t version) {
    wc_range range = {name, object, version, 0};
    if (atomic_load_explicit(&wc_tracing, memory_order_acquire))
        wc_trace_push(&range);
    return range;
}

static inline void wc_range_end(const wc_range *range) {
    if (range->started_ns)
        wc_trace_pop(range);
}

/* A range from here to the end of the enclosing block, however that is left. */
#define WC_RANGE(name, object, version)                                                            \
    __attribute__((unused, cleanup(wc_range_end), unused)) const wc_range traced =                 \
        wc_range_begin(name, object, version)

#endif
