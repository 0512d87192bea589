/* The two driver calls that save and restore a thread's context. Unlike cudaSetDevice, neither
 * creates one. */
#include "sim.h"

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

static cudaError_t find_entry_point(const char *symbol, void **function,
                                    enum cudaDriverEntryPointQueryResult *result) {
    CALL(FALLIBLE);
    if (strcmp(symbol, "cuCtxGetCurrent") == 0)
        *function = (void *)get_context;
    else if (strcmp(symbol, "cuCtxSetCurrent") == 0)
        *function = (void *)set_context;
    else
        gpusim_violation("the driver's %s is not simulated", symbol);
    if (result)
        *result = cudaDriverEntryPointSuccess;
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
