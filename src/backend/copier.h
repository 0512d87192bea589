/* Moves a caller's tensors into or out of a slot, wherever each of them is. The protocol above
 * sees only that a transfer completes, at once or later.
 *
 * The CPU copies tensors on the host and their GPU copies the others, straight to or from the
 * slot. Where one cannot reach the slot, its share goes through a pinned bounce buffer, and the
 * transfer waits for its end. */
#ifndef WC_BACKEND_COPIER_H
#define WC_BACKEND_COPIER_H

#include "backend/averager.h"
#include "backend/memory.h"

typedef struct wc_copier {
    wc_binding binding; /* bind it before a transfer */
    wc_plan host_plan, gpu_plan;

    const wc_gpu *gpu;
    wc_queue *queue; /* NULL until a GPU is needed */
    wcast_device device;
    char *bounce, *bounce_on_gpu; /* shaped like a slot */
    WC_ARRAY(uint8_t) bounced;    /* a selection: what passes through it */
} wc_copier;

typedef struct wc_transfer {
    wc_memory *memory;   /* which must outlive the transfer's work */
    uint64_t offset;     /* of the slot in it */
    wc_memory *previous; /* the slot that tensors marked WC_CARRY come from, on the same device */
    const uint8_t *selection; /* NULL copies every bound tensor */
    wc_averager *averager;    /* NULL, or one that is on; then all tensors are bound and selected */
    void *stream;
    wc_completion completion;
} wc_transfer;

/* The layout and prefix must outlive the copier. */
static inline wc_copier wc_copier_for(const wc_layout *layout, const char *prefix,
                                      wc_direction direction) {
    return (wc_copier){.binding = {.layout = layout, .prefix = prefix, .direction = direction}};
}

/* On success the completion runs once, here or on another thread, after those of all earlier
 * transfers. On failure it never runs, and nothing of this transfer is still queued. */
wcast_status wc_copier_run(wc_copier *copier, const wc_transfer *transfer);

/* The same, and waits for its end. */
wcast_status wc_copier_run_to_end(wc_copier *copier, const wc_transfer *transfer);

/* As a run with no copy: for a GPU, the completion follows what is on `stream` now. */
wcast_status wc_copier_after(wc_copier *copier, wcast_device device, void *stream,
                             wc_completion completion);

/* Waits for every completion, and reports a transfer that failed after its call returned. */
wcast_status wc_copier_drain(wc_copier *copier, wc_wait *wait);

/* Whether there is such a failure to report. Never waits. */
bool wc_copier_has_failed(const wc_copier *copier);

/* Reports such a failure without waiting, unless there is one. */
wcast_status wc_copier_check(wc_copier *copier);

/* Drains, and frees it whatever that reports. Harmless on a zeroed copier, and leaves one. */
wcast_status wc_copier_close(wc_copier *copier);

#endif
