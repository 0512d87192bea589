/* The table of gpu.h over the CUDA runtime: devices and memory here, queues in queue.c. */
#include "device/cuda/queue.h"
#include "device/cuda/reduce.h"

#include <stdio.h>
#include <string.h>

static_assert(sizeof(cudaIpcMemHandle_t) == WC_IPC_HANDLE_BYTES, "shared layout");

/* The body of a function that evaluates one status with `device` current. */
#define RETURN_ON(device, expression)                                                              \
    wc_cuda_scope scope;                                                                           \
    WC_TRY(wc_cuda_enter(device, &scope));                                                         \
    wcast_status status = (expression);                                                            \
    wc_cuda_leave(&scope);                                                                         \
    return status

static void release_on(wcast_device device, cudaError_t (*release)(void *), void *memory) {
    wc_cuda_scope scope;
    bool entered = wc_cuda_enter(device, &scope) == WCAST_OK;
    wc_cuda_ignore(release(memory));
    if (entered)
        wc_cuda_leave(&scope);
}

static wcast_status count(int *devices) {
    return WC_CUDA(cudaGetDeviceCount, devices);
}

static wcast_status describe(wcast_device device, wcast_gpu_info *info) {
    struct cudaDeviceProp properties;
    WC_TRY(WC_CUDA(cudaGetDeviceProperties, &properties, WCAST_CUDA_ORDINAL(device)));
    snprintf(info->name, sizeof info->name, "%s", properties.name);
    char *at = stpcpy(info->uuid, "GPU");
    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        at += snprintf(at, 4, "%s%02x", dash ? "-" : "", (unsigned char)properties.uuid.bytes[i]);
    }
    return WCAST_OK;
}

static wcast_status load_kernels(wcast_device device) {
    wc_launch_shapes unused;
    RETURN_ON(device, wc_cuda_load_kernels(&unused));
}

static wcast_status alloc_here(wcast_device device, size_t size_bytes, const char *remedy,
                               void **memory) {
    wcast_status status = WC_CUDA(cudaMalloc, memory, size_bytes);
    size_t free_bytes = 0, total_bytes = 0;
    if (status != WCAST_ERR_NO_MEMORY || cudaMemGetInfo(&free_bytes, &total_bytes) != cudaSuccess)
        return status;
    return wc_fail(status, "%zu bytes are needed on cuda:%d and %zu are free%s%s", size_bytes,
                   WCAST_CUDA_ORDINAL(device), free_bytes, remedy ? "; " : "",
                   remedy ? remedy : "");
}

static wcast_status alloc(wcast_device device, size_t size_bytes, const char *remedy,
                          void **memory) {
    RETURN_ON(device, alloc_here(device, size_bytes, remedy, memory));
}

static void free_memory(wcast_device device, void *memory) {
    release_on(device, cudaFree, memory);
}

static wcast_status count_free(wcast_device device, uint64_t *free_bytes) {
    size_t total_bytes;
    RETURN_ON(device, WC_CUDA(cudaMemGetInfo, free_bytes, &total_bytes));
}

/* cudaMemcpy would wait for the caller's default stream, and may still return early. */
static wcast_status copy_here(void *to, const void *from, size_t size_bytes) {
    cudaStream_t stream;
    WC_TRY(WC_CUDA(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking));
    wcast_status status = WC_CUDA(cudaMemcpyAsync, to, from, size_bytes, cudaMemcpyDefault, stream);
    if (status == WCAST_OK)
        status = WC_CUDA(cudaStreamSynchronize, stream);
    if (status != WCAST_OK) /* the caller is about to give the memory back */
        wc_cuda_ignore(cudaStreamSynchronize(stream));
    wc_cuda_ignore(cudaStreamDestroy(stream));
    return status;
}

static wcast_status copy(wcast_device device, void *to, const void *from, size_t size_bytes) {
    RETURN_ON(device, copy_here(to, from, size_bytes));
}

static wcast_status ipc_export(wcast_device device, void *memory, uint8_t *handle) {
    RETURN_ON(device, WC_CUDA(cudaIpcGetMemHandle, (cudaIpcMemHandle_t *)handle, memory));
}

