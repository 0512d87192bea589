/* Finds positions in a table of ops that is in host memory. */
#ifndef WC_KERNELS_HOST_TABLE_H
#define WC_KERNELS_HOST_TABLE_H

#include "kernels/op.h"

static inline char *wc_host_address(uint64_t address) {
    return (char *)(uintptr_t)address;
}

/* The last of `count` ops, at least one, that starts at or before `work`; or else the first. */
static inline const wc_op *wc_find_op(const wc_op *ops, uint64_t count, uint64_t work) {
    while (count > 1) {
        uint64_t half = count / 2;
        ops += ops[half].start <= work ? half : 0;
        count -= half;
    }
    return ops;
}

/* How many of an op's elements lie before that point on the line of work. */
static inline uint64_t wc_op_elements_before(const wc_op *op, uint64_t work) {
    if (work <= op->start)
        return 0;
    unsigned wider = op->src_size > op->dst_size ? op->src_size : op->dst_size;
    uint64_t elements = (work - op->start) >> __builtin_ctz(wider);
    return elements < op->count ? elements : op->count;
}

#endif
