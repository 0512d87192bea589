/* The copy and cast loops, written once over the operations of vectors.h. Each instruction set's
 * source includes this after its own header, and gets copy_ops(). */
#ifndef WC_KERNELS_HOST_COPY_LOOPS_H
#define WC_KERNELS_HOST_COPY_LOOPS_H

#ifndef WC_LANES
#include "kernels/host/portable.h"
#endif
#include "kernels/host/strided.h"

/* A long op that bypasses the cache is cut into this many parts, which are copied side by side, a
 * cache line of each in turn. An instruction set may define both macros in its own way. */
#ifndef WC_STREAM_PARTS
#define WC_STREAM_PARTS 2
#define WC_STREAM_LINE(dst, src, part) wc_copy_line(dst, src, true)
#endif

enum {
    /* In shorter ops the lines shared with a neighbour cost more than streaming saves. */
    MIN_STREAM_BYTES = 1024,
    /* From here the C library is as fast, and knows where `rep movsb` beats vectors. */
    MIN_MEMCPY_BYTES = 2048,
    /* Given more at once, memcpy would switch to streaming stores, and that choice must be ours. */
    MAX_MEMCPY_BYTES = 256 << 10,
};

/* Covers from `width` to twice that many bytes with two moves that may overlap. */
WC_VECTOR void copy_ends(char *dst, const char *src, size_t size, size_t width) {
    memcpy(dst, src, width);
    memcpy(dst + size - width, src + size - width, width);
}

WC_VECTOR void copy_under_a_line(char *dst, const char *src, size_t size) {
    if (size >= 32)
        copy_ends(dst, src, size, 32);
    else if (size >= 16)
        copy_ends(dst, src, size, 16);
    else if (size >= 8)
        copy_ends(dst, src, size, 8);
    else if (size >= 4)
        copy_ends(dst, src, size, 4);
    else if (size >= 2)
        copy_ends(dst, src, size, 2);
    else if (size == 1)
        *dst = *src;
}

WC_VECTOR size_t bytes_to_line(const char *address) {
    return -(uintptr_t)address % WC_LINE;
}

/* Streams an op's parts side by side, since the prefetcher keeps more lines in flight for several
 * sequences than for one. */
WC_TARGET static void stream_bytes(char *dst, const char *src, size_t size) {
    size_t head = bytes_to_line(dst), stride = (size - head) / WC_STREAM_PARTS / WC_LINE * WC_LINE;
    size_t at = head;
    copy_under_a_line(dst, src, head);
    for (; at < head + stride; at += WC_LINE) {
#pragma GCC unroll 4
        for (size_t part = 0; part < WC_STREAM_PARTS; part++)
            WC_STREAM_LINE(dst + at + part * stride, src + at + part * stride, part);
    }
    for (at = head + WC_STREAM_PARTS * stride; size - at >= WC_LINE; at += WC_LINE)
        wc_copy_line(dst + at, src + at, true);
    copy_under_a_line(dst + at, src + at, size - at);
}

WC_VECTOR void copy_bytes(char *dst, const char *src, size_t size, bool stream) {
    if (size < WC_LINE) {
        copy_under_a_line(dst, src, size);
    } else if (size >= MIN_STREAM_BYTES && stream) {
        stream_bytes(dst, src, size);
    } else if (size >= MIN_MEMCPY_BYTES) {
        for (size_t at = 0; at < size; at += MAX_MEMCPY_BYTES)
            memcpy(dst + at, src + at, size - at < MAX_MEMCPY_BYTES ? size - at : MAX_MEMCPY_BYTES);
    } else {
        for (size_t at = 0; at + WC_LINE < size; at += WC_LINE)
            wc_copy_line(dst + at, src + at, false);
        wc_copy_line(dst + size - WC_LINE, src + size - WC_LINE, false);
    }
}

/* Casts elements [at, end) with ordinary stores. The last vector may overlap the one before. */
WC_VECTOR void cast_cached(char *dst, const char *src, size_t at, size_t end, wcast_dtype to,
                           wcast_dtype from) {
    size_t dst_size = wc_float_size(to), src_size = wc_float_size(from);
    if (end - at < WC_LANES) {
        for (; at < end; at++)
            wc_store_float(dst + at * dst_size, wc_load_float(src + at * src_size, from), to);
        return;
    }
    size_t last = end - WC_LANES;
    for (; at < last; at += WC_LANES)
        wc_store_floats(dst + at * dst_size, wc_load_floats(src + at * src_size, from), to, false);
    wc_store_floats(dst + last * dst_size, wc_load_floats(src + last * src_size, from), to, false);
}

