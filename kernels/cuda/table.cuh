/* How every kernel works through a table of ops, and is launched.
 *
 * Each warp takes one chunk of the line of work, searches the table once, and walks on from there.
 * All its lanes are always in the same op, so they branch together and share each read of the
 * table. Warps never communicate. */
#ifndef WC_KERNELS_CUDA_TABLE_CUH
#define WC_KERNELS_CUDA_TABLE_CUH

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/op.h"

#include <cuda_runtime.h>

#define WC_KERNEL extern "C" __global__ void __launch_bounds__(wc::BLOCK_WARPS *wc::WARP, 1)

namespace wc {

constexpr unsigned BLOCK_WARPS = 4;
constexpr unsigned BYTES_IN_FLIGHT = 64; /* for each thread, loaded before any is stored */

/* The chunks that were fastest on an H100, although short ones search the table more often. A step
 * is one turn of a warp's loop. A cast takes two, since the line of work counts its wider side, and
 * a strided op takes several tiles, since it costs more to begin. */
constexpr unsigned STEP = WARP * BYTES_IN_FLIGHT;
constexpr unsigned PLAIN_CHUNK = STEP, CAST_CHUNK = 2 * STEP, STRIDED_CHUNK = 8 * STEP;
static_assert(STEP % WC_WORK_GRAIN == 0, "chunks are cut at grains");

constexpr uint64_t OPS_PER_CHUNK = 4; /* on average at most, since a warp takes them in turn */

WC_DEVICE unsigned lane() {
    return threadIdx.x % WARP;
}

/* Of a power of two. */
WC_DEVICE unsigned log2_of(unsigned size) {
    return 31 - __clz(size);
}

/* From elements of an op to its bytes on the line of work. */
WC_DEVICE unsigned work_shift(const wc_op &op) {
    return log2_of(max(unsigned(op.src_size), unsigned(op.dst_size)));
}

WC_DEVICE bool is_complex(const wc_op &op) {
    return op.src_dtype == WCAST_COMPLEX64 || op.src_dtype == WCAST_COMPLEX128;
}

WC_DEVICE wc_op load_op(const wc_op *address) {
    packet<sizeof(wc_op)> bits = load_packet<sizeof(wc_op)>(uint64_t(address));
    wc_op op;
    memcpy(&op, &bits, sizeof op);
    return op;
}

/* By comparisons, since indexing a parameter would copy it to local memory. */
WC_DEVICE uint64_t base_of(const wc_copy &copy, unsigned base) {
    static_assert(WC_BASES == 3, "one case for each base");
    return base == WC_BASE_SLOT       ? copy.bases[WC_BASE_SLOT]
           : base == WC_BASE_PREVIOUS ? copy.bases[WC_BASE_PREVIOUS]
                                      : 0;
}

/* The last op that starts at or before `work`, or else the first. */
WC_DEVICE unsigned find_op(const wc_copy &copy, uint64_t work) {
    unsigned index = 0;
    for (unsigned count = unsigned(copy.op_count); count > 1; count -= count / 2)
        if (__ldg(&copy.ops[index + count / 2].start) <= work)
            index += count / 2;
    return index;
}

/* Calls visit(op, first, count) for the elements of each op that lie in this warp's chunk. */
template <class Visit>
WC_DEVICE void for_each_op(const wc_copy &copy, unsigned chunk, Visit visit) {
    uint64_t warp = uint64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
    uint64_t begin = copy.begin + warp * chunk, end = min(begin + chunk, copy.end);
    if (begin >= end)
        return;
    for (unsigned index = find_op(copy, begin); index < copy.op_count; index++) {
        wc_op op = load_op(copy.ops + index);
        if (op.start >= end)
            return;
        unsigned shift = work_shift(op);
        uint64_t first = begin > op.start ? (begin - op.start) >> shift : 0;
        uint64_t reach = (end - op.start) >> shift;
        if (first < op.count)
            visit(op, first, unsigned(min(reach, op.count) - first));
        if (reach < op.count + (WC_WORK_GRAIN >> shift)) /* the next op starts after the chunk */
            return;
    }
}

static inline uint64_t clamp(uint64_t value, uint64_t least, uint64_t most) {
    return value < least ? least : value > most ? most : value;
}

static inline uint64_t divide_up(uint64_t value, uint64_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline unsigned choose_chunk(const wc_copy *copy, const wc_launch_shape *shape) {
    /* Measured from the table's start, which errs low for a pass over its early part. */
    uint64_t few_ops = OPS_PER_CHUNK * divide_up(copy->end, copy->op_count);
    return unsigned(divide_up(clamp(few_ops, 1, shape->chunk_bytes), STEP) * STEP);
}

/* Loads a kernel on the current GPU, and finds its shape there. */
template <class Arguments>
static int load_kernel(void (*kernel)(Arguments, unsigned), unsigned chunk_bytes,
                       wc_launch_shape *shape) {
    const void *function = reinterpret_cast<const void *>(kernel);
    cudaFuncAttributes attributes;
    int device = 0, multiprocessors = 0;
    cudaError_t error = cudaFuncGetAttributes(&attributes, function);
    if (error == cudaSuccess)
        error = cudaGetDevice(&device);
    if (error == cudaSuccess)
        error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    *shape = {uint32_t(multiprocessors), BLOCK_WARPS, chunk_bytes};
    return error;
}

/* Queues kernel(arguments, chunk) over a table. */
template <class Arguments>
static int launch(void (*kernel)(Arguments, unsigned), Arguments arguments, const wc_copy &table,
                  const wc_launch_shape *shape, void *stream) {
    if (table.op_count == 0 || table.begin >= table.end)
        return cudaSuccess;
    unsigned chunk = choose_chunk(&table, shape);
    uint64_t warps = divide_up(table.end - table.begin, chunk);
    /* A block stays on one multiprocessor, so a small pass takes small blocks. */
    unsigned block_warps = unsigned(clamp(warps / shape->multiprocessors, 1, shape->block_warps));
    void *pointers[] = {&arguments, &chunk};
    return cudaLaunchKernel(reinterpret_cast<const void *>(kernel),
                            dim3(unsigned(divide_up(warps, block_warps))), dim3(block_warps * WARP),
                            pointers, 0, static_cast<cudaStream_t>(stream));
}

} // namespace wc

#endif
