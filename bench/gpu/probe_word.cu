/* The kernels of probe_word.h. */
#include "probe_word.h"

__global__ void copy_word_kernel(unsigned *to, const unsigned *from) {
    *to = *from;
}

cudaError_t copy_word(void *to, const void *from, cudaStream_t stream) {
    void *arguments[] = {&to, &from};
    return cudaLaunchKernel((const void *)copy_word_kernel, 1, 1, arguments, 0, stream);
}

/* The word is 0 or 1. Each address depends on the read before, so that no two reads overlap. */
__global__ void set_word_slowly_kernel(volatile unsigned *word, unsigned reads) {
    unsigned value = 0;
    while (reads-- > 0)
        value = word[value / 2];
    word[value / 2] = 1;
}

cudaError_t set_word_slowly(void *word, unsigned reads, cudaStream_t stream) {
    void *arguments[] = {&word, &reads};
    return cudaLaunchKernel((const void *)set_word_slowly_kernel, 1, 1, arguments, 0, stream);
}
