/* What idle readers cost the learner: the policy is published to a channel with one subscriber,
 * and to one with 256 more in processes of their own and another that is stopped while it pins. */
#include "rig.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { IDLE_READERS = 256, ROUNDS = 501, PUBLISHES_PER_ROUND = 21 };

/* Stopping is how each says that it is ready. An idle one then goes on to sleep. */
static pid_t start_reader(const char *name, bool pins) {
    pid_t child = fork();
    must_system(child >= 0, "fork");
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        wcast_subscriber *subscriber;
        const wcast_snapshot *snapshot;
        must(wcast_subscriber_open(name, NULL, &subscriber));
        must(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
        if (!pins)
            must(wcast_snapshot_release(snapshot, NULL));
        raise(SIGSTOP);
        for (;;)
            pause();
    }
    int status;
    must_system(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status), "waitpid");
    if (!pins)
        kill(child, SIGCONT);
    return child;
}

static double median_publish(channel *c) {
    static series times;
    times.count = 0;
    for (int i = 0; i < PUBLISHES_PER_ROUND; i++) {
        double start = now_seconds();
        channel_publish(c);
        series_add(&times, now_seconds() - start);
    }
    return series_median(&times);
}

/* Returns whether all was as it must be. */
static bool report(const char *name, channel *c, const series *times, const series *alone) {
    const wcast_stats *stats;
    must(wcast_stats_read(name, &stats));
    int64_t waited_ns = stats->channel->slot_wait_ns;
    size_t wrong = channel_count_wrong(c);
    printf("%11u %10.1f %6.2f %19" PRId64 " %6zu\n", stats->participants - 1,
           1e6 * series_median(times), median_ratio(times, alone), waited_ns, wrong);
    wcast_stats_free(stats);
    return waited_ns == 0 && wrong == 0;
}

int main(void) {
    static series times[2];
    char names[2][48];
    channel channels[2];
    pid_t readers[IDLE_READERS + 1];
    rig r = rig_create(model_policy());
    for (int i = 0; i < 2; i++) {
        snprintf(names[i], sizeof names[i], "bench-readers-%d-%d", getpid(), i);
        channels[i] = channel_open(&r, names[i], WCAST_DTYPE_NONE);
    }
    for (int i = 0; i <= IDLE_READERS; i++)
        readers[i] = start_reader(names[1], i == IDLE_READERS);
    for (int turn = 0; turn < 2 * ROUNDS; turn++)
        series_add(&times[turn % 2], median_publish(&channels[turn % 2]));

    printf("policy, %.1f MB, %u slots in host memory, %s kernels; medians of %d rounds\n",
           (double)r.model.size_bytes / 1e6, channels[0].slots, wcast_host_isa(), ROUNDS);
    printf("subscribers publish us  ratio ns waited for slots  wrong\n");
    bool right = true;
    for (int i = 0; i < 2; i++)
        right &= report(names[i], &channels[i], &times[i], &times[0]);
    for (int i = 0; i <= IDLE_READERS; i++)
        must_system(kill(readers[i], SIGKILL) == 0 && waitpid(readers[i], NULL, 0) > 0, "kill");
    for (int i = 0; i < 2; i++)
        channel_close(&channels[i]);
    rig_free(&r);
    return !right;
}
