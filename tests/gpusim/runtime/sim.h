/* What the parts of the simulated runtime share. One lock guards all of it. */
#ifndef GPUSIM_SIM_H
#define GPUSIM_SIM_H

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "base.h"

/* control.c */

enum { MULTIPROCESSORS = 2, THREADS_PER_MULTIPROCESSOR = 1024 };

typedef struct sim_settings {
    long gpus, no_driver, seed, peer_access, memory_mib, out_of_memory, ipc_refused, ipc_zeros;
    long old_driver, orphan_faults, register_fails, no_read_only, device_error, fail_call;
} sim_settings;

extern sim_settings settings;
extern gpusim_counters counters;

void read_environment(void);
void count_sync(void);
uint64_t random_below(uint64_t limit);

/* Counts a setting down, and says whether this was the step that it named. */
bool strikes(long *countdown);

/* call.c */

enum call_traits {
    FALLIBLE = 1,   /* FAIL_CALL may strike it */
    CONTEXT = 2,    /* creates the current device's context, and reports a device error */
    UNSAFE = 4,     /* ruins a graph capture, unless the thread's mode allows it */
    COMPLETES = 8,  /* does its job in spite of an error, which it returns with call_status() */
    ALLOCATES = 16, /* an injected failure is cudaErrorMemoryAllocation */
    CACHED = 32,    /* the runtime knows the answer, so it succeeds even in a forked child */
    ORDINARY = FALLIBLE | CONTEXT,
    RELEASES = CONTEXT | COMPLETES,
    WAITS = ORDINARY | UNSAFE | COMPLETES,
};

/* Holds the lock until the end of the scope. */
#define LOCKED __attribute__((cleanup(unlock_scope), unused)) bool locked = lock_scope()

#define TRY(call)                                                                                  \
    do {                                                                                           \
        cudaError_t failure = (call);                                                              \
        if (failure != cudaSuccess)                                                                \
            return fail(failure);                                                                  \
    } while (0)

#define REQUIRE(condition, error) TRY((condition) ? cudaSuccess : (error))

/* Opens every CUDA call. */
#define CALL(traits)                                                                               \
    LOCKED;                                                                                        \
    TRY(begin_call(__func__, traits))

extern cudaError_t device_error; /* lasts until the process ends */
extern _Thread_local bool inside_work;

bool lock_scope(void);
bool lock_unconfigured(void); /* for code that runs before main can set the environment */
void unlock_scope(const bool *taken);
cudaError_t begin_call(const char *name, int traits);
cudaError_t call_status(void);

/* Records the thread's last error, and returns it. */
cudaError_t fail(cudaError_t error);

/* Releases the lock until another thread has used it, or at most that long. */
void pause_ns(long timeout_ns);
void wake_paused(void);
bool lock_is_wanted(void);

/* device.c */

extern _Thread_local int current_device;
extern _Thread_local bool context_bound; /* a new thread has none, whatever others have made */

cudaError_t find_devices(void);
bool is_device(int device);
int gpu_of(int device); /* the same in every process, whatever CUDA_VISIBLE_DEVICES says */
bool has_peer_enabled(int device, int peer);

/* capture.c */

cudaError_t check_unsafe_call(void);

#endif
