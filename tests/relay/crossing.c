/* Versions cross between ranks over NCCL. Nothing here counts or breaks a call, so it runs with the
 * real library on a GPU, and with the stand-in on the simulator. */
#include "ranks.h"

#include <unistd.h>

enum { VERSIONS = 5 };
enum { READY, GO, STOP };

static void require_nccl(int gpus) {
    int version = 0;
    require_gpus(gpus);
    if (wcast_nccl_version(&version) != WCAST_OK)
        skip(wcast_last_error());
}

static void forward_every_version(wcast_relay *relay, int rank) {
    CHECK_OK(connect_as(relay, rank, 2));
    for (wcast_version version = {0}; version.number < VERSIONS;)
        CHECK_OK(wcast_relay_step(relay, true, &version));
    flag_await(STOP, 1);
    CHECK_OK(wcast_relay_close(relay));
}

CHILD(rank_of_a_host) {
    forward_every_version(open_as_host((int)argument), (int)argument);
}

CHILD(rank_of_a_gpu) {
    forward_every_version(open_on(NAME, (int)argument, WCAST_FOREVER), (int)argument);
}

/* The actor checks every byte of each version, which it reads from rank 1's mirror. */
static void follow_every_version(learner *source, const pid_t ranks[2], const char *name, int gpu) {
    actor far = actor_start(name, WCAST_CUDA(gpu));
    if (gpu != 0)
        actor_await_route(&far, WCAST_ROUTE_CUDA_MIRROR);
    for (uint64_t version = 1; version <= VERSIONS; version++) {
        if (version > 1)
            learner_publish(source);
        CHECK_EQ(actor_follow(&far, version), version);
    }
    actor_end(&far);
    flag_raise(STOP);
    join_child(ranks[0]);
    join_child(ranks[1]);
    learner_end(source);
}

TEST(every_version_crosses_to_another_host_from_gpu_slots) {
    require_nccl(1);
    learner source = learner_start(WCAST_CUDA(0), 4, 0);
    learner_publish(&source);
    pid_t ranks[] = {SPAWN(rank_of_a_host, 0), SPAWN(rank_of_a_host, 1)};
    follow_every_version(&source, ranks, hosts[1], 0);
}

TEST(every_version_crosses_to_another_gpu_of_this_host) {
    require_nccl(2);
    learner source = learner_start(WCAST_CUDA(0), 4, 0);
    learner_publish(&source);
    pid_t ranks[] = {SPAWN(rank_of_a_gpu, 0), SPAWN(rank_of_a_gpu, 1)};
    follow_every_version(&source, ranks, NAME, 1);
}

CHILD(late_rank) {
    int rank = (int)argument;
    wcast_relay *relay = open_as_host(rank);
    CHECK_OK(connect_as(relay, rank, 2));
    CHECK_OK(wcast_relay_step(relay, false, NULL));
    flag_raise(READY);
    flag_await(GO, 1);
    for (int step = 0; step < 2; step++) /* the last version, and the end */
        CHECK_OK(wcast_relay_step(relay, false, NULL));
    CHECK_OK(wcast_relay_close(relay));
}

TEST(the_last_version_of_a_learner_that_has_finished_still_crosses) {
    require_nccl(1);
    learner source = learner_start(WCAST_CUDA(0), 0, 0);
    learner_publish(&source);
    pid_t ranks[] = {SPAWN(late_rank, 0), SPAWN(late_rank, 1)};
    flag_await(READY, 2);
    actor far = actor_start(hosts[1], WCAST_CUDA(0));
    CHECK_EQ(actor_pull(&far), 1);
    learner_publish(&source);
    learner_end(&source);
    flag_raise(GO);
    join_child(ranks[0]);
    join_child(ranks[1]);
    CHECK_EQ(actor_follow_to_end(&far), 2);
    actor_end(&far);
}

CHILD(rank_on_a_taken_gpu) {
    wcast_relay *relay = open_on(NAME, 0, WCAST_FOREVER);
    connect_as(relay, 1, 2); /* the other rank checks how that goes */
    pause();
}

TEST(two_ranks_on_one_gpu_are_refused) {
    require_nccl(1);
    pid_t other = SPAWN(rank_on_a_taken_gpu, 0);
    wcast_relay *relay = open_on(NAME, 0, WCAST_FOREVER);
    CHECK_FAILS(connect_as(relay, 0, 2), WCAST_ERR_DEVICE, "Duplicate GPU");
    kill_child(other);
    CHECK_OK(wcast_relay_close(relay));
}
