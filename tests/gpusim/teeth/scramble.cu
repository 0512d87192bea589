/* One function for both the host and the interpreter, in which every lane takes its own way through
 * a loop, a switch and an array in local memory. */
#include <math.h>
#include <stdint.h>

static __host__ __device__ __forceinline__ uint64_t stir(uint64_t x, uint64_t y) {
    int32_t small = (int32_t)(x >> 20), divisor = (int16_t)y | 1;
    switch (x >> 33 & 15) {
    case 0:
        return x / (y >> (x & 63) | 1);
    case 1:
        return (uint64_t)((int64_t)x % (3 * divisor));
    case 2:
        return (uint64_t)(small / 7 + small % (3 * divisor));
    case 3:
        return x % 1000003 + (uint32_t)y / (uint32_t)divisor;
    case 4:
        return (uint64_t)((int64_t)x >> (y & 63));
    case 5:
        return (uint32_t)x << (y & 31) | (uint32_t)x >> (-y & 31);
    case 6:
        return (uint64_t)(small < (int8_t)y ? small : (int8_t)y);
    case 7:
        return (uint64_t)(int64_t)fmaf((float)small, 0.3F, (float)(uint32_t)y);
    case 8:
        return (uint64_t)(int64_t)fma((double)(x >> 2), -0.3, (double)small);
    case 9:
        return (uint64_t)(int64_t)((float)small / (float)divisor);
    case 10:
        return (uint64_t)sqrt((double)x);
    case 11:
        return (float)small > (double)divisor ? x : ~y;
    default:
        return x & 1 ? x * y : x - y;
    }
}

static __host__ __device__ __forceinline__ uint64_t scramble(uint64_t seed) {
    uint64_t recent[8], x = seed;
    for (uint64_t &each : recent)
        each = x = x * 0x9e3779b97f4a7c15U + 1;
    for (uint64_t round = 0; round < 8 + seed % 13; round++) {
        x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9U + stir(x, recent[x >> 61]);
        if (x % 37 == 0)
            return x;
        recent[x >> 7 & 7] = x;
    }
    return ~x;
}

static __global__ void scramble_kernel(unsigned count, uint64_t *results) {
    unsigned block = blockIdx.y * gridDim.x + blockIdx.x, threads = blockDim.x * blockDim.y;
    unsigned first = block * threads + threadIdx.y * blockDim.x + threadIdx.x;
    for (unsigned i = first; i < count; i += gridDim.x * gridDim.y * threads)
        results[i] = scramble(i);
}

extern "C" uint64_t scramble_on_host(uint64_t seed) {
    return scramble(seed);
}

extern "C" void scramble_on_gpu(uint64_t *results, unsigned count) {
    scramble_kernel<<<dim3(3, 2), dim3(10, 7)>>>(count, results);
}
