/* Starting CUDA, and borrowing a thread's current device.
 *
 * A thread that never chose a device reports device 0, and "restoring" that with cudaSetDevice
 * would build a context there, at hundreds of MiB. So the driver's own current context, which may
 * be none, is what is saved and put back. */
#include "device/cuda/runtime.h"

#include "device/cleanup.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#define FORK_REMEDY "a process forked after CUDA started cannot use it, so spawn it"

typedef int get_context(struct CUctx_st **);
typedef int set_context(struct CUctx_st *);
typedef int record_context(struct CUctx_st *, cudaEvent_t);

static _Atomic(get_context *) context_get;
static _Atomic(set_context *) context_set; /* stored last: once it is set, CUDA has started */
static bool forked; /* after that: CUDA's locks may be held by threads that are not here */

static void note_fork(void) {
    forked = true;
}

static void stop_cleanup(void *unused) {
    (void)unused;
    wc_cleanup_stop();
}

int __cxa_thread_atexit_impl(void (*destructor)(void *), void *argument, void *library);

/* CUDA must not be called after main, and the cleanup thread outlives every handle. memory.c stops
 * it in an exit handler, but a destructor of the main thread's runs earlier still. */
__attribute__((constructor)) static void stop_cleanup_after_main(void) {
    if (gettid() == getpid())
        __cxa_thread_atexit_impl(stop_cleanup, NULL, &forked);
}

void wc_cuda_explain(cudaError_t error, const char *call) {
    cudaGetLastError();
    wc_set_message("%s failed: %s (error %d)", call, cudaGetErrorString(error), error);
}

static wcast_status explain_absence(cudaError_t error) {
    int driver = 0;
    cudaGetLastError();
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "CUDA is unavailable: no NVIDIA driver is installed");
    if (error == cudaErrorInsufficientDriver)
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "CUDA is unavailable: the driver is for CUDA %d and this build needs %d; "
                       "update it, or build weightcast with the older toolkit",
                       driver / 1000, CUDART_VERSION / 1000);
    return wc_fail(WCAST_ERR_UNAVAILABLE, "CUDA is unavailable: %s%s", cudaGetErrorString(error),
                   error == cudaErrorInitializationError ? "; " FORK_REMEDY : "");
}

/* `release` is the CUDA release whose form of the function is wanted, such as 12050 for 12.5. */
static wcast_status find_in_driver(const char *name, unsigned release, void **function) {
#if CUDART_VERSION >= 13000
    WC_TRY(WC_CUDA(cudaGetDriverEntryPointByVersion, name, function, release, cudaEnableDefault,
                   NULL));
#else
    (void)release;
    WC_TRY(WC_CUDA(cudaGetDriverEntryPoint, name, function, cudaEnableDefault, NULL));
#endif
    return *function ? WCAST_OK : wc_fail(WCAST_ERR_UNAVAILABLE, "the CUDA driver lacks %s", name);
}

wcast_status wc_cuda_start(void) {
    if (forked)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "CUDA is unavailable: " FORK_REMEDY);
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess || count == 0)
        return explain_absence(error ? error : cudaErrorNoDevice);
    if (atomic_load(&context_set))
        return WCAST_OK;
    void *get = NULL, *set = NULL;
    WC_TRY(find_in_driver("cuCtxGetCurrent", 12000, &get));
    WC_TRY(find_in_driver("cuCtxSetCurrent", 12000, &set));
    if (pthread_atfork(NULL, NULL, note_fork) != 0) /* a second one is harmless */
        return wc_fail_memory();
    atomic_store(&context_get, (get_context *)get);
    atomic_store(&context_set, (set_context *)set);
    return WCAST_OK;
}

wcast_status wc_cuda_enter(wcast_device device, wc_cuda_scope *scope) {
    int error = atomic_load(&context_get)(&scope->previous);
    if (error != 0)
        return wc_fail(WCAST_ERR_DEVICE, "cuCtxGetCurrent failed (error %d)", error);
    WC_TRY(WC_CUDA(cudaSetDevice, WCAST_CUDA_ORDINAL(device)));
    /* If the exchange fails there is nothing to put back, and the next call reports the cause. */
    scope->capture_mode = cudaStreamCaptureModeRelaxed;
    wc_cuda_ignore(cudaThreadExchangeStreamCaptureMode(&scope->capture_mode));
    return WCAST_OK;
}

void wc_cuda_leave(const wc_cuda_scope *scope) {
    enum cudaStreamCaptureMode mode = scope->capture_mode;
    if (mode != cudaStreamCaptureModeRelaxed)
        wc_cuda_ignore(cudaThreadExchangeStreamCaptureMode(&mode));
    atomic_load (&context_set)(scope->previous);
}

wcast_status wc_cuda_adopt_thread(wcast_device device) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    WC_TRY(WC_CUDA(cudaSetDevice, WCAST_CUDA_ORDINAL(device)));
    return WC_CUDA(cudaThreadExchangeStreamCaptureMode, &mode);
}

/* The driver numbers its errors as the runtime does. */
wcast_status wc_cuda_record_all(cudaEvent_t event) {
    void *record = NULL;
    if (find_in_driver("cuCtxRecordEvent", 12050, &record) != WCAST_OK)
        return wc_cuda_status(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    struct CUctx_st *context = NULL;
    WC_TRY(wc_cuda_status((cudaError_t)atomic_load(&context_get)(&context), "cuCtxGetCurrent"));
    int error = ((record_context *)record)(context, event);
    return wc_cuda_status((cudaError_t)error, "cuCtxRecordEvent");
}
