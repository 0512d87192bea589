/* The table that drives every copy. Flatten, unflatten and cast are one operation, on the host and
 * on a GPU: a list of runs, each moving one tensor.
 *
 * The runs lie end to end on a line of work, measured in bytes of each run's wider side. A kernel
 * cuts that line into equal chunks wherever it likes, at multiples of WC_WORK_GRAIN, so one huge
 * tensor and ten thousand tiny ones both fill the machine. */
#ifndef WC_KERNELS_RUN_H
#define WC_KERNELS_RUN_H

#include <assert.h>
#include <weightcast/tensor.h>

#define WC_WORK_GRAIN 512

/* An address in a run is an offset from one of a copy's bases, so one table serves every slot. */
enum { WC_BASE_ZERO, WC_BASE_SLOT, WC_BASE_PREVIOUS, WC_BASES };

/* The geometry of a run with a strided side. Dimensions of size 1 are dropped and neighbours
 * merged where both sides allow. Elements are numbered in row-major order of `shape`. */
typedef struct wc_walk {
    int64_t shape[WCAST_MAX_RANK];
    int64_t src_strides[WCAST_MAX_RANK]; /* in elements, of any sign; 0 only on the source */
    int64_t dst_strides[WCAST_MAX_RANK];
    int64_t dimensions;                   /* at least 1 */
    uint64_t reciprocals[WCAST_MAX_RANK]; /* of `shape`, so that a GPU need not divide */
} wc_walk;

/* Fills in the reciprocals, once the rest is set. */
static inline void wc_walk_finish(wc_walk *walk) {
    for (int64_t d = 0; d < walk->dimensions; d++)
        walk->reciprocals[d] = UINT64_MAX / (uint64_t)walk->shape[d];
}

/* The dtypes are equal, for a copy of bits, or differ and are both among float64, float32, float16
 * and bfloat16. On a GPU, addresses are aligned to their element (a complex number: to half of it)
 * and need be no better. Nothing outside a run's elements is read or written. */
typedef struct __attribute__((aligned(16))) wc_run {
    uint64_t start; /* on the line of work; a multiple of WC_WORK_GRAIN, rising along the table */
    uint64_t count; /* elements, at least 1 */
    uint64_t src, dst;
    union {
        uint32_t walk;       /* 0 if both sides are dense, else 1 + an index into the walks */
        uint32_t first_term; /* in a fold, whose runs are all dense */
    };
    uint8_t src_base, dst_base;
    uint8_t src_dtype, dst_dtype;
    uint8_t src_size, dst_size; /* bytes per element */
    uint8_t averaged;           /* a moving average applies to it; a plain copy ignores this */
    uint8_t unused;
    uint32_t term_count; /* in a fold */
} wc_run;
static_assert(sizeof(wc_run) == 48, "three 16-byte loads on a GPU");

/* What runs may need, from the most to the least. A GPU has a kernel for each, since the less it
 * must be able to do, the fewer registers a thread takes and the more threads run at once. */
typedef enum wc_run_kind {
    WC_RUN_STRIDED, /* anything */
    WC_RUN_CAST,    /* both sides are dense */
    WC_RUN_PLAIN,   /* ...and have one dtype */
    WC_RUN_KINDS
} wc_run_kind;

/* The kind that covers a run, and all that `kind` covers. */
static inline wc_run_kind wc_run_kind_with(wc_run_kind kind, const wc_run *run) {
    wc_run_kind own = run->walk                          ? WC_RUN_STRIDED
                      : run->src_dtype != run->dst_dtype ? WC_RUN_CAST
                                                         : WC_RUN_PLAIN;
    return own < kind ? own : kind;
}

/* One pass over [begin, end) of a table's line of work, in which no two writes overlap. Both ends
 * are multiples of WC_WORK_GRAIN. The pointers are in the memory of whoever executes it. */
typedef struct wc_copy {
    const wc_run *runs;
    const wc_walk *walks;
    uint64_t run_count;
    uint64_t begin, end;
    uint64_t bases[WC_BASES]; /* bases[WC_BASE_ZERO] is 0 */
    wc_run_kind kind;         /* covers every run */
} wc_copy;

/* The length that a run takes on the line of work. */
static inline uint64_t wc_run_work(const wc_run *run) {
    uint64_t bytes = run->count * (run->src_size > run->dst_size ? run->src_size : run->dst_size);
    return (bytes + WC_WORK_GRAIN - 1) / WC_WORK_GRAIN * WC_WORK_GRAIN;
}

#endif
