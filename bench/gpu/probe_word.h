/* The probes' kernels, each of one thread and one word of four bytes. */
#ifndef BENCH_PROBE_WORD_H
#define BENCH_PROBE_WORD_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Unlike cudaMemcpy, it gives the driver no chance to look up its addresses: only the GPU's page
 * tables decide what it may do. */
cudaError_t copy_word(void *to, const void *from, cudaStream_t stream);

/* A kernel as long as the caller likes: it reads the word that many times, and then sets it to 1.
 */
cudaError_t set_word_slowly(void *word, unsigned reads, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
