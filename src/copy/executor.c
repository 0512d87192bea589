/* One plan's execution, by the host's kernels or by a GPU's kernels and copy engine. */
#include "copy/executor.h"

#include "kernels/host/copy.h"
#include "kernels/host/reduce.h"
#include "kernels/host/table.h"

wcast_status wc_executor_open(wc_executor *executor, wcast_device device) {
    if (executor->queue)
        return WCAST_OK;
    wc_executor opened = {.device = device};
    if (device != WCAST_HOST) {
        WC_TRY(wc_gpu_for(device, &opened.gpu));
        WC_TRY(opened.gpu->queue_create(device, &opened.queue));
    }
    *executor = opened;
    return WCAST_OK;
}

static wc_average average_of(const wc_task *task, wcast_device device) {
    wc_average average = wc_averager_on(task->averager, device);
    average.averages -= task->averages_skew;
    return average;
}

static void run_on_host(const wc_task *task) {
    wc_average pass = task->averager ? average_of(task, WCAST_HOST) : (wc_average){0};
    pass.table = (wc_copy){.ops = task->plan->ops.at, .walks = task->plan->walks};
    for (int base = 0; base < WC_BASES; base++)
        pass.table.bases[base] = task->bases.of[base];
    while (wc_plan_next_pass(task->plan, &pass.table)) {
        if (task->averager)
            wc_host_average(&pass);
        else
            wc_host_copy_portion(&pass.table, task->whole_bytes);
    }
}

typedef struct submission {
    const wc_executor *executor;
    const wc_task *task;
} submission;

static wcast_status enqueue_task(wc_queue *queue, void *context) {
    const wc_executor *executor = ((submission *)context)->executor;
    const wc_task *task = ((submission *)context)->task;
    const wc_plan *plan = task->plan;
    const uint64_t *mapped = task->engine_bases.of;
    for (size_t i = 0; i < task->after_count; i++)
        WC_TRY(executor->gpu->enqueue_wait(queue, task->after[i].queue));
    for (size_t i = 0; i < plan->engine_count; i++) {
        const wc_op *op = &plan->engine_ops.at[i];
        WC_TRY(executor->gpu->enqueue_copy(queue, wc_host_address(mapped[op->dst_base] + op->dst),
                                           wc_host_address(mapped[op->src_base] + op->src),
                                           op->count * op->src_size));
    }
    if (plan->op_count == 0)
        return WCAST_OK;
    if (!task->averager)
        return executor->gpu->enqueue_plan(queue, plan, task->bases.of);
    wc_average average = average_of(task, executor->device);
    return executor->gpu->enqueue_average(queue, plan, task->bases.of, &average);
}

wcast_status wc_executor_start(const wc_executor *executor, const wc_task *task,
                               wc_completion completion) {
    if (executor->queue)
        return executor->gpu->submit(executor->queue, task->stream, enqueue_task,
                                     &(submission){executor, task}, completion);
    run_on_host(task);
    if (completion.done)
        completion.done(completion.context, true);
    return WCAST_OK;
}

wcast_status wc_executor_submit_and_drain(const wc_executor *executor, void *stream,
                                          wcast_status (*enqueue)(wc_queue *, void *),
                                          void *context) {
    WC_TRY(executor->gpu->submit(executor->queue, stream, enqueue, context, (wc_completion){0}));
    wc_wait wait = wc_wait_firmly();
    return wc_executor_drain(executor, &wait);
}

wcast_status wc_executor_run(const wc_executor *executor, const wc_task *task) {
    if (executor->queue)
        return wc_executor_submit_and_drain(executor, task->stream, enqueue_task,
                                            &(submission){executor, task});
    run_on_host(task);
    return WCAST_OK;
}

wcast_status wc_executor_drain(const wc_executor *executor, wc_wait *wait) {
    return executor->queue ? executor->gpu->drain(executor->queue, wait) : WCAST_OK;
}

void wc_executor_close(wc_executor *executor) {
    if (executor->queue)
        executor->gpu->queue_destroy(executor->queue);
    *executor = (wc_executor){0};
}
