/* The rules of ordering: a missing wait gives wrong data, and a capture is easily ruined. */
#include "rule.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static char *filled(int byte, cudaStream_t stream) {
    char *memory = device_memory(SMALL);
    CUDA(cudaMemsetAsync(memory, byte, SMALL, stream));
    return memory;
}

static void expect_after_legacy(const void *memory, int byte, bool forget_to_wait) {
    if (!forget_to_wait)
        CUDA(cudaStreamSynchronize(NULL));
    expect_bytes(memory, byte, new_stream());
}

RACE(a_fill_returns_early) {
    char *memory = device_memory(SMALL);
    CUDA(cudaMemset(memory, 1, SMALL));
    expect_after_legacy(memory, 1, wrong);
}

RACE(a_copy_between_device_blocks_returns_early) {
    char *from = filled(1, NULL), *to = device_memory(SMALL);
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemcpy(to, from, SMALL, cudaMemcpyDeviceToDevice));
    expect_after_legacy(to, 1, wrong);
}

RACE(a_copy_from_pageable_memory_returns_early_having_read_it) {
    char from[SMALL] = {0}, *to = device_memory(SMALL);
    CUDA(cudaMemcpy(to, from, SMALL, cudaMemcpyHostToDevice));
    memset(from, 1, SMALL);
    expect_after_legacy(to, 0, wrong);
}

RULE(an_async_copy_with_pageable_memory_may_not_have_finished, WRONG_DATA) {
    char from[SMALL] = {0}, *to = device_memory(SMALL);
    CUDA(cudaMemcpyAsync(to, from, SMALL, cudaMemcpyHostToDevice, NULL));
    if (!wrong)
        CUDA(cudaStreamSynchronize(NULL));
    memset(from, 1, SMALL);
    expect_bytes(to, 0, NULL);
}

RACE(a_consumer_waits_for_its_producer) {
    cudaStream_t producer = new_stream(), consumer = new_stream();
    cudaEvent_t produced = new_event();
    char *memory = filled(1, producer);
    CUDA(cudaEventRecord(produced, producer));
    if (!wrong)
        CUDA(cudaStreamWaitEvent(consumer, produced, 0));
    expect_bytes(memory, 1, consumer);
}

RACE(a_wait_binds_to_the_record_before_it) {
    cudaStream_t producer = new_stream(), consumer = new_stream();
    cudaEvent_t produced = new_event();
    char *memory = filled(1, producer);
    if (wrong)
        CUDA(cudaStreamWaitEvent(consumer, produced, 0));
    CUDA(cudaEventRecord(produced, producer));
    if (!wrong)
        CUDA(cudaStreamWaitEvent(consumer, produced, 0));
    expect_bytes(memory, 1, consumer);
}

RACE(a_table_is_not_overwritten_while_a_launch_that_reads_it_is_queued) {
    char *table = filled(1, NULL), *result = filled(1, NULL);
    cudaStream_t reader = new_stream(), writer = new_stream();
    CUDA(cudaDeviceSynchronize());
    CUDA(launch_ptx(LOAD_WORD "st.global.u32 [%rd1], %r0;", 1, table, result, reader));
    CUDA(cudaMemsetAsync(table, 2, SMALL, wrong ? writer : reader));
    CUDA(cudaDeviceSynchronize());
    expect_bytes(result, 1, NULL);
}

RACE(only_blocking_streams_are_in_order_with_the_legacy_one) {
    cudaStream_t stream = NULL;
    CUDA(cudaStreamCreateWithFlags(&stream, wrong ? cudaStreamNonBlocking : cudaStreamDefault));
    expect_bytes(filled(1, stream), 1, cudaStreamLegacy);
    expect_bytes(filled(2, NULL), 2, stream);
}

static void *expect_ones_on_own_stream(void *memory) {
    expect_bytes(memory, 1, cudaStreamPerThread);
    return NULL;
}

