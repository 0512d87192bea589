/* A parent that signals and a child that sleeps, by turns on a channel and on a futex. */
#include "wake.h"

#include "rig.h"

#include <linux/futex.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SETTLE_MICROSECONDS = 300 }; /* ample for the child to fall asleep */

typedef struct board {
    _Alignas(64) _Atomic uint32_t futex;
    _Alignas(64) atomic_int naps; /* counts the child's sleeps, just before each */
    double woken_at;
    size_t wrong;
} board;

static void run_sleeper(board *shared) {
    wcast_subscriber *subscriber = NULL;
    wcast_version version = {0};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    must(wcast_subscriber_open("wake", NULL, &subscriber));
    for (uint32_t round = 0; round < MAX_ROUNDS; round++) {
        wcast_version seen = version;
        shared->naps++;
        must(wcast_subscriber_wait(subscriber, &seen, WCAST_FOREVER, &version));
        shared->woken_at = now_seconds();
        shared->wrong += version.number != round + 1;
        shared->naps++;
        while (shared->futex == round)
            syscall(SYS_futex, &shared->futex, FUTEX_WAIT, round, NULL, NULL, 0);
        shared->woken_at = now_seconds();
    }
    shared->naps++;
    must(wcast_subscriber_close(subscriber));
    _exit(0);
}

/* Waits for the child's next sleep, and returns when its last one ended. */
static double await_nap(board *shared, int *naps) {
    double deadline = now_seconds() + 60;
    for (++*naps; shared->naps < *naps; usleep(SETTLE_MICROSECONDS))
        must_system(now_seconds() < deadline, "waiting for the subscriber");
    usleep(SETTLE_MICROSECONDS);
    return shared->woken_at;
}

/* Returns when the timed call began. */
static double make_version(wcast_publisher *publisher, const wcast_tensor *tensor, bool in_place) {
    size_t count = 1;
    if (in_place)
        must(wcast_publisher_claim(publisher, NULL, &tensor, &count));
    double start = now_seconds();
    must(in_place ? wcast_publisher_commit(publisher, NULL)
                  : wcast_publisher_publish(publisher, tensor, count, NULL, NULL));
    return start;
}

size_t measure_wake(bool in_place, series *through_channel, series *through_futex) {
    board *shared = (board *)map_shared(sizeof *shared);
    pid_t child = fork();
    must_system(child >= 0, "fork");
    if (child == 0)
        run_sleeper(shared);
    rig r = rig_create(model_tiny(1));
    wcast_publisher *publisher = NULL;
    must(wcast_publisher_create("wake", r.learner, 1, NULL, &publisher));
    int naps = 0;
    await_nap(shared, &naps);
    for (int round = 0; round < MAX_ROUNDS; round++) {
        double start = make_version(publisher, r.learner, in_place);
        series_add(through_channel, await_nap(shared, &naps) - start);
        start = now_seconds();
        shared->futex++;
        syscall(SYS_futex, &shared->futex, FUTEX_WAKE, 1, NULL, NULL, 0);
        series_add(through_futex, await_nap(shared, &naps) - start);
    }
    must_system(waitpid(child, NULL, 0) == child, "waitpid");
    must(wcast_publisher_close(publisher));
    size_t wrong = shared->wrong;
    munmap(shared, sizeof *shared);
    rig_free(&r);
    return wrong;
}
