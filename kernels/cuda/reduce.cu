/* The fold and moving-average kernels. Rounding is spelled out in every operation, since the
 * assembler may fuse a plain multiply and add. */
#include "kernels/cuda/reduce.h"

#include "kernels/cuda/tile.cuh"

#include <type_traits>

namespace wc {
namespace {

/* Overloads, so that one loop serves float32 and float64. */
WC_DEVICE float add(float a, float b) {
    return __fadd_rn(a, b);
}
WC_DEVICE double add(double a, double b) {
    return __dadd_rn(a, b);
}
WC_DEVICE float multiply(float a, float b) {
    return __fmul_rn(a, b);
}
WC_DEVICE double multiply(double a, double b) {
    return __dmul_rn(a, b);
}
WC_DEVICE float divide(float a, float b) {
    return __fdiv_rn(a, b);
}
WC_DEVICE double divide(double a, double b) {
    return __ddiv_rn(a, b);
}

/* What a dtype is computed in. */
template <int DTYPE> using real = std::conditional_t<DTYPE == WCAST_FLOAT64, double, float>;

template <int DTYPE> WC_DEVICE real<DTYPE> value_of(uint64_t bits) {
    if constexpr (DTYPE == WCAST_FLOAT64)
        return __longlong_as_double(bits);
    else
        return to_float(bits, DTYPE);
}

/* The bits of a result, all of them set for a NaN. */
WC_DEVICE uint64_t canonical_bits(float value) {
    return number_or_nan(value, __float_as_uint(value), UINT32_MAX);
}

WC_DEVICE uint64_t canonical_bits(double value) {
    return value == value ? __double_as_longlong(value) : UINT64_MAX;
}

/* From the bits of what `dtype` is computed in, to its own. */
WC_DEVICE uint64_t narrow(uint64_t bits, int dtype) {
    return dtype == WCAST_FLOAT64 ? bits : from_float(__uint_as_float(uint32_t(bits)), dtype);
}

WC_DEVICE wc_term load_term(const wc_term *term) {
    packet<VECTOR> bits = load_packet<VECTOR>(uint64_t(term));
    return {bits.get<8>(0), __longlong_as_double(bits.get<8>(1))};
}

/* What one warp folds of one op. */
struct fold_part {
    const wc_term *terms;
    unsigned term_count;
    uint64_t src, dst; /* src is an offset from each term's base */
    unsigned count;
    double divisor;
};

/* Each lane keeps DEPTH packets of sums in registers while it goes through the terms, so every
 * byte is read once. The last packet may reach into the padding. */
template <int TO, int FROM> WC_DEVICE void fold_floats(const fold_part &part) {
    using sum = real<FROM>;
    constexpr unsigned SRC_SIZE = float_size(FROM), DST_SIZE = float_size(TO);
    constexpr unsigned COUNT = VECTOR / (SRC_SIZE < DST_SIZE ? SRC_SIZE : DST_SIZE);
    constexpr unsigned SRC_BYTES = COUNT * SRC_SIZE, DEPTH = BYTES_IN_FLIGHT / SRC_BYTES;
    const unsigned packets = (part.count + COUNT - 1) / COUNT;
#pragma unroll 1
    for (unsigned at = lane(); at < packets; at += DEPTH * WARP) {
        sum sums[DEPTH * COUNT];
#pragma unroll
        for (sum &each : sums) /* adding to -0 changes nothing, not even the sign of a zero */
            each = part.term_count ? sum(-0.0) : sum(0);
#pragma unroll 1
        for (unsigned index = 0; index < part.term_count; index++) {
            wc_term term = load_term(part.terms + index);
            packet<SRC_BYTES> loaded[DEPTH] = {};
#pragma unroll
            for (unsigned d = 0; d < DEPTH; d++)
                if (at + d * WARP < packets)
                    loaded[d] = load_packet<SRC_BYTES, VECTOR, true>(term.base + part.src +
                                                                     (at + d * WARP) * SRC_BYTES);
#pragma unroll
            for (unsigned i = 0; i < DEPTH * COUNT; i++) {
                sum value = value_of<FROM>(loaded[i / COUNT].template get<SRC_SIZE>(i % COUNT));
                sums[i] = add(sums[i], multiply(value, sum(term.weight)));
            }
        }
#pragma unroll
        for (unsigned d = 0; d < DEPTH; d++) {
            packet<COUNT * DST_SIZE> results;
#pragma unroll
            for (unsigned i = 0; i < COUNT; i++)
                results.template set<DST_SIZE>(
                    i, narrow(canonical_bits(divide(sums[d * COUNT + i], sum(part.divisor))), TO));
            if (at + d * WARP < packets)
                store_packet(part.dst + (at + d * WARP) * sizeof results, results);
        }
    }
}

template <int HALF> WC_DEVICE void fold_halves(const fold_part &part, const wc_op &op) {
    if (op.src_dtype == WCAST_FLOAT32)
        fold_floats<HALF, WCAST_FLOAT32>(part);
    else if (op.dst_dtype == WCAST_FLOAT32)
        fold_floats<WCAST_FLOAT32, HALF>(part);
    else
        fold_floats<HALF, HALF>(part);
}

WC_DEVICE void fold_integers(const fold_part &part, int dtype, unsigned size, bool is_mean) {
#pragma unroll 1
    for (unsigned at = lane(); at < part.count; at += WARP) {
        uint64_t result = 0;
#pragma unroll 1
        for (unsigned index = 0; index < part.term_count; index++) {
            uint64_t next =
                load_bits<true>(load_term(part.terms + index).base + part.src + at * size, size);
            result = index ? wc_fold_integers(result, next, dtype, size, is_mean) : next;
        }
        store_bits(part.dst + at * size, result, size);
    }
}

WC_DEVICE void fold_op(const wc_fold &fold, const wc_op &op, uint64_t first, unsigned count) {
    fold_part part = {fold.terms + op.first_term,
                      op.term_count,
                      op.src + first * op.src_size,
                      fold.table.bases[WC_BASE_SLOT] + op.dst + first * op.dst_size,
                      count,
                      fold.divisor};
    if (op.src_dtype == WCAST_FLOAT16 || op.dst_dtype == WCAST_FLOAT16)
        fold_halves<WCAST_FLOAT16>(part, op);
    else if (op.src_dtype == WCAST_BFLOAT16 || op.dst_dtype == WCAST_BFLOAT16)
        fold_halves<WCAST_BFLOAT16>(part, op);
    else if (op.src_dtype == WCAST_FLOAT32)
        fold_floats<WCAST_FLOAT32, WCAST_FLOAT32>(part);
    else if (op.src_dtype == WCAST_FLOAT64)
        fold_floats<WCAST_FLOAT64, WCAST_FLOAT64>(part);
    else
        fold_integers(part, op.src_dtype, op.src_size, fold.is_mean);
}

/* Element 0 of an op on each side. */
struct average_part {
    uint64_t src, dst, averages;
};

/* The bits of the next average, from those of the last one and of the new value. */
template <int KEPT>
WC_DEVICE uint64_t next_average(const wc_average &average, uint64_t old_bits, uint64_t bits) {
    real<KEPT> old = value_of<KEPT>(old_bits), value = value_of<KEPT>(bits);
    real<KEPT> difference = value != old ? add(value, -old) : 0;
    return average.restarts
               ? bits
               : canonical_bits(add(old, multiply(difference, real<KEPT>(average.rate))));
}

constexpr unsigned AVERAGE_PACKET = 8; /* elements */

/* Calls use(to, from) with the constants of an op that can go in packets. */
template <class Use> WC_DEVICE void with_averaged_dtypes(const wc_op &op, Use use) {
    with_float_dtype(op.src_dtype, [&](auto from) {
        with_float_dtype(op.dst_dtype, [&](auto to) {
            if constexpr (decltype(to)::value != WCAST_FLOAT64 &&
                          decltype(from)::value != WCAST_FLOAT64)
                use(to, decltype(from)());
        });
    });
}

WC_DEVICE bool averages_in_packets(const wc_op &op) {
    return op.averaged && op.src_size < 8 && op.dst_size < 8;
}

template <int TO, int FROM>
WC_DEVICE void average_packet(const wc_average &average, const average_part &part, uint64_t at,
                              const packet<AVERAGE_PACKET * float_size(FROM)> &values) {
    auto averages = load_packet<AVERAGE_PACKET * 4, VECTOR, true>(part.averages + at * 4);
#pragma unroll
    for (unsigned i = 0; i < AVERAGE_PACKET; i++)
        averages.words[i] = uint32_t(next_average<WCAST_FLOAT32>(
            average, averages.words[i],
            __float_as_uint(to_float(values.template get<float_size(FROM)>(i), FROM))));
    store_packet(part.averages + at * 4, averages);
    store_packet(part.dst + at * float_size(TO), cast_packet<TO, WCAST_FLOAT32>(averages));
}

WC_DEVICE void average_packets(const wc_average &average, const wc_op &op, const average_part &part,
                               uint64_t first, unsigned packets) {
    with_averaged_dtypes(op, [&](auto to, auto from) {
        constexpr int TO = decltype(to)::value, FROM = decltype(from)::value;
        constexpr unsigned SIZE = float_size(FROM);
#pragma unroll 1
        for (unsigned index = lane(); index < packets; index += WARP) {
            uint64_t at = first + index * AVERAGE_PACKET;
            average_packet<TO, FROM>(average, part, at,
                                     load_packet<AVERAGE_PACKET * SIZE>(part.src + at * SIZE));
        }
    });
}

WC_DEVICE void average_element(const wc_average &average, const wc_op &op, const average_part &part,
                               uint64_t at, uint64_t src_bits) {
    bool is_double = op.dst_dtype == WCAST_FLOAT64;
    unsigned size = is_double ? 8 : 4;
    uint64_t old = load_bits<true>(part.averages + at * size, size);
    uint64_t bits = convert(src_bits, is_double ? WCAST_FLOAT64 : WCAST_FLOAT32, op.src_dtype);
    bits = is_double ? next_average<WCAST_FLOAT64>(average, old, bits)
                     : next_average<WCAST_FLOAT32>(average, old, bits);
    store_bits(part.averages + at * size, bits, size);
    store_bits(part.dst + at * op.dst_size, narrow(bits, op.dst_dtype), op.dst_size);
}

WC_DEVICE void average_tile(const wc_average &average, const wc_op &op, const average_part &part,
                            const tile &staged) {
    if (!averages_in_packets(op) ||
        !has_packets(staged.dst, staged.count, part.dst, op.dst_size, AVERAGE_PACKET)) {
        take_elements(staged, op.src_size, [&](int64_t at, uint64_t bits) {
            average_element(average, op, part, at, bits);
        });
        return;
    }
    with_averaged_dtypes(op, [&](auto to, auto from) {
        constexpr int TO = decltype(to)::value, FROM = decltype(from)::value;
        take_packets<float_size(FROM), AVERAGE_PACKET>(staged, [&](int64_t at, const auto &values) {
            average_packet<TO, FROM>(average, part, at, values);
        });
    });
}

/* A complex number is aligned only as its halves are. */
WC_DEVICE void copy_element(const wc_op &op, uint64_t dst, uint64_t src) {
    unsigned halves = is_complex(op);
    unsigned src_size = op.src_size >> halves, dst_size = op.dst_size >> halves;
#pragma unroll 1
    for (unsigned half = 0; half <= halves; half++)
        store_bits(dst + half * dst_size,
                   convert(load_bits(src + half * src_size, src_size), op.dst_dtype, op.src_dtype),
                   dst_size);
}

/* Parameters as frameworks make them go in packets, and everything else an element at a time. */
template <bool STRIDED>
WC_DEVICE void average_op(const wc_average &average, const wc_op &op, uint64_t first,
                          unsigned count) {
    const wc_copy &table = average.table;
    const wc_walk *walk = STRIDED && op.walk ? table.walks + (op.walk - 1) : nullptr;
    average_part part = {base_of(table, op.src_base) + op.src, base_of(table, op.dst_base) + op.dst,
                         average.averages + (op.dst << average.spread)};
    if (op.averaged && walk && has_tiles(table, op, walk)) {
        for_each_tile(op, walk, part.src, first, count,
                      [&](const tile &staged) { average_tile(average, op, part, staged); });
        return;
    }
    unsigned packets = 0;
    if (averages_in_packets(op) && !walk && part.src % VECTOR == 0) {
        packets = count / AVERAGE_PACKET;
        average_packets(average, op, part, first, packets);
    }
#pragma unroll 1
    for (unsigned index = packets * AVERAGE_PACKET + lane(); index < count; index += WARP) {
        uint64_t at = first + index;
        uint64_t src =
            part.src + op.src_size * (walk ? locate(walk, dimensions_of(walk), at).src : at);
        if (op.averaged)
            average_element(average, op, part, at, load_bits(src, op.src_size));
        else
            copy_element(op, part.dst + at * op.dst_size, src);
    }
}

} // namespace
} // namespace wc

