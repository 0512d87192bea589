/* The host kernels, compiled for AVX2. */
#include "kernels/host/isa.h"

#ifdef __x86_64__
#include "kernels/host/avx2.h"

#include "kernels/host/loops.h"

#include <cpuid.h>

static bool is_supported(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && wc_has_x86_bits() &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const wc_isa wc_isa_avx2 = {.name = "avx2", .is_supported = is_supported, WC_ISA_LOOPS};
#endif
