/* What every file that calls CUDA needs: its errors as ours, and the right device current. */
#ifndef WC_DEVICE_CUDA_RUNTIME_H
#define WC_DEVICE_CUDA_RUNTIME_H

#include "device/gpu.h"

#include <cuda_runtime_api.h>

/* Sets the message for a failed call, and clears the runtime's own record of it. */
void wc_cuda_explain(cudaError_t error, const char *call);

static inline wcast_status wc_cuda_status(cudaError_t error, const char *call) {
    if (error == cudaSuccess)
        return WCAST_OK;
    wc_cuda_explain(error, call);
    return error == cudaErrorMemoryAllocation ? WCAST_ERR_NO_MEMORY : WCAST_ERR_DEVICE;
}

#define WC_CUDA(function, ...) wc_cuda_status(function(__VA_ARGS__), #function)

/* For clean-up, where an error is of no use and must not replace the thread's message. */
static inline void wc_cuda_ignore(cudaError_t error) {
    if (error != cudaSuccess)
        cudaGetLastError();
}

/* Initialises CUDA, or says why it cannot be used. The rest of this file needs it done. */
wcast_status wc_cuda_start(void);

/* The context that a thread had, which may be none, and its capture mode. */
typedef struct wc_cuda_scope {
    struct CUctx_st *previous;
    enum cudaStreamCaptureMode capture_mode;
} wc_cuda_scope;

/* Makes `device` current until the leave that must follow a success. Meanwhile the thread may
 * allocate, wait and release without ruining a graph capture, its own or another thread's. */
wcast_status wc_cuda_enter(wcast_device device, wc_cuda_scope *scope);
void wc_cuda_leave(const wc_cuda_scope *scope);

wcast_status wc_cuda_adopt_thread(wcast_device device);

/* Makes the event stand for all the work queued so far on the current device, on whatever stream.
 * Before CUDA 12.5, which has no call for that, this waits for the work instead. */
wcast_status wc_cuda_record_all(cudaEvent_t event);

#endif
