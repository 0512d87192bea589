/* What happens while a GPU's work is held back, and when it fails. */
#include "gpusim/gpusim.h"
#include "weights.h"

#include <cuda_runtime_api.h>

#define GPU WCAST_CUDA(0)

enum { WAITING };

static wcast_status queue_publish(job *run, void *stream, const char *only, uint64_t *version) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.stream = stream;
    options.only = only ? &only : NULL;
    options.only_count = 1;
    options.timeout_ns = 0;
    return wcast_publisher_publish(run->publisher, run->learner.tensors, WEIGHT_COUNT, &options,
                                   version);
}

static wcast_status queue_pull(job *run, void *stream) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.stream = stream;
    return wcast_subscriber_pull(run->subscriber, run->actor.tensors, WEIGHT_COUNT, &options,
                                 &run->actor.since);
}

static uint64_t visible(const job *run) {
    uint64_t version;
    CHECK_OK(wcast_publisher_version(run->publisher, &version));
    return version;
}

TEST(versions_appear_in_order_and_only_when_their_work_is_done) {
    job run;
    job_start(&run, GPU, 4);
    void *slow = test_stream_create(GPU), *fast = test_stream_create(GPU);
    publish(run.publisher, &run.learner, 1);
    weights_set(run.learner.tensors, 2);
    gpusim_hold(slow);
    uint64_t version;
    CHECK_OK(queue_publish(&run, slow, "a", &version));
    CHECK_EQ(version, 2);
    CHECK_OK(queue_publish(&run, fast, "b", &version)); /* carries "a" from a slot in flight */
    CHECK_EQ(version, 3);
    CHECK_FAILS(wcast_publisher_flush(run.publisher, WCAST_SECOND / 20), WCAST_ERR_TIMEOUT, "GPU");
    CHECK_EQ(visible(&run), 1);
    gpusim_resume(slow);
    CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
    CHECK_EQ(pull(run.subscriber, &run.actor), 3);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&run.actor.tensors[i], i < 2 ? 2 : 1);
    test_stream_destroy(GPU, slow);
    test_stream_destroy(GPU, fast);
    job_end(&run);
}

TEST(the_learner_waits_for_its_own_stream_past_its_timeout) {
    job run;
    job_start(&run, GPU, 2);
    for (int i = 0; i < 200; i++)
        CHECK_OK(queue_publish(&run, NULL, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
    CHECK_EQ(visible(&run), 200);
    job_end(&run);
}

static bool say_waiting(void *unused) {
    (void)unused;
    flag_raise(WAITING);
    return false;
}

CHILD(second_publisher) {
    weights model;
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &publisher));
    wcast_set_interrupt_check(say_waiting, NULL);
    publish(publisher, &model, 2);
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

static bool resume_stream(void *stream) {
    gpusim_resume(stream);
    return false;
}

TEST(a_learner_that_runs_ahead_of_its_stream_lets_a_waiting_publisher_in) {
    job run = {0};
    weights_create(&run.learner, GPU);
    run.publisher = create(&run.learner, WCAST_HOST, 4);
    gpusim_hold(NULL);
    CHECK_OK(queue_publish(&run, NULL, NULL, NULL));
    pid_t other = SPAWN(second_publisher, 0);
    flag_await(WAITING, 1);
    wcast_set_interrupt_check(resume_stream, NULL); /* so the stream moves only if this waits */
    CHECK_OK(wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, NULL, NULL));
    CHECK(visible(&run) >= 1);
    join_child(other);
    CHECK_OK(wcast_publisher_close(run.publisher));
    weights_free(&run.learner);
}

TEST(a_queued_read_keeps_its_slot_pinned) {
    job run;
    job_start(&run, GPU, 2);
    void *stream = test_stream_create(GPU);
    for (uint64_t version = 1; version < 4; version += 2) {
        publish(run.publisher, &run.learner, version);
        gpusim_hold(stream);
        const wcast_snapshot *snapshot;
        if (version == 1) {
            CHECK_OK(queue_pull(&run, stream));
        } else {
            CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
            CHECK_OK(wcast_snapshot_release(snapshot, stream));
        }
        CHECK_OK(queue_publish(&run, NULL, NULL, NULL));
        CHECK_FAILS(queue_publish(&run, NULL, NULL, NULL), WCAST_ERR_TIMEOUT, "pins version");
        gpusim_resume(stream);
    }
    weights_check(run.actor.tensors, 1);
    test_stream_destroy(GPU, stream);
    job_end(&run);
}

