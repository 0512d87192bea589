/* Slots in device memory, whose claims end later and which only their owner can add or free. */
#include "base/clock.h"
#include "gpusim/gpusim.h"
#include "idle.h"
#include "weights.h"

#include <signal.h>
#include <sys/wait.h>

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

static uint32_t mapped_slots(wcast_publisher *publisher) {
    uint32_t count = 0;
    pthread_mutex_lock(&publisher->writer.arena.mutex);
    for (int slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        count += publisher->writer.arena.slots[slot].base != NULL;
    pthread_mutex_unlock(&publisher->writer.arena.mutex);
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

/* Has the slot thread look twice at slots that were last used that long ago. */
static void let_slots_idle(const wcast_publisher *publisher, int64_t idle_ns) {
    wc_slot_header *slot_headers = publisher->writer.arena.header->slot_headers;
    uint32_t head = wc_head_slot(atomic_load(&publisher->writer.channel->control->head));
    for (int look = 0; look < 2 && slot_count(publisher) > 2; look++) {
        int64_t used_ns = wc_now_ns() - idle_ns;
        for (int slot = 0; slot < WCAST_MAX_SLOTS; slot++)
            atomic_store(&slot_headers[slot].used_ns, used_ns);
        wake_slot_threads(publisher);
        while (atomic_load(&slot_headers[head].used_ns) ==
               used_ns) /* a look renews that of the head */
            usleep(200);
    }
}

static void check_idle_time(wcast_device learner, wcast_device memory, wcast_device actor) {
    job run;
    const wcast_snapshot *snapshot;
    weights_create(&run.learner, learner);
    weights_create(&run.actor, actor);
    run.publisher = create(&run.learner, memory, 0);
    run.subscriber = subscribe(actor);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 1));
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
    publish(run.publisher, &run.learner, 2);
    publish(run.publisher, &run.learner, 3);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    while (wc_channel_pins(run.publisher->writer.channel))
        usleep(200);
    let_slots_idle(run.publisher, 300 * WCAST_SECOND);
    CHECK_EQ(slot_count(run.publisher), 3);
    await_slot_count(run.publisher, 2);
    job_end(&run);
}

TEST(a_slot_that_a_gpu_uses_outlasts_a_long_training_step) {
    check_idle_time(GPU, GPU, GPU);
    check_idle_time(GPU, WCAST_HOST, WCAST_HOST);
    check_idle_time(WCAST_HOST, WCAST_HOST, GPU);
}

/* Leaves a learner on the GPU with no spare slot, and time to add one. */
static const wcast_snapshot *use_up_slots(job *run, wcast_device memory) {
    const wcast_snapshot *snapshot;
    weights_create(&run->learner, GPU);
    weights_create(&run->actor, memory);
    run->publisher = create(&run->learner, memory, 0);
    run->subscriber = subscribe(memory);
    publish(run->publisher, &run->learner, 1);
    CHECK_OK(wcast_subscriber_snapshot(run->subscriber, 0, &snapshot));
    publish(run->publisher, &run->learner, 2);
    await_planned_slot(run->publisher);
    return snapshot;
}

TEST(a_host_slot_that_is_added_ahead_of_need_is_pinned_for_the_learners_gpu) {
    job run;
    const wcast_snapshot *snapshot = use_up_slots(&run, WCAST_HOST);
    CHECK_EQ(slot_count(run.publisher), 3);
    CHECK_EQ(run.publisher->writer.arena.slots[2].pinned_by, GPU);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 3));
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    job_end(&run);
}

TEST(device_memory_is_added_only_when_a_publish_needs_it) {
    job run;
    const wcast_snapshot *snapshot = use_up_slots(&run, GPU);
    CHECK_EQ(slot_count(run.publisher), 2);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 3));
    CHECK_EQ(slot_count(run.publisher), 3);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    job_end(&run);
}

CHILD(publisher_who_dies_writing) {
    weights model;
    wcast_publisher *publisher;
    weights_create(&model, GPU);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &publisher));
    gpusim_hold(NULL);
    CHECK_OK(wcast_publisher_publish(publisher, model.tensors, WEIGHT_COUNT, NULL, NULL));
    raise(SIGKILL);
}

/* Returns the slot that its GPU was to write. */
static uint32_t lose_a_publisher(const wcast_publisher *survivor) {
    int status;
    CHECK(waitpid(SPAWN(publisher_who_dies_writing, 0), &status, 0) > 0 && status == SIGKILL);
    return wc_lowest_bit(atomic_load(&survivor->writer.channel->control->writing));
}

static uint32_t head_slot(const wcast_publisher *publisher) {
    return wc_head_slot(atomic_load(&publisher->writer.channel->control->head));
}

static void check_dead_slot_is_avoided(wcast_device memory, bool by_owner) {
    job run;
    wcast_publisher *partner;
    weights_create(&run.learner, GPU);
    weights_create(&run.actor, GPU);
    run.publisher = create(&run.learner, memory, 0);
    run.subscriber = subscribe(GPU);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    wcast_publisher *next = by_owner ? run.publisher : partner;
    publish(next, &run.learner, 1);
    uint32_t dead = lose_a_publisher(next);
    for (uint64_t seed = 2; seed < 4; seed++) {
        expect(run.subscriber, &run.actor, publish(next, &run.learner, seed));
        CHECK(head_slot(next) != dead);
    }
    CHECK_EQ(slot_count(next), 3);
    CHECK_OK(wcast_publisher_close(partner));
    job_end(&run);
}

TEST(a_slot_is_added_before_one_that_a_dead_publishers_gpu_may_be_writing_is_used) {
    check_dead_slot_is_avoided(GPU, true);
    check_dead_slot_is_avoided(GPU, false);
    check_dead_slot_is_avoided(WCAST_HOST, true);
}

TEST(a_dead_publishers_slot_is_used_where_no_other_can_be_had) {
    job run;
    job_start(&run, GPU, 0);
    publish(run.publisher, &run.learner, 1);
    uint32_t dead = lose_a_publisher(run.publisher);
    gpusim_set("MEMORY_MIB", 1);
    CHECK_EQ(publish(run.publisher, &run.learner, 2), 2);
    CHECK_EQ(head_slot(run.publisher), dead);
    job_end(&run);
}
