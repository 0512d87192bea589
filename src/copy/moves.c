/* Lists of plain copies. */
#include "copy/moves.h"

#include "kernels/host/copy.h"
#include "kernels/host/table.h"

#include <stdlib.h>

static uint64_t work_of(const wc_moves *moves, size_t count) {
    return count ? moves->ops.at[count - 1].start + wc_op_work(&moves->ops.at[count - 1]) : 0;
}

wcast_status wc_moves_add(wc_moves *moves, void *to, const void *from, size_t size_bytes) {
    size_t count = moves->count;
    moves->count = 0;
    WC_TRY(wc_reserve(moves->ops, count + 1));
    moves->ops.at[count] = (wc_op){.start = work_of(moves, count),
                                   .count = size_bytes,
                                   .src = (uintptr_t)from,
                                   .dst = (uintptr_t)to,
                                   .src_dtype = WCAST_UINT8,
                                   .dst_dtype = WCAST_UINT8,
                                   .src_size = 1,
                                   .dst_size = 1};
    moves->count = count + 1;
    return WCAST_OK;
}

static wcast_status enqueue(wc_queue *queue, void *context) {
    const wc_moves *moves = context;
    for (const wc_op *op = moves->ops.at; op < moves->ops.at + moves->count; op++)
        WC_TRY(moves->executor.gpu->enqueue_copy(queue, wc_host_address(op->dst),
                                                 wc_host_address(op->src), op->count));
    return WCAST_OK;
}

static wcast_status run_on_gpu(wc_moves *moves) {
    WC_TRY(wc_executor_open(&moves->executor, moves->device));
    return wc_executor_submit_and_drain(&moves->executor, WC_OWN_STREAM, enqueue, moves);
}

wcast_status wc_moves_run(wc_moves *moves) {
    wc_copy copy = {.ops = moves->ops.at,
                    .op_count = moves->count,
                    .end = work_of(moves, moves->count),
                    .kind = WC_OP_PLAIN};
    wcast_status status = WCAST_OK;
    if (moves->device == WCAST_HOST)
        wc_host_copy(&copy);
    else if (moves->count > 0)
        status = run_on_gpu(moves);
    moves->count = 0;
    return status;
}

void wc_moves_close(wc_moves *moves) {
    wc_executor_close(&moves->executor);
    free(moves->ops.at);
    *moves = (wc_moves){.device = moves->device};
}