RACE(the_per_thread_stream_is_another_one_on_another_thread) {
    char *memory = filled(1, cudaStreamPerThread);
    if (wrong)
        on_another_thread(expect_ones_on_own_stream, memory);
    else
        expect_ones_on_own_stream(memory);
}

RULE(polling_a_flag_makes_no_progress_but_repeated_queries_do, "*flag") {
    char *flag = pinned_memory(SMALL);
    CUDA(launch_ptx(STORE_WORD, 1, flag, NULL, NULL));
    if (wrong)
        usleep(10000);
    while (!wrong && cudaStreamQuery(NULL) == cudaErrorNotReady)
        continue;
    CHECK_EQ(*flag, 0);
}

RULE(an_event_is_not_recorded_again_while_it_is_queued, "recorded again") {
    cudaEvent_t event = new_event();
    CUDA(cudaEventRecord(event, NULL));
    if (!wrong)
        CUDA(cudaEventSynchronize(event));
    CUDA(cudaEventRecord(event, NULL));
}

RULE(no_event_is_shared_between_processes, "interprocess") {
    cudaEvent_t event = NULL;
    CUDA(cudaEventCreateWithFlags(&event,
                                  cudaEventDisableTiming | (wrong ? cudaEventInterprocess : 0)));
}

RULE(a_destroyed_stream_is_not_used, "not a live stream") {
    cudaStream_t stream = new_stream();
    char *memory = filled(1, stream);
    CUDA(cudaStreamDestroy(stream));
    CUDA(wrong ? cudaStreamSynchronize(stream) : cudaDeviceSynchronize());
    expect_bytes(memory, 1, NULL);
}

RULE(a_launch_needs_a_stream_of_the_current_device, "cudaErrorInvalidResourceHandle") {
    cudaStream_t stream = new_stream();
    CUDA(cudaSetDevice(wrong));
    CUDA(launch_ptx("", 1, NULL, NULL, stream));
}

RULE(a_record_needs_a_stream_of_the_events_device, "cudaErrorInvalidResourceHandle") {
    cudaEvent_t event = new_event();
    CUDA(cudaSetDevice(wrong));
    CUDA(cudaEventRecord(event, new_stream()));
}

static void maybe_call_cuda(void *wrong) {
    if (*(bool *)wrong)
        cudaStreamQuery(NULL);
}

RULE(a_host_function_does_not_call_cuda, "from a host function") {
    CUDA(cudaLaunchHostFunc(NULL, maybe_call_cuda, &wrong));
    CUDA(cudaDeviceSynchronize());
}

static void use_cuda(void) {
    CUDA(cudaFree(NULL));
}

static void leave_at_once(void) {
    _exit(0);
}

RULE(cuda_is_not_called_after_main, "after main") {
    use_cuda();
    CHECK_EQ(atexit(wrong ? use_cuda : leave_at_once), 0);
    exit(0);
}

static void *wait_in_default_mode(void *event) {
    cudaEventSynchronize(event);
    return NULL;
}

static void *wait_in_relaxed_mode(void *event) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    CUDA(cudaThreadExchangeStreamCaptureMode(&mode));
    CUDA(cudaEventSynchronize(event));
    return NULL;
}

static void end_capture(cudaStream_t stream) {
    cudaGraph_t graph = NULL;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphDestroy(graph));
}

RULE(a_thread_that_waits_ruins_a_capture_unless_relaxed, "cudaErrorStreamCaptureInvalidated") {
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    on_another_thread(wrong ? wait_in_default_mode : wait_in_relaxed_mode, new_event());
    end_capture(stream);
}

RULE(a_wait_for_the_whole_device_ruins_even_a_relaxed_capture,
     "cudaErrorStreamCaptureInvalidated") {
    cudaStream_t stream = new_stream();
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    if (wrong)
        CHECK_EQ(cudaDeviceSynchronize(), cudaErrorStreamCaptureUnsupported);
    end_capture(stream);
}

