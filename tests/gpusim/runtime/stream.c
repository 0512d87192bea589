/* Stream handles, synchronisation with streams, and host code queued on them. */
#include "queue.h"

enum { FIRST_HANDLE = 0x57000000 };

typedef struct created {
    queue *stream;
    bool destroyed;
} created;

static queue legacy[GPUSIM_MAX_GPUS];
static LIST(created) streams;
static _Thread_local queue *per_thread[GPUSIM_MAX_GPUS];

static queue *new_stream(bool blocking) {
    queue *fresh = zeroed(sizeof *fresh);
    *fresh = (queue){.device = current_device, .blocking = blocking};
    *APPEND(streams) = (created){.stream = fresh};
    return fresh;
}

queue *legacy_stream(int device) {
    legacy[device].device = device;
    return &legacy[device];
}

static created *find_created(cudaStream_t handle) {
    uintptr_t index = (uintptr_t)handle - FIRST_HANDLE;
    if (index >= streams.count || streams.items[index].destroyed)
        gpusim_violation("%p is not a live stream", (void *)handle);
    return &streams.items[index];
}

queue *stream_of(cudaStream_t handle) {
    if (!handle || handle == cudaStreamLegacy)
        return legacy_stream(current_device);
    if (handle == cudaStreamPerThread) {
        if (!per_thread[current_device])
            per_thread[current_device] = new_stream(true);
        return per_thread[current_device];
    }
    return find_created(handle)->stream;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
    CALL(ORDINARY | ALLOCATES);
    REQUIRE(!(flags & ~cudaStreamNonBlocking), cudaErrorInvalidValue);
    *pStream = as_pointer(FIRST_HANDLE + streams.count);
    new_stream(flags == cudaStreamDefault);
    counters.streams++;
    counters.live_streams++;
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *pStream) {
    return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

/* Its queued work still runs. */
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    CALL(RELEASES);
    REQUIRE((uintptr_t)stream >= FIRST_HANDLE, cudaErrorInvalidResourceHandle);
    find_created(stream)->destroyed = true;
    counters.live_streams--;
    return call_status();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    CALL(WAITS);
    TRY(check_wait(stream_of(stream)));
    count_sync();
    run_until(end_of(stream_of(stream)));
    return call_status();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    CALL(ORDINARY | UNSAFE);
    TRY(check_wait(stream_of(stream)));
    return query(end_of(stream_of(stream)));
}

cudaError_t cudaDeviceSynchronize(void) {
    CALL(WAITS);
    TRY(check_device_wait(current_device));
    count_sync();
    run_device(current_device);
    return call_status();
}

void gpusim_hold(void *stream) {
    LOCKED;
    stream_of(stream)->held = true;
}

void gpusim_resume(void *stream) {
    LOCKED;
    stream_of(stream)->held = false;
}

int gpusim_stream_device(void *stream) {
    LOCKED;
    return stream_of(stream)->device;
}

/* One of the two functions is set. */
typedef struct callback {
    gpusim_work *work;
    cudaHostFn_t host_function;
    void *argument;
} callback;

static progress step_callback(void *state, bool cancelled) {
    const callback *call = state;
    if (call->work)
        return call->work(call->argument, cancelled) ? FINISHED : STALLED;
    if (!cancelled)
        call->host_function(call->argument);
    return FINISHED;
}

static cudaError_t submit_callback(cudaStream_t stream, callback call) {
    TRY(check_submission(stream_of(stream)));
    submit(stream_of(stream), step_callback, memcpy(zeroed(sizeof call), &call, sizeof call));
    return cudaSuccess;
}

int gpusim_enqueue(void *stream, gpusim_work *work, void *argument) {
    CALL(ORDINARY);
    return submit_callback(stream, (callback){.work = work, .argument = argument});
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData) {
    CALL(ORDINARY);
    return submit_callback(stream, (callback){.host_function = fn, .argument = userData});
}
