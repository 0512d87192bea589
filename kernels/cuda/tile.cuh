/* Strided ops in tiles, so that both sides of a transposed or channels_last tensor move in whole
 * vectors.
 *
 * The last two dimensions of a walk form matrices, which are cut into tiles. A warp reads a tile
 * into its own part of shared memory, in the order that suits the source, and takes it out in the
 * order that suits the destination. */
#ifndef WC_KERNELS_CUDA_TILE_CUH
#define WC_KERNELS_CUDA_TILE_CUH

#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"

namespace wc {

constexpr unsigned TILE_BYTES = 4 << 10;  /* of the wider side */
constexpr unsigned TILE_SIDE = 32;        /* the columns of a tile in a wide matrix */
constexpr unsigned TILE_GRAIN = 16;       /* elements that make whole vectors in any dtype */
constexpr unsigned MIN_MATRIX = 8 * WARP; /* elements; a smaller one would leave most lanes idle */

/* Lines of a multiple of this many bytes would all begin in the same few banks of shared memory, so
 * each is followed there by a gap: a word, or an element if that is larger. */
constexpr unsigned GAPPED_LINE = 64;
constexpr unsigned STAGE_BYTES = TILE_BYTES + TILE_BYTES / GAPPED_LINE * sizeof(uint64_t);

/* A tile as one side's memory holds it: in lines, which are its rows or its columns, whichever lie
 * closer together. Its elements are numbered line by line. Offsets and strides are in elements. */
struct tile_side {
    int64_t offset, line_stride, stride;
    unsigned length, reciprocal; /* of a line */
    bool by_columns;
};

struct tile {
    tile_side src, dst;
    unsigned count;
    unsigned pitch; /* from one of the source's lines to the next, in shared memory */
};

struct tile_index {
    unsigned line, at;
};

WC_DEVICE tile_side side_of(int64_t offset, int64_t row_stride, int64_t column_stride,
                            unsigned rows, unsigned columns) {
    bool by_columns = llabs(row_stride) < llabs(column_stride);
    unsigned length = by_columns ? rows : columns;
    return {offset,
            by_columns ? column_stride : row_stride,
            by_columns ? row_stride : column_stride,
            length,
            INT32_MAX / length + 1,
            by_columns};
}

/* The reciprocal is 2^31 / length, rounded up, which is exact for numbers as small as a tile's. */
WC_DEVICE tile_index index_of(const tile_side &side, unsigned number) {
    unsigned line = __umulhi(2 * number, side.reciprocal);
    return {line, number - line * side.length};
}

WC_DEVICE int64_t offset_of(const tile_side &side, tile_index index) {
    return side.offset + index.line * side.line_stride + index.at * side.stride;
}

/* Whether the tile falls into packets of `packet` elements, a power of two, each of them dense and
 * aligned on this side. Where lines lie end to end a packet may span several. */
WC_DEVICE bool has_packets(const tile_side &side, unsigned count, uint64_t base, unsigned size,
                           unsigned packet) {
    bool is_dense = side.line_stride == side.length;
    return side.stride == 1 && (base + side.offset * size) % VECTOR == 0 &&
           ((is_dense ? count : side.length) & (packet - 1)) == 0 &&
           (is_dense || side.line_stride * size % VECTOR == 0);
}

/* This warp's part of shared memory. */
WC_DEVICE char *stage() {
    __shared__ uint64_t stages[BLOCK_WARPS][STAGE_BYTES / sizeof(uint64_t)];
    return reinterpret_cast<char *>(stages[threadIdx.x / WARP]);
}

WC_DEVICE uint64_t load_staged(unsigned position, unsigned size) {
    const char *at = stage() + position * size;
    return size == 4   ? *reinterpret_cast<const uint32_t *>(at)
           : size == 2 ? *reinterpret_cast<const uint16_t *>(at)
           : size == 8 ? *reinterpret_cast<const uint64_t *>(at)
                       : *reinterpret_cast<const uint8_t *>(at);
}

/* As bytes, since it may be read back in another width. */
template <class T> WC_DEVICE void store_staged(unsigned at_bytes, T value) {
    memcpy(__builtin_assume_aligned(stage() + at_bytes, sizeof value), &value, sizeof value);
}

WC_DEVICE void stage_vectors(const tile &part, uint64_t src, unsigned size) {
    constexpr unsigned DEPTH = BYTES_IN_FLIGHT / VECTOR;
    const unsigned packet = VECTOR >> log2_of(size), step = WARP * packet;
#pragma unroll 1
    for (unsigned number = lane() * packet; number < part.count; number += DEPTH * step) {
        wc::packet<VECTOR> loaded[DEPTH] = {};
        unsigned places[DEPTH];
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            tile_index index = index_of(part.src, number + i * step);
            places[i] = (index.line * part.pitch + index.at) * size;
            if (number + i * step < part.count)
                loaded[i] = load_packet<VECTOR>(src + offset_of(part.src, index) * size);
        }
#pragma unroll
        for (unsigned i = 0; i < DEPTH; i++) {
            if (number + i * step >= part.count)
                break;
#pragma unroll
            for (unsigned word = 0; word < VECTOR / 4; word++)
                store_staged(places[i] + 4 * word, loaded[i].words[word]);
        }
    }
}

