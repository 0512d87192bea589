/* The copy kernel: flatten, unflatten and cast in one launch. */
#include "kernels/cuda/copy.h"

#include "kernels/cuda/table.cuh"

namespace wc {
namespace {

constexpr unsigned ELEMENTS_IN_FLIGHT = 4;

/* A run with its bases added. A complex element is two parts, since that is how it is aligned. */
struct transfer {
    uint64_t src, dst;
    unsigned src_size, dst_size; /* of a part */
    unsigned parts;
    int src_dtype, dst_dtype;
};

WC_DEVICE uint64_t convert(const transfer &move, uint64_t bits) {
    if (move.src_dtype == move.dst_dtype)
        return bits;
    return from_float(to_float(bits, move.src_dtype), move.dst_dtype);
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
 * would reach outside the run or fetch its bytes twice. */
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

template <int TO, int FROM>
WC_DEVICE void cast_packets(uint64_t dst, uint64_t src, unsigned count) {
    if constexpr (TO != FROM) {
        constexpr unsigned SIZE = float_size(FROM);
        constexpr unsigned BYTES = SIZE > float_size(TO) ? VECTOR * SIZE / float_size(TO) : VECTOR;
        auto cast = [](const packet<BYTES> &before) { return cast_packet<TO, FROM>(before); };
        if (src % VECTOR == 0)
            move_packets<BYTES, VECTOR>(dst, src, count, cast);
        else
            move_packets<BYTES, SIZE>(dst, src, count, cast);
    }
}

template <int FROM>
WC_DEVICE void cast_packets_to(int dtype, uint64_t dst, uint64_t src, unsigned count) {
    if (dtype == WCAST_BFLOAT16)
        cast_packets<WCAST_BFLOAT16, FROM>(dst, src, count);
    else if (dtype == WCAST_FLOAT16)
        cast_packets<WCAST_FLOAT16, FROM>(dst, src, count);
    else if (dtype == WCAST_FLOAT32)
        cast_packets<WCAST_FLOAT32, FROM>(dst, src, count);
    else
        cast_packets<WCAST_FLOAT64, FROM>(dst, src, count);
}

WC_DEVICE void move_body(const transfer &move, uint64_t dst, uint64_t src, unsigned packets) {
    if (move.src_dtype == move.dst_dtype)
        copy_packets(dst, src, packets);
    else if (move.src_dtype == WCAST_FLOAT32)
        cast_packets_to<WCAST_FLOAT32>(move.dst_dtype, dst, src, packets);
    else if (move.src_dtype == WCAST_BFLOAT16)
        cast_packets_to<WCAST_BFLOAT16>(move.dst_dtype, dst, src, packets);
    else if (move.src_dtype == WCAST_FLOAT16)
        cast_packets_to<WCAST_FLOAT16>(move.dst_dtype, dst, src, packets);
    else
        cast_packets_to<WCAST_FLOAT64>(move.dst_dtype, dst, src, packets);
}

WC_DEVICE unsigned parts_to_vector(uint64_t address, unsigned size) {
    return (0 - unsigned(address)) % VECTOR >> log2_of(size);
}

/* A head that aligns the destination, and the source too if any can; packets; and a tail. */
WC_DEVICE void move_dense(const transfer &move, uint64_t first, unsigned count) {
    uint64_t src = move.src + first * move.src_size, dst = move.dst + first * move.dst_size;
    unsigned head = parts_to_vector(src, move.src_size);
    if ((dst + head * move.dst_size) % VECTOR != 0)
        head = parts_to_vector(dst, move.dst_size);
    head = min(head, count);
    unsigned packet_shift = log2_of(VECTOR) - log2_of(min(move.src_size, move.dst_size));
    unsigned packets = (count - head) >> packet_shift;

    /* Head and tail are each shorter than a packet, so one lane for each of their parts will do. */
    unsigned edge = lane() < head ? lane() : lane() + (packets << packet_shift);
    if (edge < count)
        store_bits(dst + edge * move.dst_size,
                   convert(move, load_bits(src + edge * move.src_size, move.src_size)),
                   move.dst_size);
    move_body(move, dst + head * move.dst_size, src + head * move.src_size, packets);
}

/* The addresses of a few elements for each lane, with one pass over the walk for them all. */
struct places {
    uint64_t src[ELEMENTS_IN_FLIGHT], dst[ELEMENTS_IN_FLIGHT];
};

WC_DEVICE places locate(const transfer &move, const wc_walk *walk, uint64_t element) {
    places found;
    uint64_t rest[ELEMENTS_IN_FLIGHT];
#pragma unroll
    for (unsigned i = 0; i < ELEMENTS_IN_FLIGHT; i++)
        rest[i] = element + i * WARP, found.src[i] = move.src, found.dst[i] = move.dst;
#pragma unroll 1
    for (int d = int(__ldg(&walk->rank)) - 1; d >= 0; d--) {
        uint64_t extent = __ldg(&walk->shape[d]);
        uint64_t src_step = __ldg(&walk->src_strides[d]) * (move.src_size * move.parts);
        uint64_t dst_step = __ldg(&walk->dst_strides[d]) * (move.dst_size * move.parts);
#pragma unroll
        for (unsigned i = 0; i < ELEMENTS_IN_FLIGHT; i++) {
            uint64_t outer = d == 0 ? 0 : rest[i] / extent, index = rest[i] - outer * extent;
            rest[i] = outer, found.src[i] += index * src_step, found.dst[i] += index * dst_step;
        }
    }
    return found;
}

WC_DEVICE void move_strided(const transfer &move, const wc_walk *walk, uint64_t first,
                            unsigned count) {
#pragma unroll 1
    for (unsigned at = lane(); at < count; at += ELEMENTS_IN_FLIGHT * WARP) {
        places found = locate(move, walk, first + at);
#pragma unroll 1
        for (unsigned part = 0; part < move.parts; part++) {
            uint64_t bits[ELEMENTS_IN_FLIGHT] = {};
#pragma unroll
            for (unsigned i = 0; i < ELEMENTS_IN_FLIGHT; i++)
                if (at + i * WARP < count)
                    bits[i] = load_bits(found.src[i] + part * move.src_size, move.src_size);
#pragma unroll
            for (unsigned i = 0; i < ELEMENTS_IN_FLIGHT; i++)
                if (at + i * WARP < count)
                    store_bits(found.dst[i] + part * move.dst_size, convert(move, bits[i]),
                               move.dst_size);
        }
    }
}

WC_DEVICE void move_run(const wc_copy &copy, const wc_run &run, uint64_t first, unsigned count) {
    unsigned is_complex = run.src_dtype == WCAST_COMPLEX64 || run.src_dtype == WCAST_COMPLEX128;
    transfer move = {base_of(copy, run.src_base) + run.src,
                     base_of(copy, run.dst_base) + run.dst,
                     unsigned(run.src_size) >> is_complex,
                     unsigned(run.dst_size) >> is_complex,
                     1 + is_complex,
                     run.src_dtype,
                     run.dst_dtype};
    if (run.walk == 0)
        move_dense(move, first << is_complex, count << is_complex);
    else
        move_strided(move, copy.walks + (run.walk - 1), first, count);
}

} // namespace
} // namespace wc

/* Outside the namespaces, so that profilers show this name. */
extern "C" __global__ void __launch_bounds__(wc::MAX_BLOCK_WARPS *wc::WARP, 1)
    wc_copy_kernel(const wc_copy copy, const unsigned chunk) {
    wc::for_each_run(copy, chunk, [&](const wc_run &run, uint64_t first, unsigned count) {
        wc::move_run(copy, run, first, count);
    });
}

int wc_cuda_copy_load(void) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(wc_copy_kernel));
}

int wc_cuda_copy(const wc_copy *copy, int multiprocessors, void *stream) {
    return wc::launch(wc_copy_kernel, *copy, *copy, multiprocessors, stream);
}
