/* The copy kernels: flatten, unflatten and cast in one launch. There is one for each kind of op,
 * and each can do all that the simpler ones can. */
#include "kernels/cuda/copy.h"

#include "kernels/cuda/tile.cuh"

namespace wc {
namespace {

constexpr unsigned ELEMENTS_IN_FLIGHT = 4;
constexpr unsigned MIN_ROW_BYTES = WARP * VECTOR; /* that give every lane a vector to move */

/* An op with its bases added. A complex element is two parts, since that is how it is aligned. */
struct transfer {
    uint64_t src, dst;
    unsigned src_size, dst_size; /* of a part */
    unsigned parts;
    int src_dtype, dst_dtype;
};

WC_DEVICE transfer transfer_of(const wc_copy &copy, const wc_op &op) {
    unsigned halves = is_complex(op);
    return {base_of(copy, op.src_base) + op.src,
            base_of(copy, op.dst_base) + op.dst,
            unsigned(op.src_size) >> halves,
            unsigned(op.dst_size) >> halves,
            1 + halves,
            op.src_dtype,
            op.dst_dtype};
}

WC_DEVICE void store_part(const transfer &move, uint64_t dst, uint64_t src_bits) {
    store_bits(dst, convert(src_bits, move.dst_dtype, move.src_dtype), move.dst_size);
}

/* Calls use(to, from, elements in a packet) with the constants of a transfer that casts. */
template <class Use> WC_DEVICE void with_cast(const transfer &move, Use use) {
    with_float_dtype(move.src_dtype, [&](auto from) {
        with_float_dtype(move.dst_dtype, [&](auto to) {
            constexpr int TO = decltype(to)::value, FROM = decltype(from)::value;
            constexpr unsigned NARROWER = float_size(float_size(TO) < float_size(FROM) ? TO : FROM);
            if constexpr (TO != FROM)
                use(to, decltype(from)(), std::integral_constant<unsigned, VECTOR / NARROWER>());
        });
    });
}

/* Of the parts in a packet, which makes whole vectors on both sides. */
WC_DEVICE unsigned packet_shift(const transfer &move) {
    return log2_of(VECTOR) - log2_of(min(move.src_size, move.dst_size));
}

/* Moves `count` packets, of which neighbouring lanes take neighbouring ones. */
template <unsigned SRC_BYTES, unsigned WIDTH, class Convert>
WC_DEVICE void move_packets(uint64_t dst, uint64_t src, unsigned count, Convert convert_packet) {
    constexpr unsigned DST_BYTES = sizeof convert_packet(packet<SRC_BYTES>());
    constexpr unsigned DEPTH = WIDTH == VECTOR ? 2 * BYTES_IN_FLIGHT / (SRC_BYTES + DST_BYTES) : 1;
    unsigned at = lane();
    if constexpr (DEPTH > 1) {
#pragma unroll 1
        for (; at + (DEPTH - 1) * WARP < count; at += DEPTH * WARP) {
            uint64_t from = src + at * SRC_BYTES, to = dst + at * DST_BYTES;
            packet<SRC_BYTES> loaded[DEPTH];
#pragma unroll
            for (unsigned i = 0; i < DEPTH; i++)
                loaded[i] = load_packet<SRC_BYTES>(from + i * WARP * SRC_BYTES);
#pragma unroll
            for (unsigned i = 0; i < DEPTH; i++)
                store_packet(to + i * WARP * DST_BYTES, convert_packet(loaded[i]));
        }
    }
#pragma unroll 1
    for (; at < count; at += WARP)
        store_packet(dst + at * DST_BYTES,
                     convert_packet(load_packet<SRC_BYTES, WIDTH>(src + at * SRC_BYTES)));
}

/* The destination is aligned. A source that is not is read in narrower accesses, since a wide one
 * would reach outside the op or fetch its bytes twice. */
WC_DEVICE void copy_packets(uint64_t dst, uint64_t src, unsigned count) {
    auto same = [](const packet<VECTOR> &bits) { return bits; };
    if (src % VECTOR == 0)
        move_packets<VECTOR, VECTOR>(dst, src, count, same);
    else if (src % 4 == 0)
        move_packets<VECTOR, 4>(dst, src, count, same);
    else if (src % 2 == 0)
        move_packets<VECTOR, 2>(dst, src, count, same);
    else
        move_packets<VECTOR, 1>(dst, src, count, same);
}

WC_DEVICE void cast_packets(const transfer &move, uint64_t dst, uint64_t src, unsigned count) {
    with_cast(move, [&](auto to, auto from, auto elements) {
        constexpr int TO = decltype(to)::value, FROM = decltype(from)::value;
        constexpr unsigned SIZE = float_size(FROM), BYTES = decltype(elements)::value * SIZE;
        auto cast = [](const packet<BYTES> &before) { return cast_packet<TO, FROM>(before); };
        if (src % VECTOR == 0)
            move_packets<BYTES, VECTOR>(dst, src, count, cast);
        else
            move_packets<BYTES, SIZE>(dst, src, count, cast);
    });
}

WC_DEVICE unsigned parts_to_vector(uint64_t address, unsigned size) {
    return (0 - unsigned(address)) % VECTOR >> log2_of(size);
}

/* A head that aligns the destination, and the source too if any can; packets; and a tail. */
WC_DEVICE void move_dense(const transfer &move, offsets first, unsigned count) {
    uint64_t src = move.src + first.src * (move.parts * move.src_size);
    uint64_t dst = move.dst + first.dst * (move.parts * move.dst_size);
    count *= move.parts;
    unsigned head = parts_to_vector(src, move.src_size);
    if ((dst + head * move.dst_size) % VECTOR != 0)
        head = parts_to_vector(dst, move.dst_size);
    head = min(head, count);
    unsigned packets = (count - head) >> packet_shift(move);

    /* Head and tail are each shorter than a packet, so one lane for each of their parts will do. */
    unsigned edge = lane() < head ? lane() : lane() + (packets << packet_shift(move));
    if (edge < count)
        store_part(move, dst + edge * move.dst_size,
                   load_bits(src + edge * move.src_size, move.src_size));
    src += head * move.src_size, dst += head * move.dst_size;
    if (move.src_dtype == move.dst_dtype)
        copy_packets(dst, src, packets);
    else
        cast_packets(move, dst, src, packets);
}

/* Whether the last dimension is dense on both sides and long, as in most slices of a tensor. */
WC_DEVICE bool has_rows(const wc_op &op, const wc_walk *walk) {
    int last = dimensions_of(walk) - 1;
    return __ldg(&walk->src_strides[last]) == 1 && __ldg(&walk->dst_strides[last]) == 1 &&
           __ldg(&walk->shape[last]) << work_shift(op) >= MIN_ROW_BYTES;
}

/* Without a walk, the op is one row. */
WC_DEVICE void move_rows(const transfer &move, const wc_walk *walk, uint64_t first,
                         unsigned count) {
#pragma unroll 1
    for (unsigned length; count > 0; first += length, count -= length) {
        offsets start = {int64_t(first), int64_t(first)};
        length = count;
        if (walk) {
            int last = dimensions_of(walk) - 1;
            uint64_t row = first, column = take_index(walk, last, row);
            start = locate(walk, last, row);
            start.src += column, start.dst += column;
            length = unsigned(min(uint64_t(count), __ldg(&walk->shape[last]) - column));
        }
        move_dense(move, start, length);
    }
}

template <unsigned SIZE> WC_DEVICE void copy_tile(const tile &part, uint64_t dst) {
    take_packets<SIZE, VECTOR / SIZE>(part, [&](int64_t offset, const packet<VECTOR> &bits) {
        store_packet(dst + offset * SIZE, bits);
    });
}

WC_DEVICE void cast_tile(const transfer &move, const tile &part) {
    with_cast(move, [&](auto to, auto from, auto elements) {
        constexpr int TO = decltype(to)::value, FROM = decltype(from)::value;
        constexpr unsigned SIZE = float_size(FROM), COUNT = decltype(elements)::value;
        take_packets<SIZE, COUNT>(part, [&](int64_t offset, const packet<SIZE * COUNT> &before) {
            store_packet(move.dst + offset * float_size(TO), cast_packet<TO, FROM>(before));
        });
    });
}

WC_DEVICE void store_tile(const transfer &move, const tile &part) {
    if (!has_packets(part.dst, part.count, move.dst, move.dst_size, 1 << packet_shift(move)))
        take_elements(part, move.src_size, [&](int64_t offset, uint64_t bits) {
            store_part(move, move.dst + offset * move.dst_size, bits);
        });
    else if (move.src_dtype != move.dst_dtype)
        cast_tile(move, part);
    else if (move.src_size == 4)
        copy_tile<4>(part, move.dst);
    else if (move.src_size == 2)
        copy_tile<2>(part, move.dst);
    else if (move.src_size == 8)
        copy_tile<8>(part, move.dst);
    else
        copy_tile<1>(part, move.dst);
}

/* For any walk. Each lane takes a few elements, with one pass over the walk for them all. */
WC_DEVICE void move_elements(const transfer &move, const wc_walk *walk, uint64_t first,
                             unsigned count) {
#pragma unroll 1
    for (unsigned at = lane(); at < count; at += ELEMENTS_IN_FLIGHT * WARP) {
        offsets found[ELEMENTS_IN_FLIGHT];
        locate(walk, dimensions_of(walk), first + at, WARP, found);
#pragma unroll 1
        for (unsigned part = 0; part < move.parts; part++) {
            uint64_t bits[ELEMENTS_IN_FLIGHT] = {};
#pragma unroll
            for (unsigned i = 0; i < ELEMENTS_IN_FLIGHT; i++)
                if (at + i * WARP < count)
                    bits[i] =
                        load_bits(move.src + (found[i].src * move.parts + part) * move.src_size,
                                  move.src_size);
#pragma unroll
            for (unsigned i = 0; i < ELEMENTS_IN_FLIGHT; i++)
                if (at + i * WARP < count)
                    store_part(move, move.dst + (found[i].dst * move.parts + part) * move.dst_size,
                               bits[i]);
        }
    }
}

/* As bytes, which leaves the compiler nothing to do for sizes and dtypes. */
WC_DEVICE void move_plain(const wc_copy &copy, const wc_op &op, uint64_t first, unsigned count) {
    transfer bytes = {base_of(copy, op.src_base) + op.src,
                      base_of(copy, op.dst_base) + op.dst,
                      1,
                      1,
                      1,
                      WCAST_UINT8,
                      WCAST_UINT8};
    int64_t offset = first * op.src_size;
    move_dense(bytes, {offset, offset}, count * op.src_size);
}

WC_DEVICE void move_cast(const wc_copy &copy, const wc_op &op, uint64_t first, unsigned count) {
    move_dense(transfer_of(copy, op), {int64_t(first), int64_t(first)}, count);
}

WC_DEVICE void move_any(const wc_copy &copy, const wc_op &op, uint64_t first, unsigned count) {
    const transfer move = transfer_of(copy, op);
    const wc_walk *walk = op.walk ? copy.walks + (op.walk - 1) : nullptr;
    if (!walk || has_rows(op, walk))
        move_rows(move, walk, first, count);
    else if (has_tiles(copy, op, walk))
        for_each_tile(op, walk, move.src, first, count,
                      [&](const tile &part) { store_tile(move, part); });
    else
        move_elements(move, walk, first, count);
}

} // namespace
} // namespace wc

