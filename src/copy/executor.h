/* What works through plans on one device: the CPU, or a GPU with its queue. */
#ifndef WC_COPY_EXECUTOR_H
#define WC_COPY_EXECUTOR_H

#include "copy/averager.h"

/* A zeroed one is the CPU's. It may be moved. */
typedef struct wc_executor {
    wcast_device device;
    const wc_gpu *gpu;
    wc_queue *queue;
} wc_executor;

/* The addresses that a plan's offsets are from. */
typedef struct wc_bases {
    uint64_t of[WC_BASES];
} wc_bases;

static inline wc_bases wc_bases_at(uintptr_t slot, uintptr_t previous) {
    return (wc_bases){.of = {[WC_BASE_SLOT] = slot, [WC_BASE_PREVIOUS] = previous}};
}

typedef struct wc_task {
    const wc_plan *plan;
    wc_bases bases;        /* as the executor's kernels reach them */
    wc_bases engine_bases; /* as they are mapped, which is how a GPU's copy engine takes them */
    const wc_averager *averager; /* NULL for a plain copy */
    uint64_t averages_skew;      /* see wc_averager_skew */
    void *stream;
    const wc_executor *after; /* GPUs whose work so far it follows */
    size_t after_count;
    uint64_t whole_bytes; /* as in wc_host_copy_portion */
} wc_task;

/* Does nothing if it has a queue already. */
wcast_status wc_executor_open(wc_executor *executor, wcast_device device);

/* The CPU does the task and calls the completion. A GPU queues both, as gpu.h says of `submit`. */
wcast_status wc_executor_start(const wc_executor *executor, const wc_task *task,
                               wc_completion completion);

/* Does the task, and waits for its end. */
wcast_status wc_executor_run(const wc_executor *executor, const wc_task *task);

/* For a GPU's: puts the work of `enqueue` on the stream, and waits for its end. The wait cannot be
 * interrupted, so afterwards the GPU never uses the memory that the work was given. */
wcast_status wc_executor_submit_and_drain(const wc_executor *executor, void *stream,
                                          wcast_status (*enqueue)(wc_queue *, void *),
                                          void *context);

/* Waits for every completion, and reports a task that failed after it was queued. */
wcast_status wc_executor_drain(const wc_executor *executor, wc_wait *wait);

/* Waits for its work, and leaves a zeroed one. */
void wc_executor_close(wc_executor *executor);

#endif
