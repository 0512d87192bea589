/* Shares a transfer out among the devices, and joins their ends into one completion.
 *
 * Completions come in the order of their transfers because of one rule: before a transfer starts,
 * every GPU that will not queue a share of it is drained. So a GPU with earlier work in flight
 * also has a share of this transfer behind that, and reports the two in order. */
#include "copy/copier.h"

#include "copy/ties.h"

#include <stdlib.h>

/* How a device gets at the slot in one transfer. */
typedef enum access_kind {
    IDLE,
    DIRECT, /* it reaches the slot; a GPU only queues its work */
    BOUNCED
} access_kind;

/* One device's executor, and its share of the latest transfer. */
typedef struct wc_share {
    wc_executor executor;
    wc_plan plan;
    access_kind access;
    wc_bases bases;
    void *stream;
} wc_share;

static bool is_queued(const wc_share *share) {
    return share->access == DIRECT && share->executor.device != WCAST_HOST;
}

static wc_share *end_of_shares(const wc_copier *copier) {
    return copier->share_count ? copier->shares.at + copier->share_count : copier->shares.at;
}

/* Waiting. */

/* Reports one GPU's failure, but first waits for the other GPUs. A failure is reported only once,
 * and the caller then assumes that nothing is in flight any more. */
static wcast_status drain_and_report(wc_copier *copier, wcast_status status) {
    wc_failure failure = {0};
    if (status == WCAST_ERR_DEVICE && atomic_load(&copier->lost_source))
        wc_set_message("%s; the owner of its device memory had died or exited", wcast_last_error());
    wc_failure_keep(&failure, status);
    wc_wait wait = wc_wait_firmly();
    for (const wc_share *share = copier->shares.at; share != end_of_shares(copier); share++)
        wc_executor_drain(&share->executor, &wait);
    atomic_store(&copier->lost_source, false);
    return wc_failure_take(&failure);
}

static wcast_status drain(wc_copier *copier, bool skips_queued, wc_wait *wait) {
    for (const wc_share *share = copier->shares.at; share != end_of_shares(copier); share++) {
        if (skips_queued && is_queued(share))
            continue;
        wcast_status status = wc_executor_drain(&share->executor, wait);
        if (status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_INTERRUPTED)
            return status;
        if (status != WCAST_OK)
            return drain_and_report(copier, status);
    }
    return atomic_load(&copier->lost_source) ? drain_and_report(copier, wc_memory_fail_lost())
                                             : WCAST_OK;
}

wcast_status wc_copier_drain(wc_copier *copier, wc_wait *wait) {
    return drain(copier, false, wait);
}

static wcast_status drain_all(wc_copier *copier) {
    wc_wait wait = wc_wait_firmly();
    return drain(copier, false, &wait);
}

bool wc_copier_has_failed(const wc_copier *copier) {
    for (const wc_share *share = copier->shares.at; share != end_of_shares(copier); share++)
        if (share->executor.queue && share->executor.gpu->failed(share->executor.queue))
            return true;
    return atomic_load(&copier->lost_source);
}

wcast_status wc_copier_check(wc_copier *copier) {
    return wc_copier_has_failed(copier) ? drain_all(copier) : WCAST_OK;
}

/* Sharing out. */

static wc_share *find_share(const wc_copier *copier, wcast_device device) {
    for (wc_share *share = copier->shares.at; share != end_of_shares(copier); share++)
        if (share->executor.device == device)
            return share;
    return NULL;
}

static void clear_shares(wc_copier *copier) {
    for (wc_share *share = copier->shares.at; share != end_of_shares(copier); share++)
        share->access = IDLE;
}

/* The result is valid until the next call. */
static wcast_status share_of(wc_copier *copier, wcast_device device, wc_share **share) {
    if ((*share = find_share(copier, device)))
        return WCAST_OK;
    WC_TRY(wc_reserve(copier->shares, copier->share_count + 1));
    WC_TRY(wc_reserve(copier->others, copier->share_count + 1));
    *share = &copier->shares.at[copier->share_count];
    **share = (wc_share){0};
    WC_TRY(wc_executor_open(&(*share)->executor, device));
    copier->share_count++;
    return WCAST_OK;
}

