/* Owners that come and go, and what their readers see. */
#include "weights.h"

#include <unistd.h>

enum { READY };

static bool publisher_alive(wcast_subscriber *subscriber) {
    bool alive;
    CHECK_OK(wcast_subscriber_publisher_alive(subscriber, &alive));
    return alive;
}

/* Publishes `argument` versions, and stays for ever in the middle of the next. */
CHILD(doomed_learner) {
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher = create(&model, WCAST_DEVICE_AUTO, 2);
    for (long seed = 1; seed <= argument; seed++)
        publish(publisher, &model, (uint64_t)seed);
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_claim(publisher, NULL, &slot, &count));
    tensor_set(&slot[0], 666);
    flag_raise(READY);
    pause();
}

TEST(readers_keep_the_last_version_and_follow_a_restarted_learner) {
    job run;
    weights_create(&run.learner, test_device());
    weights_create(&run.actor, test_device());
    pid_t learner = SPAWN(doomed_learner, 3);
    flag_await(READY, 1);
    run.subscriber = subscribe(test_device());
    expect(run.subscriber, &run.actor, 3);
    CHECK(publisher_alive(run.subscriber));
    kill_child(learner);
    CHECK(!publisher_alive(run.subscriber));
    CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, WCAST_FOREVER, NULL),
                WCAST_ERR_PEER_LOST, "died");
    CHECK_EQ(pull(run.subscriber, &run.actor), 3);
    weights_check(run.actor.tensors, 3);

    /* Host slots outlive their owner, and device memory does not. */
    wcast_pull_options at_once = WCAST_PULL_OPTIONS_INIT;
    at_once.timeout_ns = 0;
    CHECK_EQ(wcast_subscriber_pull(run.subscriber, run.actor.tensors, WEIGHT_COUNT, &at_once, NULL),
             test_device() == WCAST_HOST ? WCAST_OK : WCAST_ERR_PEER_LOST);

    run.publisher = create(&run.learner, WCAST_DEVICE_AUTO, 2);
    weights_set(run.learner.tensors, 10);
    CHECK_EQ(publish_only(run.publisher, &run.learner, 1, 10), 4);
    expect(run.subscriber, &run.actor, 4);
    job_end(&run);
}

TEST(what_a_killed_job_left_counts_as_absent) {
    job run;
    weights_create(&run.learner, test_device());
    weights_create(&run.actor, test_device());
    pid_t learner = SPAWN(doomed_learner, 5);
    flag_await(READY, 1);
    run.subscriber = subscribe(test_device());
    expect(run.subscriber, &run.actor, 5);
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    kill_child(learner);

    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.timeout_ns = 0;
    CHECK_FAILS(wcast_subscriber_open(NAME, &options, &run.subscriber), WCAST_ERR_TIMEOUT,
                "created");
    run.publisher = create(&run.learner, WCAST_DEVICE_AUTO, 0);
    CHECK_EQ(publish(run.publisher, &run.learner, 77), 1);
    run.subscriber = subscribe(test_device());
    CHECK_OK(wcast_subscriber_wait(run.subscriber, &run.actor.since, 0, NULL));
    expect(run.subscriber, &run.actor, 1); /* though it remembers version 5 */
    job_end(&run);
}

TEST(a_second_owner_is_refused_and_a_passing_reader_changes_nothing) {
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    wcast_publisher *second;
    CHECK_FAILS(wcast_publisher_create(NAME, run.learner.tensors, 1, NULL, &second),
                WCAST_ERR_EXISTS, "already owns");
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    run.subscriber = subscribe(test_device());
    expect(run.subscriber, &run.actor, 1);
    job_end(&run);
}

TEST(a_successor_may_reorder_the_tensors_but_not_change_them) {
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    wcast_publisher *attached;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &attached));
    const wcast_snapshot *old;
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &old));
    CHECK_OK(wcast_publisher_close(run.publisher));
    CHECK(publisher_alive(run.subscriber));

    wcast_tensor first = run.learner.tensors[0];
    run.learner.tensors[0] = run.learner.tensors[3];
    run.learner.tensors[3] = first;
    run.publisher = create(&run.learner, WCAST_DEVICE_AUTO, 0);
    CHECK_EQ(publish(attached, &run.learner, 2), 2);
    expect(run.subscriber, &run.actor, 2);
    weights_check(old->tensors, 1);
    CHECK_OK(wcast_snapshot_release(old, NULL));
    CHECK_OK(wcast_publisher_close(run.publisher));

    CHECK_OK(wcast_publisher_create(NAME, run.learner.tensors, 3, NULL, &run.publisher));
    for (int again = 0; again < 2; again++) {
        CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, 0, NULL), WCAST_ERR_MISMATCH,
                    "\"a\" is gone");
        CHECK_FAILS(wcast_publisher_publish(attached, run.learner.tensors, 4, NULL, NULL),
                    WCAST_ERR_MISMATCH, "\"a\" is gone");
    }
    CHECK_OK(wcast_publisher_close(attached));
    job_end(&run);
}

CHILD(doomed_reader) {
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscribe(test_device()), 0, &snapshot));
    flag_raise(READY);
    pause();
}

TEST(a_dead_readers_slot_comes_back_at_once) {
    job run;
    job_start(&run, test_device(), 2);
    publish(run.publisher, &run.learner, 1);
    pid_t reader = SPAWN(doomed_reader, 0);
    flag_await(READY, 1);
    publish(run.publisher, &run.learner, 2);
    wcast_publish_options at_once = WCAST_PUBLISH_OPTIONS_INIT;
    at_once.timeout_ns = 0;
    CHECK_FAILS(
        wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, &at_once, NULL),
        WCAST_ERR_TIMEOUT, "pins version 1");
    kill_child(reader);
    CHECK_OK(
        wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, &at_once, NULL));
    job_end(&run);
}

TEST(handles_are_dead_in_a_forked_child) {
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
    pid_t child = fork();
    if (child == 0) {
        CHECK_FAILS(wcast_publisher_flush(run.publisher, 0), WCAST_ERR_FORKED, "fork");
        CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, 0, NULL), WCAST_ERR_FORKED, "fork");
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
        CHECK_OK(wcast_subscriber_close(run.subscriber));
        CHECK_OK(wcast_publisher_close(run.publisher));
        flag_raise(READY);
        flag_await(READY, 2);
        _exit(0);
    }
    flag_await(READY, 1);
    CHECK(publisher_alive(run.subscriber));
    for (uint64_t seed = 2; seed < 6; seed++)
        publish(run.publisher, &run.learner, seed);
    weights_check(snapshot->tensors, 1);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_publisher_close(run.publisher));
    run.publisher = NULL;
    CHECK(!publisher_alive(run.subscriber));
    job_end(&run);
    flag_raise(READY);
    join_child(child);
}