RULE(captured_work_does_not_run, WRONG_DATA) {
    enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaStream_t stream = new_stream();
    char *memory = device_memory(SMALL);
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CUDA(cudaStreamIsCapturing(stream, &status));
    CHECK_EQ(status, cudaStreamCaptureStatusActive);
    CUDA(cudaMemsetAsync(memory, 1, SMALL, wrong ? stream : NULL));
    end_capture(stream);
    CUDA(cudaDeviceSynchronize());
    expect_bytes(memory, 1, NULL);
}

static void *wait_and_raise(void *event) {
    CUDA(cudaEventSynchronize(event));
    flag_raise(0);
    return NULL;
}

TEST(a_held_stream_stands_still_while_a_thread_waits_and_others_run) {
    cudaStream_t held = new_stream(), other = new_stream();
    cudaEvent_t event = new_event();
    pthread_t waiter;
    char *memory = filled(1, other);
    gpusim_hold(held);
    CUDA(cudaMemsetAsync(memory, 2, SMALL, held));
    CUDA(cudaEventRecord(event, held));
    CHECK_EQ(pthread_create(&waiter, NULL, wait_and_raise, event), 0);
    while (gpusim_counter("syncs", 0) == 0)
        usleep(100);
    CHECK_EQ(gpusim_counter("thread_syncs", 0), 0);
    for (int i = 0; i < 100; i++) {
        CHECK_EQ(cudaEventQuery(event), cudaErrorNotReady);
        expect_bytes(memory, 1, other);
    }
    CHECK_EQ(flag_value(0), 0);
    gpusim_resume(held);
    CHECK_EQ(pthread_join(waiter, NULL), 0);
    expect_bytes(memory, 2, other);
}

static void *free_and_raise(void *memory) {
    CUDA(cudaFree(memory));
    flag_raise(0);
    return NULL;
}

static void *unregister_and_raise(void *page) {
    CUDA(cudaHostUnregister(page));
    flag_raise(0);
    return NULL;
}

static void *launch_and_raise(void *memory) {
    CUDA(launch_ptx(LOAD_WORD, 1, memory, NULL, new_stream()));
    flag_raise(0);
    return NULL;
}

/* The release waits for the work of every stream, and another thread's launch waits with it. */
static void check_release(void *(*release)(void *), void *released) {
    cudaStream_t held = new_stream();
    pthread_t releaser, launcher;
    gpusim_hold(held);
    char *memory = filled(1, held);
    CHECK_EQ(pthread_create(&releaser, NULL, release, released), 0);
    while (gpusim_counter("syncs", 0) == 0)
        usleep(100);
    CHECK_EQ(pthread_create(&launcher, NULL, launch_and_raise, memory), 0);
    while (gpusim_counter("streams", 0) < 2)
        usleep(100);
    usleep(10000);
    CHECK_EQ(flag_value(0), 0);
    gpusim_resume(held);
    CHECK_EQ(pthread_join(releaser, NULL), 0);
    CHECK_EQ(pthread_join(launcher, NULL), 0);
    CHECK_EQ(gpusim_counter("fills", 0), 1);
}

TEST(a_free_holds_up_the_whole_gpu) {
    check_release(free_and_raise, device_memory(SMALL));
}

TEST(unregistering_holds_up_the_whole_gpu) {
    char *page = mapped_pages(PAGE, PROT_READ | PROT_WRITE);
    CUDA(cudaHostRegister(page, PAGE, cudaHostRegisterDefault));
    check_release(unregister_and_raise, page);
}

static void *exchange_on_own_streams(void *unused) {
    cudaStream_t producer = new_stream(), consumer = new_stream();
    cudaEvent_t produced = new_event();
    for (int round = 0; round < 200; round++) {
        char *memory = filled(round, producer);
        CUDA(cudaEventRecord(produced, producer));
        CUDA(cudaStreamWaitEvent(consumer, produced, 0));
        expect_bytes(memory, round, consumer);
        CUDA(cudaFree(memory));
    }
    return unused;
}

TEST(threads_work_side_by_side) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, exchange_on_own_streams, NULL), 0);
    for (int i = 0; i < 4; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    CHECK_EQ(gpusim_counter("fills", 0), 4 * 200);
}