static wcast_status assign_share(wc_copier *copier, const wc_transfer *transfer,
                                 wcast_device device, void *stream) {
    wc_share *share;
    WC_TRY(share_of(copier, device, &share));
    char *memory = wc_memory_reach(transfer->memory, device);
    char *previous = transfer->previous ? wc_memory_reach(transfer->previous, device) : NULL;
    share->access = memory && (previous || !transfer->previous) ? DIRECT : BOUNCED;
    share->bases = wc_bases_at((uintptr_t)memory + transfer->offset, (uintptr_t)previous);
    share->stream = stream;
    return WCAST_OK;
}

/* Checks every GPU's stream before any work is queued. Otherwise the second GPU could refuse its
 * stream after the first had already written its tensors. */
static wcast_status check_streams(const wc_copier *copier, const wc_transfer *transfer) {
    size_t unlisted = 0;
    for (size_t i = 0; i < copier->binding.gpu_count; i++) {
        const wc_share *share = find_share(copier, copier->binding.gpus.at[i]);
        unlisted += (size_t)WCAST_CUDA_ORDINAL(share->executor.device) >= transfer->streams.count;
        if (unlisted > 1 && transfer->stream)
            return wc_fail(WCAST_ERR_INVALID,
                           "the tensors are on several GPUs, and one stream cannot serve them all; "
                           "give each its own, or use their default streams");
    }
    for (size_t i = 0; i < copier->binding.gpu_count; i++) {
        const wc_share *share = find_share(copier, copier->binding.gpus.at[i]);
        WC_TRY(share->executor.gpu->check_stream(share->executor.queue, share->stream));
    }
    return WCAST_OK;
}

static wcast_status assign_tensors(wc_copier *copier, const wc_transfer *transfer) {
    const wc_binding *binding = &copier->binding;
    wcast_streams streams = transfer->streams;
    if (streams.count > 0 && !streams.by_ordinal)
        return wc_fail(WCAST_ERR_INVALID, "the streams are NULL");
    clear_shares(copier);
    for (size_t i = 0; i < binding->gpu_count; i++) {
        size_t ordinal = (size_t)WCAST_CUDA_ORDINAL(binding->gpus.at[i]);
        WC_TRY(
            assign_share(copier, transfer, binding->gpus.at[i],
                         ordinal < streams.count ? streams.by_ordinal[ordinal] : transfer->stream));
    }
    if (binding->any_on_host)
        WC_TRY(assign_share(copier, transfer, WCAST_HOST, NULL));
    return binding->gpu_count > 1 ? check_streams(copier, transfer) : WCAST_OK;
}

static wc_share *first_queued(const wc_copier *copier) {
    for (wc_share *share = copier->shares.at; share != end_of_shares(copier); share++)
        if (is_queued(share))
            return share;
    return NULL;
}

static bool has_tensors(const wc_binding *binding) {
    return binding->gpu_count > 0 || binding->any_on_host;
}

/* Chooses the carrier: the device that copies unchanged tensors over from the previous slot. That
 * slot may still be being written, so the best carrier is a GPU with a queued share, which can wait
 * for it while the caller goes on. If there is none, it is the slot's own device. A transfer with
 * no tensors uses the caller's stream, on which the caller is about to fill the slot itself. */
static wcast_status assign_carrier(wc_copier *copier, const wc_transfer *transfer,
                                   wc_share **carrier) {
    wcast_device device = transfer->memory->device;
    if ((*carrier = first_queued(copier)) || !transfer->previous)
        return WCAST_OK;
    WC_TRY(assign_share(copier, transfer, device,
                        has_tensors(&copier->binding) ? WC_OWN_STREAM : transfer->stream));
    *carrier = find_share(copier, device);
    return WCAST_OK;
}

