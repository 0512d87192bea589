/* What two ranks promise, whatever their link. */
#include "pair.h"

#include "faults/usage.h"

TEST(each_new_version_crosses_once_and_the_rest_are_skipped) {
    usage before = (test_device(), usage_now());
    pair ranks;
    pair_open(&ranks);
    CHECK_EQ(step(&ranks), 0);
    learner source = learner_start(test_device(), 3, 100);
    CHECK_EQ(step(&ranks), 0);
    actor far = actor_start(FAR, test_device()), on_cpu = actor_start(FAR, WCAST_HOST);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    CHECK_EQ(step(&ranks), 1);
    CHECK_EQ(actor_pull(&far), 1);
    for (int i = 0; i < 4; i++)
        learner_publish(&source);
    int sums = ranks.ends[1].sums;
    CHECK_EQ(step(&ranks), 5);
    CHECK_EQ(ranks.ends[1].sums - sums, 2);
    CHECK_EQ(actor_pull(&far), 5);
    CHECK_EQ(far.held.step, source.weights.stamps);
    CHECK_EQ(far.held.channel_id, ranks.versions[0].channel_id);
    CHECK_EQ(actor_follow(&on_cpu, 105), 5);
    CHECK_EQ(ranks.ends[1].transfers, 2);
    CHECK_FAILS(wcast_publisher_wait_for_readers(source.publisher, 1, 0), WCAST_ERR_TIMEOUT,
                "0 of 1");
    actor_end(&far);
    actor_end(&on_cpu);
    pair_close(&ranks);
    learner_end(&source);
    CHECK_EQ(usage_now().device_resources, before.device_resources);
    CHECK_EQ(usage_now().shared_mappings, 0);
}

/* Publishes a version, and gives the number of all-reduces that it takes to arrive. */
static int sums_for_a_version(learner *source, pair *ranks, actor *far) {
    int sums = ranks->ends[1].sums;
    uint64_t number = learner_publish(source);
    CHECK_EQ(step(ranks), number);
    CHECK_EQ(actor_pull(far), number);
    return ranks->ends[1].sums - sums;
}

TEST(a_mirror_without_a_free_slot_voids_the_forecast_and_nothing_is_sent_in_vain) {
    learner source = learner_start(test_device(), 0, 0);
    pair ranks;
    pair_open(&ranks);
    step(&ranks);
    actor far = actor_start(FAR, test_device());
    CHECK_EQ(sums_for_a_version(&source, &ranks, &far), 4);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(far.subscriber, 0, &snapshot));
    CHECK_EQ(sums_for_a_version(&source, &ranks, &far), 2);
    CHECK_EQ(sums_for_a_version(&source, &ranks, &far), 4); /* the mirror adds a slot */
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_EQ(sums_for_a_version(&source, &ranks, &far), 4); /* rank 0 expects the same */
    CHECK_EQ(sums_for_a_version(&source, &ranks, &far), 2);
    CHECK_EQ(ranks.ends[1].transfers, 5);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

/* Stands for a reader that was stopped just as it pinned a slot that the head had left. */
static void pin_during_the_forecast(void *context, void *data, size_t size_bytes) {
    const wc_mirror *mirror = &((const pair *)context)->relays[1]->mirror;
    if (size_bytes == sizeof(wc_step_message) && wire_chunk_in(data, size_bytes))
        wc_channel_pin_slot(mirror->writer.channel,
                            wc_lowest_bit(wc_writer_free_slots(&mirror->writer)));
}

