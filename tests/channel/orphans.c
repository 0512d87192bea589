/* Device memory whose owner has died or closed: pulls that are overtaken, and idle importers. */
#include "gpusim/await.h"
#include "idle.h"
#include "weights.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

#define GPU WCAST_CUDA(0)

enum { READY, CLOSE, CLOSED, EXIT, RELEASE, EXITING, MAY_END };

/* Stands for CUDA's own exit handler, which is registered before the library's. */
static void end_cuda(void) {
    flag_raise(EXITING);
    flag_await(MAY_END, 1);
}

CHILD(owner) {
    weights model;
    CHECK(!argument || atexit(end_cuda) == 0);
    weights_create(&model, GPU);
    wcast_publisher *publisher = create(&model, GPU, 0);
    publish(publisher, &model, 1);
    flag_raise(READY);
    flag_await(CLOSE, 1);
    CHECK_OK(wcast_publisher_close(publisher));
    flag_raise(CLOSED);
    flag_await(EXIT, 1);
    weights_free(&model);
}

/* Leaves a pull of the owner's version 1 queued on a stream that stands still. */
static pid_t start_pull(job *run, bool exits_slowly) {
    long before = flag_value(READY);
    pid_t child = SPAWN(owner, exits_slowly);
    flag_await(READY, before + 1);
    *run = (job){.subscriber = subscribe(GPU)};
    weights_create(&run->learner, GPU);
    weights_create(&run->actor, GPU);
    gpusim_hold(NULL);
    CHECK_OK(wcast_subscriber_pull(run->subscriber, run->actor.tensors, WEIGHT_COUNT, NULL,
                                   &run->actor.since));
    CHECK_EQ(run->actor.since.number, 1);
    return child;
}

static wcast_status call(job *run, long which) {
    wcast_version version;
    wcast_kept kept;
    const wcast_snapshot *snapshot;
    switch (which) {
    case 0:
        return wcast_subscriber_pull(run->subscriber, run->actor.tensors, WEIGHT_COUNT, NULL,
                                     &run->actor.since);
    case 1:
        return wcast_subscriber_flush(run->subscriber, WCAST_FOREVER);
    case 2:
        return wcast_subscriber_version(run->subscriber, &version);
    case 3:
        return wcast_subscriber_wait(run->subscriber, NULL, 0, NULL);
    case 4:
        return wcast_subscriber_snapshot(run->subscriber, 0, &snapshot);
    default:
        return wcast_subscriber_kept(run->subscriber, &kept);
    }
}

static uint64_t version_in_stats(void) {
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(NAME, &stats));
    uint64_t version = stats->channel->readers->version;
    wcast_stats_free(stats);
    return version;
}

static void check_overtaken_pull(long which) {
    job run;
    kill_child(start_pull(&run, false));
    CHECK(!wcast_subscriber_is_current(run.subscriber, &run.actor.since));
    gpusim_resume(NULL);
    CHECK_FAILS(call(&run, which), WCAST_ERR_PEER_LOST, "no version");
    CHECK(which != 0 || run.actor.since.number == 0);
    CHECK_EQ(version_in_stats(), 0);
    CHECK_FAILS(call(&run, 0), WCAST_ERR_PEER_LOST, "a first version");
    CHECK_EQ(run.actor.since.number, 0);
    run.publisher = create(&run.learner, GPU, 0);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 2));
    job_end(&run);
}

TEST(a_pull_that_its_owners_death_overtakes_is_reported_by_whichever_call_is_next) {
    for (long which = 0; which < 6; which++)
        check_overtaken_pull(which);
}

TEST(a_pull_stands_if_its_owner_has_only_closed) {
    job run;
    pid_t child = start_pull(&run, false);
    flag_raise(CLOSE);
    flag_await(CLOSED, 1);
    gpusim_resume(NULL);
    CHECK_OK(wcast_subscriber_flush(run.subscriber, WCAST_FOREVER));
    weights_check(run.actor.tensors, 1);
    flag_raise(EXIT);
    join_child(child);
    job_end(&run);
}

TEST(a_pull_fails_as_soon_as_its_owner_has_begun_to_exit) {
    job run;
    pid_t child = start_pull(&run, true);
    flag_raise(CLOSE);
    flag_raise(EXIT);
    flag_await(EXITING, 1);
    gpusim_resume(NULL);
    CHECK_FAILS(wcast_subscriber_flush(run.subscriber, WCAST_FOREVER), WCAST_ERR_PEER_LOST,
                "no version");
    flag_raise(MAY_END);
    join_child(child);
    job_end(&run);
}

TEST(a_loop_pulls_the_last_version_again_if_its_learner_exited_under_the_first_try) {
    job run;
    bool more;
    pid_t child = start_pull(&run, false);
    flag_raise(CLOSE);
    flag_raise(EXIT);
    join_child(child);
    gpusim_resume(NULL);
    CHECK_OK(wcast_subscriber_follow(run.subscriber, &run.actor.since, NULL, &more));
    CHECK(more);
    weights_set(run.actor.tensors, 99); /* as the dead memory might have left them */
    expect(run.subscriber, &run.actor, 1);
    CHECK_OK(wcast_subscriber_follow(run.subscriber, &run.actor.since, NULL, &more));
    CHECK(!more);
    job_end(&run);
}

enum { SUBSCRIBER, PUBLISHER, SNAPSHOT_HOLDER };

