/* serve and save, on the host, the simulator or a GPU. */
#include <signal.h>
#include <unistd.h>

#include "run.h"
#include "support/memory.h"

static process server, command;

static const char *memory(void) {
    return test_device() == WCAST_HOST ? "host" : "cuda";
}

static void check_saved(const wcast_tensor *tensors, size_t count) {
    wc_safetensors saved;
    CHECK_OK(wc_safetensors_open(&saved, "saved"));
    check_same_tensors(&saved, tensors, count);
    wc_safetensors_close(&saved);
    CHECK_EQ(unlink("saved"), 0);
}

TEST(serve_then_save_gives_the_same_tensors_and_any_stop_signal_cleans_up) {
    const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    const char *where = memory();
    enter_scratch();
    write_sample("model");
    wc_safetensors model;
    CHECK_OK(wc_safetensors_open(&model, "model"));
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        START(&server, "serve", "policy", "model", "--memory", where);
        RUN(&command, 0, "save", "policy", "saved", "--timeout", "inf", "--json");
        CHECK_HAS(command.out,
                  "{\"channel\":\"policy\",\"file\":\"saved\",\"version\":1,\"step\":0,"
                  "\"tensors\":6,\"size_bytes\":4035}\n");
        check_saved(model.tensors, SAMPLE_COUNT);
        await_line(&server);
        CHECK_HAS(server.out, "serving model: \"policy\" version 1, step 0, 6 tensors, 4.04 kB\n");
        CHECK_EQ(kill(server.pid, signals[i]), 0);
        finish(&server, 0);
    }
    wc_safetensors_close(&model);
    CHECK_EQ(unlink("model"), 0);
}

TEST(serve_stores_floats_in_the_dtype_and_keeps_its_name) {
    const char *where = memory();
    enter_scratch();
    write_sample("model");
    START(&server, "serve", "policy", "model", "--memory", where, "--dtype", "bfloat16", "--json");
    await_line(&server);
    CHECK_HAS(server.out, "\"size_bytes\":2035}");
    RUN(&command, 1, "serve", "policy", "model");
    CHECK_HAS(command.err, "\"policy\"");
    CHECK_EQ(kill(server.pid, SIGTERM), 0);
    finish(&server, 0);
    CHECK_EQ(unlink("model"), 0);
}

TEST(dtypes_and_places_may_have_their_usual_spellings) {
    const char *where = test_device() == WCAST_HOST ? "CPU" : "CUDA:0";
    const char *spellings[] = {"bf16", "BF16", "fp16", "half"};
    enter_scratch();
    write_sample("model");
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        START(&server, "serve", "policy", "model", "--memory", where, "--dtype", spellings[i]);
        RUN(&command, 0, "save", "policy", "saved", "--timeout", "inf");
        wc_safetensors saved;
        CHECK_OK(wc_safetensors_open(&saved, "saved"));
        size_t narrowed_bytes = 0;
        for (size_t t = 0; t < saved.count; t++)
            if (saved.tensors[t].dtype == (i < 2 ? WCAST_BFLOAT16 : WCAST_FLOAT16))
                narrowed_bytes += wcast_tensor_size(&saved.tensors[t]);
        CHECK(narrowed_bytes >= 2000);
        wc_safetensors_close(&saved);
        CHECK_EQ(unlink("saved"), 0);
        await_line(&server);
        CHECK_EQ(kill(server.pid, SIGTERM), 0);
        finish(&server, 0);
    }
    CHECK_EQ(unlink("model"), 0);
}

TEST(save_takes_a_part_of_a_running_job_with_its_version_and_step) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = test_device();
    enter_scratch();
    int32_t values[] = {0, 0};
    wcast_tensor tensors[] = {{.name = "actor.w", .data = values, .dtype = WCAST_INT32},
                              {.name = "critic.w", .data = values + 1, .dtype = WCAST_INT32}};
    wcast_publisher *publisher = NULL;
    CHECK_OK(wcast_publisher_create("job", tensors, 2, &options, &publisher));
    wcast_publish_options publish = WCAST_PUBLISH_OPTIONS_INIT;
    for (publish.step = 100; publish.step <= 300; publish.step += 100) {
        values[0] += 7;
        CHECK_OK(wcast_publisher_publish(publisher, tensors, 2, &publish, NULL));
        CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    }
    RUN(&command, 0, "save", "job", "saved", "--prefix", "actor.", "--timeout", "inf");
    CHECK_HAS(command.out, "saved saved: \"job\" version 3, step 300, 1 tensor, 4 B\n");
    check_saved(&(wcast_tensor){.name = "w", .data = &(int32_t){21}, .dtype = WCAST_INT32}, 1);
    CHECK_OK(wcast_publisher_close(publisher));
}
