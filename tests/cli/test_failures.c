/* When things go wrong the command says why, exits with 1 and leaves nothing behind. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/support/child.h"
#include "cli/support/model.h"
#include "cli/support/trial.h"
#include "run.h"

static process command;

TEST(a_bad_checkpoint_is_named_with_its_cause) {
    enter_scratch();
    write_sample("cut\n");
    CHECK_EQ(truncate("cut\n", 3000), 0);
    RUN(&command, 1, "serve", "policy", "cut\n");
    CHECK_HAS(command.err,
              "weightcast: cut\\x0a: truncated: the file has 3000 of its 5044 bytes\n");
    write_file("cut\n", "\2\0\0\0\0\0\0\0{}", 10);
    RUN(&command, 1, "demo", "cut\n");
    CHECK_HAS(command.err, "it holds no tensors");
    CHECK_EQ(unlink("cut\n"), 0);
}

TEST(asking_for_a_missing_gpu_is_an_error) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    CHECK_FAILS(wcast_gpu_count(&(int){0}), WCAST_ERR_UNAVAILABLE, "");
    RUN(&command, 1, "demo", "--memory", "cuda");
    CHECK_HAS(command.err, wcast_last_error());
}

TEST(save_refuses_a_bad_destination_before_it_waits) {
    static const char *const cases[][2] = {{"/dev/null/", "Not a directory"},
                                           {"missing/folder/", "cannot open its folder"},
                                           {"/dev/null", "a pipe or a device"},
                                           {"missing/file", "cannot open its folder"},
                                           {"", "name a file"}};
    enter_scratch();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        RUN(&command, 1, "save", "policy", cases[i][0], "--timeout", "inf");
        CHECK_HAS(command.err, cases[i][1]);
    }
}

TEST(a_save_that_times_out_or_is_stopped_keeps_the_old_file) {
    const int signals[] = {SIGINT, SIGTERM, SIGKILL};
    enter_scratch();
    write_file("saved", "old", 3);
    RUN(&command, 1, "save", "policy", "saved", "--timeout", "0.01");
    CHECK_HAS(command.err, "\"policy\"");
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        START(&command, "save", "policy", "saved", "--timeout", "inf");
        usleep(100000); /* the result is the same wherever the signal finds it */
        CHECK_EQ(kill(command.pid, signals[i]), 0);
        finish(&command, -signals[i]);
    }
    check_file_holds("saved", "old");
    CHECK_EQ(unlink("saved"), 0);
}

static wcast_publisher *publish_model(cli_model *model, const char *name, int width,
                                      uint64_t version) {
    wcast_publisher *publisher = NULL;
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.step = 1;
    CHECK_CLI(cli_model_open(model, "", width, WCAST_HOST) && cli_model_set(model, version));
    CHECK_OK(wcast_publisher_create(name, model->tensors, model->count, NULL, &publisher));
    CHECK_OK(wcast_publisher_publish(publisher, model->tensors, model->count, &options, NULL));
    return publisher;
}

TEST(a_save_that_runs_out_of_room_keeps_the_old_file) {
    enter_scratch();
    write_file("saved", "old", 3);
    cli_model model;
    wcast_publisher *publisher = publish_model(&model, "policy", 128, 1);
    struct rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
    CHECK_EQ(setrlimit(RLIMIT_FSIZE, &(struct rlimit){model.size_bytes / 2, limit.rlim_max}), 0);
    START(&command, "save", "policy", "saved");
    CHECK_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    finish(&command, 1);
    CHECK_HAS(command.err, "saved: cannot write: File too large");
    check_file_holds("saved", "old");
    CHECK_EQ(unlink("saved"), 0);
    CHECK_OK(wcast_publisher_close(publisher));
    cli_model_close(&model);
}