/* Outside the namespaces, so that profilers show these names. */
WC_KERNEL wc_fold_kernel(const wc_fold fold, const unsigned chunk) {
    wc::for_each_op(fold.table, chunk, [&](const wc_op &op, uint64_t first, unsigned count) {
        wc::fold_op(fold, op, first, count);
    });
}

WC_KERNEL wc_average_kernel(const wc_average average, const unsigned chunk) {
    wc::for_each_op(average.table, chunk, [&](const wc_op &op, uint64_t first, unsigned count) {
        wc::average_op<false>(average, op, first, count);
    });
}

WC_KERNEL wc_strided_average_kernel(const wc_average average, const unsigned chunk) {
    wc::for_each_op(average.table, chunk, [&](const wc_op &op, uint64_t first, unsigned count) {
        wc::average_op<true>(average, op, first, count);
    });
}

static auto average_kernel_for(wc_op_kind kind) {
    return kind == WC_OP_STRIDED ? wc_strided_average_kernel : wc_average_kernel;
}

int wc_cuda_fold_load(wc_launch_shape *shape) {
    return wc::load_kernel(wc_fold_kernel, wc::PLAIN_CHUNK, shape);
}

int wc_cuda_average_load(wc_op_kind kind, wc_launch_shape *shape) {
    unsigned chunk_bytes = kind == WC_OP_STRIDED ? wc::STRIDED_CHUNK : wc::PLAIN_CHUNK;
    return wc::load_kernel(average_kernel_for(kind), chunk_bytes, shape);
}

int wc_cuda_fold(const wc_fold *fold, const wc_launch_shape *shape, void *stream) {
    return wc::launch(wc_fold_kernel, *fold, fold->table, shape, stream);
}

int wc_cuda_average(const wc_average *average, const wc_launch_shape *shape, void *stream) {
    return wc::launch(average_kernel_for(average->table.kind), *average, average->table, shape,
                      stream);
}
