/* Passes PyTorch's CUDA calls on to the simulator, and adds the few that only PyTorch makes.
 *
 * PyTorch's kernels are machine code, which the simulator cannot run. They register with the real
 * runtime instead, so launching one fails here with "invalid device function". A call that this
 * file lacks reaches the real runtime too, which reports that there is no driver. */
#include "gpusim.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

/* Defines `name`, under the real runtime's symbol version, as the simulator's function. */
#define FORWARD(name)                                                                              \
    extern __typeof__(name) simulated_##name;                                                      \
    __asm__(".symver simulated_" #name ", " #name "@libgpusim.so");                                \
    __attribute__((used)) static __typeof__(name) *find_##name(void) {                             \
        return simulated_##name;                                                                   \
    }                                                                                              \
    __typeof__(name)(name) __attribute__((ifunc("find_" #name)))

/* What nvcc's generated code calls for <<< >>>. No C header declares them. */
cudaError_t __cudaGetKernel(const void **kernel, const void *stub);
cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 threads, void **arguments,
                               size_t shared_bytes, cudaStream_t stream);

FORWARD(__cudaGetKernel);
FORWARD(__cudaLaunchKernel);
FORWARD(cudaDeviceCanAccessPeer);
FORWARD(cudaDeviceEnablePeerAccess);
FORWARD(cudaDeviceGetAttribute);
FORWARD(cudaDeviceSynchronize);
FORWARD(cudaDriverGetVersion);
FORWARD(cudaEventCreate);
FORWARD(cudaEventCreateWithFlags);
FORWARD(cudaEventDestroy);
FORWARD(cudaEventElapsedTime);
FORWARD(cudaEventQuery);
FORWARD(cudaEventRecord);
FORWARD(cudaEventSynchronize);
FORWARD(cudaFree);
FORWARD(cudaFreeHost);
FORWARD(cudaFuncGetAttributes);
FORWARD(cudaGetDevice);
FORWARD(cudaGetDeviceCount);
FORWARD(cudaGetDeviceProperties);
FORWARD(cudaGetErrorName);
FORWARD(cudaGetErrorString);
FORWARD(cudaGetLastError);
FORWARD(cudaHostAlloc);
FORWARD(cudaHostRegister);
FORWARD(cudaHostUnregister);
FORWARD(cudaLaunchKernel);
FORWARD(cudaMalloc);
FORWARD(cudaMemGetInfo);
FORWARD(cudaMemcpy);
FORWARD(cudaMemcpyAsync);
FORWARD(cudaMemsetAsync);
FORWARD(cudaPeekAtLastError);
FORWARD(cudaPointerGetAttributes);
FORWARD(cudaSetDevice);
FORWARD(cudaStreamCreate);
FORWARD(cudaStreamCreateWithFlags);
FORWARD(cudaStreamDestroy);
FORWARD(cudaStreamIsCapturing);
FORWARD(cudaStreamQuery);
FORWARD(cudaStreamSynchronize);
FORWARD(cudaStreamWaitEvent);
FORWARD(cudaThreadExchangeStreamCaptureMode);

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    *leastPriority = 0;
    *greatestPriority = -1;
    return cudaSuccess;
}

/* A priority promises no order, so the simulator has none. */
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
    (void)priority;
    return simulated_cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    if (flags != cudaEventRecordDefault)
        gpusim_violation("cudaEventRecordWithFlags: flags %#x are not simulated", flags);
    return simulated_cudaEventRecord(event, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dstDevice, const void *src, int srcDevice,
                                size_t count, cudaStream_t stream) {
    (void)dstDevice, (void)srcDevice;
    return simulated_cudaMemcpyAsync(dst, src, count, cudaMemcpyDeviceToDevice, stream);
}

#if CUDART_VERSION >= 13000
/* The other results are defined only during a capture, which PyTorch cannot begin here. */
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out, cudaGraph_t *graph_out,
                                     const cudaGraphNode_t **dependencies_out,
                                     const cudaGraphEdgeData **edgeData_out,
                                     size_t *numDependencies_out) {
    (void)id_out, (void)graph_out, (void)dependencies_out, (void)edgeData_out;
    (void)numDependencies_out;
    return simulated_cudaStreamIsCapturing(stream, captureStatus_out);
}
#endif

CUresult cuInit(unsigned Flags) {
    return Flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active) {
    *flags = 0;
    *active = (int)gpusim_counter("context_on", dev);
    return CUDA_SUCCESS;
}
