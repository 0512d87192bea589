/* The table that drives every copy. Flatten, unflatten and cast are one operation, on the host and
 * on a GPU: a list of ops (operations), each of which moves one tensor.
 *
 * Picture the ops laid end to end, each as long as the bytes of its source or of its destination,
 * whichever are more. That is the line of work. A kernel cuts that line into equal chunks wherever
 * it likes, at multiples of WC_WORK_GRAIN, so one huge tensor and ten thousand tiny ones both fill
 * the machine. */
#ifndef WC_KERNELS_OP_H
#define WC_KERNELS_OP_H

#include <assert.h>
#include <weightcast/tensor.h>

#define WC_WORK_GRAIN 512

/* An address in an op is an offset from one of a copy's bases, so one table serves every slot. */
enum { WC_BASE_ZERO, WC_BASE_SLOT, WC_BASE_PREVIOUS, WC_BASES };

/* A walk is the shape and strides of an op whose source or destination is not dense. Dimensions of
 * size 1 are dropped and neighbours merged where both sides allow. Elements are numbered in
 * row-major order of `shape`. */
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
 * and need be no better. Nothing outside an op's elements is read or written. */
typedef struct __attribute__((aligned(16))) wc_op {
    uint64_t start; /* on the line of work; a multiple of WC_WORK_GRAIN, rising along the table */
    uint64_t count; /* elements, at least 1 */
    uint64_t src, dst;
    union {
        uint32_t walk;       /* 0 if both sides are dense, else 1 + an index into the walks */
        uint32_t first_term; /* in a fold, whose ops are all dense */
    };
    uint8_t src_base, dst_base;
    uint8_t src_dtype, dst_dtype;
    uint8_t src_size, dst_size; /* bytes per element */
    uint8_t averaged;           /* a moving average applies to it; a plain copy ignores this */
    uint8_t unused;
    uint32_t term_count; /* in a fold */
} wc_op;
static_assert(sizeof(wc_op) == 48, "three 16-byte loads on a GPU");

/* What a kernel must be able to do for an op, from the most to the least. A GPU has a kernel for
 * each, since the less it must be able to do, the fewer registers a thread takes and the more
 * threads run at once. */
typedef enum wc_op_kind {
    WC_OP_STRIDED, /* anything */
    WC_OP_CAST,    /* both sides are dense */
    WC_OP_PLAIN,   /* ...and have one dtype */
    WC_OP_KINDS
} wc_op_kind;

/* The simplest kind that can do this op as well as every op of `kind`. */
static inline wc_op_kind wc_op_kind_with(wc_op_kind kind, const wc_op *op) {
    wc_op_kind own = op->walk                         ? WC_OP_STRIDED
                     : op->src_dtype != op->dst_dtype ? WC_OP_CAST
                                                      : WC_OP_PLAIN;
    return own < kind ? own : kind;
}

/* One pass over [begin, end) of a table's line of work, in which no two writes overlap. Both ends
 * are multiples of WC_WORK_GRAIN. The pointers are in the memory of whoever executes it. */
typedef struct wc_copy {
    const wc_op *ops;
    const wc_walk *walks;
    uint64_t op_count;
    uint64_t begin, end;
    uint64_t bases[WC_BASES]; /* bases[WC_BASE_ZERO] is 0 */
    wc_op_kind kind;          /* covers every op */
} wc_copy;

/* The length that an op takes on the line of work. */
static inline uint64_t wc_op_work(const wc_op *op) {
    uint64_t bytes = op->count * (op->src_size > op->dst_size ? op->src_size : op->dst_size);
    return (bytes + WC_WORK_GRAIN - 1) / WC_WORK_GRAIN * WC_WORK_GRAIN;
}

#endif
