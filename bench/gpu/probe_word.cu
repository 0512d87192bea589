/* The kernel of probe_word.h. */
#include "probe_word.h"

__global__ void copy_word_kernel(unsigned *to, const unsigned *from) {
    *to = *from;
}

cudaError_t copy_word(void *to, const void *from, cudaStream_t stream) {
    void *arguments[] = {&to, &from};
    return cudaLaunchKernel((const void *)copy_word_kernel, 1, 1, arguments, 0, stream);
}
