/* The host kernels, compiled for AVX-512. */
#include "kernels/host/isa.h"

#ifdef __x86_64__
#include "kernels/host/avx512.h"

#include "kernels/host/loops.h"

static bool is_supported(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           wc_has_x86_bits();
}

const wc_isa wc_isa_avx512 = {.name = "avx512", .is_supported = is_supported, WC_ISA_LOOPS};
#endif