template <class T> WC_DEVICE void stage_elements(const tile &part, uint64_t src) {
#pragma unroll 4
    for (unsigned number = lane(); number < part.count; number += WARP) {
        tile_index index = index_of(part.src, number);
        store_staged((index.line * part.pitch + index.at) * sizeof(T),
                     load<T>(src + offset_of(part.src, index) * sizeof(T)));
    }
}

WC_DEVICE void stage_tile(const tile &part, uint64_t src, unsigned size) {
    if (has_packets(part.src, part.count, src, size, VECTOR >> log2_of(size)))
        stage_vectors(part, src, size);
    else if (size == 4)
        stage_elements<uint32_t>(part, src);
    else if (size == 2)
        stage_elements<uint16_t>(part, src);
    else if (size == 8)
        stage_elements<uint64_t>(part, src);
    else
        stage_elements<uint8_t>(part, src);
}

/* Where the element at that index of the destination lies in shared memory. */
WC_DEVICE unsigned staged_position(const tile &part, tile_index index) {
    return part.src.by_columns == part.dst.by_columns ? index.line * part.pitch + index.at
                                                      : index.at * part.pitch + index.line;
}

/* Calls take(offset on the destination, packet) for each COUNT elements of a staged tile, of SIZE
 * bytes each. The destination must have such packets. */
template <unsigned SIZE, unsigned COUNT, class Take>
WC_DEVICE void take_packets(const tile &part, Take take) {
#pragma unroll 1
    for (unsigned number = lane() * COUNT; number < part.count; number += WARP * COUNT) {
        tile_index index = index_of(part.dst, number);
        int64_t offset = offset_of(part.dst, index);
        packet<SIZE * COUNT> gathered;
#pragma unroll
        for (unsigned i = 0; i < COUNT; i++) {
            gathered.template set<SIZE>(i, load_staged(staged_position(part, index), SIZE));
            if (++index.at == part.dst.length)
                index = {index.line + 1, 0};
        }
        take(offset, gathered);
    }
}

/* Calls take(offset on the destination, bits) for each element of a staged tile. */
template <class Take> WC_DEVICE void take_elements(const tile &part, unsigned size, Take take) {
#pragma unroll 1
    for (unsigned number = lane(); number < part.count; number += WARP) {
        tile_index index = index_of(part.dst, number);
        take(offset_of(part.dst, index), load_staged(staged_position(part, index), size));
    }
}

/* Tiles cut across the order in which elements are numbered, so the pass must hold the whole op.
 * Complex numbers are left out, since they are aligned to half their size. */
