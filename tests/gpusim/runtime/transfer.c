/* Copies and fills. Each returns as early as CUDA allows, and touches memory only when it runs. */
#include "block.h"
#include "queue.h"

typedef enum place { PAGEABLE, PINNED, ON_GPU } place;

typedef struct side {
    uint64_t address;
    place where;
} side;

typedef struct transfer {
    side to, from;
    size_t size_bytes;
    int byte; /* of a fill */
} transfer;

static side classify(const void *pointer, size_t size_bytes, bool write, const char *who) {
    uint64_t address = (uintptr_t)pointer;
    if (!is_device_address(address) && !find_block(address, size_bytes))
        return (side){address, PAGEABLE};
    return (side){address,
                  is_on_gpu(block_holding(address, size_bytes, write, who)) ? ON_GPU : PINNED};
}

/* Looks the block up again, since it may have been released while the work was queued. */
static char *locate(side end, size_t size_bytes, bool write) {
    if (end.where == PAGEABLE)
        return as_pointer(end.address);
    block *holder = block_holding(end.address, size_bytes, write, "a queued copy or fill");
    check_exporter(holder);
    return holder->bytes + (end.address - holder->address);
}

static progress step_copy(void *state, bool cancelled) {
    const transfer *copy = state;
    if (cancelled || !survives_start())
        return FINISHED;
    char *to = locate(copy->to, copy->size_bytes, true);
    const char *from = locate(copy->from, copy->size_bytes, false);
    if (to < from + copy->size_bytes && from < to + copy->size_bytes)
        gpusim_violation("the two sides of a copy overlap");
    if (!device_error)
        memcpy(to, from, copy->size_bytes);
    return FINISHED;
}

static progress step_fill(void *state, bool cancelled) {
    const transfer *fill = state;
    if (!cancelled && survives_start())
        memset(locate(fill->to, fill->size_bytes, true), fill->byte, fill->size_bytes);
    return FINISHED;
}

static transfer plan_copy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    static const enum cudaMemcpyKind kinds[2][2] = {
        {cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
        {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
    transfer copy = {.to = classify(dst, count, true, "a copy"),
                     .from = classify(src, count, false, "a copy"),
                     .size_bytes = count};
    if (kind != cudaMemcpyDefault &&
        kind != kinds[is_device_address(copy.from.address)][is_device_address(copy.to.address)])
        gpusim_violation("the direction of a copy does not match its pointers");
    counters.copies++;
    counters.copied_bytes += count;
    return copy;
}

/* With `stage`, the source is read now, into room behind the task's state. */
static point submit_transfer(queue *stream, task_step *step, const transfer *plan, bool stage) {
    transfer *state = present(malloc(sizeof *state + (stage ? plan->size_bytes : 0)));
    *state = *plan;
    if (stage)
        state->from.address =
            (uintptr_t)memcpy(state + 1, as_pointer(plan->from.address), plan->size_bytes);
    return submit(stream, step, state);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    CALL(ORDINARY);
    TRY(check_submission(stream_of(stream)));
    if (count == 0)
        return cudaSuccess;
    REQUIRE(dst && src, cudaErrorInvalidValue);
    transfer copy = plan_copy(dst, src, count, kind);
    /* These may block, and equally may not have finished. */
    if (copy.to.where == PAGEABLE || copy.from.where == PAGEABLE ||
        (copy.to.where != ON_GPU && copy.from.where != ON_GPU))
        count_sync();
    submit_transfer(stream_of(stream), step_copy, &copy, false);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    CALL(ORDINARY | UNSAFE);
    queue *stream = legacy_stream(current_device);
    TRY(check_wait(stream));
    if (count == 0)
        return cudaSuccess;
    REQUIRE(dst && src, cudaErrorInvalidValue);
    transfer copy = plan_copy(dst, src, count, kind);
    if (copy.to.where == ON_GPU && copy.from.where == ON_GPU) {
        submit_transfer(stream, step_copy, &copy, false);
        return cudaSuccess;
    }
    count_sync();
    if (copy.to.where == ON_GPU && copy.from.where == PAGEABLE) {
        run_until(end_of(stream));
        TRY(call_status());
        submit_transfer(stream, step_copy, &copy, true);
    } else {
        run_until(submit_transfer(stream, step_copy, &copy, false));
    }
    return call_status();
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    CALL(ORDINARY);
    TRY(check_submission(stream_of(stream)));
    if (count == 0)
        return cudaSuccess;
    transfer fill = {
        .to = classify(devPtr, count, true, "a fill"), .size_bytes = count, .byte = value};
    REQUIRE(fill.to.where != PAGEABLE, cudaErrorInvalidValue);
    counters.fills++;
    submit_transfer(stream_of(stream), step_fill, &fill, false);
    return cudaSuccess;
}

/* Only a fill of pinned memory blocks. */
cudaError_t cudaMemset(void *devPtr, int value, size_t count) {
    TRY(cudaMemsetAsync(devPtr, value, count, NULL));
    LOCKED;
    if (count != 0 && !is_on_gpu(find_block((uintptr_t)devPtr, count))) {
        count_sync();
        run_until(end_of(legacy_stream(current_device)));
    }
    return call_status();
}
