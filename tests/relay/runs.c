/* A run and a number mean the same weights on every host, wherever the learner moves. */
#include "pair.h"

#define ONLY_A_MIRROR "only a mirror of it"

/* Leaves an ownerless mirror, which the actor keeps from being removed. Its last version is 3,
 * while the learner has gone on to 5. */
static actor leave_lagging_mirror(learner *source) {
    pair ranks;
    pair_open(&ranks);
    learner_keep(source, NULL);
    for (int i = 0; i < 2; i++) {
        learner_publish(source);
        step(&ranks);
    }
    actor far = actor_start(FAR, test_device());
    CHECK_EQ(actor_pull(&far), 3);
    pair_close(&ranks);
    learner_publish(source);
    learner_publish(source);
    return far;
}

TEST(a_learner_that_takes_over_the_channel_itself_continues_its_run) {
    learner source = learner_start(test_device(), 4, 0);
    actor near = actor_start(NAME, test_device()), far = leave_lagging_mirror(&source);
    uint64_t run = wcast_publisher_run(source.publisher);
    learner_end(&source);
    source = learner_start(test_device(), 4, 100);
    CHECK_EQ(wcast_publisher_run(source.publisher), run);
    CHECK_EQ(learner_publish(&source), 6);
    actor_end(&near);
    actor_end(&far);
    learner_end(&source);
}

TEST(one_that_takes_over_a_mirror_begins_a_new_run_with_a_whole_version) {
    for (int variant = 0; variant < 4; variant++) {
        learner source = learner_start(test_device(), 4, 0);
        actor old = leave_lagging_mirror(&source);
        wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
        options.resume = variant & 1;
        options.slots = variant & 2 ? 4 : 3; /* with four, a host arena is reused */
        learner moved = learner_start_as(FAR, test_device(), &options, 100);
        uint64_t run = wcast_publisher_run(moved.publisher);
        CHECK(run != wcast_publisher_run(source.publisher));
        actor late = actor_start(FAR, test_device());
        CHECK_EQ(actor_learner(&late), WCAST_LEARNER_RUNNING);
        const wcast_snapshot *snapshot;
        CHECK_FAILS(wcast_subscriber_snapshot(late.subscriber, 0, &snapshot), WCAST_ERR_TIMEOUT,
                    "a first version");
        CHECK_FAILS(actor_pull_number(&late, 1), WCAST_ERR_NOT_FOUND, "those that are: none");

        payload_change(&moved.weights, PAYLOAD_ALL, ++moved.stamp);
        CHECK_EQ(learner_publish_some(&moved, 1), 4);
        CHECK(actor_pull(&old) == 4 && old.held.channel_id == run);
        CHECK(actor_pull(&late) == 4 && late.held.channel_id == run);
        learner_end(&moved);
        CHECK_EQ(actor_learner(&old), WCAST_LEARNER_FINISHED);
        actor_end(&old);
        actor_end(&late);
        learner_end(&source);
    }
}

/* A slot that an earlier run left with a high number would seem to lack nothing. */
TEST(a_partial_publish_trusts_no_slot_of_an_earlier_run) {
    learner source = learner_start(WCAST_HOST, 3, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    learner_publish(&source);
    step(&ranks);
    actor far = actor_start(FAR, WCAST_HOST);
    const wcast_snapshot *snapshots[3];
    for (int i = 0; i < 3; i++) { /* leaves versions 4, 7 and 10 in the mirror's three slots */
        for (int skipped = 0; skipped < 3; skipped++)
            learner_publish_some(&source, 1);
        step(&ranks);
        CHECK_OK(wcast_subscriber_snapshot(far.subscriber, 0, &snapshots[i]));
    }
    for (int i = 0; i < 3; i++)
        CHECK_OK(wcast_snapshot_release(snapshots[i], NULL));
    learner_end(&source);
    step(&ranks);
    source = learner_start(WCAST_HOST, 3, 100);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    pair_close(&ranks);
    learner_end(&source);

    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = 3;
    learner moved = learner_start_as(FAR, WCAST_HOST, &options, 200);
    learner_keep(&moved, NULL);
    for (int i = 0; i < 3; i++) {
        uint64_t number = learner_publish_some(&moved, 1);
        CHECK_EQ(actor_pull(&far), number);
    }
    actor_end(&far);
    learner_end(&moved);
}

TEST(a_relay_that_is_turned_round_brings_the_old_host_the_new_run_at_once) {
    for (int new_versions = 1; new_versions <= 3; new_versions++) { /* below, at and past 5 */
        learner source = learner_start(test_device(), 4, 0);
        actor near = actor_start(NAME, test_device()), far = leave_lagging_mirror(&source);
        CHECK_EQ(actor_pull(&near), 5);
        learner_end(&source);
        learner moved = learner_start_as(FAR, test_device(), NULL, 100);
        for (int i = 0; i < new_versions; i++)
            learner_publish(&moved);
        pair ranks;
        pair_open_between(&ranks, FAR, NAME, test_device(), test_device());
        CHECK_EQ(step(&ranks), moved.number);
        CHECK_OK(wcast_subscriber_wait(near.subscriber, NULL, 0, NULL));
        CHECK_EQ(actor_pull(&near), moved.number);
        CHECK_EQ(near.held.channel_id, wcast_publisher_run(moved.publisher));
        CHECK_EQ(near.held.step, moved.weights.stamps);
        CHECK_FAILS(actor_pull_number(&near, 1), WCAST_ERR_NOT_FOUND, "version 1");
        actor_end(&near);
        actor_end(&far);
        pair_close(&ranks);
        learner_end(&moved);
    }
}

static void check_refused(void) {
    wcast_publisher *stray;
    CHECK_FAILS(wcast_publisher_attach(FAR, 0, &stray), WCAST_ERR_INVALID, ONLY_A_MIRROR);
    CHECK_FAILS(wcast_publisher_observe(FAR, 0, &stray), WCAST_ERR_INVALID, "learner's host");
}

TEST(no_publisher_attaches_to_a_mirror_with_or_without_an_owner) {
    learner source = learner_start(test_device(), 3, 0);
    pair ranks;
    pair_open(&ranks);
    learner_publish(&source);
    step(&ranks);
    actor far = actor_start(FAR, test_device());
    check_refused();
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_RUNNING);
    pair_close(&ranks);
    check_refused();
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_UNREACHABLE);
    actor_end(&far);
    learner_end(&source);
}

