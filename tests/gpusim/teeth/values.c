/* cuStreamWriteValue64. */
#include "rule.h"

#include <sys/mman.h>

typedef int value_writer(cudaStream_t stream, void *address, uint64_t value, unsigned flags);

static cudaError_t write_value(cudaStream_t stream, void *address, uint64_t value) {
    void *found = NULL;
#if CUDART_VERSION >= 13000
    CUDA(cudaGetDriverEntryPointByVersion("cuStreamWriteValue64", &found, 12000, 0, NULL));
#else
    CUDA(cudaGetDriverEntryPoint("cuStreamWriteValue64", &found, 0, NULL));
#endif
    return ((value_writer *)found)(stream, address, value, 0);
}

RACE(a_value_is_written_only_when_its_stream_gets_there) {
    uint64_t *flag = (uint64_t *)pinned_memory(SMALL);
    cudaStream_t stream = new_stream();
    CUDA(cudaMemsetAsync(flag, 1, SMALL, stream));
    CUDA(write_value(stream, flag, UINT64_C(7) << 40));
    if (!wrong)
        CUDA(cudaStreamSynchronize(stream));
    if (*flag != UINT64_C(7) << 40)
        FAIL(WRONG_DATA);
}

RULE(a_value_goes_to_the_device_pointer_of_registered_memory, "cuStreamWriteValue64") {
    void *host = mapped_pages(PAGE, PROT_READ | PROT_WRITE), *mapped = NULL;
    CUDA(cudaHostRegister(host, PAGE, cudaHostRegisterMapped));
    CUDA(cudaHostGetDevicePointer(&mapped, host, 0));
    CUDA(write_value(NULL, wrong ? host : mapped, 7));
    CUDA(cudaStreamSynchronize(NULL));
    CHECK_EQ(*(uint64_t *)host, 7);
}

RULE(a_value_is_aligned, "cudaErrorInvalidValue") {
    CUDA(write_value(NULL, device_memory(SMALL) + (wrong ? 4 : 8), 7));
}