TEST(after_a_device_error_the_head_stays_and_the_next_call_fails) {
    weights learner, actor;
    weights_create(&learner, GPU);
    weights_create(&actor, WCAST_HOST);
    job run = {learner, actor, create(&learner, WCAST_HOST, 0), subscribe(WCAST_HOST)};
    publish(run.publisher, &run.learner, 1);
    gpusim_hold(NULL);
    CHECK_OK(queue_publish(&run, NULL, NULL, NULL));
    CHECK_OK(queue_publish(&run, NULL, NULL, NULL));
    gpusim_set("DEVICE_ERROR", 1);
    gpusim_resume(NULL);
    CHECK_FAILS(wcast_publisher_flush(run.publisher, WCAST_FOREVER), WCAST_ERR_DEVICE,
                "queued earlier");
    CHECK_FAILS(queue_publish(&run, NULL, NULL, NULL), WCAST_ERR_DEVICE, "700");
    expect(run.subscriber, &run.actor, 1);
    CHECK_EQ(publish(run.publisher, &run.actor, 9), 2); /* from the CPU, under the same number */
    CHECK_OK(wcast_publisher_close(run.publisher));
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    weights_free(&actor);
}

static void end_capture_intact(void *stream) {
    cudaGraph_t graph;
    CHECK_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    CHECK_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

/* A snapshot of a new version, with the other slot holding a newer one. */
static const wcast_snapshot *hold_the_spare_slot(job *run) {
    const wcast_snapshot *snapshot;
    publish(run->publisher, &run->learner, 1);
    CHECK_OK(wcast_subscriber_snapshot(run->subscriber, 0, &snapshot));
    publish(run->publisher, &run->learner, 2);
    return snapshot;
}

TEST(a_release_can_follow_all_streams_without_waiting) {
    job run;
    job_start(&run, GPU, 2);
    const wcast_snapshot *snapshot = hold_the_spare_slot(&run);
    void *stream = test_stream_create(GPU);
    gpusim_hold(stream);
    CHECK_EQ(cudaMemsetAsync(run.actor.tensors[0].data, 0, 1, stream), cudaSuccess);
    uint64_t syncs = gpusim_counter("thread_syncs", 0);
    CHECK_OK(wcast_snapshot_release(snapshot, WCAST_ALL_STREAMS));
    CHECK_EQ(gpusim_counter("thread_syncs", 0), syncs);
    CHECK_FAILS(queue_publish(&run, NULL, NULL, NULL), WCAST_ERR_TIMEOUT, "pins version");
    gpusim_resume(stream);
    CHECK_EQ(publish(run.publisher, &run.learner, 3), 3);
    test_stream_destroy(GPU, stream);
    job_end(&run);
}

static void note_run(void *has_run) {
    *(bool *)has_run = true;
}

TEST(with_an_old_driver_that_release_waits_for_all_streams) {
    job run;
    job_start(&run, GPU, 2);
    const wcast_snapshot *snapshot = hold_the_spare_slot(&run);
    void *stream = test_stream_create(GPU);
    bool has_run = false;
    CHECK_EQ(cudaLaunchHostFunc(stream, note_run, &has_run), cudaSuccess);
    CHECK_EQ(cudaStreamDestroy(stream), cudaSuccess);
    gpusim_set("OLD_DRIVER", 1);
    CHECK_OK(wcast_snapshot_release(snapshot, WCAST_ALL_STREAMS));
    CHECK(has_run);
    CHECK_EQ(publish(run.publisher, &run.learner, 3), 3);
    job_end(&run);
}

TEST(that_release_keeps_the_snapshot_when_it_fails) {
    job run;
    job_start(&run, GPU, 2);
    const wcast_snapshot *snapshot = hold_the_spare_slot(&run);
    cudaStream_t blocking;
    CHECK_EQ(cudaStreamCreate(&blocking), cudaSuccess);
    CHECK_EQ(cudaStreamBeginCapture(blocking, cudaStreamCaptureModeGlobal), cudaSuccess);
    CHECK_FAILS(wcast_snapshot_release(snapshot, WCAST_ALL_STREAMS), WCAST_ERR_INVALID,
                "capturing");
    end_capture_intact(blocking);
    CHECK_EQ(cudaStreamDestroy(blocking), cudaSuccess);

    /* Its calls ask about a capture, look the driver's function up, and then call that. */
    gpusim_set("FAIL_CALL", 3);
    CHECK_FAILS(wcast_snapshot_release(snapshot, WCAST_ALL_STREAMS), WCAST_ERR_DEVICE,
                "cuCtxRecordEvent");
    CHECK_FAILS(queue_publish(&run, NULL, NULL, NULL), WCAST_ERR_TIMEOUT, "pins version");
    CHECK_OK(wcast_snapshot_release(snapshot, WCAST_ALL_STREAMS));
    CHECK_EQ(publish(run.publisher, &run.learner, 3), 3);
    job_end(&run);
}

TEST(a_capturing_stream_is_refused_and_a_capture_elsewhere_survives) {
    job run;
    job_start(&run, GPU, 0);
    void *captured = test_stream_create(GPU), *other = test_stream_create(GPU);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    gpusim_hold(other);
    CHECK_OK(queue_publish(&run, other, NULL, NULL));
    CHECK_OK(queue_publish(&run, other, NULL, NULL));

    CHECK_EQ(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal), cudaSuccess);
    gpusim_resume(other);
    CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
    CHECK_FAILS(queue_publish(&run, captured, NULL, NULL), WCAST_ERR_INVALID, "capturing");
    CHECK_FAILS(queue_pull(&run, captured), WCAST_ERR_INVALID, "capturing");
    end_capture_intact(captured);
    CHECK_EQ(pull(run.subscriber, &run.actor), 3);
    test_stream_destroy(GPU, captured);
    test_stream_destroy(GPU, other);
    job_end(&run);
}

