/* Wrong calls, launchers' variables and id files. */
#include "wire.h"

#include "relay/id_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TEST(wrong_arguments_are_named) {
    wcast_relay *relay;
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    CHECK_FAILS(wcast_relay_open("a/b", NULL, &relay), WCAST_ERR_INVALID, "'/'");
    options.slots = WCAST_MAX_SLOTS + 1;
    CHECK_FAILS(wcast_relay_open(NAME, &options, &relay), WCAST_ERR_LIMIT, "1 to 64 slots");
    CHECK_FAILS(wcast_relay_step(NULL, false, NULL), WCAST_ERR_INVALID, "NULL");
    CHECK_OK(wcast_relay_close(NULL));

    CHECK_OK(wcast_relay_open(NAME, NULL, &relay));
    CHECK_FAILS(wcast_relay_step(relay, false, NULL), WCAST_ERR_INVALID, "no link");
    CHECK_FAILS(wcast_relay_connect(relay, NULL), WCAST_ERR_INVALID, "broadcast");
    wcast_link link = wire_link(&(wire_end){.rank = 2});
    CHECK_FAILS(wcast_relay_connect(relay, &link), WCAST_ERR_INVALID, "no rank 2 among 2");
    link.rank_count = WCAST_MAX_RANKS + 1;
    CHECK_FAILS(wcast_relay_connect(relay, &link), WCAST_ERR_LIMIT, "65536");
    wcast_nccl_options nccl = WCAST_NCCL_OPTIONS_INIT;
    CHECK_FAILS(wcast_relay_connect_nccl(relay, &nccl), WCAST_ERR_INVALID, "an id and an id file");
    nccl.id_file = "id";
    CHECK_FAILS(wcast_relay_connect_nccl(relay, &nccl), WCAST_ERR_INVALID, "device is a GPU");
    CHECK_OK(wcast_relay_close(relay));
}

TEST(a_relay_is_dead_in_a_forked_child) {
    wcast_relay *relay;
    CHECK_OK(wcast_relay_open(NAME, NULL, &relay));
    pid_t child = fork();
    if (child == 0) {
        CHECK_FAILS(wcast_relay_step(relay, false, NULL), WCAST_ERR_FORKED, "fork");
        CHECK_OK(wcast_relay_close(relay));
        _exit(0);
    }
    join_child(child);
    CHECK_OK(wcast_relay_close(relay));
}

static wcast_status do_nothing(void *context __attribute__((unused)),
                               void *data __attribute__((unused)),
                               size_t size __attribute__((unused))) {
    return WCAST_OK;
}

static wcast_status sum_alone(void *context, int64_t *words, size_t count) {
    return do_nothing(context, words, count);
}

TEST(a_sum_that_left_out_a_rank_is_not_believed) {
    wcast_relay *relay;
    wcast_link link = WCAST_LINK_INIT;
    link.rank_count = 2;
    link.broadcast = do_nothing;
    link.sum = sum_alone;
    CHECK_OK(wcast_relay_open(NAME, NULL, &relay));
    CHECK_OK(wcast_relay_connect(relay, &link));
    CHECK_FAILS(wcast_relay_step(relay, false, NULL), WCAST_ERR_PEER_LOST, "out of step");
    CHECK_OK(wcast_relay_close(relay));
}

TEST(a_channel_is_located_once_it_has_a_publisher) {
    wcast_device device = WCAST_DEVICE_AUTO;
    CHECK_FAILS(wcast_relay_locate(NAME, 0, &device), WCAST_ERR_TIMEOUT, "a publisher");
    learner source = learner_start(test_device(), 2, 0);
    CHECK_OK(wcast_relay_locate(NAME, 0, &device));
    CHECK_EQ(device, test_device());
    learner_end(&source);
}

/* Sets three variables, and expects them to outrank those set before. */
static void check_launcher(const char *rank, const char *count, const char *local, int value) {
    const char *names[] = {rank, count, local};
    int32_t want[] = {value + 1, value + 2, value}, got[3];
    for (int i = 0; i < 3; i++) {
        char text[16];
        snprintf(text, sizeof text, "%d", want[i]);
        setenv(names[i], text, 1);
    }
    CHECK_OK(wcast_launcher_ranks(&got[0], &got[1], &got[2]));
    CHECK(memcmp(got, want, sizeof got) == 0);
}

TEST(ranks_come_from_the_innermost_launcher) {
    int32_t any;
    clearenv();
    CHECK_FAILS(wcast_launcher_ranks(&any, &any, &any), WCAST_ERR_NOT_FOUND, "torchrun");
    check_launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", 10);
    check_launcher("PMI_RANK", "PMI_SIZE", "SLURM_LOCALID", 20);
    check_launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", 30);
    check_launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                   40);
    check_launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", 50);
    setenv("RANK", "52", 1);
    CHECK_FAILS(wcast_launcher_ranks(&(int32_t){0}, &any, &(int32_t){0}), WCAST_ERR_INVALID,
                "RANK is \"52\", not a whole number from 0 to 51");
}

TEST(an_id_file_replaces_only_an_id_file_or_an_empty_one) {
    wcast_nccl_id first = {"first"}, second = {"second"}, got;
    const char *folder = getenv("WEIGHTCAST_DIR");
    CHECK(folder && chdir(folder) == 0);
    CHECK_EQ(wc_id_file_read("id", &got), WCAST_ERR_NOT_FOUND);
    CHECK_FAILS(wc_id_file_write("absent/id", &first), WCAST_ERR_SYSTEM, "absent/id");
    FILE *notes = fopen("id", "w");
    CHECK(notes && fputs("someone's notes", notes) >= 0 && fclose(notes) == 0);
    CHECK_FAILS(wc_id_file_write("id", &first), WCAST_ERR_REFUSED, "not an id file");
    CHECK_EQ(truncate("id", 0), 0);
    CHECK_OK(wc_id_file_write("id", &first));
    CHECK_OK(wc_id_file_write("id", &second));
    CHECK_OK(wc_id_file_read("id", &got));
    CHECK(memcmp(&got, &second, sizeof got) == 0);
    CHECK_EQ(unlink("id"), 0);
}
