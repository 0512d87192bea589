/* One call whose tensors are on two GPUs and the host: what it costs, when it ends, how it fails.
 */
#include "gpusim/gpusim.h"
#include "weights.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>

#define FIRST WCAST_CUDA(0)
#define SECOND WCAST_CUDA(1)

typedef struct spread {
    job run;
    void *streams[2];
} spread;

/* The learner's "a" and "d" are on the first GPU, "b" on the second and "c" on the host. The actor
 * has each somewhere else. Two versions pass, so that every slot is mapped everywhere. */
static void spread_start(spread *all, wcast_device memory) {
    job *run = &all->run;
    weights_create(&run->learner, FIRST);
    tensor_move(&run->learner.tensors[1], SECOND);
    tensor_move(&run->learner.tensors[2], WCAST_HOST);
    weights_create(&run->actor, SECOND);
    tensor_move(&run->actor.tensors[1], WCAST_HOST);
    tensor_move(&run->actor.tensors[2], FIRST);
    run->publisher = create(&run->learner, memory, 4);
    run->subscriber = subscribe(FIRST);
    for (uint64_t seed = 1; seed <= 2; seed++)
        expect(run->subscriber, &run->actor, publish(run->publisher, &run->learner, seed));
    all->streams[0] = test_stream_create(FIRST);
    all->streams[1] = test_stream_create(SECOND);
}

static void spread_end(spread *all) {
    test_stream_destroy(FIRST, all->streams[0]);
    test_stream_destroy(SECOND, all->streams[1]);
    job_end(&all->run);
}

static wcast_status queue_publish(spread *all, const char *only) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.streams = (wcast_streams){all->streams, 2};
    options.only = only ? &only : NULL;
    options.only_count = 1;
    return wcast_publisher_publish(all->run.publisher, all->run.learner.tensors, WEIGHT_COUNT,
                                   &options, NULL);
}

static wcast_status queue_pull(spread *all, void *stream, size_t stream_count) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.stream = stream;
    options.streams = (wcast_streams){all->streams, stream_count};
    return wcast_subscriber_pull(all->run.subscriber, all->run.actor.tensors, WEIGHT_COUNT,
                                 &options, &all->run.actor.since);
}

static uint64_t visible(const spread *all) {
    uint64_t version;
    CHECK_OK(wcast_publisher_version(all->run.publisher, &version));
    return version;
}

TEST(a_version_appears_when_the_last_gpu_has_ended) {
    for (int i = 0; i < 4; i++) {
        spread all;
        spread_start(&all, i / 2 ? FIRST : WCAST_HOST);
        void *late = all.streams[i % 2];
        weights_set(all.run.learner.tensors, 3);
        gpusim_hold(late);
        uint64_t launches = gpusim_counter("launches", 0);
        CHECK_OK(queue_publish(&all, NULL));
        CHECK_EQ(gpusim_counter("launches", 0) - launches, 2);
        test_stream_sync(WCAST_CUDA(1 - i % 2), all.streams[1 - i % 2]);
        CHECK_FAILS(wcast_publisher_flush(all.run.publisher, WCAST_SECOND / 50), WCAST_ERR_TIMEOUT,
                    "GPU");
        CHECK_EQ(visible(&all), 2);
        gpusim_resume(late);
        CHECK_OK(wcast_publisher_flush(all.run.publisher, WCAST_FOREVER));

        gpusim_hold(late);
        CHECK_OK(queue_pull(&all, NULL, 2));
        for (uint64_t seed = 4; seed < 10; seed++) /* would overwrite a slot that is not pinned */
            publish(all.run.publisher, &all.run.learner, seed);
        gpusim_resume(late);
        CHECK_OK(wcast_subscriber_flush(all.run.subscriber, WCAST_FOREVER));
        weights_check(all.run.actor.tensors, 3);
        spread_end(&all);
    }
}