static wcast_status ipc_open(wcast_device device, const uint8_t *handle, void **memory) {
    cudaIpcMemHandle_t value;
    memcpy(&value, handle, sizeof value);
    RETURN_ON(device, WC_CUDA(cudaIpcOpenMemHandle, memory, value, cudaIpcMemLazyEnablePeerAccess));
}

/* Unlike the other releases, this works only on the device that opened the mapping. If that cannot
 * be entered at the second try, the mapping stays until the process ends. */
static void ipc_close(wcast_device device, void *memory) {
    wc_cuda_scope scope;
    wcast_status status = wc_cuda_enter(device, &scope);
    if (status != WCAST_OK && wc_cuda_enter(device, &scope) != WCAST_OK)
        return;
    wc_cuda_ignore(cudaIpcCloseMemHandle(memory));
    wc_cuda_leave(&scope);
}

static wcast_status enable_peer_here(wcast_device peer) {
    cudaError_t error = cudaDeviceEnablePeerAccess(WCAST_CUDA_ORDINAL(peer), 0);
    if (error != cudaErrorPeerAccessAlreadyEnabled)
        return wc_cuda_status(error, "cudaDeviceEnablePeerAccess");
    wc_cuda_ignore(error);
    return WCAST_OK;
}

static wcast_status enable_peer(wcast_device device, wcast_device peer) {
    int can = 0, from = WCAST_CUDA_ORDINAL(device), to = WCAST_CUDA_ORDINAL(peer);
    WC_TRY(WC_CUDA(cudaDeviceCanAccessPeer, &can, from, to));
    if (!can)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "cuda:%d has no peer access to cuda:%d", from, to);
    RETURN_ON(device, enable_peer_here(peer));
}

static wcast_status pin(wcast_device device, void *host, size_t size_bytes, bool writable) {
    unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped |
                     (writable ? 0 : cudaHostRegisterReadOnly);
    RETURN_ON(device, WC_CUDA(cudaHostRegister, host, size_bytes, flags));
}

static void unpin(wcast_device device, void *host) {
    release_on(device, cudaHostUnregister, host);
}

static wcast_status pinned_alloc(wcast_device device, size_t size_bytes, void **host) {
    RETURN_ON(device, WC_CUDA(cudaHostAlloc, host, size_bytes,
                              cudaHostAllocPortable | cudaHostAllocMapped));
}

static void pinned_free(wcast_device device, void *host) {
    release_on(device, cudaFreeHost, host);
}

static wcast_status pinned_address(wcast_device device, void *host, void **address) {
    RETURN_ON(device, WC_CUDA(cudaHostGetDevicePointer, address, host, 0));
}

static const wc_gpu cuda = {
    .count = count,
    .describe = describe,
    .adopt_thread = wc_cuda_adopt_thread,
    .load_kernels = load_kernels,
    .alloc = alloc,
    .free = free_memory,
    .free_bytes = count_free,
    .copy = copy,
    .ipc_export = ipc_export,
    .ipc_open = ipc_open,
    .ipc_close = ipc_close,
    .enable_peer = enable_peer,
    .pin = pin,
    .unpin = unpin,
    .pinned_alloc = pinned_alloc,
    .pinned_free = pinned_free,
    .pinned_address = pinned_address,
    .queue_create = wc_queue_create,
    .queue_destroy = wc_queue_destroy,
    .submit = wc_queue_submit,
    .check_stream = wc_queue_check_stream,
    .enqueue_plan = wc_queue_plan,
    .enqueue_copy = wc_queue_copy,
    .enqueue_wait = wc_queue_wait,
    .enqueue_average = wc_queue_average,
    .enqueue_fold = wc_queue_fold,
    .enqueue_norm = wc_queue_norm,
    .drain = wc_queue_drain,
    .failed = wc_queue_failed,
};

wcast_status wc_gpu_load(const wc_gpu **gpu) {
    *gpu = &cuda;
    return wc_cuda_start();
}
