/* Slots that come and go, the single slot, and versions by number. */
#include "idle.h"
#include "weights.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static wcast_channel_stats channel_stats(void) {
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(NAME, &stats));
    wcast_channel_stats copy = *stats->channel;
    wcast_stats_free(stats);
    return copy;
}

static wcast_status publish_at_once(job *run, uint64_t seed, bool keep) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    options.step = (int64_t)seed;
    options.keep = keep;
    weights_set(run->learner.tensors, seed);
    wcast_status status =
        wcast_publisher_publish(run->publisher, run->learner.tensors, WEIGHT_COUNT, &options, NULL);
    return status == WCAST_OK ? wcast_publisher_flush(run->publisher, WCAST_FOREVER) : status;
}

static wcast_status pull_number(job *run, uint64_t number) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.version = number;
    wcast_status status = wcast_subscriber_pull(run->subscriber, run->actor.tensors, WEIGHT_COUNT,
                                                &options, &run->actor.since);
    return status == WCAST_OK ? wcast_subscriber_flush(run->subscriber, WCAST_FOREVER) : status;
}

static const wcast_snapshot *snapshot_of(wcast_subscriber *subscriber, uint64_t number) {
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot_of(subscriber, number, WCAST_FOREVER, &snapshot));
    return snapshot;
}

/* On a GPU a snapshot is unpinned a little after its release. */
static void await_no_pins(void) {
    for (uint32_t pins = 1; pins; usleep(1000)) {
        const wcast_stats *stats;
        CHECK_OK(wcast_stats_read(NAME, &stats));
        pins = 0;
        for (const wcast_reader_stats *reader = stats->channel->readers; reader;
             reader = reader->next)
            pins += reader->pins;
        wcast_stats_free(stats);
    }
}

/* A relay may make its pin revocable after the look for an idle slot, and before the mark. */
TEST(marking_a_slot_to_give_it_back_revokes_a_relays_pin) {
    job run;
    job_start(&run, test_device(), 0);
    wc_writer *writer = &run.publisher->writer;
    wc_channel_pin_slot(writer->channel, 0);
    wc_channel_make_revocable(writer->channel, 0);
    CHECK(wc_writer_mark(writer, 0));
    CHECK(!wc_channel_holds_revocable(writer->channel, 0));
    wc_writer_unmark(writer, 0);
    job_end(&run);
}

/* A reader that wants a version by number may pin its slot after a claim has found it free. */
TEST(marking_a_slot_looks_at_the_pins_again) {
    job run;
    job_start(&run, test_device(), 0);
    wc_writer *writer = &run.publisher->writer;
    CHECK(wc_writer_free_slots(writer) & wc_bit(0));
    wc_channel_pin_slot(writer->channel, 0);
    CHECK(!wc_writer_mark(writer, 0));
    CHECK_EQ(atomic_load(&writer->channel->control->writing), 0);
    wc_channel_unpin(writer->channel, 0);
    job_end(&run);
}

/* Dies in its commit, between keeping the slot and moving the head. */
CHILD(publisher_who_dies_keeping) {
    wcast_publisher *publisher;
    const wcast_tensor *tensors;
    size_t count;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &publisher));
    CHECK_OK(wcast_publisher_claim(publisher, NULL, &tensors, &count));
    const wc_claim *claim = publisher->epoch.claim;
    wc_slot_header_write(&publisher->writer.arena.header->slot_headers[claim->slot],
                         claim->version);
    atomic_fetch_or(&publisher->writer.channel->control->kept, wc_bit(claim->slot));
    raise(SIGKILL);
}

TEST(a_version_that_never_appeared_is_not_kept) {
    job run;
    int status;
    wcast_kept kept;
    job_start(&run, test_device(), 3);
    publish(run.publisher, &run.learner, 1);
    CHECK(waitpid(SPAWN(publisher_who_dies_keeping, 0), &status, 0) > 0 && status == SIGKILL);
    CHECK_EQ(publish(run.publisher, &run.learner, 2), 2);
    CHECK_OK(wcast_publisher_kept(run.publisher, &kept));
    CHECK_EQ(kept.count, 0);
    CHECK_OK(pull_number(&run, 2));
    weights_check(run.actor.tensors, 2);
    job_end(&run);
}

