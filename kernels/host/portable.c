/* The host kernels, compiled from plain C. */
#include "kernels/host/isa.h"

#include "kernels/host/portable.h"

#include "kernels/host/loops.h"

static bool is_supported(void) {
    return true;
}

const wc_isa wc_isa_portable = {.name = "portable", .is_supported = is_supported, WC_ISA_LOOPS};
