/* Where the elements of a strided op lie, found without dividing. */
#ifndef WC_KERNELS_CUDA_WALK_CUH
#define WC_KERNELS_CUDA_WALK_CUH

#include "kernels/cuda/access.cuh"
#include "kernels/op.h"

namespace wc {

/* In elements from element 0, on each side. */
struct offsets {
    int64_t src, dst;
};

WC_DEVICE int dimensions_of(const wc_walk *walk) {
    return int(__ldg(&walk->dimensions));
}

/* Divides `number` by the extent of dimension d, and gives the remainder. The product with the
 * reciprocal falls short of the quotient by one at most. */
WC_DEVICE uint64_t take_index(const wc_walk *walk, int d, uint64_t &number) {
    uint64_t extent = __ldg(&walk->shape[d]);
    uint64_t outer = __umul64hi(number, __ldg(&walk->reciprocals[d]));
    uint64_t index = number - outer * extent;
    number = outer + (index >= extent);
    return index >= extent ? index - extent : index;
}

/* Of COUNT positions, `step` apart, in the row-major order of the first so many `dimensions`. */
template <unsigned COUNT>
WC_DEVICE void locate(const wc_walk *walk, int dimensions, uint64_t first, unsigned step,
                      offsets (&found)[COUNT]) {
    uint64_t rest[COUNT];
#pragma unroll
    for (unsigned i = 0; i < COUNT; i++)
        rest[i] = first + i * step, found[i] = {};
#pragma unroll 1
    for (int d = dimensions - 1; d >= 0; d--) {
        int64_t src_stride = __ldg(&walk->src_strides[d]);
        int64_t dst_stride = __ldg(&walk->dst_strides[d]);
#pragma unroll
        for (unsigned i = 0; i < COUNT; i++) {
            int64_t index = take_index(walk, d, rest[i]);
            found[i].src += index * src_stride, found[i].dst += index * dst_stride;
        }
    }
}

WC_DEVICE offsets locate(const wc_walk *walk, int dimensions, uint64_t position) {
    offsets found[1];
    locate(walk, dimensions, position, 0, found);
    return found[0];
}

} // namespace wc

#endif
