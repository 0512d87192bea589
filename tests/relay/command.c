/* weightcast relay and the doctor's check of it, over the stand-in for NCCL. */
#include "job.h"

#include "cli/run.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int losses_reported(const process *command) {
    char text[16384] = "";
    CHECK(pread(command->out_fd, text, sizeof text - 1, 0) >= 0);
    return occurrences(text, "\"event\":\"disconnected\"");
}

static void stop(process *command) {
    CHECK_EQ(kill(command->pid, SIGTERM), 0);
    finish(command, 0);
}

TEST(one_command_serves_a_hosts_gpus_and_actors_move_to_its_mirrors_and_back) {
    setenv("GPUSIM_GPUS", "4", 1);
    process relay;
    START(&relay, "relay", NAME, "--devices", "0,1,3", "--json");
    learner source = learner_start(WCAST_CUDA(2), 4, 0);
    learner_publish(&source);
    actor reader = actor_start(NAME, WCAST_CUDA(3));
    actor_await_route(&reader, WCAST_ROUTE_CUDA_MIRROR);
    CHECK_EQ(actor_follow(&reader, 1), 1);
    learner_publish(&source);
    CHECK_EQ(actor_follow(&reader, 2), 2);
    stop(&relay);
    CHECK_EQ(occurrences(relay.out, "\"event\":\"connected\""), 4);
    CHECK(strstr(relay.out, "\"rank\":0,\"ranks\":4,\"device\":\"cuda:2\""));
    learner_publish(&source);
    CHECK_EQ(actor_pull(&reader), 3);
    CHECK_EQ(actor_route(&reader), WCAST_ROUTE_CUDA_PEER);
    actor_end(&reader);
    learner_end(&source);
}

static void start_rank(process *command, const char *rank, const char *name) {
    char id_file[256];
    snprintf(id_file, sizeof id_file, "%s/id", getenv("WEIGHTCAST_DIR"));
    setenv("RANK", rank, 1);
    setenv("WORLD_SIZE", "2", 1);
    setenv("NCCL_HOSTID", name, 1);
    START(command, "relay", name, "--id-file", id_file, "--timeout", "1", "--json");
}

TEST(a_rank_reports_a_killed_one_and_carries_on_when_it_is_back) {
    learner source = learner_start(WCAST_CUDA(0), 4, 0);
    learner_publish(&source);
    process near, far;
    start_rank(&near, "0", NAME);
    start_rank(&far, "1", "far");
    actor reader = actor_start("far", WCAST_HOST);
    CHECK_EQ(actor_follow(&reader, 1), 1);
    int losses = losses_reported(&far); /* a busy machine may have caused some */
    CHECK_EQ(kill(near.pid, SIGKILL), 0);
    finish(&near, -SIGKILL);
    while (losses_reported(&far) == losses)
        usleep(5000);
    learner_publish(&source);
    CHECK_EQ(actor_pull(&reader), 1);
    start_rank(&near, "0", NAME);
    CHECK_EQ(actor_follow(&reader, 2), 2);
    actor_end(&reader);
    stop(&far);
    stop(&near);
    learner_end(&source);
}

TEST(a_rank_that_fails_ends_the_command_with_its_reason) {
    learner source = learner_start(WCAST_HOST, 2, 0);
    process first, second;
    START(&first, "relay", NAME, "--devices", "1");
    actor reader = actor_start(NAME, WCAST_CUDA(1));
    actor_await_route(&reader, WCAST_ROUTE_CUDA_MIRROR);
    RUN(&second, 1, "relay", NAME, "--devices", "1");
    CHECK(strstr(second.err, "rank 0 on cuda:1: ") && strstr(second.err, "another relay"));
    actor_end(&reader);
    stop(&first);
    CHECK(strcmp(first.out, "rank 0 of 1 on cuda:1 is connected\n") == 0);
    learner_end(&source);
}

TEST(wrong_usage_is_explained) {
    process relay;
    RUN(&relay, 2, "relay", NAME);
    CHECK(strstr(relay.err, "give --devices"));
    const char *lists[] = {"", "1,", "1,1", "-1", "a", "1 2"};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        RUN(&relay, 2, "relay", NAME, "--devices", lists[i]);
        CHECK(strstr(relay.err, "different GPU numbers"));
    }
    RUN(&relay, 1, "relay", NAME, "--devices", "1,7");
    CHECK(strstr(relay.err, "there is no cuda:7"));
    RUN(&relay, 1, "relay", "a/b", "--devices", "1");
    CHECK(strstr(relay.err, "'/'"));
    setenv("RANK", "2", 1);
    setenv("WORLD_SIZE", "2", 1);
    RUN(&relay, 1, "relay", NAME, "--id-file", "id");
    CHECK(strstr(relay.err, "RANK is \"2\""));
}

TEST(the_doctor_relays_between_two_gpus) {
    process doctor;
    RUN(&doctor, 0, "doctor");
    CHECK(strstr(doctor.out, "ok       NCCL") && strstr(doctor.out, "ok       relay"));
}

TEST(with_one_gpu_the_doctor_tries_a_relay_of_one_rank) {
    process doctor;
    setenv("GPUSIM_GPUS", "1", 1);
    RUN(&doctor, 0, "doctor");
    CHECK(strstr(doctor.out, "ok       relay") && strstr(doctor.out, "of one rank"));
}
