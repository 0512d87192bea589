/* Moves a caller's tensors into or out of a slot, wherever each of them is. The protocol above
 * sees only that a transfer completes, at once or later.
 *
 * Each device that holds some of the tensors has an executor, which copies its own share. GPUs only
 * queue theirs, each on its own stream, and the transfer completes when the last share ends. The
 * call waits for the CPU's share, and for any that must go through the bounce. */
#ifndef WC_COPY_COPIER_H
#define WC_COPY_COPIER_H

#include "copy/bounce.h"

/* Holds a transfer's completion back until the share of every device has ended. */
typedef struct wc_join {
    struct wc_copier *copier;
    const wc_memory *source; /* the slot, if the transfer reads it; else NULL */
    wc_completion completion;
    _Atomic unsigned unfinished;
    _Atomic bool failed;
} wc_join;

/* One for each transfer that can be in flight, and one for the next. */
#define WC_JOIN_COUNT (WC_QUEUE_DEPTH + 1)

/* Must not move while a transfer is in flight. */
typedef struct wc_copier {
    wc_binding binding;               /* bind it before a transfer */
    WC_ARRAY(struct wc_share) shares; /* one for each device that has ever taken part */
    size_t share_count;
    WC_ARRAY(wc_executor) others; /* room for a list of their executors */
    wc_bounce bounce;
    wc_join joins[WC_JOIN_COUNT]; /* used in turn */
    unsigned next_join;
    _Atomic bool lost_source; /* a queued read outlived its slot, and that is not yet reported */
} wc_copier;

typedef struct wc_transfer {
    wc_memory *memory;   /* which must outlive the transfer's work */
    uint64_t offset;     /* of the slot in it */
    wc_memory *previous; /* the slot that tensors marked WC_CARRY come from, on the same device */
    const uint8_t *selection; /* NULL copies every bound tensor */
    wc_averager *averager;    /* NULL, or one that is on; then all tensors are bound and selected */
    void *stream;             /* for a GPU that is not among the `streams` */
    wcast_streams streams;
    uint64_t whole_bytes; /* 0, or the size of a larger copy of which this is one piece */
    wc_completion completion;
} wc_transfer;

/* The layout and prefix must outlive the copier. */
static inline wc_copier wc_copier_for(const wc_layout *layout, const char *prefix,
                                      wc_direction direction) {
    return (wc_copier){.binding = {.layout = layout, .prefix = prefix, .direction = direction}};
}

/* On success the completion runs once, here or on another thread, after those of all earlier
 * transfers. On failure it never runs, and nothing of this transfer is still queued.
 *
 * A read of device memory whose owner's process ends first fails with WCAST_ERR_PEER_LOST, here or
 * as a queued transfer does, whatever the GPU made of it. */
wcast_status wc_copier_run(wc_copier *copier, const wc_transfer *transfer);

/* The same, and waits for its end. */
wcast_status wc_copier_run_to_end(wc_copier *copier, const wc_transfer *transfer);

/* A transfer that copies nothing. On a GPU, the completion follows what is on `stream` now. */
wcast_status wc_copier_after(wc_copier *copier, wcast_device device, void *stream,
                             wc_completion completion);

/* Waits for every completion, and reports a transfer that failed after its call returned. */
wcast_status wc_copier_drain(wc_copier *copier, wc_wait *wait);

/* Whether there is such a failure to report. Never waits. */
bool wc_copier_has_failed(const wc_copier *copier);

/* Whether a transfer is in flight, or has lost its source and is not yet reported. Two loads. */
static inline bool wc_copier_is_unconfirmed(const wc_copier *copier) {
    const wc_join *last = &copier->joins[(copier->next_join + WC_JOIN_COUNT - 1) % WC_JOIN_COUNT];
    return atomic_load(&last->unfinished) != 0 || atomic_load(&copier->lost_source);
}

/* Reports such a failure without waiting, unless there is one. */
wcast_status wc_copier_check(wc_copier *copier);

/* Drains, and frees it whatever that reports. Harmless on a zeroed copier, and leaves one. */
wcast_status wc_copier_close(wc_copier *copier);

#endif
