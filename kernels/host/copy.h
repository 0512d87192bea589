/* Executes a table of ops on the CPU. */
#ifndef WC_KERNELS_HOST_COPY_H
#define WC_KERNELS_HOST_COPY_H

#include "kernels/host/isa.h"

/* Chooses the instruction set, the kind of store and the number of threads. On return every store,
 * streaming ones included, is ordered before the caller's next. Any thread may call it. */
void wc_host_copy(const wc_copy *copy);

/* The same for one portion of a larger copy, whose size decides whether stores go past the
 * cache. */
void wc_host_copy_portion(const wc_copy *copy, uint64_t whole_bytes);

/* The same with those choices made, for a copy that is not empty. */
void wc_host_copy_with(const wc_copy *copy, const wc_isa *isa, bool stream, unsigned threads);

#endif