TEST(a_slot_that_only_looked_free_costs_one_transfer_and_is_not_written) {
    learner source = learner_start(test_device(), 2, 0);
    pair ranks;
    pair_open(&ranks);
    step(&ranks);
    actor far = actor_start(FAR, test_device());
    sums_for_a_version(&source, &ranks, &far);
    wc_writer *writer = &ranks.relays[1]->mirror.writer;
    uint32_t slot = wc_lowest_bit(wc_writer_free_slots(writer));
    ranks.ends[1].tamper = pin_during_the_forecast;
    ranks.ends[1].context = &ranks;
    learner_publish(&source);
    CHECK_FAILS(try_step(&ranks), WCAST_ERR_TIMEOUT, "every slot of rank 1's mirror");
    CHECK_EQ(ranks.ends[1].transfers, 2);
    CHECK_EQ(actor_pull(&far), 1);
    ranks.ends[1].tamper = NULL;
    wc_channel_unpin(writer->channel, slot);
    CHECK_EQ(step(&ranks), 2);
    CHECK_EQ(actor_pull(&far), 2);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

static void publish_many(void *source) {
    for (int i = 0; i < 5; i++)
        learner_publish(source);
}

TEST(a_learner_with_a_slot_to_spare_leaves_the_one_being_sent_alone) {
    learner source = learner_start(test_device(), 3, 0);
    pair ranks;
    pair_open(&ranks);
    ranks.ends[0].in_transfer = publish_many;
    ranks.ends[0].context = &source;
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    CHECK_EQ(ranks.ends[1].transfers, 1);
    actor far = actor_start(FAR, test_device());
    CHECK_EQ(actor_pull(&far), 1);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

/* Publishes for as long as that needs no wait. */
static void publish_while_free(void *context) {
    learner *source = context;
    for (int i = 0; i < 5; i++)
        if (learner_try_publish(source, NULL) != WCAST_OK)
            return;
}

TEST(a_learner_with_none_takes_it_back_once_and_no_torn_version_arrives) {
    learner source = learner_start(test_device(), 2, 0);
    pair ranks;
    pair_open(&ranks);
    ranks.ends[0].in_transfer = publish_while_free;
    ranks.ends[0].context = &source;
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 6);
    CHECK_EQ(ranks.ends[1].transfers, 2);
    actor far = actor_start(FAR, test_device());
    CHECK_EQ(actor_pull(&far), 6);
    CHECK_EQ(learner_publish(&source),
             8); /* the second attempt let one through, and held no more */
    publish_many(&source);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(a_learner_that_may_add_slots_neither_waits_nor_spoils_a_transfer) {
    learner source = learner_start(test_device(), 0, 0);
    pair ranks;
    pair_open(&ranks);
    ranks.ends[0].in_transfer = publish_many;
    ranks.ends[0].context = &source;
    learner_publish(&source);
    for (int steps = 1; steps <= 4; steps++) {
        CHECK_EQ(step(&ranks), 5 * steps - 4);
        CHECK_EQ(ranks.ends[1].transfers, steps);
    }
    bool on_host = test_device() == WCAST_HOST;
    CHECK_EQ(ranks.ends[1].patches, on_host ? 3 : 0);
    CHECK_EQ(slots_of(NAME), on_host ? 4 : 3); /* two, the one being sent, and a patch's base */
    pair_close(&ranks);
    learner_end(&source);
}

static void cut_wire(void *shared) {
    ((wire *)shared)->cut = true;
}

TEST(a_link_cut_in_mid_transfer_commits_nothing_and_a_new_one_carries_on) {
    learner source = learner_start(test_device(), 2, 0);
    pair ranks;
    pair_open(&ranks);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    actor far = actor_start(FAR, test_device());
    ranks.ends[0].in_transfer = cut_wire;
    ranks.ends[0].context = &ranks.wires[0];
    learner_publish(&source);
    CHECK_FAILS(try_step(&ranks), WCAST_ERR_PEER_LOST, "its link failed");
    CHECK_EQ(ranks.far_status, WCAST_ERR_PEER_LOST);
    CHECK_FAILS(wcast_relay_step(ranks.relays[0], false, NULL), WCAST_ERR_INVALID, "no link");
    CHECK_EQ(actor_pull(&far), 1);
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_UNREACHABLE);
    publish_many(&source);
    pair_reconnect(&ranks);
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_UNREACHABLE);
    CHECK_EQ(step(&ranks), 7);
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_RUNNING);
    CHECK_EQ(actor_pull(&far), 7);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(mirrors_end_with_the_job_and_actors_follow_the_next_from_version_1) {
    learner source = learner_start(test_device(), 3, 0);
    pair ranks;
    pair_open(&ranks);
    publish_many(&source);
    CHECK_EQ(step(&ranks), 5);
    actor far = actor_start(FAR, test_device()), on_cpu = actor_start(FAR, WCAST_HOST);
    CHECK_EQ(actor_pull(&far), 5);
    CHECK_EQ(actor_follow(&on_cpu, 5), 5);
    learner_end(&source);
    CHECK_EQ(step(&ranks), 5);
    CHECK_FAILS(wcast_subscriber_wait(far.subscriber, NULL, WCAST_FOREVER, NULL),
                WCAST_ERR_PEER_LOST, "closed");

    source = learner_start(test_device(), 3, 200);
    CHECK_EQ(learner_publish(&source), 1);
    CHECK_EQ(step(&ranks), 1);
    CHECK_OK(wcast_subscriber_wait(far.subscriber, NULL, 0, NULL));
    CHECK_EQ(actor_follow(&far, 201), 1);
    CHECK_EQ(actor_follow(&on_cpu, 201), 1);
    actor_end(&far);
    actor_end(&on_cpu);
    learner_end(&source);
    step(&ranks);
    CHECK_EQ(shared_files(), 0);
    pair_close(&ranks);
}

