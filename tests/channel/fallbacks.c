/* Machines on which the nearest route is closed, and owners that leave device memory behind. */
#include "channel/protocol/channel.h"
#include "gpusim/gpusim.h"
#include "pairings.h"

#include <stdlib.h>
#include <unistd.h>

#define GPU WCAST_CUDA(0)

enum { READY, GO };

static const struct {
    const char *setting, *value;
    wcast_device device;
    const char *reason;
} closed[] = {
    {"GPUSIM_IPC_REFUSED", "1", GPU, "cudaIpcOpenMemHandle failed"},
    {"GPUSIM_IPC_ZEROS", "1", GPU, "read other bytes"},
    {"GPUSIM_PEER_ACCESS", "0", WCAST_CUDA(1), "another GPU cannot be mapped"},
    {"CUDA_VISIBLE_DEVICES", "1", WCAST_DEVICE_AUTO, "cannot see GPU-"},
    {"GPUSIM_NO_DRIVER", "1", WCAST_DEVICE_AUTO, "no NVIDIA driver"},
    {"GPUSIM_SEED", "1", WCAST_HOST, "reads on the host"},
};

CHILD(mirrored_actor) {
    setenv(closed[argument].setting, closed[argument].value, 1);
    wcast_device device = closed[argument].device;
    wcast_subscriber *subscriber = subscribe(device);
    wcast_transport transport = transport_of(subscriber);
    CHECK_EQ(transport.route, WCAST_ROUTE_HOST_MIRROR);
    CHECK_EQ(transport.device, WCAST_HOST);
    if (!strstr(transport.reason, closed[argument].reason))
        FAIL("the reason is: %s", transport.reason);
    weights model;
    weights_create(&model, device > WCAST_HOST ? device : WCAST_HOST);
    CHECK_EQ(pull(subscriber, &model), argument + 1); /* opening waited for the newest */
    weights_check(model.tensors, (uint64_t)argument);
    CHECK_OK(wcast_subscriber_close(subscriber));
    weights_free(&model);
    if (device == WCAST_HOST)
        CHECK_EQ(gpusim_counter("initialised", 0), 0);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(a_reader_that_cannot_map_the_slots_gets_the_host_mirror_and_the_reason) {
    job run;
    job_start(&run, GPU, 0);
    for (long i = 0; i < (long)(sizeof closed / sizeof *closed); i++) {
        publish(run.publisher, &run.learner, (uint64_t)i);
        join_child(SPAWN(mirrored_actor, i));
    }
    job_end(&run);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

CHILD(actor_without_ipc) {
    wcast_subscriber *subscriber = subscribe(GPU);
    CHECK(strstr(transport_of(subscriber).reason, "could not export"));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

TEST(an_owner_needs_no_ipc) {
    gpusim_set("IPC_REFUSED", 2);
    job run;
    job_start(&run, GPU, 0);
    join_child(SPAWN(actor_without_ipc, 0));
    job_end(&run);
}

TEST(every_pairing_without_peer_access) {
    setenv("GPUSIM_PEER_ACCESS", "0", 1);
    try_every_pairing(2);
}

TEST(every_pairing_when_host_memory_cannot_be_pinned) {
    setenv("GPUSIM_REGISTER_FAILS", "1", 1);
    try_every_pairing(1);
}

TEST(every_pairing_when_read_only_memory_cannot_be_pinned) {
    setenv("GPUSIM_NO_READ_ONLY", "1", 1);
    try_every_pairing(1);
}

TEST(a_full_gpu_is_an_error_that_gives_the_ways_out) {
    weights model;
    weights_create(&model, GPU);
    gpusim_set("OUT_OF_MEMORY", 1);
    wcast_publisher *publisher;
    CHECK_FAILS(wcast_publisher_create(NAME, model.tensors, WEIGHT_COUNT, NULL, &publisher),
                WCAST_ERR_NO_MEMORY, "are free; use fewer slots, a narrower dtype or host memory");
    weights_free(&model);
}

/* Fails each of the mirror thread's CUDA calls in turn, up to the first that allocates. */
TEST(a_mirror_that_cannot_be_kept_says_why_and_can_be_asked_for_again) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    wcast_status status = WCAST_OK;
    for (long call = 1; status != WCAST_ERR_NO_MEMORY; call++) {
        job run;
        wcast_subscriber *subscriber;
        job_start(&run, GPU, 0);
        publish(run.publisher, &run.learner, 1);
        gpusim_set("FAIL_CALL", call);
        status = wcast_subscriber_open(NAME, &options, &subscriber);
        if (status != WCAST_OK)
            CHECK_FAILS(status, status, "cannot keep a host mirror: ");
        CHECK_EQ(gpusim_get("FAIL_CALL"), 0);
        CHECK_OK(wcast_subscriber_close(subscriber));
        CHECK_OK(wcast_subscriber_close(subscribe(WCAST_HOST)));
        job_end(&run);
    }
}

static uint64_t mirrored_version(const wc_path *path) {
    wc_channel *mirror;
    if (wc_channel_open(path, WC_PARTICIPANT_RELAY, NULL, &mirror) != WCAST_OK) /* as no reader */
        return 0;
    uint64_t version = wc_channel_version(mirror);
    wc_channel_release(mirror);
    return version;
}

/* It has gone again before the owner's thread wakes, as a rank of vLLM has. */
CHILD(impatient_actor) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    options.timeout_ns = 0;
    wcast_subscriber *subscriber;
    wc_path home, path;
    CHECK_OK(wc_path_of(NAME, &home));
    path = wc_path_child_segment(&home, WC_HOST_MIRROR);
    if (wcast_subscriber_open(NAME, &options, &subscriber) == WCAST_OK) /* it was quick enough */
        CHECK_OK(wcast_subscriber_close(subscriber));
    for (int tries = 0; mirrored_version(&path) != (uint64_t)argument; usleep(1000))
        CHECK(++tries < 30000);
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

TEST(the_host_mirror_is_filled_for_a_reader_that_does_not_wait) {
    job run;
    job_start(&run, GPU, 0);
    for (long version = 1; version <= 3; version++) {
        publish(run.publisher, &run.learner, (uint64_t)version);
        join_child(SPAWN(impatient_actor, version));
    }
    job_end(&run);
}

CHILD(learner) {
    weights model;
    weights_create(&model, GPU);
    wcast_publisher *publisher = create(&model, GPU, 0);
    publish(publisher, &model, 1);
    flag_raise(READY);
    flag_await(GO, 1);
    publish(publisher, &model, 2);
    if (argument) {
        CHECK_OK(wcast_publisher_close(publisher));
        weights_free(&model);
        return;
    }
    flag_raise(READY);
    pause();
}

TEST(nothing_is_read_from_a_dead_owners_memory) {
    gpusim_set("ORPHAN_FAULTS", 1);
    job run;
    weights_create(&run.learner, GPU);
    weights_create(&run.actor, GPU);
    pid_t owner = SPAWN(learner, false);
    flag_await(READY, 1);
    run.subscriber = subscribe(GPU);
    wcast_publisher *attached;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &attached));
    expect(run.subscriber, &run.actor, 1);
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_claim(attached, NULL, &slot, &count)); /* maps the slots */
    CHECK_OK(wcast_publisher_cancel(attached));
    flag_raise(GO);
    flag_await(READY, 2);
    kill_child(owner);
    CHECK_EQ(pull(run.subscriber, &run.actor), 1);
    CHECK_EQ(transport_of(run.subscriber).route, WCAST_ROUTE_NONE);
    CHECK(gpusim_counter("live_ipc_opens", 0) <= 2); /* only the attached publisher's slots */
    CHECK_FAILS(wcast_publisher_publish(attached, run.learner.tensors, WEIGHT_COUNT, NULL, NULL),
                WCAST_ERR_PEER_LOST, "take it over");
    CHECK_EQ(gpusim_counter("live_ipc_opens", 0), 0); /* or a successor would need the room twice */
    run.publisher = create(&run.learner, GPU, 0);
    CHECK_EQ(publish(attached, &run.learner, 3), 3);
    expect(run.subscriber, &run.actor, 3);
    CHECK_OK(wcast_publisher_close(attached));
    job_end(&run);
}

