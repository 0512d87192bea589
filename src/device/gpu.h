/* Everything that the library asks of a GPU, as one table, so that no other layer needs CUDA's
 * headers or a build with it. Each call leaves the thread's current device as it found it. */
#ifndef WC_DEVICE_GPU_H
#define WC_DEVICE_GPU_H

#include "kernels/reduce.h"
#include "shm/wait.h"
#include "tensor/plan.h"

#include <weightcast/gpu.h>

#define WC_IPC_HANDLE_BYTES 64

/* Work in order on one GPU, whichever streams it is put on, and a thread that reports its end. */
typedef struct wc_queue wc_queue;

/* A submit waits while this many are unfinished. */
#define WC_QUEUE_DEPTH 64

/* In place of a caller's stream: one that belongs to the queue. */
extern char wc_own_stream;
#define WC_OWN_STREAM ((void *)&wc_own_stream)

/* What to do once some work has ended. `ok` is false if it or any earlier work failed. */
typedef struct wc_completion {
    void (*done)(void *context, bool ok); /* may be NULL */
    void *context;
} wc_completion;

typedef struct wc_gpu {
    wcast_status (*count)(int *count);
    wcast_status (*describe)(wcast_device device, wcast_gpu_info *info);

    /* For a thread of the library's own: makes the device current for good, and keeps the
     * thread's calls from ruining a graph capture on another. */
    wcast_status (*adopt_thread)(wcast_device device);

    /* Making a queue does this too. Loading may wait for all work on the GPU. */
    wcast_status (*load_kernels)(wcast_device device);

    /* Device memory. `remedy`, which may be NULL, is what the caller could do to need less. */
    wcast_status (*alloc)(wcast_device device, size_t size_bytes, const char *remedy,
                          void **memory);
    void (*free)(wcast_device device, void *memory);
    wcast_status (*free_bytes)(wcast_device device, uint64_t *free_bytes);

    /* Copies between any two places and waits for that alone: it is in order with no stream. */
    wcast_status (*copy)(wcast_device device, void *to, const void *from, size_t size_bytes);

    /* Sharing the start of an allocation with other processes. */
    wcast_status (*ipc_export)(wcast_device device, void *memory, uint8_t *handle);
    wcast_status (*ipc_open)(wcast_device device, const uint8_t *handle, void **memory);
    void (*ipc_close)(wcast_device device, void *memory);

    /* Lets kernels on `device` use this process's allocations on `peer`. */
    wcast_status (*enable_peer)(wcast_device device, wcast_device peer);

    /* Pins whole pages of host memory for every GPU, through a context on `device`. */
    wcast_status (*pin)(wcast_device device, void *host, size_t size_bytes, bool writable);
    void (*unpin)(wcast_device device, void *host);
    wcast_status (*pinned_alloc)(wcast_device device, size_t size_bytes, void **host);
    void (*pinned_free)(wcast_device device, void *host);
    /* Where kernels on `device` find pinned memory. */
    wcast_status (*pinned_address)(wcast_device device, void *host, void **address);

    wcast_status (*queue_create)(wcast_device device, wc_queue **queue);
    /* Waits for all its work. Not from a completion. */
    void (*queue_destroy)(wc_queue *queue);

    /* Calls enqueue(queue, context), which may be NULL, with the queue's device current, to put
     * work on `stream` behind all the queue's earlier work. On success the completion runs once,
     * later, on the queue's thread, in order. On failure it never runs, and what was enqueued has
     * ended. Refuses a capturing stream, since a replay would use memory that is no longer ours.
     * Any thread may submit. With WCAST_ALL_STREAMS the completion follows all the GPU's work. */
    wcast_status (*submit)(wc_queue *queue, void *stream,
                           wcast_status (*enqueue)(wc_queue *queue, void *context), void *context,
                           wc_completion completion);

    /* Fails if a submit would refuse that stream. */
    wcast_status (*check_stream)(wc_queue *queue, void *stream);

    /* For enqueue functions. A plan has ops for kernels, and only those are done. It stays on the
     * GPU until the queue is given another. */
    wcast_status (*enqueue_plan)(wc_queue *queue, const wc_plan *plan, const uint64_t *bases);
    wcast_status (*enqueue_copy)(wc_queue *queue, void *to, const void *from, size_t size_bytes);
    /* Puts what follows behind the work so far of a queue that nobody is submitting to. */
    wcast_status (*enqueue_wait)(wc_queue *queue, wc_queue *other);
    /* As enqueue_plan, through a moving average whose table this fills in. */
    wcast_status (*enqueue_average)(wc_queue *queue, const wc_plan *plan, const uint64_t *bases,
                                    const wc_average *average);
    /* A fold that is not empty, and whose tables are on the host. At most one per submit. */
    wcast_status (*enqueue_fold)(wc_queue *queue, const wc_fold *fold, size_t term_count);
    /* Stores the 2-norm of float32s or float64s, as one of them, in device memory. */
    wcast_status (*enqueue_norm)(wc_queue *queue, const void *floats, uint64_t count,
                                 wcast_dtype dtype, void *result);

    /* Waits until every completion has run; then reports, and forgets, the first failure. */
    wcast_status (*drain)(wc_queue *queue, wc_wait *wait);
    /* Whether a drain would report one. */
    bool (*failed)(wc_queue *queue);
} wc_gpu;

/* Initialises CUDA, or fails with WCAST_ERR_UNAVAILABLE and the reason. */
wcast_status wc_gpu_load(const wc_gpu **gpu);

/* The same, and checks that the GPU exists. */
wcast_status wc_gpu_for(wcast_device device, const wc_gpu **gpu);

/* Loads the kernels on each GPU that holds one of the tensors or is `memory`, so that the first
 * transfer or fold need not. */
wcast_status wc_gpu_prepare(const wcast_tensor *tensors, size_t count, wcast_device memory);

/* How much of the GPU's memory no process has taken. */
wcast_status wc_gpu_free_bytes(wcast_device device, uint64_t *free_bytes);

/* The GPU with that UUID, or WCAST_ERR_UNAVAILABLE if this process cannot see it. */
wcast_status wc_gpu_find(const char *uuid, wcast_device *device);

#endif
