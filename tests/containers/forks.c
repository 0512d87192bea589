/* A learner's children, such as data-loader workers, have no say in whether it lives, and a
 * reader's children keep the version that they inherit. */
#include "faults/payload.h"
#include "faults/usage.h"

#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { READY, WORKER_RUNS, WORKERS_END, OVERWRITTEN };

static bool publisher_alive(wcast_subscriber *subscriber) {
    bool alive;
    CHECK_OK(wcast_subscriber_publisher_alive(subscriber, &alive));
    return alive;
}

CHILD(worker) {
    flag_raise(WORKER_RUNS);
    for (int i = 0; i < 600000 && !flag_value(WORKERS_END); i++) /* even if the test has failed */
        usleep(1000);
}

/* One worker closes what it inherited and exits. Two stay: one forked, and one spawned without
 * fork handlers. The learner also pins its own first version. */
CHILD(learner_with_workers) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot;
    CHECK_OK(payload_own(&weights, 2, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    pid_t child = fork_bound();
    if (child == 0) {
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
        CHECK_OK(wcast_subscriber_close(subscriber));
        CHECK_OK(wcast_publisher_close(publisher));
        _exit(0);
    }
    join_child(child);
    CHECK_OK(payload_publish(&weights, publisher, 2));
    CHECK_FAILS(payload_publish(&weights, publisher, 3), WCAST_ERR_TIMEOUT, "pins version 1");
    if (fork() == 0) {
        worker(0);
        _exit(0);
    }
    char *arguments[] = {"worker", "--child", "worker", "0", NULL};
    CHECK_EQ(posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, environ), 0);
    flag_await(WORKER_RUNS, 2);
    flag_raise(READY);
    pause();
}

static void end_workers(void) {
    flag_raise(WORKERS_END);
    for (int i = 0; i < 2; i++)
        CHECK(wait(NULL) > 0);
}

static pid_t start_learner(void) {
    CHECK_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    pid_t learner = SPAWN(learner_with_workers, 0);
    flag_await(READY, 1);
    return learner;
}

TEST(workers_neither_end_their_learner_nor_keep_it_alive) {
    payload weights = payload_create(WCAST_HOST);
    wcast_subscriber *subscriber;
    wcast_publisher *successor;
    pid_t learner = start_learner();
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK(publisher_alive(subscriber));
    kill_child(learner);
    CHECK(!publisher_alive(subscriber));
    CHECK_OK(payload_own(&weights, 2, &successor));
    CHECK_OK(payload_publish(&weights, successor, 3)); /* into the slot that the learner pinned */
    CHECK_EQ(payload_pull(&weights, subscriber), 3);
    CHECK_OK(wcast_publisher_close(successor));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_EQ(shared_files(), 0);
    end_workers();
    payload_free(&weights);
}

TEST(workers_do_not_keep_a_dead_jobs_weights_available) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    kill_child(start_learner());
    CHECK_FAILS(wcast_publisher_attach(CHANNEL, 0, &publisher), WCAST_ERR_TIMEOUT, "be created");
    CHECK_OK(payload_own(&weights, 0, &publisher));
    CHECK_OK(wcast_publisher_close(publisher));
    end_workers();
    payload_free(&weights);
}

/* The window lets go of the channel last, and so holds the fork lock while it takes the others. */
static void *open_and_close(void *stopping) {
    while (!atomic_load((_Atomic bool *)stopping)) {
        wcast_subscriber *subscriber;
        const wcast_snapshot *snapshot;
        const wcast_window *window;
        CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
        CHECK_OK(wcast_window_open(subscriber, NULL, 0, &window));
        CHECK_OK(wcast_window_show(window, snapshot));
        CHECK_OK(wcast_subscriber_close(subscriber));
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
        wcast_window_close(window);
    }
    return NULL;
}

TEST(a_child_forked_while_another_thread_opens_can_open_its_own) {
    if (SANITIZED)
        skip("a sanitizer's own allocator may be left locked by such a fork");
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    CHECK_OK(payload_own(&weights, 0, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    _Atomic bool stopping = false;
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, open_and_close, (void *)&stopping), 0);
    for (int i = 0; i < 100; i++) {
        pid_t child = fork_bound();
        if (child == 0) {
            wcast_subscriber *subscriber;
            CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
            CHECK_EQ(payload_pull(&weights, subscriber), 1);
            CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &(const wcast_snapshot *){NULL}));
            _exit(0);
        }
        join_child(child);
    }
    stopping = true;
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

static void check_in_a_grandchild(const wcast_snapshot *snapshot) {
    pid_t grandchild = fork_bound();
    if (grandchild == 0) {
        CHECK_EQ(payload_read(snapshot->tensors), snapshot->version.step);
        _exit(0);
    }
    join_child(grandchild);
}

/* Each round pins the same slot as the last, so a copy that outlived its version would show. */
TEST(a_child_reads_an_inherited_snapshot_whole_until_its_last_release) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    const wcast_snapshot *first, *second;
    CHECK_OK(payload_own(&weights, 1, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    for (long round = 1; round <= 2; round++) {
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &first));
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &second));
        pid_t child = fork_bound();
        if (child == 0) {
            flag_await(OVERWRITTEN, round);
            CHECK_OK(wcast_snapshot_release(first, NULL));
            CHECK_EQ(payload_read(second->tensors), second->version.step);
            check_in_a_grandchild(second);
            CHECK_OK(wcast_snapshot_release(second, NULL));
            _exit(0);
        }
        CHECK_OK(wcast_snapshot_release(first, NULL));
        CHECK_OK(wcast_snapshot_release(second, NULL));
        CHECK_OK(payload_publish(&weights, publisher, (uint64_t)round + 1));
        flag_raise(OVERWRITTEN);
        join_child(child);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}