TEST(publishers_from_before_a_channel_became_a_mirror_are_refused_and_count_for_nothing) {
    learner former = learner_start_as(FAR, test_device(), NULL, 100);
    wcast_publisher *strays[3];
    CHECK_OK(wcast_publisher_attach(FAR, 0, &strays[0]));
    CHECK_OK(wcast_publisher_observe(FAR, 0, &strays[1]));
    CHECK_OK(wcast_publisher_attach(FAR, 0, &strays[2]));
    learner_publish(&former);
    learner_end(&former);
    actor far = actor_start(FAR, test_device());

    pair ranks;
    pair_open(&ranks);
    CHECK_EQ(step(&ranks), 0); /* they are no learner on the wrong host */
    learner source = learner_start(test_device(), 0, 0);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    for (int i = 0; i < 2; i++)
        CHECK_FAILS(payload_publish(&source.weights, strays[i], 50), WCAST_ERR_INVALID,
                    ONLY_A_MIRROR);
    CHECK_EQ(actor_follow(&far, 1), 1);
    CHECK_OK(wcast_publisher_close(strays[2]));
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_RUNNING);
    learner_end(&source);
    step(&ranks);
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_FINISHED);
    pair_close(&ranks);

    former = learner_start_as(FAR, test_device(), NULL, 200);
    CHECK_OK(payload_publish(&former.weights, strays[0], 201)); /* it is a channel again */
    CHECK_EQ(actor_follow(&far, 201), 2);
    for (int i = 0; i < 2; i++)
        CHECK_OK(wcast_publisher_close(strays[i]));
    actor_end(&far);
    learner_end(&former);
}

TEST(a_learner_on_another_host_than_rank_0s_is_an_error_on_every_rank) {
    pair ranks;
    pair_open(&ranks);
    CHECK_EQ(step(&ranks), 0);
    learner source = learner_start_as(FAR, test_device(), NULL, 0);
    CHECK_FAILS(try_step(&ranks), WCAST_ERR_INVALID, "the learner is on the host of rank 1");
    CHECK_EQ(ranks.far_status, WCAST_ERR_INVALID);
    CHECK(strstr(ranks.far_message, "with rank 0 on the learner's host"));
    pair_close(&ranks);
    learner_end(&source);
}

/* The link fails before the finish, or in the very step that would have told of it. */
TEST(a_finish_that_a_failed_link_could_not_carry_arrives_over_the_next) {
    for (int variant = 0; variant < 4; variant++) {
        bool fails_first = variant & 1, publishes_more = variant & 2;
        learner source = learner_start(test_device(), 3, 0);
        pair ranks;
        pair_open(&ranks);
        learner_publish(&source);
        step(&ranks);
        actor far = actor_start(FAR, test_device());
        ranks.wires[0].cut = true;
        if (fails_first)
            CHECK_EQ(try_step(&ranks), WCAST_ERR_PEER_LOST);
        uint64_t last = publishes_more ? learner_publish(&source) : 1;
        learner_end(&source);
        if (!fails_first)
            CHECK_EQ(try_step(&ranks), WCAST_ERR_PEER_LOST);
        CHECK_EQ(actor_learner(&far), WCAST_LEARNER_UNREACHABLE);
        pair_reconnect(&ranks);
        for (int steps = 0; steps < 2; steps++)
            step(&ranks);
        CHECK_EQ(actor_learner(&far), WCAST_LEARNER_FINISHED);
        CHECK_EQ(actor_follow_to_end(&far), last);
        wcast_subscriber *late;
        wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
        options.timeout_ns = 0;
        CHECK(wcast_subscriber_open(NAME, &options, &late) != WCAST_OK); /* rank 0 has let go */
        actor_end(&far);
        pair_close(&ranks);
    }
}

