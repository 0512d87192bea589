/* What observers see, through the API and the command, and that they change nothing. */
#include "channel/protocol/control.h"
#include "channel/weights.h"
#include "cli/run.h"
#include "shm/locks.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { READY };

static process command;

static const char *path_of(const char *file) {
    static char path[256];
    snprintf(path, sizeof path, "%s/weightcast.%s", getenv("WEIGHTCAST_DIR"), file);
    return path;
}

static size_t read_segment(char *bytes, size_t room) {
    FILE *file = fopen(path_of(NAME), "r");
    CHECK(file);
    size_t size_bytes = fread(bytes, 1, room, file);
    CHECK(fclose(file) == 0 && size_bytes > 0 && size_bytes < room);
    return size_bytes;
}

TEST(figures_follow_the_job) {
    job run;
    job_start(&run, test_device(), 3);
    wcast_subscriber *on_cpu = subscribe(WCAST_HOST);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 10));
    publish(run.publisher, &run.learner, 20);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_wait(on_cpu, &run.actor.since, WCAST_FOREVER, NULL));
    CHECK_OK(wcast_subscriber_snapshot(on_cpu, 0, &snapshot));
    publish(run.publisher, &run.learner, 30);

    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(NAME, &stats));
    const wcast_channel_stats *channel = stats->channel;
    bool on_gpu = test_device() != WCAST_HOST;
    CHECK(strcmp(stats->kind, "channel") == 0 && stats->owner_alive &&
          stats->owner_pid == getpid());
    CHECK_EQ(stats->participants, 3);
    CHECK(channel->version == 3 && channel->step == 30 && channel->publishes == 3);
    CHECK(channel->tensors == WEIGHT_COUNT && channel->slots == 3 && !channel->gpu == !on_gpu);
    CHECK(channel->publish_ns > 0 && channel->publish_rate > 0 && channel->age_ns > 0);
    CHECK_EQ(stats->device_bytes, on_gpu ? 3 * channel->slot_bytes : 0);
    CHECK(stats->host_bytes <= (1 << 20) + 3 * channel->slot_bytes);
    const wcast_reader_stats *first = channel->readers;
    if (first->route == WCAST_ROUTE_NONE) /* the owner, caught copying to its mirror */
        first = first->next;
    const wcast_reader_stats *second = first->next;
    CHECK(first->pid == getpid() && first->version == 1 && first->lag == 2 && first->pins == 0);
    CHECK(second->version == 2 && second->lag == 1 && second->pins == 1 &&
          second->oldest_pinned == 2);
    CHECK_EQ(second->route, on_gpu ? WCAST_ROUTE_HOST_MIRROR : WCAST_ROUTE_HOST);
    wcast_stats_free(stats);

    RUN(&command, 0, "stat", NAME);
    CHECK_HAS(command.out, "version     3, step 30");
    CHECK_HAS(command.out, "2       1     1              2  actor\n");
    RUN(&command, 0, "stat", NAME, "--json");
    CHECK_HAS(command.out, "\"version\":2,\"lag\":1,\"pins\":1,\"oldest_pinned\":2}");
    RUN(&command, 0, "ls");
    CHECK_EQ(occurrences(command.out, "live"), on_gpu ? 2 : 1);
    CHECK_EQ(occurrences(command.out, "policy@host\n"), on_gpu);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(on_cpu));
    job_end(&run);
    RUN(&command, 1, "stat", NAME);
    CHECK_HAS(command.err, "does not exist");
    RUN(&command, 1, "stat", "x@/../y");
    CHECK_HAS(command.err, "'/'");
}

TEST(waiting_for_a_slot_is_counted_and_looking_changes_nothing) {
    weights model;
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher = create(&model, WCAST_HOST, 2);
    wcast_subscriber *subscriber = subscribe(WCAST_HOST);
    const wcast_snapshot *snapshot;
    publish(publisher, &model, 1);
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    publish(publisher, &model, 2);
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = WCAST_SECOND / 100;
    CHECK_FAILS(wcast_publisher_publish(publisher, model.tensors, WEIGHT_COUNT, &options, NULL),
                WCAST_ERR_TIMEOUT, "pid");

    static char before[1 << 18], after[sizeof before];
    size_t size_bytes = read_segment(before, sizeof before);
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(NAME, &stats));
    CHECK(stats->channel->slot_wait_ns >= options.timeout_ns);
    wcast_stats_free(stats);
    RUN(&command, 0, "ls", "--json");
    RUN(&command, 0, "gc", "--json");
    CHECK_HAS(command.out, "[]");
    CHECK(read_segment(after, sizeof after) == size_bytes &&
          memcmp(before, after, size_bytes) == 0);

    /* A watcher does not keep the channel alive. */
    START(&command, "stat", NAME, "--watch");
    await_line(&command);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    finish(&command, 1);
    weights_free(&model);
}

