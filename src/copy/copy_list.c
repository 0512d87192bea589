/* Keeps plain copies as a table of ops, which the host's kernel takes as it is. */
#include "copy/copy_list.h"

#include "kernels/host/copy.h"
#include "kernels/host/table.h"

#include <stdlib.h>

static uint64_t work_of(const wc_copy_list *list, size_t count) {
    return count ? list->ops.at[count - 1].start + wc_op_work(&list->ops.at[count - 1]) : 0;
}

wcast_status wc_copy_list_add(wc_copy_list *list, void *to, const void *from, size_t size_bytes) {
    size_t count = list->count;
    list->count = 0;
    WC_TRY(wc_reserve(list->ops, count + 1));
    list->ops.at[count] = (wc_op){.start = work_of(list, count),
                                  .count = size_bytes,
                                  .src = (uintptr_t)from,
                                  .dst = (uintptr_t)to,
                                  .src_dtype = WCAST_UINT8,
                                  .dst_dtype = WCAST_UINT8,
                                  .src_size = 1,
                                  .dst_size = 1};
    list->count = count + 1;
    return WCAST_OK;
}

static wcast_status enqueue(wc_queue *queue, void *context) {
    const wc_copy_list *list = context;
    for (const wc_op *op = list->ops.at; op < list->ops.at + list->count; op++)
        WC_TRY(list->executor.gpu->enqueue_copy(queue, wc_host_address(op->dst),
                                                wc_host_address(op->src), op->count));
    return WCAST_OK;
}

static wcast_status run_on_gpu(wc_copy_list *list) {
    WC_TRY(wc_executor_open(&list->executor, list->device));
    return wc_executor_submit_and_drain(&list->executor, WC_OWN_STREAM, enqueue, list);
}

wcast_status wc_copy_list_run(wc_copy_list *list) {
    wc_copy copy = {.ops = list->ops.at,
                    .op_count = list->count,
                    .end = work_of(list, list->count),
                    .kind = WC_OP_PLAIN};
    wcast_status status = WCAST_OK;
    if (list->device == WCAST_HOST)
        wc_host_copy(&copy);
    else if (list->count > 0)
        status = run_on_gpu(list);
    list->count = 0;
    return status;
}

void wc_copy_list_close(wc_copy_list *list) {
    wc_executor_close(&list->executor);
    free(list->ops.at);
    *list = (wc_copy_list){.device = list->device};
}
