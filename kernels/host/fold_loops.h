/* The loops of a fold and of its norm, written once over the operations of vectors.h. */
#ifndef WC_KERNELS_HOST_FOLD_LOOPS_H
#define WC_KERNELS_HOST_FOLD_LOOPS_H

#include "kernels/host/arithmetic.h"
#include "kernels/host/table.h"

enum {
    /* Vectors summed side by side: enough to hide the adder's latency, and at most two lines. */
    FOLD_DEPTH = WC_LANES < 16 ? 4 : 2,
    /* Memory serves only so many sequences at once: 32 are read at a third of the speed of 8. More
     * terms than that are added a group at a time, into a block of sums that stays in the cache. */
    FOLD_GROUP = 8,
    FOLD_BLOCK = 4096,
    /* The CPU's own prefetcher falls behind on a group. Zen 3, without AVX-512, slows down if asked
     * for more lines than this. */
    FOLD_PREFETCH_BYTES = WC_LANES < 16 ? 384 : 768,
    NORM_LANES = 16,
};

/* What one thread folds of one op. */
typedef struct fold_part {
    const wc_fold *fold;
    const wc_op *op;
    const wc_term *terms;
    char *dst;
    uint64_t first, end;
} fold_part;

WC_INLINE const char *term_element(const fold_part *part, uint32_t term, uint64_t index,
                                   size_t size) {
    return wc_host_address(part->terms[term].base + part->op->src + index * size);
}

/* Adds the group that begins at `term`. The sums wait in `kept` until the last group. */
WC_VECTOR void fold_vectors(const fold_part *part, uint32_t term, uint64_t at, size_t depth,
                            wc_floats *kept, wcast_dtype to, wcast_dtype from, bool stream) {
    size_t src_size = wc_float_size(from), dst_size = wc_float_size(to);
    wc_floats sums[FOLD_DEPTH];
#pragma GCC unroll 4
    for (size_t i = 0; i < depth; i++) /* adding to -0 changes nothing, not even a zero's sign */
        sums[i] = term == 0 ? -(wc_floats){0} : kept[i];
    bool is_last = part->op->term_count - term <= FOLD_GROUP;
    uint32_t end = is_last ? part->op->term_count : term + FOLD_GROUP;
    /* Unrolled, each term has loads of its own, whose steady stride the CPU notices. */
#pragma GCC unroll 8
    for (; term < end; term++) {
        const char *src = term_element(part, term, at, src_size);
        float weight = (float)part->terms[term].weight;
#pragma GCC unroll 4
        for (size_t i = 0; i < depth; i++) {
            size_t offset = i * WC_LANES * src_size;
            if (offset % WC_LINE == 0)
                __builtin_prefetch(src + offset + FOLD_PREFETCH_BYTES);
            sums[i] += wc_load_floats(src + offset, from) * weight;
        }
    }
    float divisor = (float)part->fold->divisor;
#pragma GCC unroll 4
    for (size_t i = 0; i < depth; i++) {
        if (is_last)
            wc_store_floats(part->dst + (at + i * WC_LANES) * dst_size,
                            wc_canonical(sums[i] / divisor), to, stream);
        else
            kept[i] = sums[i];
    }
}

/* The last vector may reach into the padding. */
WC_VECTOR void fold_floats(const fold_part *part, wcast_dtype to, wcast_dtype from, bool stream) {
    const uint64_t step = (uint64_t)FOLD_DEPTH * WC_LANES;
    wc_floats block[FOLD_BLOCK / WC_LANES];
    for (uint64_t first = part->first; first < part->end; first += FOLD_BLOCK) {
        uint64_t end = part->end - first < FOLD_BLOCK ? part->end : first + FOLD_BLOCK;
        for (uint32_t term = 0; term < part->op->term_count; term += FOLD_GROUP) {
            wc_floats *kept = block;
            uint64_t at = first;
            for (; at + step <= end; at += step, kept += FOLD_DEPTH)
                fold_vectors(part, term, at, FOLD_DEPTH, kept, to, from, stream);
            for (; at < end; at += WC_LANES, kept++)
                fold_vectors(part, term, at, 1, kept, to, from, false);
        }
    }
}

WC_VECTOR void fold_halves(const fold_part *part, wcast_dtype half, bool stream) {
    if (part->op->src_dtype == WCAST_FLOAT32)
        fold_floats(part, half, WCAST_FLOAT32, stream);
    else if (part->op->dst_dtype == WCAST_FLOAT32)
        fold_floats(part, WCAST_FLOAT32, half, stream);
    else
        fold_floats(part, half, half, stream);
}

/* The other dtypes go through a block of results one term at a time, in loops that the compiler
 * vectorises. The destination is written last, since it may be one of the terms. */
enum { PLAIN_BLOCK = 128 };

WC_INLINE uint64_t block_length(const fold_part *part, uint64_t at) {
    return part->end - at < PLAIN_BLOCK ? part->end - at : PLAIN_BLOCK;
}

WC_TARGET static void fold_doubles(const fold_part *part) {
    for (uint64_t at = part->first; at < part->end; at += PLAIN_BLOCK) {
        double sums[PLAIN_BLOCK], divisor = part->fold->divisor;
        uint64_t count = block_length(part, at);
        for (uint32_t term = 0; term < part->op->term_count; term++) {
            const double *src = (const void *)term_element(part, term, at, sizeof(double));
            double weight = part->terms[term].weight;
            for (uint64_t i = 0; i < count; i++)
                sums[i] = term == 0 ? src[i] * weight : sums[i] + src[i] * weight;
        }
        double *dst = (double *)(void *)part->dst + at;
        for (uint64_t i = 0; i < count; i++)
            dst[i] = wc_canonical_double(sums[i] / divisor);
    }
}

