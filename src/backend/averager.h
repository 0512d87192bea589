/* The state of a moving average that a copier applies on the way into a slot.
 *
 * The averages are private, in float32 or float64 whatever the slots store, and each tensor's lie
 * where that tensor does. So whoever would copy a tensor can average it in the same pass. */
#ifndef WC_BACKEND_AVERAGER_H
#define WC_BACKEND_AVERAGER_H

#include "backend/gpu.h"

/* A zeroed one is off, and may be closed. */
typedef struct wc_averager {
    wc_average kernel; /* but for its table and the address of the averages */
    size_t size_bytes;
    char *on_host, *on_gpu;
    const wc_gpu *gpu;
    wcast_device device;
    uint64_t binding_serial; /* for which they were placed */
    WC_ARRAY(uint8_t) sent;  /* a selection: the tensors whose averages are on the GPU */
} wc_averager;

/* With a decay of 0 it stays off. Fails for tensors that can be neither averaged nor copied. */
wcast_status wc_averager_open(wc_averager *averager, const wc_layout *layout, double decay);

static inline bool wc_averager_is_on(const wc_averager *averager) {
    return averager->size_bytes > 0;
}

/* What the next transfer takes: NULL if it is off. One that `restarts` forgets the averages. */
static inline wc_averager *wc_averager_for(wc_averager *averager, bool restarts) {
    averager->kernel.restarts = restarts;
    return wc_averager_is_on(averager) ? averager : NULL;
}

/* Whether placing the averages would move any, for which no work on them may be queued. */
bool wc_averager_must_move(const wc_averager *averager, const wc_binding *binding);

/* Puts the averages where the bound tensors are. */
wcast_status wc_averager_place(wc_averager *averager, const wc_binding *binding);

/* In place of wc_host_copy, and of a GPU's enqueue_plan. */
void wc_averager_run(const wc_averager *averager, const wc_copy *copy);
wcast_status wc_averager_enqueue(const wc_averager *averager, wc_queue *queue, const wc_plan *plan,
                                 const uint64_t *bases);

/* No work on it may be queued. */
void wc_averager_close(wc_averager *averager);

#endif
