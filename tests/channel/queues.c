/* What a queue must wait for, and what it must not. */
#include "gpusim/gpusim.h"
#include "weights.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define GPU WCAST_CUDA(0)

/* Work on a stream that is in order with the default one would wait for the held fill. */
TEST(the_librarys_own_streams_do_not_wait_for_the_default_stream) {
    job run;
    weights_create(&run.learner, WCAST_HOST);
    weights_create(&run.actor, WCAST_HOST);
    void *byte = test_alloc(GPU, 1);
    alarm(20);
    gpusim_hold(NULL);
    test_fill(GPU, byte, 0, 1, NULL);
    run.publisher = create(&run.learner, GPU, 0);
    run.subscriber = subscribe(WCAST_HOST);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    gpusim_resume(NULL); /* a close frees memory, which waits for the whole GPU */
    job_end(&run);
    test_stream_sync(GPU, NULL);
    test_free(GPU, byte);
}

static void await_more_syncs_than(uint64_t syncs) {
    while (gpusim_counter("syncs", 0) <= syncs)
        usleep(200);
}

static void *resume_at_the_next_sync(void *syncs) {
    await_more_syncs_than(*(const uint64_t *)syncs);
    gpusim_resume(NULL);
    return NULL;
}

/* The first pull stays queued until the second either waits for it or frees its table. */
TEST(a_table_that_is_outgrown_outlives_the_launch_that_reads_it) {
    enum { COUNT = 2000 }; /* runs, which the least table cannot hold */
    static char names[COUNT][8];
    static wcast_tensor tensors[COUNT];
    float *values = test_alloc(GPU, COUNT * sizeof *values);
    for (int i = 0; i < COUNT; i++) {
        snprintf(names[i], sizeof names[i], "%d", i);
        tensors[i] = (wcast_tensor){
            .name = names[i], .data = values + i, .dtype = WCAST_FLOAT32, .device = GPU};
    }
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.subset = true;
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_OK(wcast_publisher_create(NAME, tensors, COUNT, NULL, &publisher));
    CHECK_OK(wcast_publisher_publish(publisher, tensors, COUNT, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));

    gpusim_hold(NULL);
    uint64_t syncs = gpusim_counter("syncs", 0);
    CHECK_OK(wcast_subscriber_pull(subscriber, tensors, 1, NULL, NULL));
    await_more_syncs_than(syncs++); /* the completion thread's */
    uint64_t allocations = gpusim_counter("device_allocations", 0);
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, resume_at_the_next_sync, &syncs), 0);
    CHECK_OK(wcast_subscriber_pull(subscriber, tensors, COUNT, NULL, NULL));
    CHECK_EQ(gpusim_counter("device_allocations", 0), allocations + 1);
    CHECK_EQ(pthread_join(thread, NULL), 0);

    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    test_free(GPU, values);
}
