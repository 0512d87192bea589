/* demo and doctor, on the host, the simulator or a GPU. */
#include <stdlib.h>
#include <unistd.h>

#include "cli/support/model.h"
#include "run.h"
#include "support/memory.h"

static process command;

/* Hides a machine's GPUs from a run that is meant for the host. */
static bool on_gpu(void) {
    if (test_device() == WCAST_HOST)
        setenv("CUDA_VISIBLE_DEVICES", "", 1);
    return test_device() != WCAST_HOST;
}

TEST(the_demo_delivers_a_checkpoint) {
    bool has_gpu = on_gpu();
    enter_scratch();
    write_sample("a model");
    RUN(&command, 0, "demo", "a model", "--actors", "3", "--versions=5");
    CHECK_HAS(command.out, "a model: 6 tensors, 4.04 kB\n");
    CHECK_HAS(command.out, has_gpu ? "back end   cuda (" : "back end   host (");
    CHECK_HAS(command.out, has_gpu ? "actor 0    cuda:0   cuda " : "actor 0    host     host ");
    CHECK_HAS(command.out,
              has_gpu ? "actor 2    host     host-mirror " : "actor 2    host     host ");
    CHECK_EQ(occurrences(command.out, "B/s"), 4);
    CHECK_HAS(command.out, "Every byte of 5 versions was right in 3 actors.\n");
    CHECK_EQ(unlink("a model"), 0);
}

TEST(the_demo_spreads_actors_over_two_gpus_and_the_cpu) {
    require_gpus(2);
    enter_scratch();
    write_sample("model");
    RUN(&command, 0, "demo", "model", "--memory", "cuda:1", "--versions", "3", "--json");
    CHECK_HAS(command.out, "\"learner\":{\"device\":\"cuda:1\"");
    CHECK_HAS(command.out, "\"actors\":[{\"device\":\"cuda:1\"");
    CHECK_HAS(command.out, "\"route\":\"cuda\"");
    CHECK_HAS(command.out, ",{\"device\":\"host\"");
    CHECK_EQ(occurrences(command.out, "\"device\":\"cuda:1\""), 2);
    CHECK_EQ(unlink("model"), 0);
}

TEST(the_demo_makes_a_model_of_its_own) {
    bool has_gpu = on_gpu();
    RUN(&command, 0, "demo", "--actors", "1", "--versions", "2", "--json");
    CHECK_HAS(command.out, "{\"file\":null,\"tensors\":42,\"size_bytes\":12607536,\"versions\":2,");
    CHECK_HAS(command.out, has_gpu ? "\"back_end\":\"cuda\"" : "\"back_end\":\"host\"");
    CHECK_EQ(occurrences(command.out, "\"latency\":{\"median_ns\":"), 1);
}

/* Checks that every byte of the tensor counts, by spoiling each in turn. */
static void check_each_byte_is_checked(cli_model *model, const wcast_tensor *tensor,
                                       uint64_t version) {
    for (char *at = tensor->data; at < (char *)tensor->data + wcast_tensor_size(tensor); at++) {
        char byte = 0;
        test_read(model->device, &byte, at, 1);
        test_write(model->device, at, &(char){(char)(byte ^ 0x10)}, 1);
        CHECK_CLI_FAILS(cli_model_check(model, version), tensor->name);
        test_write(model->device, at, &byte, 1);
    }
    CHECK_CLI(cli_model_check(model, version));
}

TEST(the_check_sees_any_wrong_byte) {
    cli_model model;
    CHECK_CLI(cli_model_open(&model, "", 1, test_device()) && cli_model_set(&model, 3));
    for (size_t i = 0; i < model.count; i++)
        check_each_byte_is_checked(&model, &model.tensors[i], 3);
    cli_model_close(&model);
}

TEST(the_doctor_tries_what_there_is) {
    bool has_gpu = on_gpu();
    RUN(&command, 0, "doctor");
    CHECK_HAS(command.out, "ok       shared memory ");
    CHECK_HAS(command.out, has_gpu ? "ok       cuda:0  " : "absent   CUDA ");
    CHECK_EQ(occurrences(command.out, "ok       cuda:0 to host "), has_gpu);
}
