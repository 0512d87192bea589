/* The loops behind running statistics. Each works along a row, a chunk of columns at a time, which
 * the compiler vectorises. Several narrow rows are taken as one wide row, so that they gain too. */
#ifndef WC_KERNELS_HOST_MOMENTS_LOOPS_H
#define WC_KERNELS_HOST_MOMENTS_LOOPS_H

#include "kernels/host/arithmetic.h"
#include "kernels/host/moments.h"

#include <math.h>

enum {
    CHUNK_COLUMNS = 256, /* columns that are widened to float64 at once */
    BLOCK_ROWS = 64,     /* measuring from the first of this many rows loses at most 6 bits */
    WIDE_ROW = 64        /* columns that narrow rows are joined up to */
};

WC_INLINE uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

WC_VECTOR void cast_chunk(void *dst, wcast_dtype to, const void *src, wcast_dtype from,
                          uint64_t count) {
    char *out = dst;
    const char *in = src;
    size_t dst_size = wc_float_size(to), src_size = wc_float_size(from);
    uint64_t i = 0;
    for (; i + WC_LANES <= count; i += WC_LANES)
        wc_store_floats(out + i * dst_size, wc_load_floats(in + i * src_size, from), to, false);
    for (; i < count; i++)
        wc_store_float(out + i * dst_size, wc_load_float(in + i * src_size, from), to);
}

#define WIDEN(type, expression)                                                                    \
    for (uint64_t i = 0; i < count; i++) {                                                         \
        type x;                                                                                    \
        memcpy(&x, from + i * sizeof x, sizeof x);                                                 \
        to[i] = (double)(expression);                                                              \
    }                                                                                              \
    return

WC_TARGET static void widen_to_doubles(double *restrict to, const char *restrict from,
                                       wcast_dtype dtype, uint64_t count) {
    /* clang-format off */
    switch (dtype) {
    case WCAST_FLOAT64:  WIDEN(double, x);
    case WCAST_FLOAT32:  WIDEN(float, x);
    case WCAST_FLOAT16:  cast_chunk(to, WCAST_FLOAT64, from, WCAST_FLOAT16, count); return;
    case WCAST_BFLOAT16: WIDEN(uint16_t, wc_bits_float((uint32_t)x << 16));
    case WCAST_INT8:     WIDEN(int8_t, x);
    case WCAST_INT16:    WIDEN(int16_t, x);
    case WCAST_INT32:    WIDEN(int32_t, x);
    case WCAST_INT64:    WIDEN(int64_t, x);
    case WCAST_UINT8:    WIDEN(uint8_t, x);
    case WCAST_UINT16:   WIDEN(uint16_t, x);
    case WCAST_UINT32:   WIDEN(uint32_t, x);
    case WCAST_UINT64:   WIDEN(uint64_t, x);
    default:             WIDEN(uint8_t, x != 0);
    }
    /* clang-format on */
}

WC_TARGET static void narrow_doubles(char *restrict to, const double *restrict from,
                                     wcast_dtype dtype, uint64_t count) {
    if (dtype == WCAST_FLOAT64)
        memcpy(to, from, count * sizeof *from);
    else if (dtype == WCAST_FLOAT32)
        cast_chunk(to, WCAST_FLOAT32, from, WCAST_FLOAT64, count);
    else if (dtype == WCAST_FLOAT16)
        cast_chunk(to, WCAST_FLOAT16, from, WCAST_FLOAT64, count);
    else
        cast_chunk(to, WCAST_BFLOAT16, from, WCAST_FLOAT64, count);
}

/* What a + b lost when it was rounded to `sum`. This is exact (Knuth's two-sum). */
WC_INLINE double rounding_error(double a, double b, double sum) {
    double b_part = sum - a;
    return (a - (sum - b_part)) + (b - b_part);
}

WC_INLINE wcast_moments from_column(const wcast_moments *moments, uint64_t column) {
    return (wcast_moments){moments->count, moments->mean + column, moments->var + column,
                           moments->mean_residual + column};
}

WC_TARGET static void copy_moments(wcast_moments *to, const wcast_moments *from, uint64_t columns) {
    to->count = from->count;
    memmove(to->mean, from->mean, columns * sizeof(double));
    memmove(to->var, from->var, columns * sizeof(double));
    memmove(to->mean_residual, from->mean_residual, columns * sizeof(double));
}

/* The result is a step from the side with more rows, so an outlier on the other side costs no
 * digits. */
WC_TARGET static void merge_moments(wcast_moments *to, const wcast_moments *a,
                                    const wcast_moments *b, uint64_t columns) {
    const wcast_moments more = a->count >= b->count ? *a : *b;
    const wcast_moments fewer = a->count >= b->count ? *b : *a;
    if (fewer.count == 0) {
        copy_moments(to, &more, columns);
        return;
    }
    to->count = more.count + fewer.count;
    double share = (double)fewer.count / (double)to->count, rest = 1 - share;
    for (uint64_t first = 0; first < columns; first += CHUNK_COLUMNS) {
        double mean[CHUNK_COLUMNS], var[CHUNK_COLUMNS],
            residual[CHUNK_COLUMNS]; /* since `to` may be a source */
        uint64_t count = least(CHUNK_COLUMNS, columns - first);
        for (uint64_t i = 0, at = first; i < count; i++, at++) {
            double gap = (fewer.mean[at] - more.mean[at]) +
                         (fewer.mean_residual[at] - more.mean_residual[at]);
            double step = more.mean_residual[at] + gap * share;
            mean[i] = more.mean[at] + step;
            residual[i] = rounding_error(more.mean[at], step, mean[i]);
            var[i] = more.var[at] + share * (fewer.var[at] - more.var[at] + rest * gap * gap);
        }
        wcast_moments part = from_column(to, first);
        copy_moments(&part, &(wcast_moments){to->count, mean, var, residual}, count);
    }
}