TEST(slots_are_added_up_to_the_limit_and_given_back_when_idle) {
    job run;
    const wcast_snapshot *held[WCAST_MAX_SLOTS];
    job_start(&run, test_device(), 0);
    CHECK_EQ(channel_stats().slots, 2);
    for (int round = 0; round < 2; round++) { /* the second meets new memory at old indices */
        int count = round ? 5 : WCAST_MAX_SLOTS;
        for (int i = 0; i < count; i++) {
            CHECK_OK(publish_at_once(&run, 100 * round + i, false));
            held[i] = snapshot_of(run.subscriber, 0);
        }
        await_planned_slot(run.publisher);
        bool has_spare = count < WCAST_MAX_SLOTS && test_device() == WCAST_HOST;
        CHECK_EQ(channel_stats().slots, count + has_spare);
        if (round == 0) {
            CHECK_EQ(channel_stats().slot_wait_ns, 0);
            CHECK_FAILS(publish_at_once(&run, 0, false), WCAST_ERR_TIMEOUT, "the limit of 64");
        }
        for (int i = 0; i < count; i++) {
            weights_check(held[i]->tensors, 100 * round + i);
            CHECK_OK(wcast_snapshot_release(held[i], NULL));
        }
        while (round == 0 && channel_stats().slots > 2) {
            if (test_device() != WCAST_HOST) /* which would take ten minutes */
                backdate_slots(run.publisher);
            usleep(20000);
        }
        pull(run.subscriber, &run.actor);
        weights_check(run.actor.tensors, 100 * round + count - 1);
    }
    job_end(&run);
}

