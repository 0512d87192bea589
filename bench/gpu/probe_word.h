/* A kernel that copies four bytes. Unlike cudaMemcpy, it gives the driver no chance to look up its
 * addresses: only the GPU's page tables decide what it may do. */
#ifndef BENCH_PROBE_WORD_H
#define BENCH_PROBE_WORD_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t copy_word(void *to, const void *from, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
