/* A reader that is woken before the commit: when it polls, and that it always stops. */
#include "channel/protocol/early_wake.h"
#include "channel/publisher/publisher.h"
#include "channel/subscriber/subscriber.h"
#include "weights.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

static wc_control control;

/* Keeps this thread where it is, and says that a publisher on that CPU or another has begun. */
static void announce(uint64_t number, bool on_this_cpu) {
    cpu_set_t here;
    CPU_ZERO(&here);
    int cpu = sched_getcpu();
    CPU_SET((size_t)cpu, &here);
    CHECK_EQ(sched_setaffinity(0, sizeof here, &here), 0);
    atomic_store(&control.coming, number << 8 | (uint8_t)(cpu + !on_this_cpu));
}

static bool polls(uint64_t *polled) {
    wc_wait wait = wc_wait_for(WCAST_FOREVER);
    uint64_t before = *polled;
    CHECK_OK(wc_poll_for_coming(&control, polled, &wait, "it"));
    CHECK(*polled != before || wait.started_ns == 0);
    return *polled != before;
}

TEST(a_reader_polls_once_for_a_version_that_never_comes) {
    uint64_t polled = 0;
    atomic_store(&control.head, wc_head(4, 0));
    announce(5, false);
    CHECK(polls(&polled));
    CHECK(!polls(&polled));
}

TEST(a_reader_does_not_poll_for_an_old_version_or_on_the_cpu_of_the_publisher) {
    uint64_t polled = 0;
    atomic_store(&control.head, wc_head(4, 0));
    announce(4, false);
    CHECK(!polls(&polled));
    announce(5, true);
    CHECK(!polls(&polled));
}

TEST(a_reader_that_a_commit_has_woken_does_not_poll_for_the_version_after) {
    uint64_t polled = 0;
    wc_wait wait = wc_wait_for(WCAST_FOREVER);
    CHECK_OK(wc_wait_on(&wait, &control.published, "it"));
    atomic_store(&control.head, wc_head(4, 0));
    wc_futex_wake(&control.published);
    announce(5, false);
    CHECK_OK(wc_poll_for_coming(&control, &polled, &wait, "it"));
    CHECK_EQ(polled, 0);
}

static void *sleep_until_woken(void *is_woken) {
    while (syscall(SYS_futex, &control.published, FUTEX_WAIT, 1, NULL, NULL, 0) != 0)
        continue;
    atomic_store((atomic_bool *)is_woken, true);
    return NULL;
}

TEST(an_announcement_wakes_a_sleeper) {
    atomic_bool is_woken = false;
    pthread_t sleeper;
    atomic_store(&control.published, 1);
    CHECK_EQ(pthread_create(&sleeper, NULL, sleep_until_woken, &is_woken), 0);
    for (int tries = 0; !atomic_load(&is_woken); tries++) {
        CHECK(tries < 20000);
        wc_wake_early(&control, 5);
        usleep(1000);
    }
    CHECK_EQ(pthread_join(sleeper, NULL), 0);
}

TEST(a_wait_polls_for_the_version_that_was_announced) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    publish(run.publisher, &run.learner, 1);
    announce(pull(run.subscriber, &run.actor) + 1, false);
    atomic_store(&run.publisher->writer.channel->control->coming, atomic_load(&control.coming));
    CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, 1000, NULL), WCAST_ERR_TIMEOUT,
                "newer");
    CHECK_EQ(run.subscriber->polled, atomic_load(&control.coming));
    job_end(&run);
}

/* The version that the reader waits for may be the one that is there already. */
TEST(a_timeout_ends_the_poll_and_leaves_the_reader_a_last_look) {
    uint64_t polled = 0;
    atomic_store(&control.head, wc_head(4, 0));
    announce(5, false);
    wc_wait wait = wc_wait_for(0);
    CHECK_OK(wc_poll_for_coming(&control, &polled, &wait, "it"));
    CHECK(polled != 0);
}

TEST(only_a_publish_that_a_reader_waits_for_is_announced) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    const wc_control *shared = run.publisher->writer.channel->control;
    publish(run.publisher, &run.learner, 1);
    uint64_t held = pull(run.subscriber, &run.actor);
    CHECK_EQ(atomic_load(&shared->coming), 0);
    CHECK_FAILS(wcast_subscriber_wait(run.subscriber, NULL, 1000, NULL), WCAST_ERR_TIMEOUT,
                "newer");
    publish(run.publisher, &run.learner, 2);
    CHECK_EQ(atomic_load(&shared->coming) >> 8, held + 1);
    expect(run.subscriber, &run.actor, held + 1);
    job_end(&run);
}
