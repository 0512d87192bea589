/* Source, slots and destination on the host or on either of two GPUs, in every combination. */
#include "pairings.h"

#include <stdlib.h>

TEST(every_pairing_on_one_gpu) {
    require_gpus(1);
    try_every_pairing(1);
}

TEST(every_pairing_on_two_gpus) {
    require_gpus(2);
    try_every_pairing(2);
}

CHILD(actor_with_gpus_swapped) {
    setenv("CUDA_VISIBLE_DEVICES", "1,0", 1);
    wcast_subscriber *subscriber = subscribe(WCAST_DEVICE_AUTO);
    CHECK_EQ(transport_of(subscriber).route, WCAST_ROUTE_CUDA);
    CHECK_EQ(transport_of(subscriber).device, WCAST_CUDA(1));
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    weights_check(snapshot->tensors, 1);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

TEST(gpus_are_known_by_uuid) {
    setenv("CUDA_VISIBLE_DEVICES", "0,1", 1);
    require_gpus(2);
    job run;
    job_start(&run, WCAST_CUDA(0), 0);
    publish(run.publisher, &run.learner, 1);
    join_child(SPAWN(actor_with_gpus_swapped, 0));
    job_end(&run);
}

TEST(a_publish_includes_what_is_still_queued_on_its_stream) {
    require_gpus(1);
    job run;
    job_start(&run, WCAST_CUDA(0), 0);
    const wcast_tensor *from = &run.learner.tensors[3], *to = &run.actor.tensors[3];
    void *streams[] = {test_stream_create(from->device), test_stream_create(from->device)};
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_pull_options pulling = WCAST_PULL_OPTIONS_INIT;
    options.stream = streams[0];
    pulling.stream = streams[1];
    for (int byte = 1; byte < 20; byte++) {
        test_fill(from->device, from->data, byte, 4, options.stream);
        CHECK_OK(wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, &options,
                                         NULL));
        test_fill(from->device, from->data, 0, 4, options.stream);
        CHECK_OK(wcast_subscriber_wait(run.subscriber, NULL, WCAST_FOREVER, NULL));
        CHECK_OK(
            wcast_subscriber_pull(run.subscriber, run.actor.tensors, WEIGHT_COUNT, &pulling, NULL));
        test_stream_sync(to->device, pulling.stream);
        uint32_t got;
        test_read(to->device, &got, to->data, 4);
        CHECK_EQ(got, byte * 0x01010101U);
    }
    test_stream_sync(from->device, options.stream);
    test_stream_destroy(from->device, streams[0]);
    test_stream_destroy(from->device, streams[1]);
    job_end(&run);
}
