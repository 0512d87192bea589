/* Strided ops. The last two dimensions are moved in tiles, so that transposed and channels_last
 * tensors use every cache line that they fetch. A cast packs each tile, and uses the dense loop. */
#include "kernels/host/strided.h"

#include "kernels/host/transpose.h"

enum { TILE_SIDE = 64, TILE_BYTES = 16 << 10, MIN_ROW_ELEMENTS = 16 };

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

WC_INLINE void copy_elements(grid dst, grid src, int64_t rows, int64_t columns, int64_t size) {
    for (int64_t row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            memcpy(offset(dst, row, column).at, offset(src, row, column).at, size);
    }
}

/* For a source that is dense downwards. The last blocks may overlap those before. */
WC_INLINE void transpose_blocks(grid dst, grid src, int64_t rows, int64_t columns, int64_t size) {
    int64_t side = WC_BLOCK_BYTES / size;
    for (int64_t row = 0; row < rows; row += side) {
        for (int64_t column = 0; column < columns; column += side) {
            int64_t top = lesser(row, rows - side), left = lesser(column, columns - side);
            wc_transpose_block(dst.at + top * dst.row + left * size, dst.row,
                               src.at + top * size + left * src.column, src.column, size);
        }
    }
}

WC_INLINE void copy_tile_of(grid dst, grid src, int64_t rows, int64_t columns, int64_t size) {
    if (dst.column == size && src.row == size && lesser(rows, columns) * size >= WC_BLOCK_BYTES)
        transpose_blocks(dst, src, rows, columns, size);
    else
        copy_elements(dst, src, rows, columns, size);
}

static void copy_tile(grid dst, grid src, int64_t rows, int64_t columns, int64_t size) {
    /* The inner loop follows the destination, unless that makes it very short. */
    bool down = magnitude(dst.row) < magnitude(dst.column) ? rows >= 4 : columns < 4;
    if (down) {
        int64_t former_rows = rows;
        dst = transposed(dst), src = transposed(src);
        rows = columns, columns = former_rows;
    }
    if (dst.column == size && src.column == size) {
        for (int64_t row = 0; row < rows; row++)
            memcpy(offset(dst, row, 0).at, offset(src, row, 0).at, columns * size);
    } else if (size == 4) {
        copy_tile_of(dst, src, rows, columns, 4);
    } else if (size == 2) {
        copy_tile_of(dst, src, rows, columns, 2);
    } else if (size == 8) {
        copy_tile_of(dst, src, rows, columns, 8);
    } else if (size == 1) {
        copy_tile_of(dst, src, rows, columns, 1);
    } else {
        copy_elements(dst, src, rows, columns, 16);
    }
}

static bool is_packed(grid side, int64_t rows, int64_t columns, int64_t size) {
    return side.column == size && (rows == 1 || side.row == columns * size);
}

static void cast_tile(const wc_strided *job, grid dst, grid src, int64_t rows, int64_t columns) {
    _Alignas(WC_LINE) char before[TILE_BYTES], after[TILE_BYTES];
    const wc_op *op = job->op;
    grid from = src, to = dst;
    if (!is_packed(src, rows, columns, op->src_size)) {
        from = (grid){before, columns * op->src_size, op->src_size};
        copy_tile(from, src, rows, columns, op->src_size);
    }
    if (!is_packed(dst, rows, columns, op->dst_size))
        to = (grid){after, columns * op->dst_size, op->dst_size};
    job->move_row(to.at, from.at, (size_t)(rows * columns), op, false);
    if (to.at == after)
        copy_tile(dst, to, rows, columns, op->dst_size);
}

static void move_matrix(const wc_strided *job, grid dst, grid src, int64_t rows, int64_t columns) {
    const wc_op *op = job->op;
    if (dst.column == op->dst_size && src.column == op->src_size && columns >= MIN_ROW_ELEMENTS) {
        for (int64_t row = 0; row < rows; row++)
            job->move_row(dst.at + row * dst.row, src.at + row * src.row, (size_t)columns, op,
                          job->stream);
        return;
    }
    int64_t tile_elements = lesser(TILE_BYTES / op->src_size, TILE_BYTES / op->dst_size);
    int64_t tile_columns = lesser(columns, tile_elements / lesser(rows, TILE_SIDE));
    int64_t tile_rows = tile_elements / tile_columns;
    for (int64_t row = 0; row < rows; row += tile_rows) {
        for (int64_t column = 0; column < columns; column += tile_columns) {
            grid to = offset(dst, row, column), from = offset(src, row, column);
            int64_t height = lesser(tile_rows, rows - row);
            int64_t width = lesser(tile_columns, columns - column);
            if (op->src_dtype == op->dst_dtype)
                copy_tile(to, from, height, width, op->src_size);
            else
                cast_tile(job, to, from, height, width);
        }
    }
}

/* The last two dimensions of one side, from the element with that index. */
static grid grid_at(const char *origin, const int64_t *strides, const int64_t *index,
                    int64_t dimensions, int64_t size) {
    int64_t elements = 0;
    for (int64_t d = 0; d < dimensions; d++)
        elements += index[d] * strides[d];
    return (grid){(char *)origin + elements * size,
                  dimensions > 1 ? strides[dimensions - 2] * size : 0,
                  strides[dimensions - 1] * size};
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
    int64_t index[WCAST_MAX_RANK] = {0}, last = walk->dimensions - 1, width = walk->shape[last];
    for (int64_t d = last, rest = (int64_t)first; rest != 0; d--) {
        index[d] = rest % walk->shape[d];
        rest /= walk->shape[d];
    }
    for (int64_t left = (int64_t)(end - first); left > 0;) {
        grid dst = grid_at(strided->dst, walk->dst_strides, index, walk->dimensions,
                           strided->op->dst_size);
        grid src = grid_at(strided->src, walk->src_strides, index, walk->dimensions,
                           strided->op->src_size);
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
