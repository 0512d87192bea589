/* Promise 5 on a GPU, counted with real models at their real sizes. */
#include "bench/models.h"
#include "gpusim/await.h"
#include "weights.h"

#include <stdio.h>

#define GPU WCAST_CUDA(0)

static model sent;
static wcast_publisher *publisher;
static wcast_subscriber *subscriber;
static wcast_version since;
static wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;

static void queue_publish(void) {
    CHECK_OK(wcast_publisher_publish(publisher, sent.tensors, sent.count, &options, NULL));
}

static void queue_pull(void) {
    CHECK_OK(wcast_subscriber_pull(subscriber, sent.tensors, sent.count, NULL, &since));
}

static void flush(void) {
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK_OK(wcast_subscriber_flush(subscriber, WCAST_FOREVER));
}

/* The stream is held during the call, so one that waited for the GPU in any way would hang. */
static void measure(const char *what, void (*call)(void), size_t size_bytes) {
    gpusim_counters before, after;
    gpusim_read_counters(&before);
    gpusim_hold(NULL);
    call();
    gpusim_resume(NULL);
    flush();
    gpusim_read_counters(&after);
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK_EQ(after.copies, before.copies);
    CHECK_EQ(after.allocations, before.allocations);
    CHECK_EQ(after.thread_syncs, before.thread_syncs);
    CHECK_EQ(after.cold_loads + after.spin_waits, 0);
    double moved = (double)(after.loaded_bytes + after.stored_bytes - before.loaded_bytes -
                            before.stored_bytes);
    double wide = (double)(after.loaded_by_width[4] + after.stored_by_width[4] -
                           before.loaded_by_width[4] - before.stored_by_width[4]);
    double necessary = 2.0 * (double)size_bytes;
    uint64_t divisions = after.divisions - before.divisions;
    printf("%s: %.4f of the necessary bytes, %.2f%% in 16-byte accesses, %llu divisions\n", what,
           moved / necessary, 100 * wide / moved, (unsigned long long)divisions);
    CHECK(moved >= necessary && moved <= 1.03 * necessary); /* the rest is reads of the table */
    CHECK(wide >= 0.95 * moved);
    CHECK(after.loaded_by_width[4] - before.loaded_by_width[4] >= size_bytes * 95 / 100);
    CHECK(after.stored_by_width[4] - before.stored_by_width[4] >= size_bytes * 95 / 100);
    CHECK(divisions < size_bytes / sizeof(float) / 100);
}

static void warm_up(int rounds) {
    for (int i = 0; i < rounds; i++) {
        queue_publish();
        flush();
        queue_pull();
        flush();
    }
}

static void start(model weights_to_send) {
    sent = weights_to_send;
    for (wcast_tensor *tensor = sent.tensors; tensor < sent.tensors + sent.count; tensor++) {
        tensor->device = GPU;
        tensor->data = test_alloc(GPU, wcast_tensor_size(tensor));
    }
    CHECK_OK(wcast_publisher_create(NAME, sent.tensors, sent.count, NULL, &publisher));
    subscriber = subscribe(GPU);
    warm_up(1);
}

static void finish(void) {
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    for (size_t i = 0; i < sent.count; i++)
        test_free(GPU, sent.tensors[i].data);
    model_free(&sent);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

static model resnet50(void) {
    if (SANITIZED)
        skip("a sanitized simulator takes minutes to copy a real model");
    return model_resnet50(1);
}

TEST(steady_state_is_one_launch_and_one_pass) {
    start(resnet50());
    CHECK_EQ(sent.count, 320);
    measure("publish", queue_publish, sent.size_bytes);
    measure("pull", queue_pull, sent.size_bytes);

    const wcast_tensor *last_weight = &sent.tensors[sent.count - 2];
    options.only = &last_weight->name;
    options.only_count = 1;
    warm_up(2);
    measure("partial publish", queue_publish, wcast_tensor_size(last_weight));
    measure("partial pull", queue_pull, wcast_tensor_size(last_weight));
    finish();
}

TEST(channels_last_weights_go_in_wide_accesses_without_a_division_for_each) {
    start(model_channels_last(resnet50()));
    measure("channels_last publish", queue_publish, sent.size_bytes);
    measure("channels_last pull", queue_pull, sent.size_bytes);
    finish();
}

/* Publishes behind a slow stream, and gives the CUDA calls made until the thread went to sleep. */
static uint64_t calls_until_asleep(void) {
    uint64_t calls = gpusim_counter("calls", 0), syncs = gpusim_counter("syncs", 0);
    gpusim_hold(NULL);
    queue_publish();
    await_counter("syncs", syncs + 1);
    calls = gpusim_counter("calls", 0) - calls;
    usleep(2000); /* longer than the thread polls */
    gpusim_resume(NULL);
    flush();
    return calls;
}

TEST(the_completion_thread_stops_polling_for_slow_publishes) {
    start(model_policy());
    warm_up(5);
    calls_until_asleep();
    CHECK(calls_until_asleep() < 10);
    finish();
}
