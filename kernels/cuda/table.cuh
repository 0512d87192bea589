/* How every kernel works through a table of runs, and is launched.
 *
 * Each warp takes one chunk of the line of work, searches the table once, and walks on from there.
 * All its lanes are always in the same run, so they branch together and share each read of the
 * table. Threads never communicate. */
#ifndef WC_KERNELS_CUDA_TABLE_CUH
#define WC_KERNELS_CUDA_TABLE_CUH

#include "kernels/cuda/access.cuh"
#include "kernels/run.h"

#include <cuda_runtime.h>

namespace wc {

constexpr unsigned MAX_BLOCK_WARPS = 4;
constexpr unsigned BYTES_IN_FLIGHT = 64; /* for each thread, loaded before any is stored */

/* A search costs about 128 bytes of table, which is under 1% of what the least chunk moves. */
constexpr uint64_t MIN_CHUNK = 8 << 10, MAX_CHUNK = 32 << 10;
constexpr uint64_t WARPS_PER_MULTIPROCESSOR = 128; /* a few waves, so that they end together */
constexpr uint64_t RUNS_PER_CHUNK = 4; /* on average at most, since a warp takes them in turn */

WC_DEVICE unsigned lane() {
    return threadIdx.x % WARP;
}

/* Of a power of two. */
WC_DEVICE unsigned log2_of(unsigned size) {
    return 31 - __clz(size);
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

/* The last run that starts at or before `work`, or else the first. */
WC_DEVICE unsigned find_run(const wc_copy &copy, uint64_t work) {
    unsigned index = 0;
    for (unsigned count = unsigned(copy.run_count); count > 1; count -= count / 2)
        if (__ldg(&copy.runs[index + count / 2].start) <= work)
            index += count / 2;
    return index;
}

/* Calls visit(run, first, count) for the elements of each run that lie in this warp's chunk. */
template <class Visit>
WC_DEVICE void for_each_run(const wc_copy &copy, unsigned chunk, Visit visit) {
    uint64_t warp = uint64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
    uint64_t begin = copy.begin + warp * chunk, end = min(begin + chunk, copy.end);
    if (begin >= end)
        return;
    for (unsigned index = find_run(copy, begin); index < copy.run_count; index++) {
        wc_run run = load_run(copy.runs + index);
        if (run.start >= end)
            return;
        unsigned shift = log2_of(max(unsigned(run.src_size), unsigned(run.dst_size)));
        uint64_t first = begin > run.start ? (begin - run.start) >> shift : 0;
        uint64_t reach = (end - run.start) >> shift;
        if (first < run.count)
            visit(run, first, unsigned(min(reach, run.count) - first));
        if (reach < run.count + (WC_WORK_GRAIN >> shift)) /* the next run starts after the chunk */
            return;
    }
}

static inline uint64_t clamp(uint64_t value, uint64_t least, uint64_t most) {
    return value < least ? least : value > most ? most : value;
}

static inline uint64_t divide_up(uint64_t value, uint64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline unsigned choose_chunk(const wc_copy *copy, uint64_t multiprocessors) {
    uint64_t share = (copy->end - copy->begin) / (multiprocessors * WARPS_PER_MULTIPROCESSOR);
    /* Measured from the table's start, which errs low for a pass over its early part. */
    uint64_t few_runs =
        RUNS_PER_CHUNK * clamp(copy->end / copy->run_count, WC_WORK_GRAIN, MAX_CHUNK);
    uint64_t chunk = clamp(clamp(share, MIN_CHUNK, MAX_CHUNK), 0, few_runs);
    constexpr uint64_t STEP = WARP * BYTES_IN_FLIGHT;
    static_assert(STEP % WC_WORK_GRAIN == 0, "chunks are cut at grains");
    return unsigned(divide_up(chunk, STEP) * STEP);
}

/* Queues kernel(arguments, chunk) over a table, for a GPU with that many multiprocessors. */
template <class Arguments>
static int launch(void (*kernel)(Arguments, unsigned), Arguments arguments, const wc_copy &table,
                  int multiprocessors, void *stream) {
    if (table.run_count == 0 || table.begin >= table.end)
        return cudaSuccess;
    uint64_t spread = multiprocessors > 0 ? multiprocessors : 1;
    unsigned chunk = choose_chunk(&table, spread);
    uint64_t warps = divide_up(table.end - table.begin, chunk);
    /* A block stays on one multiprocessor, so a small pass takes small blocks. */
    unsigned block_warps = unsigned(clamp(warps / spread, 1, MAX_BLOCK_WARPS));
    void *pointers[] = {&arguments, &chunk};
    return cudaLaunchKernel(reinterpret_cast<const void *>(kernel),
                            dim3(unsigned(divide_up(warps, block_warps))), dim3(block_warps * WARP),
                            pointers, 0, static_cast<cudaStream_t>(stream));
}

} // namespace wc

#endif
