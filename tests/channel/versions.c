/* Versions, slots, partial transfers and waits. */
#include "weights.h"

static wcast_status publish_now(job *run) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    return wcast_publisher_publish(run->publisher, run->learner.tensors, WEIGHT_COUNT, &options,
                                   NULL);
}

static const wcast_snapshot *snapshot_of(wcast_subscriber *subscriber) {
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    return snapshot;
}

TEST(versions_count_from_one_and_carry_their_step) {
    job run;
    job_start(&run, test_device(), 0);
    wcast_version newest;
    CHECK_OK(wcast_subscriber_version(run.subscriber, &newest));
    CHECK_EQ(newest.number, 0);
    const uint64_t seeds[] = {7, 8, 7};
    for (uint64_t version = 1; version <= 3; version++) {
        CHECK_EQ(publish(run.publisher, &run.learner, seeds[version - 1]), version);
        CHECK_OK(wcast_subscriber_version(run.subscriber, &newest));
        CHECK_EQ(newest.number, version);
        CHECK_EQ(newest.step, seeds[version - 1]);
        expect(run.subscriber, &run.actor, version);
    }
    CHECK_EQ(transport_of(run.subscriber).route,
             test_device() == WCAST_HOST ? WCAST_ROUTE_HOST : WCAST_ROUTE_CUDA);
    job_end(&run);
}

TEST(a_pull_copies_only_what_changed_since) {
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    pull(run.subscriber, &run.actor);
    weights_set(run.actor.tensors, 99);
    CHECK_EQ(pull(run.subscriber, &run.actor), 1);
    weights_check(run.actor.tensors, 99);

    publish_only(run.publisher, &run.learner, 1, 2);
    publish_only(run.publisher, &run.learner, 3, 3);
    CHECK_EQ(pull(run.subscriber, &run.actor), 3);
    const uint64_t seeds[] = {99, 2, 99, 3};
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&run.actor.tensors[i], seeds[i]);
    job_end(&run);
}

TEST(since_does_not_count_for_other_tensors) {
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    pull(run.subscriber, &run.actor);
    weights replaced;
    weights_create(&replaced, test_device());
    replaced.since = run.actor.since;
    expect(run.subscriber, &replaced, 1);
    weights_free(&replaced);
    job_end(&run);
}

TEST(slots_catch_up_on_partial_publishes) {
    job run;
    job_start(&run, test_device(), 4);
    uint64_t seeds[WEIGHT_COUNT] = {1, 1, 1, 1}, random = 1;
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *held[2] = {NULL, NULL};
    for (uint64_t version = 2; version < 100; version++) {
        int index = (int)(next_random(&random) % WEIGHT_COUNT);
        weights_set(run.learner.tensors, 999); /* none of this may be published */
        CHECK_EQ(publish_only(run.publisher, &run.learner, index, seeds[index] = version), version);
        if (next_random(&random) % 3 == 0) { /* pins make slots fall far behind */
            CHECK_OK(wcast_snapshot_release(held[index % 2], NULL));
            held[index % 2] = snapshot_of(run.subscriber);
        }
        if (next_random(&random) % 2 == 0)
            run.actor.since = (wcast_version){0};
        CHECK_EQ(pull(run.subscriber, &run.actor), version);
        for (int i = 0; i < WEIGHT_COUNT; i++)
            tensor_check(&run.actor.tensors[i], seeds[i]);
    }
    CHECK_OK(wcast_snapshot_release(held[0], NULL));
    CHECK_OK(wcast_snapshot_release(held[1], NULL));
    job_end(&run);
}