TEST(a_tensor_is_carried_over_only_once_its_own_gpu_has_written_it) {
    spread all;
    spread_start(&all, FIRST);
    weights_set(all.run.learner.tensors, 3);
    gpusim_hold(all.streams[1]);
    CHECK_OK(queue_publish(&all, "b"));
    CHECK_OK(queue_publish(&all, "a"));
    CHECK_FAILS(wcast_publisher_flush(all.run.publisher, WCAST_SECOND / 20), WCAST_ERR_TIMEOUT,
                "GPU");
    CHECK_EQ(visible(&all), 2);
    gpusim_resume(all.streams[1]);
    CHECK_OK(wcast_publisher_flush(all.run.publisher, WCAST_FOREVER));
    CHECK_EQ(pull(all.run.subscriber, &all.run.actor), 4);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&all.run.actor.tensors[i], i < 2 ? 3 : 2);
    spread_end(&all);
}

TEST(a_stream_that_one_gpu_refuses_leaves_every_tensor_as_it_was) {
    spread all;
    spread_start(&all, FIRST);
    publish(all.run.publisher, &all.run.learner, 3);
    CHECK_FAILS(queue_pull(&all, all.streams[0], 0), WCAST_ERR_INVALID, "several GPUs");
    for (int ordinal = 0; ordinal < 2; ordinal++) {
        cudaGraph_t graph;
        CHECK_EQ(cudaStreamBeginCapture(all.streams[ordinal], cudaStreamCaptureModeRelaxed), 0);
        CHECK_FAILS(queue_pull(&all, NULL, 2), WCAST_ERR_INVALID, "capturing");
        CHECK_EQ(cudaStreamEndCapture(all.streams[ordinal], &graph), 0);
        CHECK_EQ(cudaGraphDestroy(graph), 0);
    }
    CHECK_OK(wcast_subscriber_flush(all.run.subscriber, WCAST_FOREVER));
    weights_check(all.run.actor.tensors, 2);
    CHECK_OK(queue_pull(&all, all.streams[1], 1));
    CHECK_OK(wcast_subscriber_flush(all.run.subscriber, WCAST_FOREVER));
    weights_check(all.run.actor.tensors, 3);
    spread_end(&all);
}

/* Fails each CUDA call of a publish in turn, with and without peer access. */
TEST(a_publish_that_fails_on_any_device_makes_no_version) {
    for (int peers = 0; peers < 2; peers++) {
        gpusim_set("PEER_ACCESS", peers);
        spread all;
        spread_start(&all, FIRST);
        uint64_t good_seed = 2;
        long spared = 0;
        for (uint64_t seed = 3; spared == 0; seed++) {
            uint64_t before = visible(&all);
            weights_set(all.run.learner.tensors, seed);
            gpusim_set("FAIL_CALL", (long)seed - 2);
            wcast_status status = queue_publish(&all, NULL);
            wcast_status later = wcast_publisher_flush(all.run.publisher, WCAST_FOREVER);
            spared = gpusim_get("FAIL_CALL");
            gpusim_set("FAIL_CALL", 0);
            bool worked = status == WCAST_OK && later == WCAST_OK;
            CHECK_EQ(visible(&all) > before, worked);
            good_seed = worked ? seed : good_seed;
            pull(all.run.subscriber, &all.run.actor);
            weights_check(all.run.actor.tensors, good_seed);
        }
        spread_end(&all);
    }
}