WC_INLINE uint64_t load_integer(const void *values, uint64_t index, unsigned size) {
    return size == 8 ? ((const uint64_t *)values)[index] : wc_load_value(values, index, size);
}

WC_INLINE void store_integer(void *values, uint64_t index, unsigned size, uint64_t value) {
    if (size == 8)
        ((uint64_t *)values)[index] = value;
    else
        wc_store_value(values, index, (uint32_t)value, size);
}

WC_VECTOR void fold_integers(const fold_part *part, unsigned size) {
    int dtype = part->op->src_dtype;
    bool is_mean = part->fold->is_mean;
    for (uint64_t at = part->first; at < part->end; at += PLAIN_BLOCK) {
        union {
            uint8_t bytes[PLAIN_BLOCK];
            uint16_t halves[PLAIN_BLOCK];
            uint32_t words[PLAIN_BLOCK];
            uint64_t longs[PLAIN_BLOCK];
        } block;
        void *results = &block;
        uint64_t count = block_length(part, at);
        memcpy(results, term_element(part, 0, at, size), count * size);
        for (uint32_t term = 1; term < part->op->term_count; term++) {
            const char *src = term_element(part, term, at, size);
            for (uint64_t i = 0; i < count; i++)
                store_integer(results, i, size,
                              wc_fold_integers(load_integer(results, i, size),
                                               load_integer(src, i, size), dtype, size, is_mean));
        }
        memcpy(part->dst + at * size, results, count * size);
    }
}

WC_TARGET static void fold_any(fold_part part, bool stream) {
    const wc_op *op = part.op;
    if (op->term_count == 0)
        memset(part.dst + part.first * op->dst_size, 0, (part.end - part.first) * op->dst_size);
    else if (op->src_dtype == WCAST_FLOAT16 || op->dst_dtype == WCAST_FLOAT16)
        fold_halves(&part, WCAST_FLOAT16, stream);
    else if (op->src_dtype == WCAST_BFLOAT16 || op->dst_dtype == WCAST_BFLOAT16)
        fold_halves(&part, WCAST_BFLOAT16, stream);
    else if (op->src_dtype == WCAST_FLOAT32)
        fold_floats(&part, WCAST_FLOAT32, WCAST_FLOAT32, stream);
    else if (op->src_dtype == WCAST_FLOAT64)
        fold_doubles(&part);
    else if (op->src_size == 8)
        fold_integers(&part, 8);
    else if (op->src_size == 4)
        fold_integers(&part, 4);
    else if (op->src_size == 2)
        fold_integers(&part, 2);
    else
        fold_integers(&part, 1);
}

WC_TARGET static void fold_ops(const wc_copy *table, const void *arguments, bool stream) {
    const wc_fold *fold = arguments;
    const wc_op *last = wc_find_op(table->ops, table->op_count, table->end - 1);
    for (const wc_op *op = wc_find_op(table->ops, table->op_count, table->begin); op <= last; op++)
        fold_any((fold_part){fold, op, fold->terms + op->first_term,
                             wc_host_address(table->bases[WC_BASE_SLOT] + op->dst),
                             wc_op_elements_before(op, table->begin),
                             wc_op_elements_before(op, table->end)},
                 stream);
    if (stream)
        wc_stream_fence();
}

WC_INLINE double load_double(const char *src, wcast_dtype dtype) {
    return dtype == WCAST_FLOAT64 ? *(const double *)(const void *)src : wc_load_float(src, dtype);
}

WC_VECTOR double sum_squares_of(const char *floats, uint64_t count, wcast_dtype dtype,
                                double scale) {
    size_t size = wc_float_size(dtype);
    double sums[NORM_LANES] = {0}, total = 0;
    for (; count >= NORM_LANES; count -= NORM_LANES, floats += NORM_LANES * size) {
        float narrow[NORM_LANES];
        for (size_t i = 0; dtype != WCAST_FLOAT64 && i < NORM_LANES; i += WC_LANES)
            wc_store_floats(narrow + i, wc_load_floats(floats + i * size, dtype), WCAST_FLOAT32,
                            false);
        for (size_t i = 0; i < NORM_LANES; i++) {
            double value = scale * (dtype == WCAST_FLOAT64 ? load_double(floats + i * size, dtype)
                                                           : narrow[i]);
            sums[i] += value * value;
        }
    }
    for (size_t i = 0; i < NORM_LANES; i++) {
        double value = i < count ? scale * load_double(floats + i * size, dtype) : 0;
        total += sums[i] + value * value;
    }
    return total;
}

WC_TARGET static double sum_squares(const char *floats, uint64_t count, wcast_dtype dtype,
                                    double scale) {
    switch (dtype) {
    case WCAST_FLOAT64:
        return sum_squares_of(floats, count, WCAST_FLOAT64, scale);
    case WCAST_FLOAT32:
        return sum_squares_of(floats, count, WCAST_FLOAT32, scale);
    case WCAST_FLOAT16:
        return sum_squares_of(floats, count, WCAST_FLOAT16, scale);
    default:
        return sum_squares_of(floats, count, WCAST_BFLOAT16, scale);
    }
}

#endif
