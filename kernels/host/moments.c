/* The loops behind running statistics. Each works along a row, a chunk of columns at a time, which
 * the compiler vectorises. Several narrow rows are taken as one wide row, so that they gain too. */
#include "kernels/host/moments.h"

#include "kernels/host/float_mode.h"
#include "kernels/host/vectors.h"

#include <math.h>

enum {
    CHUNK = 256,     /* columns that are widened to float64 at once */
    BLOCK_ROWS = 64, /* measuring from the first of this many rows loses at most 6 bits */
    WIDE_ROW = 64    /* columns that narrow rows are joined up to */
};

/* For the work between wc_float_mode_enter and wc_float_mode_leave, which must stay there. */
#define OUT_OF_LINE static __attribute__((noinline))

static uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

#define WIDEN(type, expression)                                                                    \
    for (uint64_t i = 0; i < count; i++) {                                                         \
        type x;                                                                                    \
        memcpy(&x, from + i * sizeof x, sizeof x);                                                 \
        to[i] = (double)(expression);                                                              \
    }                                                                                              \
    return

static void widen(double *restrict to, const char *restrict from, wcast_dtype dtype,
                  uint64_t count) {
    /* clang-format off */
    switch (dtype) {
    case WCAST_FLOAT64:  WIDEN(double, x);
    case WCAST_FLOAT32:  WIDEN(float, x);
    case WCAST_FLOAT16:  WIDEN(uint16_t, wc_widen_float16(x));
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

static void narrow(char *restrict to, const double *restrict from, wcast_dtype dtype,
                   uint64_t count) {
    if (dtype == WCAST_FLOAT64)
        memcpy(to, from, count * sizeof *from);
    else if (dtype == WCAST_FLOAT32)
        for (uint64_t i = 0; i < count; i++)
            wc_store_float(to + i * sizeof(float), (float)from[i], WCAST_FLOAT32);
    else
        for (uint64_t i = 0; i < count; i++)
            wc_store_float(to + i * sizeof(uint16_t), (float)from[i], dtype);
}

/* What a + b lost when it was rounded to `sum`. This is exact (Knuth's two-sum). */
static double rounding_error(double a, double b, double sum) {
    double b_part = sum - a;
    return (a - (sum - b_part)) + (b - b_part);
}

static wcast_moments from_column(const wcast_moments *moments, uint64_t column) {
    return (wcast_moments){moments->count, moments->mean + column, moments->var + column,
                           moments->mean_residual + column};
}

void wc_moments_reset(wcast_moments *moments, uint64_t columns) {
    moments->count = 0;
    for (uint64_t i = 0; i < columns; i++) {
        moments->mean[i] = moments->mean_residual[i] = 0;
        moments->var[i] = 1;
    }
}

static void copy(wcast_moments *to, const wcast_moments *from, uint64_t columns) {
    to->count = from->count;
    memmove(to->mean, from->mean, columns * sizeof(double));
    memmove(to->var, from->var, columns * sizeof(double));
    memmove(to->mean_residual, from->mean_residual, columns * sizeof(double));
}

/* The result is a step from the side with more rows, so an outlier on the other side costs no
 * digits. */
OUT_OF_LINE void merge(wcast_moments *to, const wcast_moments *a, const wcast_moments *b,
                       uint64_t columns) {
    const wcast_moments more = a->count >= b->count ? *a : *b;
    const wcast_moments fewer = a->count >= b->count ? *b : *a;
    if (fewer.count == 0) {
        copy(to, &more, columns);
        return;
    }
    to->count = more.count + fewer.count;
    double share = (double)fewer.count / (double)to->count, rest = 1 - share;
    for (uint64_t first = 0; first < columns; first += CHUNK) {
        double mean[CHUNK], var[CHUNK], residual[CHUNK]; /* since `to` may be a source */
        uint64_t count = least(CHUNK, columns - first);
        for (uint64_t i = 0, at = first; i < count; i++, at++) {
            double gap = (fewer.mean[at] - more.mean[at]) +
                         (fewer.mean_residual[at] - more.mean_residual[at]);
            double step = more.mean_residual[at] + gap * share;
            mean[i] = more.mean[at] + step;
            residual[i] = rounding_error(more.mean[at], step, mean[i]);
            var[i] = more.var[at] + share * (fewer.var[at] - more.var[at] + rest * gap * gap);
        }
        wcast_moments part = from_column(to, first);
        copy(&part, &(wcast_moments){to->count, mean, var, residual}, count);
    }
}

void wc_moments_merge(wcast_moments *to, const wcast_moments *a, const wcast_moments *b,
                      uint64_t columns) {
    uint64_t mode = wc_float_mode_enter();
    merge(to, a, b, columns);
    wc_float_mode_leave(mode);
}

/* Merges up to CHUNK columns of up to BLOCK_ROWS rows into `moments`. */
static void add_block(wcast_moments moments, const wc_matrix *block, uint64_t stride_bytes) {
    double origin[CHUNK], row[CHUNK], sums[CHUNK], squares[CHUNK];
    uint64_t columns = block->columns;
    widen(origin, block->data, block->dtype, columns);
    memset(sums, 0, columns * sizeof *sums);
    memset(squares, 0, columns * sizeof *squares);
    for (uint64_t r = 1; r < block->rows; r++) {
        widen(row, block->data + r * stride_bytes, block->dtype, columns);
        for (uint64_t i = 0; i < columns; i++) {
            double gap = row[i] - origin[i];
            sums[i] += gap;
            squares[i] += gap * gap;
        }
    }
    double mean[CHUNK], var[CHUNK], residual[CHUNK], rows = (double)block->rows;
    for (uint64_t i = 0; i < columns; i++) {
        double shift = sums[i] / rows, spread = squares[i] / rows - shift * shift;
        mean[i] = origin[i] + shift;
        residual[i] = rounding_error(origin[i], shift, mean[i]);
        var[i] = spread < 0 ? 0 : spread; /* squares that underflow can make it negative */
    }
    merge(&moments, &moments, &(wcast_moments){(int64_t)block->rows, mean, var, residual}, columns);
}

static void add_rows(wcast_moments *moments, const wc_matrix *matrix) {
    uint64_t size_bytes = wcast_dtype_size(matrix->dtype);
    uint64_t stride_bytes = matrix->columns * size_bytes;
    for (uint64_t row = 0; row < matrix->rows; row += BLOCK_ROWS) {
        uint64_t rows = least(BLOCK_ROWS, matrix->rows - row);
        for (uint64_t column = 0; column < matrix->columns; column += CHUNK) {
            wc_matrix block = {matrix->data + row * stride_bytes + column * size_bytes,
                               matrix->dtype, rows, least(CHUNK, matrix->columns - column)};
            add_block(from_column(moments, column), &block, stride_bytes);
        }
        moments->count += (int64_t)rows;
    }
}

/* Adds the rows in groups of `joined`, and leaves in `matrix` those that make no whole group. */
static void add_joined_rows(wcast_moments *moments, wc_matrix *matrix, uint64_t joined) {
    double mean[WIDE_ROW], var[WIDE_ROW], residual[WIDE_ROW];
    wcast_moments all = {0, mean, var, residual};
    wc_matrix wide = {matrix->data, matrix->dtype, matrix->rows / joined, matrix->columns * joined};
    add_rows(&all, &wide);
    for (uint64_t column = 0; column < wide.columns; column += matrix->columns) {
        wcast_moments part = from_column(&all, column);
        merge(moments, moments, &part, matrix->columns);
    }
    matrix->data += wide.rows * wide.columns * wcast_dtype_size(matrix->dtype);
    matrix->rows %= joined;
}

OUT_OF_LINE void measure(wcast_moments *moments, wc_matrix matrix) {
    uint64_t joined = WIDE_ROW / matrix.columns;
    moments->count = 0;
    if (joined > 1 &&
        matrix.rows >= 4 * joined) /* with fewer, the merges cost more than it saves */
        add_joined_rows(moments, &matrix, joined);
    add_rows(moments, &matrix);
}

void wc_moments_measure(wcast_moments *moments, const wc_matrix *matrix) {
    uint64_t mode = wc_float_mode_enter();
    measure(moments, *matrix);
    wc_float_mode_leave(mode);
}

uint64_t wc_moments_find_invalid(const wcast_moments *moments, uint64_t columns) {
    uint64_t i = 0;
    while (i < columns && isfinite(moments->mean[i]) && isfinite(moments->mean_residual[i]) &&
           isfinite(moments->var[i]) && moments->var[i] >= 0)
        i++;
    return i;
}

/* `mean` and `std` repeat after `period` elements. A NaN fails both comparisons, and so stays. */
static void normalize_elements(const wc_matrix *to, const wc_matrix *from, const double *mean,
                               const double *std, uint64_t period, double clip) {
    uint64_t from_bytes = wcast_dtype_size(from->dtype), to_bytes = wcast_dtype_size(to->dtype);
    uint64_t total = from->rows * from->columns;
    for (uint64_t at = 0, column = 0; at < total;) {
        double values[CHUNK];
        uint64_t count = least(least(CHUNK, period - column), total - at);
        widen(values, from->data + at * from_bytes, from->dtype, count);
        for (uint64_t i = 0; i < count; i++) {
            double value = (values[i] - mean[column + i]) / std[column + i];
            value = value > clip ? clip : value;
            values[i] = value < -clip ? -clip : value;
        }
        narrow(to->data + at * to_bytes, values, to->dtype, count);
        at += count;
        column = column + count < period ? column + count : 0;
    }
}

OUT_OF_LINE void normalize(const wc_matrix *to, const wc_matrix *from, const double *mean,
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

void wc_moments_normalize(const wc_matrix *to, const wc_matrix *from, const double *mean,
                          double *var, double epsilon, double clip) {
    uint64_t mode = wc_float_mode_enter();
    normalize(to, from, mean, var, epsilon, clip);
    wc_float_mode_leave(mode);
}