TEST(a_waiting_reader_lets_go_of_a_dead_owners_memory_while_another_publisher_lives) {
    pid_t owner = SPAWN(learner, false);
    flag_await(READY, 1);
    wcast_subscriber *subscriber = subscribe(GPU);
    wcast_publisher *attached;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &attached));
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    kill_child(owner);
    CHECK_FAILS(wcast_subscriber_wait(subscriber, NULL, 0, NULL), WCAST_ERR_TIMEOUT, "newer");
    CHECK_EQ(gpusim_counter("live_ipc_opens", 0), 0);
    CHECK_OK(wcast_publisher_close(attached));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

TEST(a_cpu_actor_gets_the_last_version_and_follows_a_successor) {
    job run;
    weights_create(&run.learner, GPU);
    weights_create(&run.actor, WCAST_HOST);
    pid_t owner = SPAWN(learner, true);
    flag_await(READY, 1);
    run.subscriber = subscribe(WCAST_HOST);
    flag_raise(GO);
    join_child(owner);
    expect(run.subscriber, &run.actor, 2);
    run.publisher = create(&run.learner, GPU, 0);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 3));
    job_end(&run);
}

/* A snapshot keeps the mirror that it points into, after the channel itself has gone. */
TEST(a_new_channel_serves_nothing_from_an_old_ones_mirror) {
    job run;
    const wcast_snapshot *old, *early;
    weights_create(&run.learner, GPU);
    weights_create(&run.actor, WCAST_HOST);
    run.publisher = create(&run.learner, GPU, 0);
    publish(run.publisher, &run.learner, 7);
    publish(run.publisher, &run.learner, 8);
    run.subscriber = subscribe(WCAST_HOST);
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &old));
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    CHECK_OK(wcast_publisher_close(run.publisher));

    run.publisher = create(&run.learner, GPU, 0);
    run.subscriber = subscribe(WCAST_HOST);
    CHECK_FAILS(wcast_subscriber_snapshot(run.subscriber, 0, &early), WCAST_ERR_TIMEOUT,
                "a first version");
    CHECK_EQ(publish(run.publisher, &run.learner, 9), 1);
    expect(run.subscriber, &run.actor, 1);
    weights_check(old->tensors, 8);
    CHECK_OK(wcast_snapshot_release(old, NULL));
    job_end(&run);
}

