/* Controls the simulated CUDA runtime. Link with `gpusim`, or load libgpusim.so with ctypes.
 * Every function may be called from any thread. docs/internals/simulator.md lists what is enforced.
 */
#ifndef GPUSIM_H
#define GPUSIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GPUSIM_API __attribute__((visibility("default")))

/* A process that breaks a rule prints "gpusim: " and the cause, and exits with this status. */
enum { GPUSIM_VIOLATION = 86, GPUSIM_MAX_GPUS = 8 };

/* Changes a setting in this process. Each starts as the environment variable GPUSIM_<name>, which
 * is how child processes get theirs. The first three are fixed by the first CUDA call.
 *
 *   GPUS            2  GPUs in the machine; CUDA_VISIBLE_DEVICES picks among them
 *   NO_DRIVER       0  1: every call fails as it does without a driver
 *   SEED            1  decides when queued work runs, and in which order
 *   PEER_ACCESS     1  0: no GPU can reach another's memory
 *   MEMORY_MIB  16384  of each GPU, counted per process
 *   OUT_OF_MEMORY   0  1: cudaMalloc and cudaHostAlloc fail
 *   IPC_REFUSED     0  1: cudaIpcOpenMemHandle fails; 2: so does cudaIpcGetMemHandle
 *   IPC_ZEROS       0  1: cudaIpcOpenMemHandle succeeds, and the mapping reads zeros
 *   OLD_DRIVER      0  1: the driver lacks cuCtxRecordEvent, as before CUDA 12.5
 *   ORPHAN_FAULTS   0  1: using a mapping whose exporter has died is a device error
 *   REGISTER_FAILS  0  1: cudaHostRegister fails
 *   NO_READ_ONLY    0  1: the GPUs lack cudaHostRegisterReadOnly
 *   DEVICE_ERROR    0  N: the Nth kernel, copy or fill to run from now raises a sticky error 700
 *   FAIL_CALL       0  N: the Nth CUDA call from now fails once, with no effect, except that a
 *                         wait still waits. Calls that release, or that only read or switch the
 *                         thread's state, are not counted. */
GPUSIM_API void gpusim_set(const char *name, long value);

/* A setting's value. DEVICE_ERROR and FAIL_CALL count down, so 0 means the fault has struck. */
GPUSIM_API long gpusim_get(const char *name);

/* Nothing on a held stream runs, whoever waits for it. NULL is the current device's legacy one. */
GPUSIM_API void gpusim_hold(void *stream);
GPUSIM_API void gpusim_resume(void *stream);

/* This process's totals. Kernel traffic counts when the kernel runs, so synchronise first. */
typedef struct gpusim_counters {
    uint64_t calls;        /* as FAIL_CALL counts them */
    uint64_t launches;     /* of kernels */
    uint64_t kernel_loads; /* of a kernel onto a GPU, by whichever call */
    uint64_t cold_loads;   /* launches that had to load their kernel first */
    uint64_t syncs;        /* calls that may block the host until a GPU has done something */
    uint64_t thread_syncs; /* those made by the thread that reads the counters */
    uint64_t spin_waits;   /* waits for an event that lacks cudaEventBlockingSync */
    uint64_t copies, copied_bytes, fills;
    uint64_t allocations; /* the sum of the next five */
    uint64_t device_allocations, pinned_allocations, events, streams, registrations;
    uint64_t ipc_opens;
    uint64_t orphan_accesses; /* by kernels and copies, to mappings whose exporter has died */
    uint64_t pinned_bytes;    /* of all the pinned allocations */
    uint64_t live;            /* the sum of the next six: what has not been released */
    uint64_t live_device_allocations, live_pinned_allocations, live_events, live_streams;
    uint64_t live_registrations, live_ipc_opens;
    uint64_t initialised; /* 1 after any call that needs the driver */
    uint64_t contexts;    /* GPUs touched */
    uint64_t divisions;   /* of integers, by lanes; once if a warp's all divide one number */
    /* Kernel traffic to global memory. Lanes of one warp that load one address count once. */
    uint64_t loaded_bytes, stored_bytes;
    uint64_t loaded_by_width[5], stored_by_width[5]; /* bytes, in accesses of 1, 2, 4, 8 and 16 */
    uint64_t context_on[GPUSIM_MAX_GPUS];            /* 0 or 1, by device number */
} gpusim_counters;

GPUSIM_API void gpusim_read_counters(gpusim_counters *counters);

/* One counter by its field's name, such as "launches"; `index` is 0 unless that is an array. */
GPUSIM_API uint64_t gpusim_counter(const char *name, int index);

/* For stand-ins of other libraries. */

/* Work on a stream. It returns false if it has not finished, and is then called again later,
 * holding up its stream meanwhile. It runs on whichever thread drives the simulator, under the
 * simulator's lock: it must not block, and may call only gpusim_translate and gpusim_violation.
 * After a device error it is called once with `cancelled` set, only to release `argument`. */
typedef bool gpusim_work(void *argument, bool cancelled);

/* Queues work in order with the stream. Returns a cudaError_t; on an error `work` is not called. */
GPUSIM_API int gpusim_enqueue(void *stream, gpusim_work *work, void *argument);

/* Where the host finds bytes that `device` is about to read or write. It is a violation unless
 * they lie within one block that the device can reach. Use the result only inside a gpusim_work. */
GPUSIM_API void *gpusim_translate(int device, const void *pointer, size_t size_bytes, bool write);

GPUSIM_API int gpusim_current_device(void);
GPUSIM_API int gpusim_stream_device(void *stream);
GPUSIM_API _Noreturn void gpusim_violation(const char *format, ...)
    __attribute__((format(printf, 1, 2)));

#endif
