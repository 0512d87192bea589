/* The host kernels, compiled for NEON and the CRC instructions, which Armv8.1 requires. */
#include "kernels/host/isa.h"

#ifdef __aarch64__
#include "kernels/host/neon.h"

#include "kernels/host/loops.h"

#include <sys/auxv.h>

static bool is_supported(void) {
    return getauxval(AT_HWCAP) & HWCAP_CRC32;
}

const wc_isa wc_isa_neon = {.name = "neon", .is_supported = is_supported, WC_ISA_LOOPS};
#endif
