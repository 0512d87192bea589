/* The state of a moving average that a copier applies on the way into a slot.
 *
 * The averages are private, in float32 or float64 whatever the slots store, and a tensor's averages
 * are on the same device as the tensor. So the executor that would copy a tensor can average it in
 * the same pass. */
#ifndef WC_COPY_AVERAGER_H
#define WC_COPY_AVERAGER_H

#include "device/gpu.h"

/* The averages on one GPU: those of the stretch of a slot in which its tensors lie. */
typedef struct wc_averages {
    wcast_device device;
    char *memory;
    uint64_t skipped_bytes; /* of averages before the first that it has room for */
} wc_averages;

/* A zeroed one is off, and may be closed. */
typedef struct wc_averager {
    wc_average kernel; /* the kernel's arguments that are alike on all devices */
    size_t size_bytes;
    char *on_host;
    WC_ARRAY(wc_averages) on_gpus;
    size_t gpu_count;
    const wc_gpu *gpu;
    uint64_t binding_serial;        /* of the tensors that they last followed */
    WC_ARRAY(wcast_device) devices; /* where each tensor's averages are */
    WC_ARRAY(uint8_t) selection;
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

/* Whether any averages are on another device than their tensor. No work on them may be queued while
 * they move. */
bool wc_averager_must_move(const wc_averager *averager, const wc_binding *binding);

/* Moves the averages to the devices of the bound tensors. */
wcast_status wc_averager_follow_tensors(wc_averager *averager, const wc_binding *binding);

/* The kernel's arguments for the averages on one device. The caller fills in the table. */
wc_average wc_averager_on(const wc_averager *averager, wcast_device device);

/* A kernel finds an op's averages by scaling the op's offset in the slot (see kernels/reduce.h).
 * For a piece that begins at the op's element `first`, that lands too far by the number of bytes
 * that this returns. It is 0 unless the slot has 16-bit floats and this tensor's are wider. */
uint64_t wc_averager_skew(const wc_averager *averager, const wc_op *op, uint64_t first);

/* No work on it may be queued. */
void wc_averager_close(wc_averager *averager);

#endif