TEST(the_first_publish_is_whole_and_later_ones_need_only_what_they_name) {
    job run;
    job_start(&run, test_device(), 0);
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.only = (const char *[]){"a"};
    options.only_count = 1;
    CHECK_FAILS(wcast_publisher_publish(run.publisher, run.learner.tensors, 1, &options, NULL),
                WCAST_ERR_MISMATCH, "\"b\" is missing");
    weights_set(run.learner.tensors, 5);
    publish_only(run.publisher, &run.learner, 0, 5);
    expect(run.subscriber, &run.actor, 1);

    CHECK_OK(wcast_publisher_publish(run.publisher, run.learner.tensors, 1, &options, NULL));
    options.only = (const char *[]){"b"};
    CHECK_FAILS(wcast_publisher_publish(run.publisher, run.learner.tensors, 1, &options, NULL),
                WCAST_ERR_MISMATCH, "\"b\" is missing");
    options.only = (const char *[]){"z"};
    CHECK_FAILS(wcast_publisher_publish(run.publisher, run.learner.tensors, 1, &options, NULL),
                WCAST_ERR_MISMATCH, "\"z\"");
    job_end(&run);
}

TEST(a_slot_can_be_filled_in_place) {
    job run;
    job_start(&run, test_device(), 2);
    const wcast_tensor *slot;
    size_t count;
    uint64_t version;
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.step = 4;
    CHECK_FAILS(wcast_publisher_commit(run.publisher, NULL), WCAST_ERR_INVALID,
                "no slot is claimed");
    CHECK_OK(wcast_publisher_claim(run.publisher, &options, &slot, &count));
    CHECK_EQ(count, WEIGHT_COUNT);
    CHECK_FAILS(publish_now(&run), WCAST_ERR_INVALID, "commit or cancel");
    weights_set(slot, 4);
    CHECK_OK(wcast_publisher_commit(run.publisher, &version));
    CHECK_EQ(version, 1);
    expect(run.subscriber, &run.actor, 1);
    publish(run.publisher, &run.learner, 5);

    CHECK_OK(wcast_publisher_claim(run.publisher, NULL, &slot, &count));
    weights_set(slot, 666);
    CHECK_OK(wcast_publisher_cancel(run.publisher));

    options.only = (const char *[]){"c"};
    options.only_count = 1;
    CHECK_OK(wcast_publisher_claim(run.publisher, &options, &slot, &count));
    tensor_set(&slot[2], 6);
    CHECK_OK(wcast_publisher_commit(run.publisher, &version));
    CHECK_EQ(version, 3);
    CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
    pull(run.subscriber, &run.actor);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&run.actor.tensors[i], i == 2 ? 6 : 5);
    job_end(&run);
}

TEST(the_learner_waits_only_when_every_slot_is_taken) {
    job run;
    job_start(&run, test_device(), 3);
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *first = snapshot_of(run.subscriber);
    for (int i = 0; i < 10; i++)
        CHECK_OK(publish_now(&run));
    CHECK_EQ(publish(run.publisher, &run.learner, 2), 12);
    const wcast_snapshot *second = snapshot_of(run.subscriber);
    publish(run.publisher, &run.learner, 3);
    CHECK_FAILS(publish_now(&run), WCAST_ERR_TIMEOUT, "pins version 12");
    weights_check(first->tensors, 1);
    weights_check(second->tensors, 2);
    CHECK_OK(wcast_snapshot_release(first, NULL));
    CHECK_EQ(publish(run.publisher, &run.learner, 4), 14);
    CHECK_OK(wcast_snapshot_release(second, NULL));
    job_end(&run);
}

TEST(a_snapshot_outlives_its_subscriber) {
    job run;
    job_start(&run, test_device(), 3);
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *snapshot = snapshot_of(run.subscriber);
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    run.subscriber = NULL;
    CHECK_FAILS(wcast_publisher_wait_for_readers(run.publisher, 1, 0), WCAST_ERR_TIMEOUT, "0 of 1");
    for (uint64_t seed = 2; seed < 8; seed++)
        publish(run.publisher, &run.learner, seed);
    job_end(&run);
    CHECK_EQ(snapshot->version.number, 1);
    weights_check(snapshot->tensors, 1);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
}

static bool give_up(void *calls) {
    return ++*(int *)calls == 2;
}

