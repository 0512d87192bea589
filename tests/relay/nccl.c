/* Relays over the stand-in for NCCL, with a process for every rank. */
#include "model.h"
#include "ranks.h"

#include "faults/usage.h"
#include "ncclsim.h"

#include <cuda_runtime_api.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { GPUS = 4, ACTORS = 2 * GPUS, VERSIONS = 5 };
enum { READY, PULLED, STOP, STALLED, LOST, GIVE_UP, RECONNECT, GOT_GARBAGE };

static void check_only_context(int gpu) {
    CHECK_EQ(gpusim_counter("context_on", gpu), 1);
    CHECK_EQ(gpusim_counter("contexts", 0), 1);
}

static void do_nothing(void *unused) {
    (void)unused;
}

/* Its default stream is stuck throughout, which a relay must not wait for. */
CHILD(counting_rank) {
    CHECK_EQ(cudaSetDevice((int)argument), cudaSuccess);
    gpusim_hold(NULL);
    CHECK_EQ(cudaLaunchHostFunc(NULL, do_nothing, NULL), cudaSuccess);
    wcast_relay *relay = open_on(NAME, (int)argument, WCAST_FOREVER);
    CHECK_OK(connect_as(relay, (int)argument, GPUS));
    wcast_version version = {0};
    while (version.number < 2) /* by when rank 0 has seen every mirror announce itself */
        CHECK_OK(wcast_relay_step(relay, true, &version));
    gpusim_counters first, last;
    gpusim_read_counters(&first);
    uint64_t bytes = ncclsim.broadcast_bytes;
    while (version.number < VERSIONS)
        CHECK_OK(wcast_relay_step(relay, true, &version));
    gpusim_read_counters(&last);
    CHECK_EQ(ncclsim.broadcasts, 1 + VERSIONS); /* the table, and then each version */
    CHECK_EQ(ncclsim.broadcast_bytes - bytes, (VERSIONS - 2) * VERSION_BYTES);
    CHECK_EQ(last.allocations, first.allocations);
    CHECK_EQ(last.launches, 0);
    check_only_context((int)argument);
    flag_await(STOP, 1);
    gpusim_resume(NULL); /* a close frees memory, which waits for the whole GPU */
    CHECK_OK(wcast_relay_close(relay));
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

CHILD(counting_actor) {
    int gpu = (int)argument / 2;
    CHECK_EQ(cudaSetDevice(gpu), cudaSuccess);
    actor self = actor_start(NAME, WCAST_CUDA(gpu));
    wcast_route route = gpu == 0 ? WCAST_ROUTE_CUDA : WCAST_ROUTE_CUDA_MIRROR;
    actor_await_route(&self, route);
    flag_raise(READY);
    for (uint64_t version = 1; version <= VERSIONS; version++) {
        CHECK_OK(wcast_subscriber_wait(self.subscriber, NULL, WCAST_FOREVER, NULL));
        CHECK_EQ(actor_pull(&self), version);
        CHECK_EQ(actor_route(&self), route);
        flag_raise(PULLED);
    }
    if (gpu == 0) /* the mirrors on other GPUs have not made it map its slots again */
        CHECK_EQ(gpusim_counter("ipc_opens", 0), gpusim_counter("live_ipc_opens", 0));
    actor_end(&self);
    check_only_context(gpu);
}

TEST(four_gpus_with_two_actors_each_take_one_transfer_per_gpu_and_version) {
    setenv("GPUSIM_GPUS", "4", 1);
    pid_t ranks[GPUS], actors[ACTORS];
    for (int i = 0; i < GPUS; i++)
        ranks[i] = SPAWN(counting_rank, i);
    for (int i = 0; i < ACTORS; i++)
        actors[i] = SPAWN(counting_actor, i);
    learner source = learner_start(WCAST_CUDA(0), 4, 0);
    flag_await(READY, ACTORS);
    for (long version = 1; version <= VERSIONS; version++) {
        learner_publish(&source);
        flag_await(PULLED, version * ACTORS);
    }
    for (int i = 0; i < ACTORS; i++)
        join_child(actors[i]);
    flag_raise(STOP);
    for (int i = 0; i < GPUS; i++)
        join_child(ranks[i]);
    learner_end(&source);
}

/* Three ranks on three hosts. */

enum { STALLS = 4 /* added to a rank: it stalls in version 2, until told to give up */ };

/* Flags end a rank's waits here, since a timeout would strike early on a busy machine. */
static bool watch_flags(void *turn) {
    if (*(int *)turn == 1 && ncclsim.broadcasts == 3) /* rank 2 has ended the stalled one well */
        flag_raise(GOT_GARBAGE);
    if (ncclsim.stalls > 0 && flag_value(STALLED) == 0)
        flag_raise(STALLED);
    return flag_value(STOP) > 0 || flag_value(GIVE_UP) > *(int *)turn;
}

/* GIVE_UP counts the ranks that are to give up, in the order 1, 2, 0. */
CHILD(host_rank) {
    int rank = (int)argument % STALLS, turn = (rank + HOSTS - 1) % HOSTS;
    wcast_relay *relay = open_as_host(rank);
    wcast_status status;
    while ((status = connect_as(relay, rank, HOSTS)) == WCAST_ERR_PEER_LOST)
        continue;
    wcast_set_interrupt_check(watch_flags, &turn);
    for (wcast_version version = {0}; status == WCAST_OK && flag_value(STOP) == 0;) {
        if (argument >= STALLS && version.number == 1)
            ncclsim.stall_from_bytes = VERSION_BYTES;
        status = wcast_relay_step(relay, true, &version);
    }
    flag_raise(LOST);
    if (flag_value(STOP) == 0) {
        CHECK_FAILS(status, WCAST_ERR_INTERRUPTED, "its link failed");
        ncclsim.stall_from_bytes = 0;
        turn = HOSTS;
        flag_await(LOST, HOSTS);
        flag_await(RECONNECT, 1);
        for (status = connect_as(relay, rank, HOSTS); status == WCAST_OK && !flag_value(STOP);)
            status = wcast_relay_step(relay, true, NULL);
    }
    CHECK(flag_value(STOP) > 0);
    CHECK_OK(wcast_relay_close(relay));
}

typedef struct cluster {
    learner source;
    pid_t ranks[HOSTS];
    actor actors[HOSTS];
} cluster;

/* Leaves rank 1 stalled half way through version 2, while the learner goes on to 10. */
static cluster stall_cluster(void) {
    cluster all = {.source = learner_start(WCAST_CUDA(0), 3, 0)};
    learner_publish(&all.source);
    for (int i = 0; i < HOSTS; i++)
        all.ranks[i] = SPAWN(host_rank, i == 1 ? i + STALLS : i);
    for (int i = 1; i < HOSTS; i++) {
        all.actors[i] = actor_start(hosts[i], WCAST_CUDA(0));
        CHECK_EQ(actor_follow(&all.actors[i], 1), 1);
    }
    learner_publish(&all.source);
    flag_await(STALLED, 1);
    while (learner_publish(&all.source) < 10)
        continue;
    return all;
}

static void end_cluster(cluster *all) {
    flag_raise(STOP);
    for (int i = 1; i < HOSTS; i++)
        actor_end(&all->actors[i]);
    for (int i = 0; i < HOSTS; i++)
        join_child(all->ranks[i]);
    learner_end(&all->source);
}

TEST(garbage_from_an_aborted_rank_is_never_committed_and_the_ranks_connect_again) {
    cluster all = stall_cluster();
    for (int lost = 1; lost <= HOSTS; lost++) {
        flag_raise(GIVE_UP);
        flag_await(LOST, lost);
        if (lost == 1)
            flag_await(GOT_GARBAGE, 1);
        for (int i = 1; i < HOSTS; i++)
            CHECK_EQ(actor_pull(&all.actors[i]), 1);
    }
    flag_raise(RECONNECT);
    for (int i = 1; i < HOSTS; i++)
        CHECK_EQ(actor_follow(&all.actors[i], 10), 10);
    end_cluster(&all);
}

TEST(actors_outlive_killed_relays_and_follow_a_count_that_begins_again) {
    cluster all = stall_cluster();
    for (int i = 0; i < HOSTS; i++)
        kill_child(all.ranks[i]);
    for (int i = 1; i < HOSTS; i++)
        CHECK_EQ(actor_pull(&all.actors[i]), 1);
    learner_end(&all.source);
    all.source = learner_start(WCAST_CUDA(0), 3, 200);
    CHECK_EQ(learner_publish(&all.source), 1);
    for (int i = 0; i < HOSTS; i++)
        all.ranks[i] = SPAWN(host_rank, i);
    for (int i = 1; i < HOSTS; i++)
        CHECK_EQ(actor_follow(&all.actors[i], 201), 1);
    end_cluster(&all);
}

/* Two ranks, of which this process is one. */

CHILD(silent_rank) {
    wcast_relay *relay = open_on(NAME, 1, WCAST_FOREVER);
    connect_as(relay, (int)argument, 2); /* the other rank checks how that goes */
    pause();
}

/* With a deadline so short that on a busy machine it may end a connect too. By any other name than
 * NAME this rank counts as on another host. */
static wcast_relay *connect_to_dead_rank(const char *name) {
    wcast_relay *relay = open_on(name, 0, WCAST_SECOND / 2);
    for (wcast_status status = WCAST_ERR_PEER_LOST; status != WCAST_OK;) {
        CHECK_EQ(status, WCAST_ERR_PEER_LOST);
        pid_t other = SPAWN(silent_rank, 1);
        status = connect_as(relay, 0, 2);
        kill_child(other);
    }
    return relay;
}

TEST(a_dead_peer_that_raises_no_error_is_reported_at_the_deadline) {
    wcast_relay *relay = connect_to_dead_rank("far");
    CHECK_FAILS(wcast_relay_step(relay, true, NULL), WCAST_ERR_PEER_LOST, "timed out after 0.5 s");
    CHECK_FAILS(connect_as(relay, 0, 2), WCAST_ERR_PEER_LOST, "every rank to connect");
    CHECK_FAILS(connect_as(relay, 1, 2), WCAST_ERR_PEER_LOST, "rank 0 to write the id file");
    CHECK_OK(wcast_relay_close(relay));
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(a_dead_peer_on_this_host_is_reported_at_the_deadline) {
    wcast_relay *relay = connect_to_dead_rank(NAME);
    CHECK_FAILS(wcast_relay_step(relay, true, NULL), WCAST_ERR_PEER_LOST, "the other ranks");
    CHECK_OK(wcast_relay_close(relay));
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

/* Every sleep of the library's is a futex wait. This notes the longest that a thread asks for. */
static _Thread_local long longest_sleep_ns;

long __real_syscall(long number, ...);
long __wrap_syscall(long number, ...);

long __wrap_syscall(long number, ...) {
    void *words[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(arguments, void *);
    va_end(arguments);
    const struct timespec *span = words[3];
    if (number == SYS_futex && (int)(intptr_t)words[1] == FUTEX_WAIT && span &&
        span->tv_nsec > longest_sleep_ns)
        longest_sleep_ns = span->tv_nsec;
    return __real_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

static bool note_sleeps_and_stop(void *longest_ns) {
    *(long *)longest_ns = longest_sleep_ns;
    return true;
}

/* The check comes once the operation has been waited for during a tenth of a second. */
TEST(however_long_an_operation_takes_it_is_looked_at_every_tenth_of_a_millisecond) {
    pid_t other = SPAWN(silent_rank, 1);
    wcast_relay *relay = open_on("far", 0, WCAST_FOREVER);
    CHECK_OK(connect_as(relay, 0, 2));
    long longest_ns = longest_sleep_ns = 0;
    wcast_set_interrupt_check(note_sleeps_and_stop, &longest_ns);
    CHECK_EQ(wcast_relay_step(relay, false, NULL), WCAST_ERR_INTERRUPTED);
    CHECK(longest_ns > 0 && longest_ns <= WCAST_SECOND / 10000);
    kill_child(other);
    CHECK_OK(wcast_relay_close(relay));
}

/* Forwards version 1, and then takes steps with and without waiting that find nothing new. */
CHILD(idle_rank) {
    int rank = (int)argument;
    wcast_relay *relay = open_on(NAME, rank, WCAST_FOREVER);
    wcast_version version;
    CHECK_OK(connect_as(relay, rank, 2));
    CHECK_OK(wcast_relay_step(relay, true, &version));
    CHECK_EQ(version.number, 1);
    CHECK_OK(wcast_relay_step(relay, false, NULL)); /* new mirrors make rank 0 route itself anew */
    uint64_t calls = gpusim_counter("calls", 0);
    for (int step = 0; step < 1000; step++)
        CHECK_OK(wcast_relay_step(relay, step < 2, NULL));
    CHECK_EQ(gpusim_counter("calls", 0), calls); /* the stand-in's operations count too */
    CHECK_OK(wcast_relay_close(relay));
}

TEST(idle_ranks_on_one_host_call_neither_nccl_nor_cuda) {
    learner source = learner_start(WCAST_CUDA(0), 3, 0);
    learner_publish(&source);
    pid_t ranks[] = {SPAWN(idle_rank, 0), SPAWN(idle_rank, 1)};
    join_child(ranks[0]);
    join_child(ranks[1]);
    learner_end(&source);
}

enum { LARGE_BYTES = 400000, ONE_PERCENT = 0x644 /* of those weights, in three stretches */ };

CHILD(sparing_rank) {
    int rank = (int)argument;
    wcast_relay *relay = open_as_host(rank);
    CHECK_OK(connect_as(relay, rank, 2));
    for (wcast_version version = {0}; version.number < 3;) {
        uint64_t bytes = ncclsim.broadcast_bytes, before = version.number;
        CHECK_OK(wcast_relay_step(relay, true, &version));
        CHECK(before == 0 || ncclsim.broadcast_bytes - bytes < 2 * LARGE_BYTES / 80);
    }
    flag_await(STOP, 1);
    CHECK_OK(wcast_relay_close(relay));
}

TEST(of_a_version_with_one_percent_named_little_more_crosses) {
    model weights, copy;
    model_create(&weights, LARGE_BYTES);
    model_create(&copy, LARGE_BYTES);
    wcast_publisher *publisher = model_own(&weights, WCAST_CUDA(0), 3);
    pid_t ranks[] = {SPAWN(sparing_rank, 0), SPAWN(sparing_rank, 1)};
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    wcast_subscriber *far;
    CHECK_OK(wcast_subscriber_open(hosts[1], &options, &far));
    for (uint64_t version = 1, random = 1; version <= 3; version++) {
        unsigned mask = version == 1 ? MODEL_ALL : ONE_PERCENT;
        for (int i = 0; i < MODEL_TENSORS; i++)
            if (mask >> i & 1)
                model_change(&weights, i, 1, &random);
        CHECK_OK(model_publish(&weights, publisher, mask, false));
        CHECK_OK(wcast_subscriber_wait(far, NULL, WCAST_FOREVER, NULL));
        CHECK_OK(model_pull(&copy, far, version, WCAST_FOREVER));
        CHECK_EQ(copy.held.step, model_digest(&weights));
    }
    CHECK_OK(wcast_subscriber_close(far));
    flag_raise(STOP);
    join_child(ranks[0]);
    join_child(ranks[1]);
    CHECK_OK(wcast_publisher_close(publisher));
    model_free(&weights);
    model_free(&copy);
}

TEST(an_abort_that_hangs_does_not_hang_the_caller) {
    wcast_relay *relay = connect_to_dead_rank("far");
    ncclsim.abort_hangs = true;
    CHECK_EQ(wcast_relay_step(relay, true, NULL), WCAST_ERR_PEER_LOST);
    CHECK_FAILS(connect_as(relay, 0, 2), WCAST_ERR_DEVICE, "restart this process");
    CHECK_FAILS(wcast_relay_close(relay), WCAST_ERR_DEVICE, "restart this process");
    _exit(0); /* it has leaked, as it must */
}

TEST(a_dead_rank_0s_id_file_costs_one_attempt) {
    pid_t first = SPAWN(silent_rank, 0);
    while (access(id_file(), F_OK) != 0)
        usleep(2000);
    kill_child(first);
    wcast_relay *relay = open_on(NAME, 0, WCAST_FOREVER);
    CHECK_FAILS(connect_as(relay, 1, 2), WCAST_ERR_PEER_LOST, "maker of the id is gone");
    pid_t second = SPAWN(silent_rank, 0);
    CHECK_OK(connect_as(relay, 1, 2));
    while (access(id_file(), F_OK) == 0)
        usleep(2000);
    kill_child(second);
    CHECK_OK(wcast_relay_close(relay));
}

/* One rank, with the caller's id, that copies host slots to its own GPU. */
static wcast_status relay_alone(wcast_version *version) {
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    options.device = WCAST_CUDA(1);
    wcast_nccl_id id;
    wcast_nccl_options nccl = WCAST_NCCL_OPTIONS_INIT;
    nccl.id = &id;
    wcast_relay *relay = NULL;
    CHECK_OK(wcast_nccl_id_create(&id));
    wcast_status status = wcast_relay_open(NAME, &options, &relay);
    if (status == WCAST_OK)
        status = wcast_relay_connect_nccl(relay, &nccl);
    if (status == WCAST_OK)
        status = wcast_relay_step(relay, false, version);
    CHECK_OK(wcast_relay_close(relay));
    return status;
}

TEST(any_cuda_call_may_fail_and_nothing_leaks) {
    learner source = learner_start(WCAST_HOST, 2, 0);
    learner_publish(&source);
    long files = shared_files(), failures = 0;
    for (long call = 1, left = 0; left == 0; call++) {
        wcast_version version = {0};
        gpusim_set("FAIL_CALL", call);
        wcast_status status = relay_alone(&version);
        left = gpusim_get("FAIL_CALL");
        gpusim_set("FAIL_CALL", 0);
        failures += status != WCAST_OK;
        CHECK(status == WCAST_OK ? version.number == 1 : left == 0 && *wcast_last_error());
        CHECK_EQ(gpusim_counter("live", 0), 0);
        CHECK_EQ(shared_files(), files);
    }
    CHECK(failures > 20);
    learner_end(&source);
}