WC_DEVICE bool has_tiles(const wc_copy &copy, const wc_op &op, const wc_walk *walk) {
    int dimensions = dimensions_of(walk);
    return dimensions >= 2 && !is_complex(op) && op.start >= copy.begin &&
           op.start + (op.count << work_shift(op)) <= copy.end &&
           __ldg(&walk->shape[dimensions - 2]) * __ldg(&walk->shape[dimensions - 1]) >= MIN_MATRIX;
}

/* How each matrix of an op is cut. */
struct tiling {
    unsigned rows, columns; /* of a whole tile */
    uint64_t down, across;  /* tiles in a matrix */
};

/* A tile spans a matrix that is narrow or low, since then its lines may lie end to end. */
WC_DEVICE tiling choose_tiling(uint64_t rows, uint64_t columns, unsigned capacity) {
    tiling cut;
    if (columns * TILE_GRAIN <= capacity)
        cut.columns = unsigned(columns);
    else if (rows * TILE_SIDE <= capacity)
        cut.columns = capacity / unsigned(rows) & ~(TILE_GRAIN - 1);
    else
        cut.columns = TILE_SIDE;
    cut.rows = rows * cut.columns <= capacity ? unsigned(rows)
                                              : capacity / cut.columns & ~(TILE_GRAIN - 1);
    cut.down = (rows + cut.rows - 1) / cut.rows;
    cut.across = (columns + cut.columns - 1) / cut.columns;
    return cut;
}

WC_DEVICE tile tile_at(const wc_walk *walk, const tiling &cut, uint64_t number, unsigned src_size) {
    int d = dimensions_of(walk) - 2;
    uint64_t band = number / cut.across, matrix = band / cut.down;
    int64_t row = (band - matrix * cut.down) * cut.rows;
    int64_t column = (number - band * cut.across) * cut.columns;
    unsigned rows = unsigned(min(__ldg(&walk->shape[d]) - row, int64_t(cut.rows)));
    unsigned columns = unsigned(min(__ldg(&walk->shape[d + 1]) - column, int64_t(cut.columns)));
    auto side = [&](int64_t origin, const int64_t *strides) {
        int64_t down = __ldg(&strides[d]), across = __ldg(&strides[d + 1]);
        return side_of(origin + row * down + column * across, down, across, rows, columns);
    };
    offsets origin = locate(walk, d, matrix);
    tile part = {side(origin.src, walk->src_strides), side(origin.dst, walk->dst_strides),
                 rows * columns};
    bool has_gaps = part.src.length * src_size % GAPPED_LINE == 0;
    part.pitch = part.src.length + (has_gaps ? max(4 >> log2_of(src_size), 1) : 0);
    return part;
}

/* Stages each tile that falls to the warp with these elements of the op, and calls take(tile). To
 * share the tiles among warps, each counts as an equal range of the op's elements, and belongs to
 * the warp that has the first element of that range. */
template <class Take>
WC_DEVICE void for_each_tile(const wc_op &op, const wc_walk *walk, uint64_t src, uint64_t first,
                             unsigned count, Take take) {
    int d = dimensions_of(walk) - 2;
    tiling cut = choose_tiling(__ldg(&walk->shape[d]), __ldg(&walk->shape[d + 1]),
                               TILE_BYTES >> work_shift(op));
    uint64_t tiles = cut.down * cut.across;
#pragma unroll 1
    while (d-- > 0)
        tiles *= __ldg(&walk->shape[d]);
    uint64_t share = op.count / tiles, end = min(first + count, tiles * share);
#pragma unroll 1
    for (uint64_t number = (first + share - 1) / share; number * share < end; number++) {
        tile part = tile_at(walk, cut, number, op.src_size);
        stage_tile(part, src, op.src_size);
        __syncwarp();
        take(part);
        __syncwarp();
    }
}

} // namespace wc

#endif
