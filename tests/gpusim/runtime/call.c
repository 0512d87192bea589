/* What every CUDA call goes through: the lock, the rules on when CUDA may be called, and errors. */
#include "sim.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

cudaError_t device_error;
_Thread_local bool inside_work;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t used = PTHREAD_COND_INITIALIZER;
static atomic_int arrivals; /* threads that want the lock; only a hint, so relaxed */
static bool configured, forked;
static _Thread_local bool exiting;
static _Thread_local cudaError_t last_error, injected_error;

/* Work already runs under the lock, so there this takes nothing. */
bool lock_unconfigured(void) {
    if (inside_work)
        return false;
    atomic_fetch_add_explicit(&arrivals, 1, memory_order_relaxed);
    pthread_mutex_lock(&mutex);
    atomic_fetch_sub_explicit(&arrivals, 1, memory_order_relaxed);
    return true;
}

bool lock_scope(void) {
    bool taken = lock_unconfigured();
    if (!configured)
        read_environment();
    configured = true;
    return taken;
}

void unlock_scope(const bool *taken) {
    if (!*taken)
        return;
    wake_paused();
    pthread_mutex_unlock(&mutex);
}

bool lock_is_wanted(void) {
    return atomic_load_explicit(&arrivals, memory_order_relaxed) != 0;
}

void wake_paused(void) {
    pthread_cond_broadcast(&used);
}

void pause_ns(long timeout_ns) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += timeout_ns;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(&used, &mutex, &until);
}

/* The threads that held the lock, or waited for it, do not exist in the child. */
static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    used = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    atomic_store_explicit(&arrivals, 0, memory_order_relaxed);
    forked = counters.initialised;
}

static void note_exit(void *unused) {
    (void)unused;
    exiting = true;
}

/* exit() runs its thread's destructors before any atexit handler or library destructor. */
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *argument, void *library);

__attribute__((constructor)) static void watch_process(void) {
    pthread_atfork(NULL, NULL, after_fork);
    if (gettid() == getpid())
        __cxa_thread_atexit_impl(note_exit, NULL, &mutex);
}

cudaError_t begin_call(const char *name, int traits) {
    if (inside_work)
        gpusim_violation("%s was called from a host function", name);
    if (exiting)
        gpusim_violation("%s was called after main", name);
    counters.calls += (traits & FALLIBLE) != 0;
    REQUIRE(!forked || traits & CACHED, cudaErrorInitializationError);
    TRY(find_devices());
    counters.initialised = 1;
    injected_error = cudaSuccess;
    if (traits & FALLIBLE && strikes(&settings.fail_call))
        injected_error = traits & ALLOCATES ? cudaErrorMemoryAllocation : cudaErrorUnknown;
    if (!(traits & COMPLETES))
        TRY(traits & CONTEXT ? call_status() : injected_error);
    if (traits & CONTEXT)
        counters.context_on[current_device] = context_bound = true;
    return traits & UNSAFE ? check_unsafe_call() : cudaSuccess;
}

cudaError_t call_status(void) {
    TRY(device_error);
    TRY(injected_error);
    return cudaSuccess;
}

cudaError_t fail(cudaError_t error) {
    if (error != cudaErrorNotReady)
        last_error = error;
    return error;
}

cudaError_t cudaPeekAtLastError(void) {
    LOCKED;
    return device_error ? device_error : last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

#define ERROR(code, text)                                                                          \
    { code, #code, text }
static const struct error {
    cudaError_t code;
    const char *name, *text;
} errors[] = {
    ERROR(cudaSuccess, "no error"),
    ERROR(cudaErrorInvalidValue, "invalid argument"),
    ERROR(cudaErrorMemoryAllocation, "out of memory"),
    ERROR(cudaErrorInitializationError, "initialization error"),
    ERROR(cudaErrorInvalidConfiguration, "invalid configuration argument"),
    ERROR(cudaErrorInsufficientDriver,
          "CUDA driver version is insufficient for CUDA runtime version"),
    ERROR(cudaErrorInvalidDeviceFunction, "invalid device function"),
    ERROR(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR(cudaErrorPeerAccessUnsupported, "peer access is not supported between these two devices"),
    ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    ERROR(cudaErrorIllegalState, "the operation cannot be performed in the present state"),
    ERROR(cudaErrorNotReady, "device not ready"),
    ERROR(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
    ERROR(cudaErrorPeerAccessAlreadyEnabled, "peer access is already enabled"),
    ERROR(cudaErrorHostMemoryAlreadyRegistered,
          "part or all of the requested memory range is already mapped"),
    ERROR(cudaErrorHostMemoryNotRegistered,
          "pointer does not correspond to a registered memory region"),
    ERROR(cudaErrorNotSupported, "operation not supported"),
    ERROR(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    ERROR(cudaErrorStreamCaptureInvalidated,
          "operation failed due to a previous error during capture"),
    ERROR(cudaErrorStreamCaptureImplicit,
          "operation would make the legacy stream depend on a capturing blocking stream"),
    ERROR(cudaErrorCapturedEvent,
          "operation not permitted on an event last recorded in a capturing stream"),
    ERROR(cudaErrorUnknown, "unknown error"),
};

static struct error describe(cudaError_t code) {
    for (size_t i = 0; i < COUNT_OF(errors); i++)
        if (errors[i].code == code)
            return errors[i];
    return (struct error){code, "unrecognized error code", "unrecognized error code"};
}

const char *cudaGetErrorName(cudaError_t error) {
    return describe(error).name;
}

const char *cudaGetErrorString(cudaError_t error) {
    return describe(error).text;
}