/* Rank 0 sends the last version to another rank, so the learner does not save it from its GPU. */
TEST(a_finish_is_a_loss_to_a_mirror_that_can_no_longer_get_the_last_version) {
    require_gpus(1);
    learner source = learner_start(WCAST_CUDA(0), 3, 0);
    pair ranks, others = {0};
    pair_open(&ranks);
    learner_publish(&source);
    step(&ranks);
    actor far = actor_start(FAR, test_device());
    others.relays[0] = ranks.relays[0];
    others.ends[0].device = ranks.ends[0].device;
    CHECK_OK(wcast_relay_open("other", NULL, &others.relays[1]));
    pair_reconnect(&others);
    learner_publish(&source);
    CHECK_EQ(step(&others), 2);
    learner_end(&source);
    pair_reconnect(&ranks);
    CHECK_OK(try_step(&ranks));
    CHECK_EQ(actor_learner(&far), WCAST_LEARNER_LOST);
    actor_end(&far);
    CHECK_OK(wcast_relay_close(others.relays[1]));
    pair_close(&ranks);
}

static uint64_t version_in_stats(const char *name) {
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(name, &stats));
    uint64_t version = stats->channel->readers->version;
    wcast_stats_free(stats);
    return version;
}

/* The learner comes back to its first host, where the actor last read version 5 of the first run.
 */
TEST(a_reader_does_not_count_for_what_it_read_in_another_run) {
    learner source = learner_start(test_device(), 4, 0);
    actor near = actor_start(NAME, test_device());
    while (learner_publish(&source) < 5)
        continue;
    CHECK_EQ(actor_pull(&near), 5);
    learner_end(&source);
    learner moved = learner_start_as(FAR, test_device(), NULL, 100);
    learner_publish(&moved);
    pair ranks;
    pair_open_between(&ranks, FAR, NAME, test_device(), test_device());
    CHECK_EQ(step(&ranks), 1);
    CHECK_EQ(version_in_stats(NAME), 0);
    pair_close(&ranks);
    learner_end(&moved);

    source = learner_start(test_device(), 4, 200);
    CHECK_EQ(learner_publish(&source), 2);
    CHECK_FAILS(wcast_publisher_wait_for_readers(source.publisher, 1, 0), WCAST_ERR_TIMEOUT,
                "0 of 1");
    CHECK_EQ(actor_pull(&near), 2);
    CHECK_OK(wcast_publisher_wait_for_readers(source.publisher, 1, 0));
    CHECK_EQ(version_in_stats(NAME), 2);
    actor_end(&near);
    learner_end(&source);
}

TEST(stats_give_the_run_of_the_version_that_they_show) {
    learner source = learner_start(WCAST_HOST, 4, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    learner_publish(&source);
    step(&ranks);
    actor far = actor_start(FAR, WCAST_HOST);
    actor_pull(&far);
    learner_end(&source);
    step(&ranks);
    source = learner_start(WCAST_HOST, 4, 100);
    step(&ranks); /* the mirror has the new run, and still the old one's version 1 */
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(FAR, &stats));
    CHECK(stats->channel->version == 1 && stats->channel->run == far.held.channel_id);
    wcast_stats_free(stats);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&source);
}

/* Each rank holds the whole of one number, with no data until it publishes. */
static wcast_status create_rank(uint32_t rank, int64_t timeout_ns, wcast_publisher **publisher) {
    wcast_tensor scalar = {.name = "scalar", .dtype = WCAST_FLOAT32};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.timeout_ns = timeout_ns;
    return wcast_publisher_create_sharded(FAR, &scalar, &(wcast_shard){0}, 1,
                                          (wcast_group){.rank = rank, .rank_count = 2}, &options,
                                          publisher);
}

CHILD(early_rank) {
    wcast_publisher *publisher;
    CHECK_FAILS(create_rank(1, 0, &publisher), WCAST_ERR_TIMEOUT, "rank 0 to take over the mirror");
    flag_raise(0);
    CHECK_OK(create_rank(1, WCAST_FOREVER, &publisher));
    CHECK_OK(wcast_publisher_close(publisher));
}

TEST(a_sharded_learners_ranks_wait_for_rank_0_to_take_over_a_mirror) {
    learner source = learner_start(test_device(), 4, 0);
    actor far = leave_lagging_mirror(&source);
    pid_t early = SPAWN(early_rank, 0);
    flag_await(0, 1);
    wcast_publisher *publisher;
    CHECK_OK(create_rank(0, WCAST_FOREVER, &publisher));
    join_child(early);
    CHECK_OK(wcast_publisher_close(publisher));
    actor_end(&far);
    learner_end(&source);
}
