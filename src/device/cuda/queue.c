/* Stream-ordered work whose end the host learns of without the caller waiting: each submission
 * records an event, and one thread waits for the events in order and runs their completions.
 * A host function in the stream could not do that: it is skipped after a device error, and holds
 * the stream up. */
#include "device/cuda/queue.h"

#include "base/clock.h"
#include "base/workers.h"
#include "device/cuda/reduce.h"

#include <errno.h>
#include <stdlib.h>
#include <weightcast/subscriber.h>

/* On an H100, a thread that sleeps on an event wakes 100 to 200 µs late, which is longer than a
 * copy of ResNet-50 takes. So while jobs end within this time, the thread first polls for them. */
#define POLL_NS (WCAST_SECOND / 1000)

/* The oldest job, or NULL once there is none and the queue is stopping. */
static wc_job *await_job(wc_queue *queue) {
    for (wc_wait wait = wc_wait_firmly();; wc_wait_on(&wait, &queue->submitted, "work")) {
        pthread_mutex_lock(&queue->mutex);
        wc_job *job = queue->oldest;
        bool stopping = queue->stopping;
        pthread_mutex_unlock(&queue->mutex);
        if (job || stopping)
            return job;
    }
}

/* Keeps a failure, and says whether all has gone well so far. */
static bool note_outcome(wc_queue *queue, wcast_status status) {
    if (status != WCAST_OK)
        wc_set_message("work queued earlier on cuda:%d failed: %s",
                       WCAST_CUDA_ORDINAL(queue->device), wcast_last_error());
    pthread_mutex_lock(&queue->mutex);
    wc_failure_keep(&queue->failure, status);
    bool ok = queue->failure.status == WCAST_OK;
    pthread_mutex_unlock(&queue->mutex);
    return ok;
}

static void make_idle(wc_queue *queue, wc_job *job) {
    pthread_mutex_lock(&queue->mutex);
    if (queue->oldest == job)
        queue->oldest = job->next;
    job->next = queue->idle;
    queue->idle = job;
    pthread_mutex_unlock(&queue->mutex);
    wc_futex_wake(&queue->completed);
}

/* If the last job took longer than POLL_NS, as it does behind a training step or on a crowded GPU,
 * this one is not polled for. */
static wcast_status await_event(cudaEvent_t event, bool *polls) {
    int64_t until_ns = wc_now_ns() + POLL_NS;
    cudaError_t answer = cudaErrorNotReady;
    while (*polls && answer == cudaErrorNotReady && wc_now_ns() < until_ns)
        answer = cudaEventQuery(event);
    wcast_status status = answer == cudaErrorNotReady ? WC_CUDA(cudaEventSynchronize, event)
                                                      : wc_cuda_status(answer, "cudaEventQuery");
    *polls = wc_now_ns() < until_ns;
    return status;
}

static void *complete_jobs(void *argument) {
    wc_queue *queue = argument;
    bool adopted = false, polls = false;
    for (wc_job *job; (job = await_job(queue));) {
        wcast_status status = adopted ? WCAST_OK : wc_cuda_adopt_thread(queue->device);
        adopted = status == WCAST_OK;
        if (adopted)
            status = await_event(job->event, &polls);
        /* If the device still works, the job must end before its slot is given back. */
        if (status != WCAST_OK)
            wc_cuda_ignore(cudaEventSynchronize(job->event));
        bool ok = note_outcome(queue, status);
        if (job->completion.done)
            job->completion.done(job->completion.context, ok);
        make_idle(queue, job);
    }
    return NULL;
}

static wcast_status create_resources(wc_queue *queue) {
    WC_TRY(WC_CUDA(cudaStreamCreateWithFlags, &queue->own_stream, cudaStreamNonBlocking));
    for (wc_job *job = queue->jobs; job < queue->jobs + WC_QUEUE_DEPTH; job++) {
        /* Without BlockingSync the thread would spin. */
        WC_TRY(WC_CUDA(cudaEventCreateWithFlags, &job->event,
                       cudaEventDisableTiming | cudaEventBlockingSync));
        make_idle(queue, job);
    }
    WC_TRY(wc_cuda_load_kernels(&queue->shapes));
    errno = wc_thread_start(&queue->thread, "wcast-complete", complete_jobs, queue);
    queue->has_thread = errno == 0;
    return queue->has_thread ? WCAST_OK : wc_fail_errno("cannot start the completion thread");
}

wcast_status wc_queue_create(wcast_device device, wc_queue **out) {
    wc_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return wc_fail_memory();
    queue->device = device;
    pthread_mutex_init(&queue->submitting, NULL);
    pthread_mutex_init(&queue->mutex, NULL);
    wc_cuda_scope scope;
    wcast_status status = wc_cuda_enter(device, &scope);
    if (status == WCAST_OK) {
        status = create_resources(queue);
        wc_cuda_leave(&scope);
    }
    if (status == WCAST_OK)
        *out = queue;
    else
        wc_queue_destroy(queue);
    return status;
}

static void release_resources(wc_queue *queue) {
    wc_queue_close_blas(queue);
    for (wc_job *job = queue->jobs; job < queue->jobs + WC_QUEUE_DEPTH && job->event; job++) {
        wc_cuda_ignore(cudaEventDestroy(job->event));
        if (job->staging)
            wc_cuda_ignore(cudaFreeHost(job->staging));
    }
    if (queue->table)
        wc_cuda_ignore(cudaFree(queue->table));
    wc_cuda_ignore(cudaStreamDestroy(queue->own_stream));
}

