/* Events. Each names the point of its latest record, and a wait takes a copy of that. */
#include "queue.h"

#include <time.h>

enum { FIRST_HANDLE = 0x3e000000 };

typedef struct marker {
    int device;
    unsigned flags;
    bool destroyed, captured;
    point record;
    double reached_ms;
} marker;

static LIST(marker) events;

/* The pointer lasts only while the lock is kept. */
static marker *event_of(cudaEvent_t handle) {
    uintptr_t index = (uintptr_t)handle - FIRST_HANDLE;
    if (index >= events.count || events.items[index].destroyed)
        gpusim_violation("%p is not a live event", (void *)handle);
    return &events.items[index];
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    CALL(ORDINARY | ALLOCATES);
    if (flags & cudaEventInterprocess)
        gpusim_violation("a wait on an interprocess event can hang for ever");
    REQUIRE(!(flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)), cudaErrorInvalidValue);
    *event = as_pointer(FIRST_HANDLE + events.count);
    *APPEND(events) = (marker){.device = current_device, .flags = flags};
    counters.events++;
    counters.live_events++;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    CALL(RELEASES);
    event_of(event)->destroyed = true;
    counters.live_events--;
    return call_status();
}

static progress stamp(void *index, bool cancelled) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (!cancelled)
        events.items[*(size_t *)index].reached_ms =
            (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
    return FINISHED;
}

/* A blocking event is for a thread, which could not tell which record it was waiting for. */
static void check_record(const marker *recorded) {
    if (recorded->flags & cudaEventBlockingSync && !is_reached(recorded->record))
        gpusim_violation("a blocking event was recorded again while it was queued");
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    CALL(ORDINARY);
    marker *recorded = event_of(event);
    queue *target = stream_of(stream);
    REQUIRE(recorded->device == target->device, cudaErrorInvalidResourceHandle);
    TRY(check_submission(target));
    check_record(recorded);
    size_t *index = zeroed(sizeof *index);
    *index = recorded - events.items;
    recorded->captured = target->capture != cudaStreamCaptureStatusNone;
    recorded->record = submit(target, stamp, index);
    return cudaSuccess;
}

cudaError_t record_device(cudaEvent_t event, int device) {
    marker *recorded = event_of(event);
    REQUIRE(recorded->device == device, cudaErrorInvalidResourceHandle);
    TRY(check_device_wait(device));
    check_record(recorded);
    recorded->captured = false;
    recorded->record = end_of_device(device);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    CALL(WAITS);
    marker awaited = *event_of(event);
    REQUIRE(!awaited.captured, cudaErrorCapturedEvent);
    count_sync();
    counters.spin_waits += !(awaited.flags & cudaEventBlockingSync);
    run_until(awaited.record);
    return call_status();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    CALL(ORDINARY | UNSAFE);
    REQUIRE(!event_of(event)->captured, cudaErrorCapturedEvent);
    return query(event_of(event)->record);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    CALL(ORDINARY);
    REQUIRE(flags == 0, cudaErrorInvalidValue);
    REQUIRE(!event_of(event)->captured, cudaErrorCapturedEvent);
    TRY(check_submission(stream_of(stream)));
    submit_wait(stream_of(stream), event_of(event)->record);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    CALL(ORDINARY);
    const marker *from = event_of(start), *to = event_of(end);
    REQUIRE(from->record.stream && to->record.stream && from->device == to->device &&
                !((from->flags | to->flags) & cudaEventDisableTiming),
            cudaErrorInvalidResourceHandle);
    REQUIRE(is_reached(from->record) && is_reached(to->record), cudaErrorNotReady);
    *ms = (float)(to->reached_ms - from->reached_ms);
    return cudaSuccess;
}