static wcast_status make_plans(wc_copier *copier, const wc_transfer *transfer,
                               const wc_share *carrier) {
    for (wc_share *share = copier->shares.at; share != end_of_shares(copier); share++) {
        wc_plan_scope scope = {.device = share->executor.device,
                               .carries = share == carrier,
                               .uses_engine = is_queued(share) && !transfer->averager &&
                                              transfer->memory->device == WCAST_HOST};
        if (share->access != IDLE)
            WC_TRY(wc_plan_update(&share->plan, &copier->binding, scope, transfer->selection));
    }
    return WCAST_OK;
}

static wcast_status share_out(wc_copier *copier, const wc_transfer *transfer) {
    wc_share *carrier;
    wc_wait wait = wc_wait_firmly();
    WC_TRY(assign_tensors(copier, transfer));
    WC_TRY(assign_carrier(copier, transfer, &carrier));
    WC_TRY(make_plans(copier, transfer, carrier));
    return drain(copier, true, &wait);
}

/* Running. */

static void end_share(void *context, bool ok) {
    wc_join *join = context;
    if (!ok)
        atomic_store(&join->failed, true);
    if (atomic_fetch_sub(&join->unfinished, 1) > 1 || !join->completion.done)
        return;
    bool failed = atomic_load(&join->failed);
    if (failed && ok) /* the reason is with the thread that met it */
        wc_set_message("work queued earlier on one of the GPUs failed");
    join->completion.done(join->completion.context, !failed);
}

static wcast_status check_source(const wc_join *join) {
    return join->source ? wc_memory_check(join->source) : WCAST_OK;
}

static void end_queued_share(void *context, bool ok) {
    wc_join *join = context;
    bool is_lost = check_source(join) != WCAST_OK;
    if (is_lost)
        atomic_store(&join->copier->lost_source, true);
    end_share(join, ok && !is_lost);
}

static wc_task task_of(const wc_share *share, const wc_transfer *transfer) {
    return (wc_task){.plan = &share->plan,
                     .bases = share->bases,
                     .engine_bases =
                         wc_bases_at((uintptr_t)transfer->memory->base + transfer->offset, 0),
                     .averager = transfer->averager,
                     .whole_bytes = transfer->whole_bytes,
                     .stream = share->stream};
}

/* Puts the carrier's task behind the other GPUs, which may still be writing the previous slot. */
static void follow_others(wc_copier *copier, const wc_share *carrier, wc_task *task) {
    task->after = copier->others.at;
    for (const wc_share *share = copier->shares.at; share != end_of_shares(copier); share++)
        if (share != carrier && is_queued(share))
            copier->others.at[task->after_count++] = share->executor;
}

/* The carrier is queued first, so it waits only for earlier transfers on the other GPUs. */
static wcast_status queue_shares(wc_copier *copier, const wc_transfer *transfer, wc_join *join,
                                 bool *any_queued) {
    for (const wc_share *share = copier->shares.at; share != end_of_shares(copier); share++) {
        if (!is_queued(share))
            continue;
        wc_task task = task_of(share, transfer);
        if (share->plan.scope.carries && transfer->previous)
            follow_others(copier, share, &task);
        WC_TRY(wc_executor_start(&share->executor, &task, (wc_completion){end_queued_share, join}));
        *any_queued = true;
    }
    return WCAST_OK;
}

static wcast_status run_here(wc_copier *copier, const wc_transfer *transfer, wcast_device device) {
    const wc_share *share = find_share(copier, device);
    if (!share || share->access == IDLE || is_queued(share))
        return WCAST_OK;
    wc_task task = task_of(share, transfer);
    if (share->access == DIRECT)
        return wc_executor_start(&share->executor, &task, (wc_completion){0});
    return wc_bounce_run(&copier->bounce, &share->executor, &task, &copier->binding,
                         transfer->memory, transfer->offset);
}

