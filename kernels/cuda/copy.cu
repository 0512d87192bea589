/* The copy kernel: flatten, unflatten and cast in one launch.
 *
 * Each warp takes one chunk of the line of work, searches the table once, and walks on from there.
 * All its lanes are always in the same run, so they branch together and share each read of the
 * table. Threads never communicate. */
#include "kernels/cuda/copy.h"

#include "kernels/cuda/access.cuh"

#include <cuda_runtime.h>

namespace wc {
namespace {

constexpr unsigned MAX_BLOCK_WARPS = 4;
constexpr unsigned BYTES_IN_FLIGHT = 64; /* for each thread, loaded before any is stored */
constexpr unsigned ELEMENTS_IN_FLIGHT = 4;

/* A search costs about 128 bytes of table, which is under 1% of what the least chunk moves. */
constexpr uint64_t MIN_CHUNK = 8 << 10, MAX_CHUNK = 32 << 10;
constexpr uint64_t WARPS_PER_MULTIPROCESSOR = 128; /* a few waves, so that they end together */
constexpr uint64_t RUNS_PER_CHUNK = 4; /* on average at most, since a warp takes them in turn */

/* A run with its bases added. A complex element is two parts, since that is how it is aligned. */
struct transfer {
    uint64_t src, dst;
    unsigned src_size, dst_size; /* of a part */
    unsigned parts;
    int src_dtype, dst_dtype;
};

WC_DEVICE unsigned lane() {
    return threadIdx.x % WARP;
}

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

/* Of a power of two. */
WC_DEVICE unsigned log2_of(unsigned size) {
    return 31 - __clz(size);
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

WC_DEVICE wc_run load_run(const wc_run *address) {
    packet<sizeof(wc_run)> bits = load_packet<sizeof(wc_run)>(uint64_t(address));
    wc_run run;
    memcpy(&run, &bits, sizeof run);
    return run;
}

/* By comparisons, since indexing a parameter would copy it to local memory. */
WC_DEVICE uint64_t base_of(const wc_copy &copy, unsigned base) {
    static_assert(WC_BASES == 3, "one case for each base");
    return base == WC_BASE_SLOT       ? copy.bases[WC_BASE_SLOT]
           : base == WC_BASE_PREVIOUS ? copy.bases[WC_BASE_PREVIOUS]
                                      : 0;
}

/* Moves what lies in [begin, end) of a run that starts before `end`. Returns whether the next run
 * may start before `end` too. */
WC_DEVICE bool move_run(const wc_copy &copy, const wc_run &run, uint64_t begin, uint64_t end) {
    unsigned shift = log2_of(max(unsigned(run.src_size), unsigned(run.dst_size)));
    uint64_t first = begin > run.start ? (begin - run.start) >> shift : 0;
    uint64_t reach = (end - run.start) >> shift;
    bool has_more = reach >= run.count + (WC_WORK_GRAIN >> shift);
    if (first >= run.count)
        return has_more;
    unsigned count = unsigned(min(reach, run.count) - first);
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
    return has_more;
}

/* The last run that starts at or before `work`, or else the first. */
WC_DEVICE unsigned find_run(const wc_copy &copy, uint64_t work) {
    unsigned index = 0;
    for (unsigned count = unsigned(copy.run_count); count > 1; count -= count / 2)
        if (__ldg(&copy.runs[index + count / 2].start) <= work)
            index += count / 2;
    return index;
}

} // namespace
} // namespace wc

/* Outside the namespaces, so that profilers show this name. */
extern "C" __global__ void __launch_bounds__(wc::MAX_BLOCK_WARPS *wc::WARP, 1)
    wc_copy_kernel(const wc_copy copy, const unsigned chunk) {
    using namespace wc;
    uint64_t warp = uint64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
    uint64_t begin = copy.begin + warp * chunk, end = min(begin + chunk, copy.end);
    if (begin >= end)
        return;
    for (unsigned index = find_run(copy, begin); index < copy.run_count; index++) {
        wc_run run = load_run(copy.runs + index);
        if (run.start >= end || !move_run(copy, run, begin, end))
            return;
    }
}

static uint64_t clamp(uint64_t value, uint64_t least, uint64_t most) {
    return value < least ? least : value > most ? most : value;
}

static uint64_t divide_up(uint64_t value, uint64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static unsigned choose_chunk(const wc_copy *copy, uint64_t multiprocessors) {
    using namespace wc;
    uint64_t share = (copy->end - copy->begin) / (multiprocessors * WARPS_PER_MULTIPROCESSOR);
    /* Measured from the table's start, which errs low for a pass over its early part. */
    uint64_t few_runs =
        RUNS_PER_CHUNK * clamp(copy->end / copy->run_count, WC_WORK_GRAIN, MAX_CHUNK);
    uint64_t chunk = clamp(clamp(share, MIN_CHUNK, MAX_CHUNK), 0, few_runs);
    constexpr uint64_t STEP = WARP * BYTES_IN_FLIGHT;
    static_assert(STEP % WC_WORK_GRAIN == 0, "chunks are cut at grains");
    return unsigned(divide_up(chunk, STEP) * STEP);
}

int wc_cuda_copy_load(void) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(wc_copy_kernel));
}

int wc_cuda_copy(const wc_copy *copy, int multiprocessors, void *stream) {
    if (copy->run_count == 0 || copy->begin >= copy->end)
        return cudaSuccess;
    uint64_t spread = multiprocessors > 0 ? multiprocessors : 1;
    unsigned chunk = choose_chunk(copy, spread);
    uint64_t warps = divide_up(copy->end - copy->begin, chunk);
    /* A block stays on one multiprocessor, so a small copy takes small blocks. */
    unsigned block_warps = unsigned(clamp(warps / spread, 1, wc::MAX_BLOCK_WARPS));
    void *arguments[] = {const_cast<wc_copy *>(copy), &chunk};
    return cudaLaunchKernel(reinterpret_cast<const void *>(wc_copy_kernel),
                            dim3(unsigned(divide_up(warps, block_warps))),
                            dim3(block_warps * wc::WARP), arguments, 0,
                            static_cast<cudaStream_t>(stream));
}
