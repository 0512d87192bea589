/* Copies through a bounce buffer, for a device that cannot reach the slot: the CPU if the slot is
 * on a GPU, a GPU without peer access to that one, or any GPU if host memory could not be pinned.
 *
 * A pinned buffer stands in for one chunk of the slot after another. The tensors' own executor
 * copies between them and the buffer, and one on the slot's device between the buffer and the slot.
 * Only the plan's elements move, so other ranks may write the rest of the chunk meanwhile. */
#ifndef WC_COPY_BOUNCE_H
#define WC_COPY_BOUNCE_H

#include "copy/executor.h"
#include "device/memory.h"

#define WC_BOUNCE_BYTES ((size_t)16 << 20)

/* The ops of one chunk on one side of the buffer: to or from the tensors, or to or from the
 * slot. */
typedef struct wc_chunk_plan {
    wc_plan plan;
    WC_ARRAY(wc_walk) walks;
} wc_chunk_plan;

/* Start from a zeroed one. */
typedef struct wc_bounce {
    char *buffer;
    size_t size_bytes;
    const wc_gpu *gpu;
    wcast_device allocated_by;
    /* Its queue is the bounce's own, so that it waits for none of the caller's streams. */
    wc_executor at_slot;
    wc_chunk_plan tensor_side, slot_side;
} wc_bounce;

/* Does a task, whose bases it ignores, on the slot at `offset` in `memory`, and waits for its end.
 * The task's plan must have been made from `binding`, with no carried tensors and no ops for the
 * copy engine. */
wcast_status wc_bounce_run(wc_bounce *bounce, const wc_executor *executor, const wc_task *task,
                           const wc_binding *binding, const wc_memory *memory, uint64_t offset);

/* Leaves a zeroed one. */
void wc_bounce_close(wc_bounce *bounce);

#endif
