/* Strided runs. The last two dimensions are moved in tiles, so that transposed and channels_last
 * tensors use every cache line that they fetch. A cast packs each tile, and uses the dense loop. */
#include "kernels/host/strided.h"

#include "kernels/host/vectors.h"

enum { TILE_SIDE = 32, TILE_ELEMENTS = TILE_SIDE * TILE_SIDE, MIN_ROW_ELEMENTS = 16 };

/* One side of a matrix, with its steps in bytes. */
typedef struct grid {
    char *at;
    int64_t row, column;
} grid;

static int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t magnitude(int64_t step) {
    return step < 0 ? -step : step;
}

static grid offset(grid side, int64_t rows, int64_t columns) {
    side.at += rows * side.row + columns * side.column;
    return side;
}

static grid transposed(grid side) {
    return (grid){side.at, side.column, side.row};
}

WC_INLINE void copy_elements(grid dst, grid src, int64_t rows, int64_t columns, size_t size) {
    for (int64_t row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            memcpy(dst.at + row * dst.row + column * dst.column,
                   src.at + row * src.row + column * src.column, size);
    }
}

static void copy_tile(grid dst, grid src, int64_t rows, int64_t columns, size_t size) {
    /* The inner loop follows the destination, unless that makes it very short. */
    bool down = magnitude(dst.row) < magnitude(dst.column) ? rows >= 4 : columns < 4;
    if (down) {
        int64_t former_rows = rows;
        dst = transposed(dst), src = transposed(src);
        rows = columns, columns = former_rows;
    }
    switch (size) {
    case 1:
        copy_elements(dst, src, rows, columns, 1);
        break;
    case 2:
        copy_elements(dst, src, rows, columns, 2);
        break;
    case 4:
        copy_elements(dst, src, rows, columns, 4);
        break;
    case 8:
        copy_elements(dst, src, rows, columns, 8);
        break;
    default:
        copy_elements(dst, src, rows, columns, 16);
    }
}

static void cast_tile(const wc_strided *job, grid dst, grid src, int64_t rows, int64_t columns) {
    _Alignas(WC_LINE) char before[TILE_ELEMENTS * sizeof(double)], after[sizeof before];
    const wc_run *run = job->run;
    copy_tile((grid){before, columns * run->src_size, run->src_size}, src, rows, columns,
              run->src_size);
    job->move_row(after, before, (size_t)(rows * columns), run, false);
    copy_tile(dst, (grid){after, columns * run->dst_size, run->dst_size}, rows, columns,
              run->dst_size);
}

static void move_matrix(const wc_strided *job, grid dst, grid src, int64_t rows, int64_t columns) {
    const wc_run *run = job->run;
    if (dst.column == run->dst_size && src.column == run->src_size && columns >= MIN_ROW_ELEMENTS) {
        for (int64_t row = 0; row < rows; row++)
            job->move_row(dst.at + row * dst.row, src.at + row * src.row, (size_t)columns, run,
                          job->stream);
        return;
    }
    int64_t tile_columns = lesser(columns, TILE_ELEMENTS / lesser(rows, TILE_SIDE));
    int64_t tile_rows = TILE_ELEMENTS / tile_columns;
    for (int64_t row = 0; row < rows; row += tile_rows) {
        for (int64_t column = 0; column < columns; column += tile_columns) {
            grid to = offset(dst, row, column), from = offset(src, row, column);
            int64_t height = lesser(tile_rows, rows - row);
            int64_t width = lesser(tile_columns, columns - column);
            if (run->src_dtype == run->dst_dtype)
                copy_tile(to, from, height, width, run->src_size);
            else
                cast_tile(job, to, from, height, width);
        }
    }
}

/* The last two dimensions of one side, from the element with that index. */
static grid grid_at(const char *origin, const int64_t *strides, const int64_t *index, int64_t rank,
                    int64_t size) {
    int64_t elements = 0;
    for (int64_t d = 0; d < rank; d++)
        elements += index[d] * strides[d];
    return (grid){(char *)origin + elements * size, rank > 1 ? strides[rank - 2] * size : 0,
                  strides[rank - 1] * size};
}

/* Adds `count` to the index in dimension `d`, and carries. */
static void advance(int64_t *index, const int64_t *shape, int64_t d, int64_t count) {
    index[d] += count;
    for (; d > 0 && index[d] == shape[d]; d--) {
        index[d] = 0;
        index[d - 1]++;
    }
}

void wc_strided_move(const wc_strided *strided, uint64_t first, uint64_t end) {
    const wc_walk *walk = strided->walk;
    int64_t index[WCAST_MAX_RANK] = {0}, last = walk->rank - 1, width = walk->shape[last];
    for (int64_t d = last, rest = (int64_t)first; rest != 0; d--) {
        index[d] = rest % walk->shape[d];
        rest /= walk->shape[d];
    }
    for (int64_t left = (int64_t)(end - first); left > 0;) {
        grid dst =
            grid_at(strided->dst, walk->dst_strides, index, walk->rank, strided->run->dst_size);
        grid src =
            grid_at(strided->src, walk->src_strides, index, walk->rank, strided->run->src_size);
        int64_t rows = 1, columns = lesser(width - index[last], left);
        if (columns == width && last > 0) {
            rows = lesser(walk->shape[last - 1] - index[last - 1], left / width);
            advance(index, walk->shape, last - 1, rows);
        } else {
            advance(index, walk->shape, last, columns);
        }
        move_matrix(strided, dst, src, rows, columns);
        left -= rows * columns;
    }
}