TEST(a_pull_that_the_gpu_refuses_has_not_written_the_tensors_on_the_host) {
    job run;
    weights on_host;
    job_start(&run, WCAST_HOST, 0);
    on_host = run.actor;
    weights_create(&run.actor, GPU);
    wcast_tensor on_gpu = run.actor.tensors[0];
    run.actor.tensors[0] = on_host.tensors[0];
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    publish(run.publisher, &run.learner, 2);

    void *captured = test_stream_create(GPU);
    CHECK_EQ(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal), cudaSuccess);
    CHECK_FAILS(queue_pull(&run, captured), WCAST_ERR_INVALID, "capturing");
    end_capture_intact(captured);
    weights_check(run.actor.tensors, 1);
    expect(run.subscriber, &run.actor, 2);
    test_stream_destroy(GPU, captured);
    run.actor.tensors[0] = on_gpu;
    weights_free(&on_host);
    job_end(&run);
}

/* A garbage collector closes handles whenever it likes, and another thread may be the captor. */
TEST(opening_first_use_and_closing_leave_a_capture_intact) {
    job run;
    weights_create(&run.learner, GPU);
    weights_create(&run.actor, GPU);
    void *captured = test_stream_create(GPU);
    for (wcast_device memory = WCAST_HOST; memory <= GPU; memory++) {
        CHECK_EQ(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal), cudaSuccess);
        run.publisher = create(&run.learner, memory, 0);
        run.subscriber = subscribe(GPU);
        CHECK_FAILS(queue_publish(&run, captured, NULL, NULL), WCAST_ERR_INVALID, "capturing");
        CHECK_OK(queue_publish(&run, NULL, NULL, NULL));
        CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
        CHECK_EQ(pull(run.subscriber, &run.actor), 1);
        CHECK_OK(wcast_subscriber_close(run.subscriber));
        CHECK_OK(wcast_publisher_close(run.publisher));
        end_capture_intact(captured);
    }
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    CHECK_EQ(cudaThreadExchangeStreamCaptureMode(&mode), cudaSuccess);
    CHECK_EQ(mode, cudaStreamCaptureModeGlobal);
    test_stream_destroy(GPU, captured);
    weights_free(&run.learner);
    weights_free(&run.actor);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(a_refused_commit_keeps_the_slot_that_its_stream_still_writes) {
    job run;
    job_start(&run, GPU, 2);
    publish(run.publisher, &run.learner, 1);
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.stream = test_stream_create(GPU);
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_claim(run.publisher, &options, &slot, &count));
    gpusim_hold(options.stream);
    test_fill(GPU, slot[0].data, 7, wcast_tensor_size(&slot[0]), options.stream);
    CHECK_EQ(cudaStreamBeginCapture(options.stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    CHECK_FAILS(wcast_publisher_commit(run.publisher, NULL), WCAST_ERR_INVALID, "capturing");
    end_capture_intact(options.stream);
    CHECK_FAILS(queue_publish(&run, NULL, NULL, NULL), WCAST_ERR_INVALID, "is claimed");
    gpusim_resume(options.stream);
    CHECK_OK(wcast_publisher_cancel(run.publisher));
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 2));
    test_stream_destroy(GPU, options.stream);
    job_end(&run);
}

TEST(a_pull_that_failed_is_not_trusted_whichever_call_reported_it) {
    job run;
    job_start(&run, GPU, 0);
    publish(run.publisher, &run.learner, 1);
    gpusim_hold(NULL);
    CHECK_OK(queue_pull(&run, NULL));
    gpusim_set("DEVICE_ERROR", 1);
    gpusim_resume(NULL);
    CHECK_FAILS(wcast_subscriber_flush(run.subscriber, WCAST_FOREVER), WCAST_ERR_DEVICE, "700");
    CHECK_FAILS(queue_pull(&run, NULL), WCAST_ERR_DEVICE, "700");
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    CHECK_OK(wcast_publisher_close(run.publisher));
}

TEST(the_callers_device_stays_current) {
    job run;
    CHECK_EQ(cudaSetDevice(1), cudaSuccess);
    job_start(&run, GPU, 0);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    job_end(&run);
    CHECK_EQ(gpusim_current_device(), 1);
}
