/* The host kernels, compiled for NEON, which every aarch64 CPU has. */
#include "kernels/host/isa.h"

#ifdef __aarch64__
#include "kernels/host/neon.h"

#include "kernels/host/loops.h"

static bool is_supported(void) {
    return true;
}

const wc_isa wc_isa_neon = {.name = "neon", .is_supported = is_supported, WC_ISA_LOOPS};
#endif