/* Another thread may have held one of CUDA's locks at the fork. */
TEST(a_forked_child_gets_the_host_mirror_without_a_cuda_call) {
    job run;
    job_start(&run, GPU, 0);
    publish(run.publisher, &run.learner, 1);
    pid_t child = fork();
    if (child == 0) {
        uint64_t calls = gpusim_counter("calls", 0);
        wcast_subscriber *subscriber = subscribe(WCAST_DEVICE_AUTO);
        CHECK(strstr(transport_of(subscriber).reason, "forked after CUDA started"));
        CHECK_OK(wcast_subscriber_close(subscriber));
        CHECK_EQ(gpusim_counter("calls", 0), calls);
        _exit(0);
    }
    join_child(child);
    job_end(&run);
}

CHILD(actor_on_the_second_gpu) {
    wcast_subscriber *subscriber = subscribe(WCAST_CUDA(1));
    CHECK_EQ(transport_of(subscriber).route, WCAST_ROUTE_CUDA);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_EQ(gpusim_counter("context_on", 0), 0);
}

TEST(no_context_is_made_on_a_gpu_that_is_not_used) {
    weights model;
    weights_create(&model, WCAST_HOST);
    wcast_publisher *publisher = create(&model, WCAST_CUDA(1), 0);
    publish(publisher, &model, 1);
    join_child(SPAWN(actor_on_the_second_gpu, 0));
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_EQ(gpusim_counter("context_on", 0), 0);
    weights_free(&model);
}

/* A tensor of this many MiB, which needs no memory of its own to create a channel. */
static wcast_publisher *create_large(int64_t mebibytes, uint32_t slots) {
    const int64_t length = mebibytes << 20;
    const wcast_tensor large = {
        .name = "w", .dtype = WCAST_UINT8, .device = GPU, .rank = 1, .shape = &length};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = slots;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, &large, 1, &options, &publisher));
    return publisher;
}

TEST(slots_go_to_the_host_unless_they_leave_half_of_the_gpu_free) {
    static const struct {
        int64_t mebibytes;
        uint32_t slots;
        wcast_route route;
    } cases[] = {{16, 0, WCAST_ROUTE_CUDA}, {17, 0, WCAST_ROUTE_HOST}, {17, 1, WCAST_ROUTE_CUDA}};
    gpusim_set("MEMORY_MIB", 64);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        wcast_publisher *publisher = create_large(cases[i].mebibytes, cases[i].slots);
        wcast_subscriber *subscriber = subscribe(GPU);
        wcast_transport transport = transport_of(subscriber);
        CHECK_EQ(transport.route, cases[i].route);
        CHECK_EQ(strstr(transport.reason, "over half") != NULL, cases[i].route == WCAST_ROUTE_HOST);
        CHECK_OK(wcast_subscriber_close(subscriber));
        CHECK_OK(wcast_publisher_close(publisher));
    }
}

static wcast_status commit_at_once(wcast_publisher *publisher) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    options.keep = true;
    const wcast_tensor *slot;
    size_t count;
    wcast_status status = wcast_publisher_claim(publisher, &options, &slot, &count);
    if (status == WCAST_OK)
        status = wcast_publisher_commit(publisher, NULL);
    return status == WCAST_OK ? wcast_publisher_flush(publisher, WCAST_FOREVER) : status;
}

TEST(a_slot_is_added_only_if_half_of_the_gpus_free_memory_stays_free) {
    gpusim_set("MEMORY_MIB", 64);
    wcast_publisher *publisher =
        create_large(11, 0); /* 12 MiB each: 40 are free, then 28, then 16 */
    for (int i = 0; i < 4; i++)
        CHECK_OK(commit_at_once(publisher));
    CHECK_FAILS(commit_at_once(publisher), WCAST_ERR_TIMEOUT, "16777216 that are free on the GPU");
    CHECK_OK(wcast_publisher_release(publisher, 2, 0));
    CHECK_OK(commit_at_once(publisher));
    CHECK_OK(wcast_publisher_close(publisher));
}
