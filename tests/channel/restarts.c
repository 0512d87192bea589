/* What an actor and a restarted learner see around a restart: states, runs, waits and resuming. */
#include "weights.h"

#include <stdio.h>

static int warnings;
static char last_warning[256];

static void keep_warning(const char *message) {
    warnings++;
    snprintf(last_warning, sizeof last_warning, "%s", message);
}

static wcast_channel_status status_of(wcast_subscriber *subscriber) {
    wcast_channel_status status;
    CHECK_OK(wcast_subscriber_status(subscriber, &status));
    return status;
}

static void lose_learner(job *run) {
    CHECK_OK(wcast_publisher_abandon(run->publisher));
    run->publisher = NULL;
}

TEST(a_loop_goes_on_with_its_copy_while_the_learner_is_lost) {
    job run;
    job_start(&run, test_device(), 0);
    wcast_set_warning_handler(keep_warning);
    CHECK_EQ(status_of(run.subscriber).age_ns, -1);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    wcast_channel_status status = status_of(run.subscriber);
    CHECK(status.newest.number == 1 && status.age_ns >= 0);
    CHECK_EQ(status.newest.channel_id, wcast_publisher_run(run.publisher));
    lose_learner(&run);
    CHECK_EQ(status_of(run.subscriber).learner, WCAST_LEARNER_LOST);
    bool more = false;
    for (int turn = 0; turn < 10; turn++) {
        CHECK_OK(wcast_subscriber_follow(run.subscriber, &run.actor.since, NULL, &more));
        CHECK(more && pull(run.subscriber, &run.actor) == 1);
    }
    weights_check(run.actor.tensors, 1);
    CHECK(warnings == 1 && strstr(last_warning, "going on with version 1"));
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    options.timeout_ns = 0;
    CHECK_FAILS(wcast_subscriber_follow(run.subscriber, &run.actor.since, &options, &more),
                WCAST_ERR_PEER_LOST, "without finishing");
    CHECK(!wcast_peer_finished());
    job_end(&run);
}

TEST(a_wait_for_a_version_minds_its_run) {
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    wcast_version found, wanted = {.number = 1, .channel_id = ~wcast_publisher_run(run.publisher)};
    CHECK_FAILS(wcast_subscriber_wait_for(run.subscriber, &wanted, 0, NULL), WCAST_ERR_TIMEOUT,
                "another run");
    wanted.channel_id = wcast_publisher_run(run.publisher);
    publish(run.publisher, &run.learner, 2);
    CHECK_OK(wcast_subscriber_wait_for(run.subscriber, &wanted, 0, &found));
    CHECK_EQ(found.number, 2);
    CHECK_OK(wcast_publisher_close(run.publisher));
    run.publisher = NULL;
    CHECK_FAILS(wcast_subscriber_wait_for(run.subscriber, &(wcast_version){.number = 3},
                                          WCAST_FOREVER, NULL),
                WCAST_ERR_PEER_LOST, "will not come");
    CHECK(wcast_peer_finished());
    job_end(&run);
}

TEST(an_observer_joins_the_learner_with_its_first_publish) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    wcast_publisher *idle, *busy;
    CHECK_OK(wcast_publisher_observe(NAME, 0, &idle));
    CHECK_OK(wcast_publisher_observe(NAME, 0, &busy));
    lose_learner(&run);
    CHECK_OK(wcast_publisher_close(idle));
    CHECK_EQ(status_of(run.subscriber).learner, WCAST_LEARNER_LOST);
    publish(busy, &run.learner, 1);
    CHECK_EQ(status_of(run.subscriber).learner, WCAST_LEARNER_RUNNING);
    CHECK_OK(wcast_publisher_close(busy));
    CHECK_EQ(status_of(run.subscriber).learner, WCAST_LEARNER_FINISHED);
    job_end(&run);
}

TEST(a_reader_that_marks_its_versions_counts_only_then) {
    job run;
    job_start(&run, test_device(), 0);
    wcast_subscriber *subscriber;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.marks_used = true;
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));
    expect(subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    CHECK_FAILS(wcast_publisher_wait_for_readers(run.publisher, 1, 0), WCAST_ERR_TIMEOUT, "0 of 1");
    wcast_subscriber_mark_used(subscriber, &run.actor.since);
    CHECK_OK(wcast_publisher_wait_for_readers(run.publisher, 1, 0));
    CHECK_OK(wcast_subscriber_close(subscriber));
    job_end(&run);
}

TEST(a_restarted_learner_resumes_from_the_last_version) {
    wcast_subscriber *resumer;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.resume = true;
    CHECK_EQ(wcast_subscriber_open(NAME, &options, &resumer), WCAST_ERR_NOT_FOUND);
    job run;
    job_start(&run, WCAST_HOST, 0);
    publish(run.publisher, &run.learner, 7);
    CHECK_FAILS(wcast_subscriber_open(NAME, &options, &resumer), WCAST_ERR_EXISTS, "live owner");
    lose_learner(&run);
    weights_set(run.learner.tensors, 0);

    CHECK_OK(wcast_subscriber_open(NAME, &options, &resumer));
    CHECK_EQ(pull(resumer, &run.learner), 1);
    wcast_publisher_options adopting = WCAST_PUBLISHER_OPTIONS_INIT;
    adopting.resume = true;
    CHECK_OK(
        wcast_publisher_create(NAME, run.learner.tensors, WEIGHT_COUNT, &adopting, &run.publisher));
    CHECK_OK(wcast_subscriber_close(resumer));
    weights_check(run.learner.tensors, 7);
    CHECK_EQ(wcast_publisher_run(run.publisher), run.learner.since.channel_id);
    expect(run.subscriber, &run.actor, 1);
    job_end(&run);
}
