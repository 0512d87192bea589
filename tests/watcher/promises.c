/* What a watcher promises. */
#include "keys.h"

#include <linux/futex.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* While this is set, a watcher's sleeps have no timeout, so that only a wake can bring a key. */
static _Atomic bool sleeps_are_endless;

long __real_syscall(long number, ...);
__attribute__((visibility("default"))) long __wrap_syscall(long number, ...);
__attribute__((no_sanitize_address)) long __wrap_syscall(long number, ...) {
    long given[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        given[i] = va_arg(arguments, long);
    va_end(arguments);
    char thread[16] = "";
    if (sleeps_are_endless && number == SYS_futex && (int)given[1] == FUTEX_WAIT &&
        prctl(PR_GET_NAME, thread) == 0 && strcmp(thread, "wcast-watcher") == 0)
        given[3] = 0;
    return __real_syscall(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}

static uint64_t arm(wcast_watcher *watcher, const actor *reader) {
    uint64_t key;
    CHECK_OK(wcast_watcher_arm(watcher, reader->subscriber, &key));
    return key;
}

TEST(a_publish_brings_one_key_for_all_subscribers_of_its_channel) {
    sleeps_are_endless = true;
    learner source = learner_start(test_device(), 0, 0);
    learner other = learner_start_as("other", test_device(), NULL, 0);
    actor readers[] = {actor_start(NAME, test_device()), actor_start(NAME, test_device()),
                       actor_start("other", test_device())};
    wcast_watcher *watcher;
    CHECK_OK(wcast_watcher_open(&watcher));
    uint64_t other_key = arm(watcher, &readers[2]);
    for (uint64_t number = 1; number <= 20; number++) {
        uint64_t key = arm(watcher, &readers[0]);
        CHECK(arm(watcher, &readers[1]) == key && key != other_key);
        learner_publish(&source);
        CHECK_EQ(read_key(watcher), key);
        CHECK_EQ(actor_pull(&readers[number % 2]), number);
    }
    learner_publish(&other);
    CHECK_EQ(read_key(watcher), other_key);
    close_and_await(watcher);
    for (int i = 0; i < 3; i++)
        actor_end(&readers[i]);
    learner_end(&other);
    learner_end(&source);
}

TEST(a_key_comes_without_a_publish_and_after_the_subscriber_has_closed) {
    learner source = learner_start(test_device(), 0, 0);
    actor reader = actor_start(NAME, test_device());
    wcast_watcher *watcher;
    CHECK_OK(wcast_watcher_open(&watcher));
    uint64_t key = arm(watcher, &reader);
    CHECK_EQ(read_key(watcher), key);
    arm(watcher, &reader);
    actor_end(&reader);
    learner_end(&source);
    CHECK_EQ(read_key(watcher), key);
    close_and_await(watcher);
}

TEST(wrong_calls_are_named_and_a_forked_child_needs_its_own_watcher) {
    learner source = learner_start(WCAST_HOST, 0, 0);
    wcast_watcher *watcher;
    uint64_t key;
    CHECK_FAILS(wcast_watcher_open(NULL), WCAST_ERR_INVALID, "watcher");
    CHECK_OK(wcast_watcher_open(&watcher));
    CHECK_FAILS(wcast_watcher_arm(watcher, NULL, &key), WCAST_ERR_INVALID, "subscriber");
    pid_t child = fork();
    if (child == 0) {
        actor reader = actor_start(NAME, WCAST_HOST);
        CHECK_FAILS(wcast_watcher_arm(NULL, reader.subscriber, &key), WCAST_ERR_INVALID, "watcher");
        CHECK_FAILS(wcast_watcher_arm(watcher, reader.subscriber, &key), WCAST_ERR_FORKED, "fork");
        wcast_watcher_close(watcher);
        actor_end(&reader);
        _exit(0);
    }
    join_child(child);
    close_and_await(watcher);
    wcast_watcher_close(NULL);
    learner_end(&source);
}