/* Merges up to CHUNK_COLUMNS columns of up to BLOCK_ROWS rows into `moments`. */
WC_TARGET static void add_block(wcast_moments moments, const wc_matrix *block,
                                uint64_t stride_bytes) {
    double origin[CHUNK_COLUMNS], row[CHUNK_COLUMNS], sums[CHUNK_COLUMNS], squares[CHUNK_COLUMNS];
    uint64_t columns = block->columns;
    widen_to_doubles(origin, block->data, block->dtype, columns);
    memset(sums, 0, columns * sizeof *sums);
    memset(squares, 0, columns * sizeof *squares);
    for (uint64_t r = 1; r < block->rows; r++) {
        widen_to_doubles(row, block->data + r * stride_bytes, block->dtype, columns);
        for (uint64_t i = 0; i < columns; i++) {
            double gap = row[i] - origin[i];
            sums[i] += gap;
            squares[i] += gap * gap;
        }
    }
    double mean[CHUNK_COLUMNS], var[CHUNK_COLUMNS], residual[CHUNK_COLUMNS],
        rows = (double)block->rows;
    for (uint64_t i = 0; i < columns; i++) {
        double shift = sums[i] / rows, spread = squares[i] / rows - shift * shift;
        mean[i] = origin[i] + shift;
        residual[i] = rounding_error(origin[i], shift, mean[i]);
        var[i] = spread < 0 ? 0 : spread; /* squares that underflow can make it negative */
    }
    merge_moments(&moments, &moments, &(wcast_moments){(int64_t)block->rows, mean, var, residual},
                  columns);
}

WC_TARGET static void add_rows(wcast_moments *moments, const wc_matrix *matrix) {
    uint64_t size_bytes = wcast_dtype_size(matrix->dtype);
    uint64_t stride_bytes = matrix->columns * size_bytes;
    for (uint64_t row = 0; row < matrix->rows; row += BLOCK_ROWS) {
        uint64_t rows = least(BLOCK_ROWS, matrix->rows - row);
        for (uint64_t column = 0; column < matrix->columns; column += CHUNK_COLUMNS) {
            wc_matrix block = {matrix->data + row * stride_bytes + column * size_bytes,
                               matrix->dtype, rows, least(CHUNK_COLUMNS, matrix->columns - column)};
            add_block(from_column(moments, column), &block, stride_bytes);
        }
        moments->count += (int64_t)rows;
    }
}

/* Adds the rows in groups of `joined`, and leaves in `matrix` those that make no whole group. */
WC_TARGET static void add_joined_rows(wcast_moments *moments, wc_matrix *matrix, uint64_t joined) {
    double mean[WIDE_ROW], var[WIDE_ROW], residual[WIDE_ROW];
    wcast_moments all = {0, mean, var, residual};
    wc_matrix wide = {matrix->data, matrix->dtype, matrix->rows / joined, matrix->columns * joined};
    add_rows(&all, &wide);
    for (uint64_t column = 0; column < wide.columns; column += matrix->columns) {
        wcast_moments part = from_column(&all, column);
        merge_moments(moments, moments, &part, matrix->columns);
    }
    matrix->data += wide.rows * wide.columns * wcast_dtype_size(matrix->dtype);
    matrix->rows %= joined;
}

WC_TARGET static void measure_moments(wcast_moments *moments, wc_matrix matrix) {
    uint64_t joined = WIDE_ROW / matrix.columns;
    moments->count = 0;
    if (joined > 1 &&
        matrix.rows >= 4 * joined) /* with fewer, the merges cost more than it saves */
        add_joined_rows(moments, &matrix, joined);
    add_rows(moments, &matrix);
}

/* `mean` and `std` repeat after `period` elements. A NaN fails both comparisons, and so stays. */
WC_TARGET static void normalize_elements(const wc_matrix *to, const wc_matrix *from,
                                         const double *mean, const double *std, uint64_t period,
                                         double clip) {
    uint64_t from_bytes = wcast_dtype_size(from->dtype), to_bytes = wcast_dtype_size(to->dtype);
    uint64_t total = from->rows * from->columns;
    for (uint64_t at = 0, column = 0; at < total;) {
        double values[CHUNK_COLUMNS];
        uint64_t count = least(least(CHUNK_COLUMNS, period - column), total - at);
        widen_to_doubles(values, from->data + at * from_bytes, from->dtype, count);
        for (uint64_t i = 0; i < count; i++) {
            double value = (values[i] - mean[column + i]) / std[column + i];
            value = value > clip ? clip : value;
            values[i] = value < -clip ? -clip : value;
        }
        narrow_doubles(to->data + at * to_bytes, values, to->dtype, count);
        at += count;
        column = column + count < period ? column + count : 0;
    }
}

WC_TARGET static void normalize_rows(const wc_matrix *to, const wc_matrix *from, const double *mean,
                                     double *var, double epsilon, double clip) {
    double *std = var;
    uint64_t columns = from->columns, joined = least(WIDE_ROW / columns, from->rows);
    for (uint64_t i = 0; i < columns; i++)
        std[i] = sqrt(var[i] + epsilon);
    if (joined <= 1) {
        normalize_elements(to, from, mean, std, columns, clip);
        return;
    }
    double wide_mean[WIDE_ROW], wide_std[WIDE_ROW];
    for (uint64_t i = 0; i < joined; i++) {
        memcpy(wide_mean + i * columns, mean, columns * sizeof(double));
        memcpy(wide_std + i * columns, std, columns * sizeof(double));
    }
    normalize_elements(to, from, wide_mean, wide_std, joined * columns, clip);
}

#endif
