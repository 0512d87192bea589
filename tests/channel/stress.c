/* Promise 1 under load: a writer that never pauses, and readers that check every word. */
#include "weights.h"

enum { READERS = 4, VERSIONS_EACH = 10000, FINISHED = 0 };

/* Odd versions change every tensor, and even ones only the first. */
static void check_version(const wcast_tensor *tensors, wcast_version version) {
    CHECK_EQ(version.step, version.number);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&tensors[i], i == 0 ? version.number : (version.number - 1) | 1);
}

CHILD(reader) {
    wcast_device device = argument == 0 ? WCAST_HOST : test_device();
    weights model;
    weights_create(&model, device);
    wcast_subscriber *subscriber = subscribe(device);
    uint64_t last = 0;
    long count = SANITIZED && test_device() != WCAST_HOST ? VERSIONS_EACH / 4 : VERSIONS_EACH;
    for (long checked = 0; checked < count; checked++) {
        CHECK_OK(wcast_subscriber_wait(subscriber, NULL, 60 * WCAST_SECOND, NULL));
        const wcast_snapshot *snapshot = NULL;
        if (checked % 4 == 3)
            CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
        else
            pull(subscriber, &model);
        wcast_version version = snapshot ? snapshot->version : model.since;
        CHECK(version.number > last);
        last = version.number;
        check_version(snapshot ? snapshot->tensors : model.tensors, version);
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    weights_free(&model);
    flag_raise(FINISHED);
}

static void run_with_slots(uint32_t slots) {
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher = create(&model, WCAST_DEVICE_AUTO, slots);
    pid_t readers[READERS];
    for (int i = 0; i < READERS; i++)
        readers[i] = SPAWN(reader, i);
    for (uint64_t version = 1; flag_value(FINISHED) < READERS; version++) {
        CHECK_EQ(version % 2 ? publish(publisher, &model, version)
                             : publish_only(publisher, &model, 0, version),
                 version);
        if (version % 256 == 0)
            check_children();
    }
    for (int i = 0; i < READERS; i++)
        join_child(readers[i]);
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

TEST(no_version_is_torn_or_mislabelled) {
    run_with_slots(0);
}

TEST(nor_with_the_fewest_slots) {
    run_with_slots(2);
}