void wc_queue_destroy(wc_queue *queue) {
    if (queue->has_thread) {
        pthread_mutex_lock(&queue->mutex);
        queue->stopping = true;
        pthread_mutex_unlock(&queue->mutex);
        wc_futex_wake(&queue->submitted);
        pthread_join(queue->thread, NULL);
    }
    if (queue->own_stream) {
        wc_cuda_scope scope;
        bool entered = wc_cuda_enter(queue->device, &scope) == WCAST_OK;
        release_resources(queue);
        if (entered)
            wc_cuda_leave(&scope);
    }
    pthread_mutex_destroy(&queue->submitting);
    pthread_mutex_destroy(&queue->mutex);
    free(queue);
}

static wcast_status refuse_capture(cudaStream_t stream) {
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaError_t error = cudaStreamIsCapturing(stream, &capture);
    if (error != cudaErrorStreamCaptureImplicit && capture == cudaStreamCaptureStatusNone)
        return wc_cuda_status(error, "cudaStreamIsCapturing");
    wc_cuda_ignore(error);
    return wc_fail(WCAST_ERR_INVALID, "the stream is capturing a CUDA graph, whose replay would "
                                      "reuse a slot; make this call outside the capture");
}

static cudaStream_t stream_for(const wc_queue *queue, void *stream) {
    if (stream == WC_OWN_STREAM || stream == WCAST_ALL_STREAMS)
        return queue->own_stream;
    return stream ? stream : cudaStreamLegacy;
}

wcast_status wc_queue_check_stream(wc_queue *queue, void *stream) {
    wc_cuda_scope scope;
    WC_TRY(wc_cuda_enter(queue->device, &scope));
    wcast_status status = refuse_capture(stream_for(queue, stream));
    wc_cuda_leave(&scope);
    return status;
}

wcast_status wc_queue_wait(wc_queue *queue, wc_queue *other) {
    pthread_mutex_lock(&other->mutex);
    cudaEvent_t last = other->oldest ? other->newest->event : NULL;
    pthread_mutex_unlock(&other->mutex);
    return last ? WC_CUDA(cudaStreamWaitEvent, queue->stream, last, 0) : WCAST_OK;
}

/* Sets queue->job, and gives the event of the last unfinished job, if any. */
static wcast_status take_job(wc_queue *queue, cudaEvent_t *behind) {
    for (wc_wait wait = wc_wait_for(WCAST_FOREVER);;) {
        pthread_mutex_lock(&queue->mutex);
        queue->job = queue->idle;
        if (queue->job)
            queue->idle = queue->job->next;
        *behind = queue->oldest ? queue->newest->event : NULL;
        pthread_mutex_unlock(&queue->mutex);
        if (queue->job)
            return WCAST_OK;
        WC_TRY(wc_wait_on(&wait, &queue->completed, "earlier work on the GPU"));
    }
}

static void append_job(wc_queue *queue, wc_job *job) {
    job->next = NULL;
    pthread_mutex_lock(&queue->mutex);
    *(queue->oldest ? &queue->newest->next : &queue->oldest) = job;
    queue->newest = job;
    pthread_mutex_unlock(&queue->mutex);
    wc_futex_wake(&queue->submitted);
}

static wcast_status submit_here(wc_queue *queue, void *stream,
                                wcast_status (*enqueue)(wc_queue *, void *), void *context,
                                wc_completion completion) {
    bool awaits_all = stream == WCAST_ALL_STREAMS;
    queue->stream = stream_for(queue, stream);
    cudaEvent_t behind;
    /* The legacy stream reports a capture on any blocking stream. No call reports the others. */
    WC_TRY(refuse_capture(awaits_all ? cudaStreamLegacy : queue->stream));
    WC_TRY(take_job(queue, &behind));
    /* It waits even if the stream has the last job's handle. CUDA reuses handles, and
     * cudaStreamPerThread is one handle for a different stream in each thread. */
    wcast_status status =
        behind ? WC_CUDA(cudaStreamWaitEvent, queue->stream, behind, 0) : WCAST_OK;
    if (status == WCAST_OK && enqueue)
        status = enqueue(queue, context);
    if (status == WCAST_OK)
        status = awaits_all ? wc_cuda_record_all(queue->job->event)
                            : WC_CUDA(cudaEventRecord, queue->job->event, queue->stream);
    if (status == WCAST_OK) {
        queue->job->completion = completion;
        append_job(queue, queue->job);
    } else {
        wc_cuda_ignore(cudaStreamSynchronize(queue->stream));
        queue->table_serial = 0;
        make_idle(queue, queue->job);
    }
    return status;
}

wcast_status wc_queue_submit(wc_queue *queue, void *stream,
                             wcast_status (*enqueue)(wc_queue *, void *), void *context,
                             wc_completion completion) {
    wc_cuda_scope scope;
    WC_TRY(wc_cuda_enter(queue->device, &scope));
    pthread_mutex_lock(&queue->submitting);
    wcast_status status = submit_here(queue, stream, enqueue, context, completion);
    pthread_mutex_unlock(&queue->submitting);
    wc_cuda_leave(&scope);
    return status;
}

wcast_status wc_queue_drain(wc_queue *queue, wc_wait *wait) {
    for (;;) {
        pthread_mutex_lock(&queue->mutex);
        bool empty = !queue->oldest;
        wcast_status status = empty ? wc_failure_take(&queue->failure) : WCAST_OK;
        pthread_mutex_unlock(&queue->mutex);
        if (empty)
            return status;
        WC_TRY(wc_wait_on(wait, &queue->completed, "work queued on the GPU"));
    }
}

bool wc_queue_failed(wc_queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    bool failed = queue->failure.status != WCAST_OK;
    pthread_mutex_unlock(&queue->mutex);
    return failed;
}
