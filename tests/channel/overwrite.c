/* What readers get while a publish waits for a single slot, or overwrites it. A waiting thread runs
 * its interrupt check every tenth of a second, which is where these tests take their next step. */
#include "weights.h"

#include <pthread.h>
#include <unistd.h>

static void *publish_third(void *argument) {
    job *run = argument;
    CHECK_EQ(publish(run->publisher, &run->learner, 3), 3);
    return NULL;
}

/* Leaves the actor with version 1, a second subscriber with a snapshot of version 2, and a thread
 * that waits for that snapshot to go. */
static pthread_t hold_up_a_publish(job *run, wcast_subscriber **holder,
                                   const wcast_snapshot **snapshot) {
    job_start(run, test_device(), 1);
    publish(run->publisher, &run->learner, 1);
    expect(run->subscriber, &run->actor, 1);
    publish(run->publisher, &run->learner, 2);
    *holder = subscribe(test_device());
    CHECK_OK(wcast_subscriber_snapshot(*holder, 0, snapshot));
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, publish_third, run), 0);
    for (wcast_version newest = {.number = 2}; newest.number == 2; usleep(200))
        CHECK_OK(wcast_subscriber_version(run->subscriber, &newest));
    return thread;
}

static bool release_snapshot(void *argument) {
    const wcast_snapshot **snapshot = argument;
    CHECK_OK(wcast_snapshot_release(*snapshot, NULL));
    *snapshot = NULL;
    return false;
}

TEST(a_pull_waits_with_a_publish_that_waits_for_the_single_slot) {
    job run;
    wcast_subscriber *holder;
    const wcast_snapshot *snapshot;
    pthread_t thread = hold_up_a_publish(&run, &holder, &snapshot);
    wcast_set_interrupt_check(release_snapshot, (void *)&snapshot);
    uint64_t version = pull(run.subscriber, &run.actor);
    CHECK(version >= 2); /* 2 only if it pinned the slot in the instant before the claim */
    weights_check(run.actor.tensors, version);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_OK(wcast_subscriber_close(holder));
    job_end(&run);
}

TEST(a_reader_that_holds_up_the_publish_does_not_wait_for_it) {
    job run;
    wcast_subscriber *holder;
    const wcast_snapshot *first, *second;
    pthread_t thread = hold_up_a_publish(&run, &holder, &first);
    CHECK_OK(wcast_subscriber_snapshot(holder, 0, &second));
    CHECK_EQ(second->version.number, 2);
    weights_check(second->tensors, 2);
    CHECK_OK(wcast_snapshot_release(first, NULL));
    CHECK_OK(wcast_snapshot_release(second, NULL));
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_OK(wcast_subscriber_close(holder));
    job_end(&run);
}

static wcast_status claim_at_once(wcast_publisher *publisher) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    const wcast_tensor *slot;
    size_t count;
    return wcast_publisher_claim(publisher, &options, &slot, &count);
}

static bool commit_and_claim_again(void *publisher) {
    wcast_set_interrupt_check(NULL, NULL);
    CHECK_OK(wcast_publisher_commit(publisher, NULL));
    CHECK_FAILS(claim_at_once(publisher), WCAST_ERR_TIMEOUT, "pins version 3");
    return false;
}

TEST(a_wait_sees_versions_of_a_learner_that_never_leaves_the_single_slot_alone) {
    job run;
    job_start(&run, test_device(), 1);
    publish(run.publisher, &run.learner, 1);
    expect(run.subscriber, &run.actor, 1);
    publish(run.publisher, &run.learner, 2);
    CHECK_OK(claim_at_once(run.publisher));
    wcast_set_interrupt_check(commit_and_claim_again, run.publisher);
    wcast_version newest;
    CHECK_OK(wcast_subscriber_wait(run.subscriber, NULL, WCAST_FOREVER, &newest));
    CHECK_EQ(newest.number, 3);
    job_end(&run);
}