TEST(stat_shows_the_named_objects_or_all) {
    weights model;
    weights_create(&model, WCAST_HOST);
    wcast_publisher *policy = create(&model, WCAST_HOST, 2), *critic;
    CHECK_OK(wcast_publisher_create("critic", model.tensors, WEIGHT_COUNT, NULL, &critic));
    RUN(&command, 0, "stat");
    CHECK(strstr(command.out, "channel     critic\n") == command.out);
    CHECK_HAS(command.out, "\n\nchannel     policy\n");
    RUN(&command, 1, "stat", "nothing", "--json", NAME, "critic");
    CHECK(strstr(command.out, "{\"name\":\"policy\"") == command.out);
    CHECK_HAS(command.out, "}\n{\"name\":\"critic\"");
    CHECK_HAS(command.err, "nothing does not exist");
    CHECK_HAS(command.err, "1 of 3 objects could not be read");
    CHECK_OK(wcast_publisher_close(critic));
    CHECK_OK(wcast_publisher_close(policy));
    weights_free(&model);
}

/* The channel is made to look like a mirror whose relay's deadline has passed. */
TEST(a_learner_behind_a_silent_relay_is_unreachable) {
    job run;
    job_start(&run, WCAST_HOST, 2);
    int64_t deadline_ns = 1;
    off_t upstream = sizeof(wc_segment_header) + offsetof(wc_control, upstream);
    int fd = open(path_of(NAME), O_WRONLY);
    CHECK(pwrite(fd, &deadline_ns, sizeof deadline_ns, upstream) > 0 && close(fd) == 0);
    RUN(&command, 0, "stat", NAME);
    CHECK_HAS(command.out, "\nlearner     unreachable, run ");
    RUN(&command, 0, "stat", "--prometheus");
    CHECK_HAS(command.out, "_learner_state{name=\"policy\",state=\"unreachable\"} 1\n");
    job_end(&run);
}

#define ODD_NAME "a\"\xc2\x9b\xff"

CHILD(killed_job) {
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    CHECK_OK(wcast_publisher_create(ODD_NAME, model.tensors, WEIGHT_COUNT, NULL, &publisher));
    CHECK_OK(wcast_subscriber_open(ODD_NAME, &options, &subscriber));
    flag_raise(READY);
    pause();
}

TEST(gc_removes_the_dead_and_nothing_else) {
    job run;
    job_start(&run, test_device(), 0);
    pid_t child = SPAWN(killed_job, 0);
    flag_await(READY, 1);
    kill_child(child);
    FILE *foreign = fopen(path_of("notes"), "w");
    CHECK(foreign && fputs("not ours", foreign) >= 0 && fclose(foreign) == 0);
    int dead = test_device() == WCAST_HOST ? 1 : 2;

    RUN(&command, 1, "ls");
    CHECK_EQ(occurrences(command.out, "dead"), dead);
    CHECK_HAS(command.out, "a\"\\u009b\\xff\n");
    CHECK_HAS(command.err, "notes is not a weightcast segment");
    RUN(&command, 1, "ls", "--json");
    CHECK_HAS(command.out,
              "{\"name\":\"a\\\"\\u009b\\ufffd\",\"kind\":\"channel\",\"participants\":0,");
    RUN(&command, 0, "gc");
    CHECK_EQ(occurrences(command.out, "removed a"), dead);
    CHECK_EQ(occurrences(command.out, "\n"), dead);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    job_end(&run);
    CHECK_EQ(unlink(path_of("notes")), 0);
}

TEST(an_object_that_is_being_made_is_not_there_yet) {
    wc_path path;
    wc_locks creator;
    const wcast_stats *stats;
    CHECK_OK(wc_path_of(NAME, &path));
    CHECK_OK(wc_locks_open(&creator, &path, true));
    CHECK_FAILS(wcast_stats_read(NAME, &stats), WCAST_ERR_NOT_FOUND, "being made");
    CHECK_OK(wc_lock(&creator, WC_BYTE_LIFETIME, WC_EXCLUSIVE));
    CHECK_EQ(write(creator.fd, "wghtcast", 8), 8);
    CHECK_FAILS(wcast_stats_read(NAME, &stats), WCAST_ERR_NOT_FOUND, "being made");
    wc_locks_close(&creator);
    CHECK_EQ(unlink(path.text), 0);
}