/* Maps the slots, and makes no further call until it may exit. */
CHILD(idle_importer) {
    weights model;
    wcast_publisher *publisher = NULL;
    const wcast_snapshot *snapshot = NULL;
    wcast_subscriber *subscriber = argument == PUBLISHER ? NULL : subscribe(GPU);
    weights_create(&model, GPU);
    if (argument == PUBLISHER) {
        CHECK_OK(wcast_publisher_attach(NAME, 0, &publisher));
        publish(publisher, &model, 2);
    } else if (argument == SUBSCRIBER) {
        pull(subscriber, &model);
    } else {
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    }
    flag_raise(READY);
    if (snapshot) {
        flag_await(RELEASE, 1);
        weights_check(snapshot->tensors, 1);
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    }
    flag_await(EXIT, 1);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

TEST(a_closed_owners_memory_is_freed_though_nobody_makes_another_call) {
    weights model;
    pid_t importers[3];
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher = create(&model, GPU, 0);
    publish(publisher, &model, 1);
    for (int kind = SNAPSHOT_HOLDER; kind >= 0; kind--) {
        importers[kind] = SPAWN(idle_importer, kind);
        flag_await(READY, 3 - kind);
    }
    CHECK_OK(wcast_publisher_close(publisher));
    await_counter("live_device_allocations", 1); /* the snapshot's slot */
    flag_raise(RELEASE);
    await_counter("live", 0);
    flag_raise(EXIT);
    for (int kind = 0; kind < 3; kind++)
        join_child(importers[kind]);
    weights_free(&model);
}

static pid_t start_stopped_importer(void) {
    long before = flag_value(READY);
    pid_t importer = SPAWN(idle_importer, SUBSCRIBER);
    flag_await(READY, before + 1);
    CHECK(kill(importer, SIGSTOP) == 0 && waitpid(importer, NULL, WUNTRACED) == importer);
    return importer;
}

TEST(a_closed_owners_memory_is_freed_once_a_stopped_importer_is_killed) {
    weights model;
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher = create(&model, GPU, 0);
    publish(publisher, &model, 1);
    pid_t importer = start_stopped_importer();
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_EQ(gpusim_counter("live_device_allocations", 0), 2);
    kill_child(importer);
    await_counter("live", 0);
    CHECK_OK(wcast_objects_collect(NULL, NULL));
    weights_free(&model);
}

TEST(a_create_has_the_room_that_importers_have_just_let_go_of) {
    weights model;
    gpusim_set("MEMORY_MIB", 5); /* for two slots */
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher = create(&model, GPU, 0);
    publish(publisher, &model, 1);
    pid_t importer = start_stopped_importer();
    CHECK_OK(wcast_publisher_close(publisher));
    kill_child(importer);
    CHECK_OK(wcast_publisher_close(create(&model, GPU, 0)));
    CHECK_EQ(gpusim_counter("live", 0), 0);
    weights_free(&model);
}

/* A mapping may keep the memory allocated, which the owner's successor would then lack. */
TEST(an_idle_actor_lets_go_of_a_dead_owners_memory) {
    pid_t child = SPAWN(owner, 0);
    flag_await(READY, 1);
    wcast_subscriber *subscriber = subscribe(GPU);
    CHECK_EQ(gpusim_counter("live_ipc_opens", 0), 2);
    kill_child(child);
    await_counter("live_ipc_opens", 0);
    CHECK_OK(wcast_subscriber_close(subscriber));
}

TEST(a_slot_that_is_given_back_is_freed_though_an_actor_is_idle) {
    weights model;
    const wcast_snapshot *snapshot;
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher = create(&model, GPU, 0);
    wcast_subscriber *subscriber = subscribe(GPU);
    publish(publisher, &model, 1);
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    publish(publisher, &model, 2);
    publish(publisher, &model, 3);
    pid_t importer = SPAWN(idle_importer, SUBSCRIBER);
    flag_await(READY, 1);
    uint64_t allocations = gpusim_counter("live_device_allocations", 0);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    await_slot_count(publisher, 2);
    await_counter("live_device_allocations", allocations - 1);
    flag_raise(EXIT);
    join_child(importer);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

/* Freeing waits for the whole GPU, whose default stream stands still here. */
TEST(a_publish_does_not_wait_while_the_cleanup_thread_frees_memory) {
    weights model;
    wcast_publisher *other, *partner;
    weights_create(&model, WCAST_HOST);
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = GPU;
    CHECK_OK(wcast_publisher_create("other", model.tensors, WEIGHT_COUNT, &options, &other));
    CHECK_OK(wcast_publisher_attach("other", 0, &partner));
    void *byte = test_alloc(GPU, 1);
    wcast_publisher *publisher = create(&model, GPU, 0);
    publish(publisher, &model, 1);
    pid_t importer = start_stopped_importer();
    CHECK_OK(wcast_publisher_close(publisher));
    uint64_t allocations = gpusim_counter("live_device_allocations", 0);
    gpusim_hold(NULL);
    test_fill(GPU, byte, 0, 1, NULL);
    kill_child(importer);
    await_counter("live_device_allocations", allocations - 1);
    alarm(60);
    CHECK_EQ(publish(partner, &model, 1), 1);
    gpusim_resume(NULL);
    CHECK_OK(wcast_publisher_close(partner));
    CHECK_OK(wcast_publisher_close(other));
    CHECK_OK(wcast_objects_collect(NULL, NULL));
    test_free(GPU, byte);
    weights_free(&model);
}
