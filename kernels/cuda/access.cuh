/* Loads, stores and casts for every CUDA kernel: of one element whose dtype is known at run time,
 * and of a packet, which is as many elements as make whole 16-byte accesses.
 *
 * Every cast goes by way of float32 and gives the host's bits. A GPU's own conversions drop a NaN's
 * sign and payload, so NaNs are converted by hand. */
#ifndef WC_KERNELS_CUDA_ACCESS_CUH
#define WC_KERNELS_CUDA_ACCESS_CUH

#include <cuda_fp16.h>
#include <type_traits>
#include <weightcast/tensor.h>

#define WC_DEVICE static __device__ __forceinline__

namespace wc {

constexpr unsigned WARP = 32;
constexpr unsigned VECTOR = 16; /* bytes */

__host__ __device__ constexpr unsigned float_size(int dtype) {
    return dtype == WCAST_FLOAT64 ? 8 : dtype == WCAST_FLOAT32 ? 4 : 2;
}

/* Through the read-only cache: nothing may write that memory while the kernel runs. */
template <class T> WC_DEVICE T load(uint64_t address) {
    return __ldg(reinterpret_cast<const T *>(address));
}

/* For memory that this thread will go on to write. */
template <class T> WC_DEVICE T load_mutable(uint64_t address) {
    return *static_cast<const T *>(__cvta_global_to_generic(address));
}

template <class T> WC_DEVICE void store(uint64_t address, T value) {
    *static_cast<T *>(__cvta_global_to_generic(address)) = value;
}

template <class T, bool MUTABLE> WC_DEVICE T load_either(uint64_t address) {
    if constexpr (MUTABLE)
        return load_mutable<T>(address);
    else
        return load<T>(address);
}

template <bool MUTABLE = false> WC_DEVICE uint64_t load_bits(uint64_t address, unsigned size) {
    return size == 4   ? load_either<uint32_t, MUTABLE>(address)
           : size == 2 ? load_either<uint16_t, MUTABLE>(address)
           : size == 8 ? load_either<uint64_t, MUTABLE>(address)
                       : load_either<uint8_t, MUTABLE>(address);
}

WC_DEVICE void store_bits(uint64_t address, uint64_t bits, unsigned size) {
    if (size == 4)
        store(address, uint32_t(bits));
    else if (size == 2)
        store(address, uint16_t(bits));
    else if (size == 8)
        store(address, bits);
    else
        store(address, uint8_t(bits));
}

/* As arguments both are computed, which makes a selection and not a branch. */
template <class T> WC_DEVICE T number_or_nan(float value, T number, T nan) {
    return value == value ? number : nan;
}

WC_DEVICE float to_float(uint64_t bits, int dtype) {
    uint32_t low = uint32_t(bits);
    if (dtype == WCAST_FLOAT32)
        return __uint_as_float(low);
    if (dtype == WCAST_BFLOAT16)
        return __uint_as_float(low << 16);
    float value = dtype == WCAST_FLOAT16 ? __half2float(__ushort_as_half(uint16_t(low)))
                                         : __double2float_rn(__longlong_as_double(bits));
    uint32_t nan = dtype == WCAST_FLOAT16
                       ? (low & 0x8000) << 16 | low << 13
                       : (uint32_t(bits >> 32) & 0x80000000) | (uint32_t(bits >> 29) & 0x7fffff);
    return number_or_nan(value, value, __uint_as_float(nan | 0x7fc00000));
}

WC_DEVICE uint64_t from_float(float value, int dtype) {
    uint32_t bits = __float_as_uint(value);
    if (dtype == WCAST_FLOAT32)
        return bits;
    if (dtype == WCAST_BFLOAT16)
        return number_or_nan(value, bits + 0x7fff + (bits >> 16 & 1), bits | 0x400000) >> 16;
    if (dtype == WCAST_FLOAT16)
        return number_or_nan<uint32_t>(value, __half_as_ushort(__float2half_rn(value)),
                                       (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x3ff));
    return number_or_nan<uint64_t>(value, __double_as_longlong(double(value)),
                                   uint64_t(bits >> 31) << 63 | 0x7ff8ULL << 48 |
                                       uint64_t(bits) << 29);
}

WC_DEVICE uint64_t convert(uint64_t bits, int to, int from) {
    return to == from ? bits : from_float(to_float(bits, from), to);
}

/* Calls use(constant) with a dtype that casts as a constant, for which `use` is compiled. */
template <class Use> WC_DEVICE void with_float_dtype(int dtype, Use use) {
    if (dtype == WCAST_FLOAT32)
        use(std::integral_constant<int, WCAST_FLOAT32>());
    else if (dtype == WCAST_BFLOAT16)
        use(std::integral_constant<int, WCAST_BFLOAT16>());
    else if (dtype == WCAST_FLOAT16)
        use(std::integral_constant<int, WCAST_FLOAT16>());
    else
        use(std::integral_constant<int, WCAST_FLOAT64>());
}

/* Index it only with constants, in unrolled loops, and it stays in registers. */
template <unsigned BYTES> struct packet {
    static_assert(BYTES % VECTOR == 0, "whole vectors");
    uint32_t words[BYTES / 4];

    template <unsigned SIZE> __device__ __forceinline__ uint64_t get(unsigned i) const {
        if constexpr (SIZE == 8)
            return uint64_t(words[2 * i + 1]) << 32 | words[2 * i];
        else if constexpr (SIZE == 4)
            return words[i];
        else
            return words[i / 2] >> i % 2 * 16 & 0xffff;
    }

    /* Elements must be set in rising order. */
    template <unsigned SIZE> __device__ __forceinline__ void set(unsigned i, uint64_t bits) {
        unsigned word = i * SIZE / 4, shift = i * SIZE % 4 * 8;
        words[word] = (shift ? words[word] : 0) | uint32_t(bits) << shift;
        if constexpr (SIZE == 8)
            words[word + 1] = uint32_t(bits >> 32);
    }
};

/* With accesses of WIDTH bytes, to which the address must be aligned. */
template <unsigned BYTES, unsigned WIDTH = VECTOR, bool MUTABLE = false>
WC_DEVICE packet<BYTES> load_packet(uint64_t address) {
    packet<BYTES> loaded;
#pragma unroll
    for (unsigned i = 0; i < BYTES / WIDTH; i++) {
        if constexpr (WIDTH == VECTOR) {
            uint4 vector = load_either<uint4, MUTABLE>(address + i * VECTOR);
            uint32_t *words = loaded.words + 4 * i;
            words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
        } else {
            loaded.template set<WIDTH>(i, load_bits<MUTABLE>(address + i * WIDTH, WIDTH));
        }
    }
    return loaded;
}

/* In PTX, since the compiler splits a uint4 of computed floats into four stores. */
template <unsigned BYTES> WC_DEVICE void store_packet(uint64_t address, const packet<BYTES> &from) {
#pragma unroll
    for (unsigned i = 0; i < BYTES / VECTOR; i++) {
        const uint32_t *words = from.words + 4 * i;
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address + i * VECTOR),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
}

template <int TO, int FROM, unsigned BYTES>
WC_DEVICE auto cast_packet(const packet<BYTES> &before) {
    constexpr unsigned COUNT = BYTES / float_size(FROM);
    packet<COUNT * float_size(TO)> after;
#pragma unroll
    for (unsigned i = 0; i < COUNT; i++) {
        float value = to_float(before.template get<float_size(FROM)>(i), FROM);
        after.template set<float_size(TO)>(i, from_float(value, TO));
    }
    return after;
}

} // namespace wc

#endif