/* Outside the namespaces, so that profilers show these names. */
WC_KERNEL wc_copy_kernel(const wc_copy copy, const unsigned chunk) {
    wc::for_each_op(copy, chunk, [&](const wc_op &op, uint64_t first, unsigned count) {
        wc::move_plain(copy, op, first, count);
    });
}

WC_KERNEL wc_cast_kernel(const wc_copy copy, const unsigned chunk) {
    wc::for_each_op(copy, chunk, [&](const wc_op &op, uint64_t first, unsigned count) {
        wc::move_cast(copy, op, first, count);
    });
}

WC_KERNEL wc_strided_kernel(const wc_copy copy, const unsigned chunk) {
    wc::for_each_op(copy, chunk, [&](const wc_op &op, uint64_t first, unsigned count) {
        wc::move_any(copy, op, first, count);
    });
}

static auto kernel_for(wc_op_kind kind) {
    return kind == WC_OP_PLAIN  ? wc_copy_kernel
           : kind == WC_OP_CAST ? wc_cast_kernel
                                : wc_strided_kernel;
}

int wc_cuda_copy_load(wc_op_kind kind, wc_launch_shape *shape) {
    unsigned chunk_bytes = kind == WC_OP_PLAIN  ? wc::PLAIN_CHUNK
                           : kind == WC_OP_CAST ? wc::CAST_CHUNK
                                                : wc::STRIDED_CHUNK;
    return wc::load_kernel(kernel_for(kind), chunk_bytes, shape);
}

int wc_cuda_copy(const wc_copy *copy, const wc_launch_shape *shape, void *stream) {
    return wc::launch(kernel_for(copy->kind), *copy, *copy, shape, stream);
}