TEST(waits_end_by_timeout_interrupt_or_loss) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.timeout_ns = WCAST_SECOND / 100;
    wcast_subscriber *none;
    CHECK_FAILS(wcast_subscriber_open(NAME, &options, &none), WCAST_ERR_TIMEOUT,
                "channel \"policy\"");
    job run;
    job_start(&run, test_device(), 0);
    wcast_pull_options at_once = WCAST_PULL_OPTIONS_INIT;
    at_once.timeout_ns = 0;
    CHECK_FAILS(
        wcast_subscriber_pull(run.subscriber, run.actor.tensors, WEIGHT_COUNT, &at_once, NULL),
        WCAST_ERR_TIMEOUT, "a first version");
    publish(run.publisher, &run.learner, 1);
    expect(run.subscriber, &run.actor, 1);
    CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, WCAST_SECOND / 100, NULL),
                WCAST_ERR_TIMEOUT, "a newer version");

    int calls = 0;
    wcast_set_interrupt_check(give_up, &calls);
    CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, WCAST_FOREVER, NULL),
                WCAST_ERR_INTERRUPTED, "interrupted");
    wcast_set_interrupt_check(NULL, NULL);

    CHECK_OK(wcast_publisher_close(run.publisher));
    run.publisher = NULL;
    CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, WCAST_FOREVER, NULL),
                WCAST_ERR_PEER_LOST, "died or closed");
    CHECK_EQ(pull(run.subscriber, &run.actor), 1);
    job_end(&run);
}

enum { ROUNDS = 50 };

CHILD(on_policy_actor) {
    weights model;
    weights_create(&model, (wcast_device)argument);
    wcast_subscriber *subscriber = subscribe((wcast_device)argument);
    for (uint64_t version = 1; version <= ROUNDS; version++)
        expect(subscriber, &model, version);
    CHECK_FAILS(wcast_subscriber_wait(subscriber, NULL, WCAST_FOREVER, NULL), WCAST_ERR_PEER_LOST,
                "");
    CHECK_OK(wcast_subscriber_close(subscriber));
    weights_free(&model);
}

TEST(actors_that_start_first_can_be_kept_in_step) {
    pid_t near = SPAWN(on_policy_actor, test_device()), far = SPAWN(on_policy_actor, WCAST_HOST);
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher = create(&model, WCAST_DEVICE_AUTO, 0);
    for (uint64_t version = 1; version <= ROUNDS; version++) {
        publish(publisher, &model, version * 3);
        CHECK_OK(wcast_publisher_wait_for_readers(publisher, 2, 60 * WCAST_SECOND));
    }
    CHECK_FAILS(wcast_publisher_wait_for_readers(publisher, 3, 0), WCAST_ERR_TIMEOUT, "2 of 3");
    CHECK_OK(wcast_publisher_close(publisher));
    join_child(near);
    join_child(far);
    weights_free(&model);
}

CHILD(attached_learner) {
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_attach(NAME, 60 * WCAST_SECOND, &publisher));
    for (uint64_t seed = 0; seed < ROUNDS; seed++)
        publish(publisher, &model, (uint64_t)argument + seed);
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

TEST(attached_publishers_take_turns) {
    job run;
    job_start(&run, test_device(), 0);
    pid_t one = SPAWN(attached_learner, 1000), two = SPAWN(attached_learner, 2000);
    while (run.actor.since.number < 2 * (uint64_t)ROUNDS) {
        CHECK_OK(wcast_subscriber_wait(run.subscriber, NULL, 60 * WCAST_SECOND, NULL));
        pull(run.subscriber, &run.actor);
        weights_check(run.actor.tensors, (uint64_t)run.actor.since.step);
    }
    join_child(one);
    join_child(two);
    CHECK_EQ(publish(run.publisher, &run.learner, 1), 2 * ROUNDS + 1);

    wcast_publisher *other;
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &other));
    CHECK_OK(wcast_publisher_claim(other, NULL, &slot, &count));
    CHECK_FAILS(publish_now(&run), WCAST_ERR_TIMEOUT, "another publisher to finish");
    CHECK_OK(wcast_publisher_close(other));
    CHECK_OK(publish_now(&run));
    job_end(&run);
}