CHILD(further_publisher) {
    weights model;
    wcast_publisher *publisher;
    const wcast_snapshot *held[4];
    wcast_subscriber *subscriber = subscribe(test_device());
    weights_create(&model, test_device());
    CHECK_OK(wcast_publisher_attach(NAME, 0, &publisher));
    for (uint64_t i = 0; i < 4; i++) {
        publish(publisher, &model, i);
        held[i] = snapshot_of(subscriber, 0);
    }
    for (uint64_t i = 0; i < 4; i++) {
        weights_check(held[i]->tensors, i);
        CHECK_OK(wcast_snapshot_release(held[i], NULL));
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

TEST(a_further_publisher_gets_slots_too_and_the_owner_builds_on_them) {
    job run;
    job_start(&run, test_device(), 0);
    join_child(SPAWN(further_publisher, 0));
    CHECK_EQ(publish_only(run.publisher, &run.learner, 0, 9), 5);
    pull(run.subscriber, &run.actor);
    tensor_check(&run.actor.tensors[0], 9);
    tensor_check(&run.actor.tensors[1], 3);
    job_end(&run);
}

TEST(a_single_slot_is_overwritten_once_its_readers_have_left) {
    job run;
    job_start(&run, test_device(), 1);
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *held = snapshot_of(run.subscriber, 0);
    CHECK_FAILS(publish_at_once(&run, 2, false), WCAST_ERR_TIMEOUT, "pins version 1");
    expect(run.subscriber, &run.actor, 1); /* nothing is lost */
    CHECK_OK(wcast_snapshot_release(held, NULL));
    CHECK_EQ(publish_only(run.publisher, &run.learner, 2, 5), 2);
    CHECK_EQ(pull(run.subscriber, &run.actor), 2);
    tensor_check(&run.actor.tensors[1], 1);
    tensor_check(&run.actor.tensors[2], 5);
    CHECK_EQ(channel_stats().slots, 1);
    job_end(&run);
}

TEST(a_cancelled_overwrite_leaves_no_version_and_actors_keep_theirs) {
    job run;
    const wcast_tensor *slot;
    const wcast_snapshot *snapshot;
    size_t count;
    job_start(&run, test_device(), 1);
    publish(run.publisher, &run.learner, 1);
    expect(run.subscriber, &run.actor, 1);
    CHECK_OK(wcast_publisher_claim(run.publisher, NULL, &slot, &count));
    tensor_set(&slot[0], 666);
    CHECK_OK(wcast_publisher_cancel(run.publisher));
    CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
    CHECK_EQ(pull(run.subscriber, &run.actor), 1);
    CHECK_FAILS(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot), WCAST_ERR_TIMEOUT,
                "first");
    weights_set(run.learner.tensors, 7);
    CHECK_EQ(publish_only(run.publisher, &run.learner, 1, 7), 2); /* which sets every tensor */
    expect(run.subscriber, &run.actor, 2);
    job_end(&run);
}

enum { DONE };

CHILD(restless_learner) {
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher = create(&model, WCAST_DEVICE_AUTO, 1);
    for (uint64_t seed = 1; !flag_value(DONE); seed++)
        publish(publisher, &model, seed);
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

TEST(readers_of_a_single_slot_get_whole_versions_from_a_learner_that_never_pauses) {
    weights model;
    weights_create(&model, test_device());
    pid_t learner = SPAWN(restless_learner, 0);
    wcast_subscriber *subscriber = subscribe(test_device());
    for (uint64_t seen = 0, last = 0; seen < 100; last = model.since.number) {
        seen += pull(subscriber, &model) != last;
        weights_check(model.tensors, (uint64_t)model.since.step);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    flag_raise(DONE);
    join_child(learner);
    weights_free(&model);
}

TEST(a_kept_version_can_be_pulled_until_it_is_released) {
    job run;
    wcast_kept kept;
    job_start(&run, test_device(), 0);
    for (uint64_t seed = 1; seed <= 6; seed++)
        CHECK_OK(publish_at_once(&run, seed, seed == 2 || seed == 4));
    CHECK_OK(wcast_subscriber_kept(run.subscriber, &kept));
    CHECK(kept.count == 2 && kept.versions[0] == 2 && kept.versions[1] == 4);
    for (const uint64_t *number = (const uint64_t[]){4, 6, 2, 4, 0}; *number; number++) {
        CHECK_OK(pull_number(&run, *number));
        CHECK_EQ(run.actor.since.number, *number);
        weights_check(run.actor.tensors, *number);
    }
    CHECK_FAILS(pull_number(&run, 5), WCAST_ERR_NOT_FOUND, "those that are: 2, 4, 6");
    CHECK_FAILS(pull_number(&run, 7), WCAST_ERR_NOT_FOUND, "version 7");
    weights_check(run.actor.tensors, 4);
    expect(run.subscriber, &run.actor, 6);

    CHECK_OK(wcast_publisher_release(run.publisher, 2, 0));
    CHECK_FAILS(wcast_publisher_release(run.publisher, 2, 0), WCAST_ERR_NOT_FOUND, "not kept");
    CHECK_OK(wcast_publisher_kept(run.publisher, &kept));
    CHECK(kept.count == 1 && kept.versions[0] == 4);
    CHECK_FAILS(pull_number(&run, 2), WCAST_ERR_NOT_FOUND, "those that are: 4, 6");
    job_end(&run);
}

TEST(going_back_undoes_partial_publishes) {
    job run;
    job_start(&run, test_device(), 0);
    CHECK_OK(publish_at_once(&run, 1, true));
    publish_only(run.publisher, &run.learner, 1, 2);
    publish_only(run.publisher, &run.learner, 3, 3);
    CHECK_EQ(pull(run.subscriber, &run.actor), 3);
    CHECK_OK(pull_number(&run, 1));
    weights_check(run.actor.tensors, 1);
    CHECK_EQ(pull(run.subscriber, &run.actor), 3);
    tensor_check(&run.actor.tensors[1], 2);
    tensor_check(&run.actor.tensors[3], 3);
    job_end(&run);
}

TEST(a_version_that_another_reader_pins_can_be_read_by_number) {
    job run;
    job_start(&run, test_device(), 0);
    wcast_subscriber *other = subscribe(test_device());
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *held = snapshot_of(other, 1);
    for (uint64_t seed = 2; seed < 5; seed++)
        publish(run.publisher, &run.learner, seed);
    CHECK_OK(pull_number(&run, 1));
    weights_check(run.actor.tensors, 1);
    CHECK_OK(wcast_snapshot_release(held, NULL));
    await_no_pins();
    CHECK_FAILS(pull_number(&run, 1), WCAST_ERR_NOT_FOUND, "those that are: 4");
    CHECK_OK(wcast_subscriber_close(other));
    job_end(&run);
}

TEST(a_channel_full_of_kept_versions_says_so_at_once) {
    for (uint32_t slots = 1; slots <= 2; slots++) {
        job run;
        job_start(&run, test_device(), slots);
        for (uint32_t i = 0; i < slots; i++)
            CHECK_OK(publish_at_once(&run, 1 + i, i == 0));
        CHECK_FAILS(
            wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, NULL, NULL),
            WCAST_ERR_LIMIT, "kept version");
        CHECK_OK(wcast_publisher_release(run.publisher, 1, 0));
        expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 9));
        job_end(&run);
    }
}

