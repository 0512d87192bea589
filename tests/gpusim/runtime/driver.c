/* The driver's calls: those that save, restore and record a thread's context, and the write of a
 * value from a stream. Unlike the runtime's calls, none creates a context. */
#include "block.h"
#include "queue.h"

#include <stdatomic.h>

/* A context is the address of its device's counter. */
static int get_context(uint64_t **context) {
    LOCKED;
    TRY(begin_call("cuCtxGetCurrent", 0));
    *context = context_bound ? &counters.context_on[current_device] : NULL;
    return 0;
}

static int set_context(const uint64_t *context) {
    LOCKED;
    TRY(begin_call("cuCtxSetCurrent", 0));
    context_bound = context != NULL;
    current_device = context ? (int)(context - counters.context_on) : 0;
    if (context && !(is_device(current_device) && *context))
        gpusim_violation("cuCtxSetCurrent was given something that is no context");
    return 0;
}

static int record_context(const uint64_t *context, cudaEvent_t event) {
    LOCKED;
    TRY(begin_call("cuCtxRecordEvent", FALLIBLE));
    REQUIRE(context, cudaErrorDeviceUninitialized);
    TRY(call_status());
    return record_device(event, (int)(context - counters.context_on));
}

typedef struct value_write {
    int device;
    uint64_t address, value;
} value_write;

static _Atomic uint64_t *target_of(const value_write *write) {
    block *holder = block_reached(write->device, write->address, sizeof write->value, true,
                                  "cuStreamWriteValue64");
    return (void *)(holder->bytes + (write->address - holder->address));
}

static progress step_write(void *state, bool cancelled) {
    const value_write *write = state;
    if (!cancelled)
        atomic_store(target_of(write), write->value);
    return FINISHED;
}

/* The driver numbers these errors as the runtime does. */
static int write_value(cudaStream_t stream, uint64_t address, uint64_t value, unsigned flags) {
    CALL(FALLIBLE);
    REQUIRE(counters.context_on[current_device], cudaErrorDeviceUninitialized);
    TRY(call_status());
    REQUIRE(address % sizeof value == 0, cudaErrorInvalidValue);
    if (flags != 0)
        gpusim_violation("cuStreamWriteValue64 without its memory barrier is not simulated");
    TRY(check_submission(stream_of(stream)));
    value_write write = {stream_of(stream)->device, address, value};
    target_of(&write);
    submit(stream_of(stream), step_write, memcpy(zeroed(sizeof write), &write, sizeof write));
    return cudaSuccess;
}

static cudaError_t find_entry_point(const char *symbol, void **function,
                                    enum cudaDriverEntryPointQueryResult *result) {
    CALL(FALLIBLE);
    if (strcmp(symbol, "cuCtxGetCurrent") == 0)
        *function = (void *)get_context;
    else if (strcmp(symbol, "cuCtxSetCurrent") == 0)
        *function = (void *)set_context;
    else if (strcmp(symbol, "cuCtxRecordEvent") == 0)
        *function = settings.old_driver ? NULL : (void *)record_context;
    else if (strcmp(symbol, "cuStreamWriteValue64") == 0)
        *function = (void *)write_value;
    else
        gpusim_violation("the driver's %s is not simulated", symbol);
    if (result)
        *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus) {
    bool valid = cudaVersion <= CUDART_VERSION && flags == cudaEnableDefault;
    return valid ? find_entry_point(symbol, funcPtr, driverStatus) : cudaErrorInvalidValue;
}
#else
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *driverStatus) {
    return flags == cudaEnableDefault ? find_entry_point(symbol, funcPtr, driverStatus)
                                      : cudaErrorInvalidValue;
}
#endif
