/* Graph capture, as far as others can ruin it. Captured work is dropped: no graph is replayed. */
#include "queue.h"

static queue *capturing;
static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static cudaError_t ruin(queue *stream, cudaError_t error) {
    stream->capture = cudaStreamCaptureStatusInvalidated;
    return error;
}

static bool forbids_unsafe_calls(const queue *stream) {
    if (thread_mode == cudaStreamCaptureModeRelaxed)
        return false;
    if (stream->capturer == &thread_mode)
        return stream->capture_mode != cudaStreamCaptureModeRelaxed;
    return thread_mode == cudaStreamCaptureModeGlobal &&
           stream->capture_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t check_unsafe_call(void) {
    for (queue *each = capturing; each; each = each->next_capturing)
        if (forbids_unsafe_calls(each))
            return ruin(each, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

/* A capturing stream that this one, if it is a legacy stream, would have to wait for. */
static queue *implied_capture(const queue *stream) {
    for (queue *each = capturing; each; each = each->next_capturing)
        if (each->blocking && stream == legacy_stream(each->device))
            return each;
    return NULL;
}

cudaError_t check_submission(queue *stream) {
    queue *implied = implied_capture(stream);
    if (implied)
        return ruin(implied, cudaErrorStreamCaptureImplicit);
    REQUIRE(stream->capture != cudaStreamCaptureStatusInvalidated,
            cudaErrorStreamCaptureInvalidated);
    return cudaSuccess;
}

cudaError_t check_wait(queue *stream) {
    return stream->capture ? ruin(stream, cudaErrorStreamCaptureUnsupported)
                           : check_submission(stream);
}

cudaError_t check_device_wait(int device) {
    cudaError_t error = cudaSuccess;
    for (queue *each = capturing; each; each = each->next_capturing)
        if (each->device == device)
            error = ruin(each, cudaErrorStreamCaptureUnsupported);
    return error;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    CALL(CONTEXT | COMPLETES);
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  enum cudaStreamCaptureStatus *pCaptureStatus) {
    CALL(ORDINARY);
    REQUIRE(!implied_capture(stream_of(stream)), cudaErrorStreamCaptureImplicit);
    *pCaptureStatus = stream_of(stream)->capture;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    CALL(ORDINARY);
    queue *target = stream_of(stream);
    REQUIRE(target != legacy_stream(target->device), cudaErrorStreamCaptureUnsupported);
    REQUIRE(!target->capture, cudaErrorIllegalState);
    target->capture = cudaStreamCaptureStatusActive;
    target->capture_mode = mode;
    target->capturer = &thread_mode;
    target->next_capturing = capturing;
    capturing = target;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    CALL(RELEASES);
    queue *target = stream_of(stream), **link = &capturing;
    while (*link && *link != target)
        link = &(*link)->next_capturing;
    REQUIRE(*link, cudaErrorIllegalState);
    *link = target->next_capturing;
    bool intact = target->capture == cudaStreamCaptureStatusActive;
    target->capture = cudaStreamCaptureStatusNone;
    *pGraph = intact ? (cudaGraph_t)target : NULL;
    REQUIRE(intact, cudaErrorStreamCaptureInvalidated);
    return call_status();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    CALL(RELEASES);
    REQUIRE(graph, cudaErrorInvalidValue);
    return call_status();
}
