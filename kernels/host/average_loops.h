/* The loops of a moving average, written once over the operations of vectors.h. */
#ifndef WC_KERNELS_HOST_AVERAGE_LOOPS_H
#define WC_KERNELS_HOST_AVERAGE_LOOPS_H

#include "kernels/host/arithmetic.h"
#include "kernels/host/copy_loops.h"

enum { AVERAGE_TILE = 2048 }; /* elements gathered or converted at a time, on the stack */

/* A stretch of one op, dense on every side. */
typedef struct average_part {
    const wc_average *average;
    char *dst, *averages;
    const char *src;
    size_t count;
} average_part;

WC_VECTOR wc_floats next_averages(const wc_average *average, char *averages, wc_floats values) {
    if (!average->restarts) {
        wc_floats old = wc_load_floats(averages, WCAST_FLOAT32);
        values = wc_canonical(old + wc_difference(values, old) * (float)average->rate);
    }
    wc_store_floats(averages, values, WCAST_FLOAT32, false);
    return values;
}

WC_VECTOR void average_floats(const average_part *part, wcast_dtype to, wcast_dtype from,
                              bool stream) {
    const wc_average average = *part->average; /* a copy, which no store can alias */
    char *dst = part->dst, *averages = part->averages;
    const char *src = part->src;
    size_t src_size = wc_float_size(from), dst_size = wc_float_size(to), left = part->count;
    for (; left >= WC_LANES; left -= WC_LANES) {
        wc_store_floats(dst, next_averages(&average, averages, wc_load_floats(src, from)), to,
                        stream);
        src += WC_LANES * src_size;
        dst += WC_LANES * dst_size;
        averages += WC_LANES * sizeof(float);
    }
    if (left == 0)
        return;
    double values[WC_LANES] = {0};
    float old[WC_LANES] = {0}, results[WC_LANES];
    memcpy(values, src, left * src_size);
    memcpy(old, averages, left * sizeof(float));
    wc_store_floats(results, next_averages(&average, (char *)old, wc_load_floats(values, from)), to,
                    false);
    memcpy(averages, old, left * sizeof(float));
    memcpy(dst, results, left * dst_size);
}

WC_VECTOR void average_from(const average_part *part, wcast_dtype to, wcast_dtype from,
                            bool stream) {
    if (to == WCAST_FLOAT32)
        average_floats(part, WCAST_FLOAT32, from, stream);
    else if (to == WCAST_FLOAT16)
        average_floats(part, WCAST_FLOAT16, from, stream);
    else
        average_floats(part, WCAST_BFLOAT16, from, stream);
}

WC_TARGET static void average_doubles(const average_part *part) {
    double *dst = (void *)part->dst, *averages = (void *)part->averages;
    const wc_unaligned_double *src = (const void *)part->src;
    for (size_t i = 0; i < part->count; i++) {
        double value = src[i];
        if (!part->average->restarts) {
            double difference = value != averages[i] ? value - averages[i] : 0;
            value = wc_canonical_double(averages[i] + difference * part->average->rate);
        }
        dst[i] = averages[i] = value;
    }
}

/* The source is float64 if the destination is, and else is not. */
WC_TARGET static void average_dense(const average_part *part, wcast_dtype to, wcast_dtype from,
                                    bool stream) {
    if (from == WCAST_FLOAT64)
        average_doubles(part);
    else if (from == WCAST_FLOAT32)
        average_from(part, to, WCAST_FLOAT32, stream);
    else if (from == WCAST_FLOAT16)
        average_from(part, to, WCAST_FLOAT16, stream);
    else
        average_from(part, to, WCAST_BFLOAT16, stream);
}

/* Copies elements [first, end) of an op's source into a tile, as `dtype`. */
WC_TARGET static void gather(const wc_copy *table, wc_op op, uint64_t first, uint64_t end,
                             void *tile, wcast_dtype dtype) {
    const char *src = wc_host_address(table->bases[op.src_base] + op.src);
    op.dst_dtype = (uint8_t)dtype;
    op.dst_size = (uint8_t)wc_float_size(dtype);
    if (op.walk == 0) {
        move_row(tile, src + first * op.src_size, end - first, &op, false);
        return;
    }
    char *origin = wc_host_address((uintptr_t)tile - first * op.dst_size);
    wc_strided_move(&(wc_strided){&op, &table->walks[op.walk - 1], origin, src, move_row, false},
                    first, end);
}

WC_TARGET static void average_op(const wc_average *average, const wc_copy *table, const wc_op *op,
                                 bool stream) {
    wcast_dtype to = op->dst_dtype, from = op->src_dtype;
    wcast_dtype kept = to == WCAST_FLOAT64 ? WCAST_FLOAT64 : WCAST_FLOAT32;
    bool is_direct = op->walk == 0 && (from == WCAST_FLOAT64) == (to == WCAST_FLOAT64);
    uint64_t end = wc_op_elements_before(op, table->end);
    stream = stream && op->dst % WC_LINE == 0;
    _Alignas(WC_LINE) double tile[AVERAGE_TILE];
    for (uint64_t at = wc_op_elements_before(op, table->begin); at < end;) {
        average_part part = {
            average, wc_host_address(table->bases[op->dst_base] + op->dst + at * op->dst_size),
            wc_host_address(average->averages + (op->dst << average->spread) +
                            at * wc_float_size(kept)),
            (const char *)tile, is_direct || end - at < AVERAGE_TILE ? end - at : AVERAGE_TILE};
        if (is_direct)
            part.src = wc_host_address(table->bases[op->src_base] + op->src + at * op->src_size);
        else
            gather(table, *op, at, at + part.count, tile, kept);
        average_dense(&part, to, is_direct ? from : kept, stream);
        at += part.count;
    }
}

WC_TARGET static void average_ops(const wc_copy *table, const void *average, bool stream) {
    const wc_op *last = wc_find_op(table->ops, table->op_count, table->end - 1);
    for (const wc_op *op = wc_find_op(table->ops, table->op_count, table->begin); op <= last;
         op++) {
        if (op->averaged)
            average_op(average, table, op, stream);
        else
            move_part(table, op, stream);
    }
    if (stream)
        wc_stream_fence();
}

#endif
