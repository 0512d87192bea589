/* A process that watches a channel is killed, stopped and failed at each step of the watcher. */
#include "keys.h"

#include "faults/sweep.h"

static void victim(void) {
    actor reader = actor_start(NAME, WCAST_HOST);
    wcast_watcher *watcher;
    uint64_t key;
    SURVIVE(wcast_watcher_open(&watcher));
    SURVIVE(wcast_watcher_arm(watcher, reader.subscriber, &key));
    victim_yield();
    victim_begins("wcast_watcher_close");
    CHECK_EQ(read_key(watcher), key);
    close_and_await(watcher);
    victim_begins("the end");
    actor_pull(&reader);
    actor_end(&reader);
}

static void scene(void) {
    learner source = learner_start(WCAST_HOST, 0, 0);
    while (victim_run())
        learner_publish(&source);
    learner_publish(&source);
    learner_end(&source);
}

static bool is_the_watchers(const char *call, const char *site, unsigned visit) {
    (void)site;
    return visit <= 2 && (!call || strstr(call, "wcast_watcher"));
}

static void watching(fault kind) {
    sweep_only(is_the_watchers);
    sweep(kind, scene, victim);
}

TEST(a_watcher_is_killed) {
    watching(FAULT_KILL);
}

TEST(a_watcher_is_stopped) {
    watching(FAULT_STOP);
}

TEST(a_watcher_meets_a_failure) {
    watching(FAULT_FAIL);
}
