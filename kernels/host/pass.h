/* Runs any host kernel over a table of ops, on several threads and in the default float mode. */
#ifndef WC_KERNELS_HOST_PASS_H
#define WC_KERNELS_HOST_PASS_H

#include "kernels/op.h"

/* Works through [part->begin, part->end) on this thread. */
typedef void wc_host_kernel(const wc_copy *part, const void *arguments, bool stream);

typedef struct wc_pass {
    const wc_copy *table; /* not empty */
    wc_host_kernel *kernel;
    const void *arguments;
    bool stream;
} wc_pass;

void wc_host_pass(const wc_pass *pass, unsigned threads);

/* About how many bytes a copy of the table would move. */
uint64_t wc_host_pass_bytes(const wc_copy *copy);

/* How many threads a pass is worth that takes as long as copying this many bytes; at least 1. */
unsigned wc_host_threads_for(uint64_t bytes);

/* On this thread, a chunk at a time from the last to the first. */
void wc_host_pass_backwards(const wc_pass *pass);

#endif