TEST(a_last_version_on_the_host_is_forwarded_before_the_end) {
    learner source = learner_start(WCAST_HOST, 3, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    step(&ranks);
    actor far = actor_start(FAR, WCAST_HOST);
    learner_publish(&source);
    learner_end(&source);
    CHECK_EQ(step(&ranks), 1);
    CHECK_EQ(step(&ranks), 1);
    CHECK(!actor_has_publisher(&far));
    CHECK_EQ(actor_pull(&far), 1);
    actor_end(&far);
    pair_close(&ranks);
}

TEST(a_successor_with_other_tensors_gets_a_new_mirror) {
    learner source = learner_start(test_device(), 3, 0);
    pair ranks;
    pair_open(&ranks);
    learner_publish(&source);
    step(&ranks);
    CHECK_OK(wcast_publisher_close(source.publisher));
    CHECK_OK(wcast_publisher_create(NAME, source.weights.tensors, 1, NULL, &source.publisher));
    CHECK_OK(wcast_publisher_publish(source.publisher, source.weights.tensors, 1, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(source.publisher, WCAST_FOREVER));
    CHECK_EQ(step(&ranks), 2);
    actor far = actor_start(FAR, test_device());
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(far.subscriber, 0, &snapshot));
    CHECK_EQ(snapshot->count, 1);
    CHECK_EQ(snapshot->version.number, 2);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

/* Nothing but the channel's own arena tells the two apart: a new host mirror counts from 1 too. */
TEST(so_does_the_successor_of_a_learner_that_never_published) {
    learner source = learner_start(test_device(), 3, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    CHECK_EQ(step(&ranks), 0);
    CHECK_OK(wcast_publisher_close(source.publisher));
    source.weights.tensors[0].name = "renamed";
    CHECK_OK(wcast_publisher_create(NAME, source.weights.tensors, PAYLOAD_TENSORS, NULL,
                                    &source.publisher));
    learner_publish(&source);
    while (step(&ranks) == 0)
        continue;
    actor far = actor_start(FAR, WCAST_HOST);
    far.weights.tensors[0].name = "renamed";
    CHECK_EQ(actor_pull(&far), 1);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(readers_that_pin_a_whole_mirror_time_the_step_out_and_no_more) {
    learner source = learner_start(WCAST_HOST, 2, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    learner_publish(&source);
    step(&ranks);
    actor far = actor_start(FAR, WCAST_HOST);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(far.subscriber, 0, &snapshot));
    learner_publish(&source);
    step(&ranks);
    learner_publish(&source);
    CHECK_FAILS(try_step(&ranks), WCAST_ERR_TIMEOUT, "every slot of rank 1's mirror");
    CHECK(ranks.far_status == WCAST_ERR_TIMEOUT && strstr(ranks.far_message, "pins version 1"));
    publish_many(&source);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_EQ(step(&ranks), 8);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(a_rank_that_cannot_have_its_mirror_fails_all_ranks) {
    learner source = learner_start(test_device(), 3, 0);
    wcast_publisher *other;
    CHECK_OK(wcast_publisher_create(FAR, source.weights.tensors, 1, NULL, &other));
    pair ranks;
    pair_open(&ranks);
    CHECK_FAILS(try_step(&ranks), WCAST_ERR_PEER_LOST, "rank 1 has failed");
    CHECK(ranks.far_status == WCAST_ERR_EXISTS && strstr(ranks.far_message, "another relay"));
    CHECK_OK(wcast_publisher_close(other));
    pair_close(&ranks);
    learner_end(&source);
}

TEST(a_second_cpu_rank_beside_the_learner_keeps_nothing) {
    learner source = learner_start(WCAST_HOST, 3, 0);
    long files = shared_files();
    pair ranks;
    pair_open_on(&ranks, NAME, WCAST_HOST, WCAST_HOST);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    CHECK_EQ(shared_files(), files);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(a_cpu_link_forwards_slots_on_a_gpu_through_the_host_mirror) {
    require_gpus(1);
    learner source = learner_start(WCAST_CUDA(0), 3, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    actor far = actor_start(FAR, WCAST_HOST);
    CHECK_EQ(actor_pull(&far), 1);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(slots_on_the_host_get_a_mirror_on_the_gpu_of_rank_0_too) {
    require_gpus(2);
    learner source = learner_start(WCAST_HOST, 3, 0);
    actor actors[] = {actor_start(NAME, WCAST_CUDA(0)), actor_start(NAME, WCAST_CUDA(1))};
    pair ranks;
    pair_open_on(&ranks, NAME, WCAST_CUDA(0), WCAST_CUDA(1));
    for (uint64_t version = 1; version <= 3; version++) {
        learner_publish(&source);
        CHECK_EQ(step(&ranks), version);
        for (int i = 0; i < 2; i++) {
            CHECK_EQ(actor_pull(&actors[i]), version);
            CHECK_EQ(actor_route(&actors[i]), WCAST_ROUTE_CUDA_MIRROR);
        }
    }
    ranks.wires[0].cut = true; /* they do better without a mirror than with a stale one */
    learner_publish(&source);
    CHECK_EQ(try_step(&ranks), WCAST_ERR_PEER_LOST);
    for (int i = 0; i < 2; i++) {
        CHECK_EQ(actor_pull(&actors[i]), 4);
        CHECK_EQ(actor_route(&actors[i]), WCAST_ROUTE_HOST);
        actor_end(&actors[i]);
    }
    pair_close(&ranks);
    learner_end(&source);
}

TEST(an_actor_of_the_next_job_never_reads_the_last_ones_mirror) {
    require_gpus(2);
    learner source = learner_start(WCAST_HOST, 3, 0);
    pair ranks;
    pair_open_on(&ranks, NAME, WCAST_CUDA(0), WCAST_CUDA(1));
    learner_publish(&source);
    step(&ranks);
    CHECK_OK(wcast_relay_close(ranks.relays[0]));
    learner_end(&source);
    source = learner_start(WCAST_HOST, 3, 200);
    CHECK_EQ(learner_publish(&source), 1);
    actor late = actor_start(NAME, WCAST_CUDA(1));
    CHECK_EQ(actor_pull(&late), 1);
    CHECK_EQ(late.held.step, source.weights.stamps);
    actor_end(&late);
    CHECK_OK(wcast_relay_close(ranks.relays[1]));
    learner_end(&source);
}
