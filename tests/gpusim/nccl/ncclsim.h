/* Controls the stand-in for NCCL, a libnccl.so.2 that works between real processes on simulated
 * GPUs. Ranks with different NCCL_HOSTID count as different hosts, as they do for the real one. */
#ifndef NCCLSIM_H
#define NCCLSIM_H

#include "gpusim.h"

typedef struct ncclsim_state {
    /* Faults. */
    _Atomic size_t stall_from_bytes; /* a broadcast this large or larger stops half way; 0: none */
    _Atomic bool abort_hangs;

    /* This process's totals. */
    _Atomic uint64_t stalls, broadcasts, broadcast_bytes;
} ncclsim_state;

GPUSIM_API extern ncclsim_state ncclsim;

#endif
