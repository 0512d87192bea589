/* Slots in device memory, whose claims end later and which only their owner can add or free. */
#include "gpusim/gpusim.h"
#include "idle.h"
#include "weights.h"

#define GPU WCAST_CUDA(0)

static bool resume_stream(void *stream) {
    wcast_set_interrupt_check(NULL, NULL);
    gpusim_resume(stream);
    return false;
}

TEST(no_version_builds_on_a_single_slot_whose_cancel_is_still_queued) {
    job run;
    job_start(&run, GPU, 1);
    publish(run.publisher, &run.learner, 1);
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.stream = test_stream_create(GPU);
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_claim(run.publisher, &options, &slot, &count));
    weights_set(slot, 99);
    gpusim_hold(options.stream);
    CHECK_OK(wcast_publisher_cancel(run.publisher));

    wcast_set_interrupt_check(resume_stream, options.stream);
    CHECK_EQ(publish_only(run.publisher, &run.learner, 0, 2), 2);
    CHECK_EQ(pull(run.subscriber, &run.actor), 2);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&run.actor.tensors[i], i == 0 ? 2 : 1);
    test_stream_destroy(GPU, options.stream);
    job_end(&run);
}

static bool abandon_publisher(void *argument) {
    job *run = argument;
    CHECK_OK(wcast_publisher_abandon(run->publisher));
    run->publisher = NULL;
    return false;
}

TEST(a_publisher_that_waits_for_a_slot_learns_that_their_owner_is_gone) {
    job run;
    wcast_publisher *partner;
    const wcast_snapshot *snapshot;
    job_start(&run, GPU, 2);
    publish(run.publisher, &run.learner, 1);
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
    publish(run.publisher, &run.learner, 2);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    wcast_set_interrupt_check(abandon_publisher, &run);
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 10 * WCAST_SECOND;
    CHECK_FAILS(wcast_publisher_publish(partner, run.learner.tensors, WEIGHT_COUNT, &options, NULL),
                WCAST_ERR_PEER_LOST, "owner");
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_publisher_close(partner));
    job_end(&run);
}

static uint32_t mapped_slots(const wcast_publisher *publisher) {
    uint32_t count = 0;
    for (int slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        count += publisher->writer.arena.slots[slot].base != NULL;
    return count;
}

/* A reducer's workers are such writers, and may never claim a slot. */
TEST(a_writer_lets_go_of_slots_that_were_given_back_without_claiming_one) {
    job run;
    wcast_publisher *partner;
    const wcast_snapshot *snapshot;
    job_start(&run, GPU, 0);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    publish(run.publisher, &run.learner, 1);
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
    publish(run.publisher, &run.learner, 2);
    publish(partner, &run.learner, 3);
    CHECK_EQ(mapped_slots(partner), 3);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    await_slot_count(run.publisher, 2);
    wcast_kept kept;
    CHECK_OK(wcast_publisher_kept(partner, &kept));
    CHECK_EQ(mapped_slots(partner), 2);
    CHECK_OK(wcast_publisher_close(partner));
    job_end(&run);
}

TEST(a_further_publisher_builds_on_the_version_that_a_finished_owner_left) {
    job run;
    wcast_publisher *partner;
    job_start(&run, GPU, 0);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    publish(run.publisher, &run.learner, 1);
    CHECK_OK(wcast_publisher_close(run.publisher));
    run.publisher = partner;
    weights_set(run.learner.tensors, 2);
    CHECK_EQ(publish_only(partner, &run.learner, 0, 2), 2);
    CHECK_EQ(pull(run.subscriber, &run.actor), 2);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&run.actor.tensors[i], i == 0 ? 2 : 1);
    job_end(&run);
}

TEST(a_slot_that_other_processes_could_not_map_is_not_added_beside_ones_that_they_can) {
    job run;
    const wcast_snapshot *snapshot;
    job_start(&run, GPU, 0);
    publish(run.publisher, &run.learner, 1);
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
    publish(run.publisher, &run.learner, 2);
    uint64_t allocations = gpusim_counter("live_device_allocations", 0);
    gpusim_set("IPC_REFUSED", 2);
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    CHECK_FAILS(
        wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, &options, NULL),
        WCAST_ERR_TIMEOUT, "cannot be shared");
    CHECK_EQ(gpusim_counter("live_device_allocations", 0), allocations);
    gpusim_set("IPC_REFUSED", 0);
    CHECK_EQ(publish(run.publisher, &run.learner, 3), 3);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    job_end(&run);
}
