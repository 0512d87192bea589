/* What can be put on a queue's stream during a submit: tables, launches and plain copies. */
#include "device/cuda/queue.h"
#include "kernels/cuda/copy.h"

#include <string.h>

#define SMALLEST_TABLE_BYTES ((size_t)64 << 10)

/* Growing a buffer makes the caller wait for the GPU, so it grows by more than is needed now. */
static size_t roomy(size_t size_bytes) {
    return wc_round_up(size_bytes + size_bytes / 2, SMALLEST_TABLE_BYTES);
}

static wcast_status grow_staging(wc_job *job, size_t size_bytes) {
    void *larger;
    WC_TRY(WC_CUDA(cudaHostAlloc, &larger, roomy(size_bytes), cudaHostAllocDefault));
    if (job->staging)
        wc_cuda_ignore(cudaFreeHost(job->staging));
    job->staging = larger;
    job->staging_bytes = roomy(size_bytes);
    return WCAST_OK;
}

static wcast_status grow_table(wc_queue *queue, size_t size_bytes) {
    if (queue->table) /* the stream is behind every launch that reads the old one */
        WC_TRY(WC_CUDA(cudaStreamSynchronize, queue->stream));
    void *larger;
    WC_TRY(WC_CUDA(cudaMalloc, &larger, roomy(size_bytes)));
    if (queue->table)
        wc_cuda_ignore(cudaFree(queue->table));
    queue->table = larger;
    queue->table_bytes = roomy(size_bytes);
    return WCAST_OK;
}

wcast_status wc_queue_upload(wc_queue *queue, uint64_t serial, const void *first,
                             size_t first_bytes, const void *second, size_t second_bytes) {
    if (queue->table_serial == serial)
        return WCAST_OK;
    size_t size_bytes = first_bytes + second_bytes;
    if (size_bytes > queue->job->staging_bytes)
        WC_TRY(grow_staging(queue->job, size_bytes));
    if (size_bytes > queue->table_bytes)
        WC_TRY(grow_table(queue, size_bytes));
    char *staging = queue->job->staging;
    memcpy(staging, first, first_bytes);
    if (second_bytes > 0)
        memcpy(staging + first_bytes, second, second_bytes);
    queue->table_serial = serial;
    return wc_queue_copy(queue, queue->table, staging, size_bytes);
}

wcast_status wc_queue_upload_plan(wc_queue *queue, const wc_plan *plan, const uint64_t *bases,
                                  wc_copy *copy) {
    WC_TRY(wc_queue_upload(queue, plan->serial, plan->ops.at, plan->op_count * sizeof(wc_op),
                           plan->walks, plan->walk_count * sizeof(wc_walk)));
    *copy = (wc_copy){.ops = queue->table};
    copy->walks = (const void *)(copy->ops + plan->op_count);
    memcpy(copy->bases, bases, sizeof copy->bases);
    return WCAST_OK;
}

wcast_status wc_queue_plan(wc_queue *queue, const wc_plan *plan, const uint64_t *bases) {
    wc_copy copy;
    WC_TRY(wc_queue_upload_plan(queue, plan, bases, &copy));
    while (wc_plan_next_pass(plan, &copy))
        WC_TRY(wc_cuda_status(
            (cudaError_t)wc_cuda_copy(&copy, &queue->shapes.copy[copy.kind], queue->stream),
            "launching the copy kernel"));
    return WCAST_OK;
}

wcast_status wc_queue_copy(wc_queue *queue, void *to, const void *from, size_t size_bytes) {
    return WC_CUDA(cudaMemcpyAsync, to, from, size_bytes, cudaMemcpyDefault, queue->stream);
}