TEST(in_host_memory_a_kept_version_survives_its_publisher) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    CHECK_OK(publish_at_once(&run, 1, true));
    publish(run.publisher, &run.learner, 2);
    CHECK_OK(wcast_publisher_abandon(run.publisher));
    run.publisher = create(&run.learner, WCAST_HOST, 0);
    for (uint64_t seed = 3; seed < 6; seed++)
        publish(run.publisher, &run.learner, seed);
    CHECK_OK(pull_number(&run, 1));
    weights_check(run.actor.tensors, 1);
    job_end(&run);
}

CHILD(brief_learner) {
    weights model;
    weights_create(&model, test_device());
    wcast_publisher *publisher = create(&model, WCAST_DEVICE_AUTO, (uint32_t)argument);
    publish(publisher, &model, 1);
    CHECK_OK(wcast_publisher_wait_for_readers(publisher, 1, WCAST_FOREVER));
    /* A pull counts as read once it is queued, and would fail if this process ended before it. */
    flag_await(0, 1 + argument);
    publish(publisher, &model, 2);
    CHECK_OK(wcast_publisher_close(publisher));
    weights_free(&model);
}

TEST(an_actor_that_lags_gets_the_last_version_of_a_learner_that_has_exited) {
    for (long slots = 0; slots <= 1; slots++) {
        weights model;
        bool more;
        weights_create(&model, test_device());
        pid_t learner = SPAWN(brief_learner, slots);
        wcast_subscriber *subscriber = subscribe(test_device());
        expect(subscriber, &model, 1);
        flag_raise(0);
        join_child(learner);
        CHECK_OK(wcast_subscriber_follow(subscriber, &model.since, NULL, &more));
        CHECK(more);
        expect(subscriber, &model, 2);
        CHECK_OK(wcast_subscriber_follow(subscriber, &model.since, NULL, &more));
        CHECK(!more);
        CHECK_OK(wcast_subscriber_close(subscriber));
        weights_free(&model);
    }
}

/* Whether a reader may keep a snapshot of the newest version after so many kept ones. */
static bool can_keep_beside(uint32_t slots, int kept_count) {
    job run;
    const wcast_snapshot *snapshot;
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.keep = true;
    job_start(&run, test_device(), slots);
    for (int i = 0; i < kept_count; i++)
        CHECK_OK(wcast_publisher_publish(run.publisher, run.learner.tensors, WEIGHT_COUNT, &options,
                                         NULL));
    publish(run.publisher, &run.learner, 1);
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &snapshot));
    CHECK_EQ(snapshot->is_only_slot, slots == 1);
    bool answer = wcast_snapshot_can_be_kept(snapshot);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    job_end(&run);
    return answer;
}

TEST(a_snapshot_says_whether_the_learner_can_spare_its_slot) {
    CHECK(!can_keep_beside(1, 0));
    CHECK(can_keep_beside(2, 1));
    CHECK(can_keep_beside(7, 6));
    CHECK(can_keep_beside(8, 5));
    CHECK(!can_keep_beside(8, 6));
    CHECK(can_keep_beside(0, 47));
    CHECK(!can_keep_beside(0, 48));
    CHECK(!wcast_snapshot_can_be_kept(NULL));
}
