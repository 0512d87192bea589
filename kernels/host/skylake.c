/* The AVX-512 kernels, with long copies tuned for Skylake, Cascade Lake and Cooper Lake servers.
 *
 * On those CPUs streaming stores alone are no faster than memcpy: a core is limited by how many
 * lines it has in flight. It keeps the most when a third of an op is streamed and the rest is
 * stored as usual behind a prefetch, all in 32-byte moves. */
#include "kernels/host/isa.h"

#ifdef __x86_64__
#include "kernels/host/avx512.h"

#include <cpuid.h>

enum { FETCH_AHEAD_BYTES = 1024 };

WC_VECTOR void copy_line_fetching_ahead(char *dst, const char *src, bool stream) {
    __builtin_prefetch(src + FETCH_AHEAD_BYTES);
    if (!stream)
        __builtin_prefetch(dst + FETCH_AHEAD_BYTES, 1);
    __m256i low = _mm256_loadu_si256((const void *)src);
    __m256i high = _mm256_loadu_si256((const void *)(src + 32));
    wc_store_halves(dst, low, stream);
    wc_store_halves(dst + 32, high, stream);
}

#define WC_STREAM_PARTS 3
#define WC_STREAM_LINE(dst, src, part) copy_line_fetching_ahead(dst, src, (part) == 1)
#include "kernels/host/loops.h"

static bool is_supported(void) {
    return wc_isa_avx512.is_supported();
}

static bool is_suited(void) {
    enum { FAMILY_AND_MODEL = 0x0fff0ff0, FAMILY_6_MODEL_85 = 0x00050650 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __builtin_cpu_is("intel") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (eax & FAMILY_AND_MODEL) == FAMILY_6_MODEL_85;
}

/* Fetching ahead pays soon after a copy outgrows the core's own cache. */
const wc_isa wc_isa_skylake = {.name = "skylake",
                               .is_supported = is_supported,
                               .is_suited = is_suited,
                               .cache_bytes = 4 << 20,
                               WC_ISA_LOOPS};
#endif
