/* Test memory over malloc and, where TEST_CUDA is defined, the CUDA runtime. The environment's
 * TEST_ON_GPU says whether this run is meant for a GPU. */
#include "memory.h"

#include <stdlib.h>

#ifdef TEST_CUDA
#include <cuda_runtime_api.h>

/* Makes the call with `device` current, and leaves the current device as it was. */
#define ON_GPU(device, call)                                                                       \
    do {                                                                                           \
        int previous = 0;                                                                          \
        CHECK_EQ(cudaGetDevice(&previous), cudaSuccess);                                           \
        CHECK_EQ(cudaSetDevice(WCAST_CUDA_ORDINAL(device)), cudaSuccess);                          \
        CHECK_EQ(call, cudaSuccess);                                                               \
        if (previous != WCAST_CUDA_ORDINAL(device))                                                \
            CHECK_EQ(cudaSetDevice(previous), cudaSuccess);                                        \
    } while (0)

static int visible_gpus(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}
#else
#define ON_GPU(device, call) FAIL("this build has no CUDA for device %d", device)

static int visible_gpus(void) {
    return 0;
}
#endif

void require_gpus(int count) {
    if (!getenv("TEST_ON_GPU"))
        skip("this run is for the host");
    if (visible_gpus() < count)
        skip(count == 1 ? "no GPU" : "too few GPUs");
}

wcast_device test_device(void) {
    if (!getenv("TEST_ON_GPU"))
        return WCAST_HOST;
    require_gpus(1);
    return WCAST_CUDA(0);
}

void *test_alloc(wcast_device device, size_t size_bytes) {
    void *memory = NULL;
    if (device == WCAST_HOST)
        CHECK_EQ(posix_memalign(&memory, 256, size_bytes), 0);
    else
        ON_GPU(device, cudaMalloc(&memory, size_bytes));
    return memory;
}

void test_free(wcast_device device, void *memory) {
    if (device == WCAST_HOST)
        free(memory);
    else
        ON_GPU(device, cudaFree(memory));
}

void test_write(wcast_device device, void *memory, const void *bytes, size_t size_bytes) {
    if (device == WCAST_HOST)
        memcpy(memory, bytes, size_bytes);
    else
        ON_GPU(device, cudaMemcpy(memory, bytes, size_bytes, cudaMemcpyHostToDevice));
    test_stream_sync(device, NULL); /* a copy from pageable memory may return early */
}

void test_read(wcast_device device, void *bytes, const void *memory, size_t size_bytes) {
    if (device == WCAST_HOST)
        memcpy(bytes, memory, size_bytes);
    else
        ON_GPU(device, cudaMemcpy(bytes, memory, size_bytes, cudaMemcpyDeviceToHost));
}

void *test_stream_create(wcast_device device) {
    void *stream = NULL;
    if (device != WCAST_HOST)
        ON_GPU(device, cudaStreamCreateWithFlags((cudaStream_t *)&stream, cudaStreamNonBlocking));
    return stream;
}

void test_stream_destroy(wcast_device device, void *stream __attribute__((unused))) {
    if (device != WCAST_HOST)
        ON_GPU(device, cudaStreamDestroy(stream));
}

void test_stream_sync(wcast_device device, void *stream __attribute__((unused))) {
    if (device != WCAST_HOST)
        ON_GPU(device, cudaStreamSynchronize(stream));
}

void test_fill(wcast_device device, void *memory, int byte, size_t size_bytes,
               void *stream __attribute__((unused))) {
    if (device == WCAST_HOST)
        memset(memory, byte, size_bytes);
    else
        ON_GPU(device, cudaMemsetAsync(memory, byte, size_bytes, stream));
}
