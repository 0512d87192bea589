/* Launches of the fold and moving-average kernels. */
#include "device/cuda/reduce.h"

#include "kernels/cuda/reduce.h"

wcast_status wc_queue_average(wc_queue *queue, const wc_plan *plan, const uint64_t *bases,
                              const wc_average *average) {
    wc_average launch = *average;
    WC_TRY(wc_queue_upload_plan(queue, plan, bases, &launch.table));
    while (wc_plan_next_pass(plan, &launch.table))
        WC_TRY(wc_cuda_status((cudaError_t)wc_cuda_average(
                                  &launch, &queue->shapes.average[plan->kind], queue->stream),
                              "launching the moving-average kernel"));
    return WCAST_OK;
}

wcast_status wc_queue_fold(wc_queue *queue, const wc_fold *fold, size_t term_count) {
    const wc_copy *table = &fold->table;
    WC_TRY(wc_queue_upload(queue, queue->table_serial + 1, table->ops,
                           table->op_count * sizeof(wc_op), fold->terms,
                           term_count * sizeof(wc_term)));
    wc_fold launch = *fold;
    launch.table.ops = queue->table;
    launch.terms = (const void *)(launch.table.ops + table->op_count);
    return wc_cuda_status((cudaError_t)wc_cuda_fold(&launch, &queue->shapes.fold, queue->stream),
                          "launching the fold kernel");
}