TEST(an_actor_reports_bytes_of_another_version) {
    cli_actor_job job = {.config = {.width = 4, .versions = 1, .timeout_ns = WCAST_FOREVER},
                         .channel = "policy"};
    cli_model model;
    wcast_publisher *publisher = publish_model(&model, job.channel, job.config.width, 2);
    int ends[2];
    CHECK_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    CHECK_EQ(dup2(ends[1], CLI_PARENT), CLI_PARENT);
    START(&command, cli_actor_command.name);
    CHECK(close(ends[1]) == 0 && close(CLI_PARENT) == 0);
    cli_child actor = {command.pid, ends[0]};
    uint64_t version = 1;
    CHECK_CLI(cli_send(actor.link, &job, sizeof job));
    CHECK_CLI(cli_child_receive(&actor, &(cli_route){0}, sizeof(cli_route), WCAST_FOREVER));
    CHECK_CLI(
        cli_child_receive(&actor, &(cli_actor_times){0}, sizeof(cli_actor_times), WCAST_FOREVER));
    CHECK_CLI(cli_send(actor.link, &version, sizeof version));
    CHECK_CLI_FAILS(cli_child_receive(&actor, &version, sizeof version, WCAST_FOREVER),
                    "version 1: byte 0 of tensor \"blocks.0.");
    finish(&command, 1);
    CHECK_OK(wcast_publisher_close(publisher));
    cli_model_close(&model);
}

static bool is_child_of(const char *pid, pid_t parent) {
    char path[300], line[512] = "";
    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    const char *fields = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return fields && strtol(fields + strlen(") S "), NULL, 10) == parent;
}

/* Starts a demo that would run for long, and returns its one actor. */
static pid_t start_long_demo(void) {
    START(&command, "demo", "--memory", "host", "--actors", "1", "--versions", "100000");
    pid_t actor = 0;
    while (actor == 0) {
        usleep(20000);
        CHECK_EQ(waitpid(command.pid, NULL, WNOHANG), 0);
        DIR *all = opendir("/proc");
        CHECK(all);
        for (struct dirent *entry; actor == 0 && (entry = readdir(all));)
            if (is_child_of(entry->d_name, command.pid))
                actor = (pid_t)strtol(entry->d_name, NULL, 10);
        closedir(all);
    }
    return actor;
}

TEST(the_demo_reports_an_actor_that_dies) {
    CHECK_EQ(kill(start_long_demo(), SIGKILL), 0);
    finish(&command, 1);
    CHECK_HAS(command.err, "actor 0 on host: the process was ended by signal 9");
}

TEST(an_interrupted_demo_ends_its_actors) {
    pid_t actor = start_long_demo();
    CHECK_EQ(kill(command.pid, SIGINT), 0);
    finish(&command, -SIGINT);
    CHECK_EQ(kill(actor, 0), -1);
}

TEST(actors_die_with_a_killed_demo) {
    enter_scratch();
    CHECK_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    pid_t actor = start_long_demo();
    CHECK_EQ(kill(command.pid, SIGKILL), 0);
    finish(&command, -SIGKILL);
    CHECK_EQ(waitpid(actor, NULL, 0), actor);
    /* The channel stays if the actor had not opened it yet. */
    DIR *folder = opendir(".");
    CHECK(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        unlink(entry->d_name);
    closedir(folder);
}

TEST(the_doctor_fails_without_shared_memory_and_gives_the_remedy) {
    enter_scratch();
    setenv("WEIGHTCAST_DIR", "missing\xff", 1);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    RUN(&command, 1, "doctor", "--json");
    CHECK_HAS(command.out, "{\"check\":\"shared memory\",\"verdict\":\"failed\"");
    CHECK_HAS(command.out, "missing\\\\xff"); /* as the library escapes it */
    CHECK_HAS(command.out, "\"remedy\":\"point WEIGHTCAST_DIR at");
    CHECK_HAS(command.out, "],\"ok\":false}\n");
    CHECK_HAS(command.err, "1 check failed");
}
