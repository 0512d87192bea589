/* What idle, stopped and dead processes cost the others. bench/readers.c has the times. */
#include "faults/payload.h"

#include "base/clock.h"
#include "channel/publisher/publisher.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { READY, IDLE_READERS = 256 };

CHILD(pin_and_stop) {
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    raise(SIGSTOP);
}

static pid_t start_stopped_reader(void) {
    pid_t child = SPAWN(pin_and_stop, 0);
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    return child;
}

static void check_never_waited(const wcast_publisher *publisher) {
    CHECK_EQ(publisher->writer.channel->control->slot_wait_ns, 0);
}

TEST(idle_readers_and_a_stopped_one_never_make_the_learner_wait) {
    payload weights = payload_create(test_device());
    wcast_publisher *publisher;
    wcast_subscriber *idle[IDLE_READERS];
    CHECK_OK(payload_own(&weights, 3, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 0));
    for (int i = 0; i < IDLE_READERS; i++)
        CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &idle[i]));
    pid_t stopped = start_stopped_reader();
    for (uint64_t stamp = 1; stamp < 300; stamp++)
        CHECK_OK(payload_publish(&weights, publisher, stamp));
    check_never_waited(publisher);
    CHECK_EQ(payload_pull(&weights, idle[IDLE_READERS - 1]), 300);
    kill_child(stopped);
    for (int i = 0; i < IDLE_READERS; i++)
        CHECK_OK(wcast_subscriber_close(idle[i]));
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

TEST(dead_readers_never_make_the_learner_wait) {
    payload weights = payload_create(test_device());
    wcast_publisher *publisher;
    CHECK_OK(payload_own(&weights, 2, &publisher));
    for (uint64_t stamp = 0; stamp < 8; stamp++) {
        CHECK_OK(payload_publish(&weights, publisher, stamp));
        kill_child(start_stopped_reader());
    }
    check_never_waited(publisher);
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

/* Dies a moment after the subscriber has gone to sleep, which is the longest from its next look. */
CHILD(die_under_a_sleeper) {
    payload weights = payload_create(test_device());
    wcast_publisher *publisher;
    CHECK_OK(payload_own(&weights, 0, &publisher));
    flag_raise(READY);
    while (atomic_load(&publisher->writer.channel->control->published) % 2 == 0)
        usleep(100);
    usleep(1000);
    raise(SIGKILL);
}

/* The time includes the death itself. A busy machine can only add to it, so the best try counts. */
TEST(a_sleeping_subscriber_learns_of_a_death_within_half_a_second) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = test_device();
    int64_t taken_ns = WCAST_SECOND;
    for (int tries = 1; taken_ns >= WCAST_SECOND / 2; tries++) {
        CHECK(tries <= 20);
        pid_t learner = SPAWN(die_under_a_sleeper, 0);
        flag_await(READY, tries);
        wcast_subscriber *subscriber;
        CHECK_OK(wcast_subscriber_open(CHANNEL, &options, &subscriber));
        int64_t started_ns = wc_now_ns();
        CHECK_FAILS(wcast_subscriber_wait(subscriber, NULL, WCAST_FOREVER, NULL),
                    WCAST_ERR_PEER_LOST, "died");
        taken_ns = wc_now_ns() - started_ns;
        kill_child(learner);
        CHECK_OK(wcast_subscriber_close(subscriber));
    }
    printf("     after %.0f ms\n", (double)taken_ns / 1e6);
}