/* Fills one line of the destination, or more if one vector does. */
WC_VECTOR void stream_cast_line(char *dst, const char *src, size_t at, wcast_dtype to,
                                wcast_dtype from) {
    size_t dst_size = wc_float_size(to), src_size = wc_float_size(from);
    size_t count = WC_LINE / dst_size;
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i += WC_LANES)
        wc_store_floats(dst + (at + i) * dst_size, wc_load_floats(src + (at + i) * src_size, from),
                        to, true);
}

WC_VECTOR void cast_pair(char *dst, const char *src, size_t count, bool stream, wcast_dtype to,
                         wcast_dtype from) {
    size_t dst_size = wc_float_size(to), at = 0;
    size_t step = WC_LINE / dst_size > WC_LANES ? WC_LINE / dst_size : WC_LANES;
    if (to == from)
        return;
    if (stream && count * dst_size >= MIN_STREAM_BYTES && (uintptr_t)dst % dst_size == 0) {
        at = bytes_to_line(dst) / dst_size;
        cast_cached(dst, src, 0, at, to, from);
        size_t half = (count - at) / 2 / step * step; /* two sequences, as in stream_bytes */
        for (size_t end = at + half; at < end; at += step) {
            stream_cast_line(dst, src, at, to, from);
            stream_cast_line(dst, src, at + half, to, from);
        }
        at += half;
    }
    cast_cached(dst, src, at, count, to, from);
}

WC_VECTOR void cast_from(char *dst, const char *src, size_t count, bool stream, wcast_dtype to,
                         wcast_dtype from) {
    switch (to) {
    case WCAST_FLOAT64:
        cast_pair(dst, src, count, stream, WCAST_FLOAT64, from);
        break;
    case WCAST_FLOAT32:
        cast_pair(dst, src, count, stream, WCAST_FLOAT32, from);
        break;
    case WCAST_FLOAT16:
        cast_pair(dst, src, count, stream, WCAST_FLOAT16, from);
        break;
    default:
        cast_pair(dst, src, count, stream, WCAST_BFLOAT16, from);
    }
}

WC_TARGET static void cast(char *dst, const char *src, size_t count, const wc_op *op, bool stream) {
    switch (op->src_dtype) {
    case WCAST_FLOAT64:
        cast_from(dst, src, count, stream, op->dst_dtype, WCAST_FLOAT64);
        break;
    case WCAST_FLOAT32:
        cast_from(dst, src, count, stream, op->dst_dtype, WCAST_FLOAT32);
        break;
    case WCAST_FLOAT16:
        cast_from(dst, src, count, stream, op->dst_dtype, WCAST_FLOAT16);
        break;
    default:
        cast_from(dst, src, count, stream, op->dst_dtype, WCAST_BFLOAT16);
    }
}

WC_VECTOR void move_dense(char *dst, const char *src, size_t count, const wc_op *op, bool stream) {
    if (op->src_dtype == op->dst_dtype)
        copy_bytes(dst, src, count * op->src_size, stream);
    else
        cast(dst, src, count, op, stream);
}

WC_TARGET static void move_row(char *dst, const char *src, size_t count, const wc_op *op,
                               bool stream) {
    move_dense(dst, src, count, op, stream);
}

/* Moves what the copy covers of any op. */
WC_TARGET static void move_part(const wc_copy *copy, const wc_op *op, bool stream) {
    uint64_t first = wc_op_elements_before(op, copy->begin);
    uint64_t end = wc_op_elements_before(op, copy->end);
    char *dst = wc_host_address(copy->bases[op->dst_base] + op->dst);
    const char *src = wc_host_address(copy->bases[op->src_base] + op->src);
    if (first >= end)
        return;
    if (op->walk == 0) {
        move_row(dst + first * op->dst_size, src + first * op->src_size, end - first, op, stream);
    } else {
        wc_strided strided = {op, &copy->walks[op->walk - 1], dst, src, move_row, stream};
        wc_strided_move(&strided, first, end);
    }
}

/* Only the first and last op can be cut, so the loop between them is as short as can be. */
WC_TARGET static void copy_ops(const wc_copy *copy, bool stream) {
    const wc_op *first = wc_find_op(copy->ops, copy->op_count, copy->begin);
    const wc_op *last = wc_find_op(copy->ops, copy->op_count, copy->end - 1);
    move_part(copy, first, stream);
    for (const wc_op *op = first + 1; op < last; op++) {
        if (__builtin_expect(op->walk != 0, 0))
            move_part(copy, op, stream);
        else
            move_dense(wc_host_address(copy->bases[op->dst_base] + op->dst),
                       wc_host_address(copy->bases[op->src_base] + op->src), op->count, op, stream);
    }
    if (last != first)
        move_part(copy, last, stream);
    if (stream)
        wc_stream_fence();
}

#endif