CHILD(actor_on_both_gpus) {
    gpusim_set("PEER_ACCESS", argument);
    weights model;
    weights_create(&model, FIRST);
    tensor_move(&model.tensors[0], SECOND);
    wcast_subscriber *subscriber = subscribe(FIRST);
    expect(subscriber, &model, 2);
    CHECK_EQ(transport_of(subscriber).route, WCAST_ROUTE_CUDA);
    uint64_t syncs = gpusim_counter("thread_syncs", 0), copies = gpusim_counter("copies", 0);
    model.since = (wcast_version){0};
    pull(subscriber, &model);
    if (argument) /* the second GPU has a mapping of its own, so nothing bounces */
        CHECK(gpusim_counter("thread_syncs", 0) == syncs && gpusim_counter("copies", 0) == copies);
    weights_check(model.tensors, 2);
    CHECK_OK(wcast_subscriber_close(subscriber));
    weights_free(&model);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(a_second_gpu_of_another_process_reads_the_slots_or_bounces) {
    spread all;
    spread_start(&all, FIRST);
    join_child(SPAWN(actor_on_both_gpus, 1));
    join_child(SPAWN(actor_on_both_gpus, 0));
    spread_end(&all);
}

static wcast_tensor floats(const char *name, wcast_dtype dtype, const int64_t *shape,
                           wcast_device device) {
    wcast_tensor tensor = {name, NULL, dtype, 2, shape, NULL, device, 0};
    tensor.data = test_alloc(device, wcast_tensor_size(&tensor));
    test_fill(device, tensor.data, 0, wcast_tensor_size(&tensor), NULL);
    return tensor;
}

TEST(long_copies_to_and_from_host_slots_take_the_copy_engine) {
    static const int64_t large[] = {2, 1 << 20}, small[] = {2, 64};
    wcast_tensor tensors[] = {floats("small", WCAST_FLOAT32, small, FIRST),
                              floats("large", WCAST_FLOAT32, large, FIRST)};
    size_t size_bytes = wcast_tensor_size(&tensors[1]);
    test_fill(FIRST, tensors[1].data, 7, size_bytes, NULL);
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = WCAST_HOST;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, tensors, 2, &options, &publisher));
    wcast_subscriber *subscriber = subscribe(FIRST);
    CHECK_OK(wcast_publisher_publish(publisher, tensors, 2, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    test_fill(FIRST, tensors[1].data, 0, size_bytes, NULL);
    CHECK_OK(wcast_subscriber_pull(subscriber, tensors, 2, NULL, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_EQ(gpusim_counter("launches", 0), 2);
    CHECK_EQ(gpusim_counter("stored_bytes", 0), 2 * wcast_tensor_size(&tensors[0]));
    char *bytes = malloc(size_bytes);
    test_read(FIRST, bytes, tensors[1].data, size_bytes);
    CHECK(bytes[0] == 7 && memcmp(bytes, bytes + 1, size_bytes - 1) == 0);
    free(bytes);
    CHECK_OK(wcast_publisher_close(publisher));
    test_free(FIRST, tensors[0].data);
    test_free(FIRST, tensors[1].data);
}

/* The moving average of "cut" as it goes from device to device, while the bounce buffer's end falls
 * within it. A 16-bit tensor is there since it changes how the averages of wider ones are spaced.
 */
static void average_across_windows(const int64_t *strides) {
    enum { ROWS = 41, COLUMNS = 103, COUNT = ROWS * COLUMNS };
    static const int64_t small[] = {1, 8}, filler[] = {4, (1 << 22) - 2000},
                         cut[] = {ROWS, COLUMNS};
    static const wcast_device journey[] = {SECOND, SECOND, FIRST, WCAST_HOST, WCAST_HOST, SECOND};
    wcast_tensor tensors[] = {floats("on the host", WCAST_BFLOAT16, small, WCAST_HOST),
                              floats("on a GPU", WCAST_BFLOAT16, small, SECOND),
                              floats("filler", WCAST_UINT8, filler, WCAST_HOST),
                              floats("cut", WCAST_FLOAT32, cut, WCAST_HOST)};
    wcast_tensor *moving = &tensors[3];
    moving->strides = strides;
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = FIRST;
    options.ema_decay = 0.5;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, tensors, 4, &options, &publisher));
    wcast_subscriber *subscriber = subscribe(FIRST);
    float values[COUNT], offset = 0;
    for (int step = 0; step < 6; step++) {
        for (int i = 0; i < COUNT; i++)
            values[strides ? i / COLUMNS + i % COLUMNS * ROWS : i] = (float)(i + 64 * step);
        offset += (64.0F * (float)step - offset) / 2;
        test_free(moving->device, moving->data);
        moving->device = journey[step];
        moving->data = test_alloc(moving->device, sizeof values);
        test_write(moving->device, moving->data, values, sizeof values);
        CHECK_OK(wcast_publisher_publish(publisher, tensors, 4, NULL, NULL));
        CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
        const wcast_snapshot *snapshot;
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
        test_read(FIRST, values, snapshot->tensors[3].data, sizeof values);
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
        for (int i = 0; i < COUNT; i++)
            CHECK(values[i] == (float)i + offset);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    for (int i = 0; i < 4; i++)
        test_free(tensors[i].device, tensors[i].data);
}

TEST(a_moving_average_follows_its_tensor_through_devices_and_windows) {
    gpusim_set("PEER_ACCESS", 0);
    average_across_windows(NULL);
    average_across_windows((const int64_t[]){1, 41});
}