/* The CPU's share comes last, so that a GPU's refusal leaves the host's tensors as they were. */
static wcast_status run_shares(wc_copier *copier, const wc_transfer *transfer, wc_join *join,
                               bool *any_queued) {
    WC_TRY(queue_shares(copier, transfer, join, any_queued));
    for (size_t i = 0; i < copier->binding.gpu_count; i++)
        WC_TRY(run_here(copier, transfer, copier->binding.gpus.at[i]));
    WC_TRY(run_here(copier, transfer, WCAST_HOST));
    /* If none of the work is on a stream of the caller's, the caller cannot order anything after
     * it, so the transfer must end within the call. */
    const wc_share *queued = first_queued(copier);
    bool must_wait = queued && queued->stream == WC_OWN_STREAM && has_tensors(&copier->binding);
    return must_wait ? drain_all(copier) : WCAST_OK;
}

static wcast_status move_averages(wc_copier *copier, wc_averager *averager) {
    if (wc_averager_must_move(averager, &copier->binding))
        WC_TRY(drain_all(copier));
    return wc_averager_follow_tensors(averager, &copier->binding);
}

/* The join counts each queued share, and one more for whatever the caller's thread does. */
static wc_join *begin_join(wc_copier *copier, const wc_transfer *transfer, bool *caller_has_share) {
    unsigned queued = 0;
    for (const wc_share *share = copier->shares.at; share != end_of_shares(copier); share++) {
        queued += is_queued(share);
        *caller_has_share |= share->access != IDLE && !is_queued(share);
    }
    *caller_has_share |= queued == 0;
    wc_join *join = &copier->joins[copier->next_join];
    join->copier = copier;
    join->source = copier->binding.direction == WC_OUT_OF_SLOT ? transfer->memory : NULL;
    join->completion = transfer->completion;
    atomic_init(&join->failed, false);
    atomic_init(&join->unfinished, queued + *caller_has_share);
    return join;
}

wcast_status wc_copier_run(wc_copier *copier, const wc_transfer *transfer) {
    WC_TRY(
        wc_ties_check(&copier->binding, transfer->memory, transfer->offset, transfer->selection));
    if (transfer->averager && transfer->averager->binding_serial != copier->binding.serial)
        WC_TRY(move_averages(copier, transfer->averager));
    WC_TRY(share_out(copier, transfer));
    bool caller_has_share = false, any_queued = false;
    wc_join *join = begin_join(copier, transfer, &caller_has_share);
    wcast_status status = run_shares(copier, transfer, join, &any_queued);
    if (status == WCAST_OK && caller_has_share)
        status = check_source(join);
    if (status == WCAST_OK) {
        copier->next_join = (copier->next_join + 1) % WC_JOIN_COUNT;
        if (caller_has_share)
            end_share(join, true);
    } else if (any_queued) { /* the failed share never ends, so no completion runs */
        wc_failure failure = {0};
        wc_failure_keep(&failure, status);
        WC_TRY(drain_all(copier));
        return wc_failure_take(&failure);
    }
    return status;
}

wcast_status wc_copier_run_to_end(wc_copier *copier, const wc_transfer *transfer) {
    WC_TRY(wc_copier_run(copier, transfer));
    return drain_all(copier);
}

wcast_status wc_copier_after(wc_copier *copier, wcast_device device, void *stream,
                             wc_completion completion) {
    wc_share *share;
    wc_wait wait = wc_wait_firmly();
    clear_shares(copier);
    WC_TRY(share_of(copier, device, &share));
    share->access = DIRECT;
    WC_TRY(drain(copier, true, &wait));
    static const wc_plan nothing;
    return wc_executor_start(&share->executor, &(wc_task){.plan = &nothing, .stream = stream},
                             completion);
}

wcast_status wc_copier_close(wc_copier *copier) {
    wc_failure failure = {0};
    wc_failure_keep(&failure, drain_all(copier));
    for (wc_share *share = copier->shares.at; share != end_of_shares(copier); share++) {
        wc_executor_close(&share->executor);
        wc_plan_free(&share->plan);
    }
    wc_bounce_close(&copier->bounce);
    wc_binding_free(&copier->binding);
    free(copier->shares.at);
    free(copier->others.at);
    *copier = (wc_copier){0};
    return wc_failure_take(&failure);
}
