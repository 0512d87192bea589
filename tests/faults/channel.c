/* An actor, and an attached publisher, meet a fault at every step of their lives, while the
 * channel's owner carries on or is replaced. owner.c has the owner's own faults. */
#include "cast.h"

enum { SLOTS = 4 };

static void open_channel(learner *owner, actor *reader) {
    CHECK_OK(learner_create(owner, test_device(), SLOTS));
    CHECK_OK(learner_publish(owner, PAYLOAD_ALL));
    CHECK_OK(actor_open(reader, test_device(), 0));
}

/* Publishing goes on while all slots but two are pinned here, so none is lost to anyone else. */
static void check_slots_and_close(learner *owner, actor *reader) {
    const wcast_snapshot *held[SLOTS - 2];
    for (int i = 0; i < SLOTS - 2; i++) {
        CHECK_OK(learner_publish(owner, 1 << i));
        CHECK_OK(wcast_subscriber_snapshot(reader->subscriber, 0, &held[i]));
    }
    for (int i = 0; i < 3; i++) {
        CHECK_OK(learner_publish(owner, 1 << i));
        CHECK_OK(actor_catch_up(reader));
    }
    for (int i = 0; i < SLOTS - 2; i++) {
        check_version(held[i]->tensors, held[i]->version);
        CHECK_OK(wcast_snapshot_release(held[i], NULL));
    }
    actor_close(reader);
    learner_close(owner);
}

/* An odd count, so that the slot which was the head is the next to be claimed. */
static int publishes_due(void) {
    return victim_is_stopped() ? SLOTS + 1 : 1;
}

/* The victim always resumes while a slot is being written. */
static void owner_with_an_actor(void) {
    learner owner;
    actor reader;
    open_channel(&owner, &reader);
    for (bool present = true; present;) {
        CHECK_OK(learner_scribble(&owner));
        present = victim_run();
        CHECK_OK(wcast_publisher_cancel(owner.publisher));
        for (int i = publishes_due(); i > 0; i--)
            CHECK_OK(learner_publish(&owner, 1 + versions_published() % 6));
        CHECK_OK(actor_catch_up(&reader));
    }
    check_slots_and_close(&owner, &reader);
}

static void act(void) {
    actor self;
    const wcast_snapshot *snapshot;
    SURVIVE(actor_open(&self, test_device(), WCAST_FOREVER));
    SURVIVE(actor_catch_up(&self));
    victim_yield();
    SURVIVE(wcast_subscriber_wait(self.subscriber, NULL, WCAST_FOREVER, NULL));
    SURVIVE(wcast_subscriber_snapshot(self.subscriber, WCAST_FOREVER, &snapshot));
    victim_yield();
    SURVIVE(actor_catch_up(&self));
    victim_begins("close");
    actor_close(&self);
    check_version(snapshot->tensors, snapshot->version);
    SURVIVE(wcast_snapshot_release(snapshot, NULL));
}
SWEEPS(an_actor, owner_with_an_actor, act)

/* A wait that times out leaves the mark of a sleeper, so the victim's next publish wakes early. And
 * if the victim never commits that version, the next wait polls for it in vain. */
static bool run_between_waits(const actor *reader) {
    wcast_version newest;
    CHECK_OK(wcast_subscriber_version(reader->subscriber, &newest));
    wcast_status status = wcast_subscriber_wait(reader->subscriber, &newest, 1000, NULL);
    CHECK(status == WCAST_OK || status == WCAST_ERR_TIMEOUT);
    bool is_present = victim_run();
    status = wcast_subscriber_wait(reader->subscriber, &newest, 20000, NULL);
    CHECK(status == WCAST_OK || status == WCAST_ERR_TIMEOUT);
    return is_present;
}

static void owner_with_a_partner(void) {
    learner owner;
    actor reader;
    open_channel(&owner, &reader);
    while (run_between_waits(&reader)) {
        for (int i = publishes_due(); i > 0; i--) {
            CHECK_OK(actor_catch_up(&reader));
            wcast_status status = learner_publish(&owner, 1 + versions_published() % 6);
            if (status != WCAST_OK && victim_is_stopped())
                CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "another publisher to finish");
            else
                CHECK_OK(status);
        }
    }
    CHECK_OK(actor_catch_up(&reader));
    check_slots_and_close(&owner, &reader);
}

static void publish_attached(void) {
    learner self;
    SURVIVE(learner_attach(&self));
    SURVIVE(learner_publish(&self, 1));
    victim_yield();
    SURVIVE(learner_publish(&self, PAYLOAD_ALL));
    victim_yield();
    SURVIVE(learner_cancel(&self));
    SURVIVE(learner_publish_in_place(&self, 6));
    victim_begins("close");
    learner_close(&self);
}
SWEEPS(an_attached_publisher, owner_with_a_partner, publish_attached)

/* A successor cannot replace the slots under a publisher that has the writer lock. */
static void replace_owner(learner *owner, wcast_device memory) {
    learner_close(owner);
    wcast_status status = learner_create(owner, memory, SLOTS + 1);
    if (status != WCAST_OK) {
        CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "another publisher to finish");
        return;
    }
    uint64_t version;
    CHECK_OK(wcast_publisher_version(owner->publisher, &version));
    if (version == 0)
        forget_versions();
    CHECK_OK(learner_publish(owner, PAYLOAD_ALL));
}

/* The victim counts only if its locks are on the file that now has the name. */
static void check_participants(int count) {
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(CHANNEL, &stats));
    CHECK_EQ(stats->participants, count);
    wcast_stats_free(stats);
}

/* Without a reader of the scene's, the channel ends and begins anew unless the victim holds it. */
static void play_take_over(wcast_device memory, bool has_reader) {
    learner owner;
    actor reader = {0};
    CHECK_OK(learner_create(&owner, memory, SLOTS));
    CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    if (has_reader)
        CHECK_OK(actor_open(&reader, test_device(), 0));
    while (victim_run()) {
        if (has_reader)
            CHECK_OK(actor_catch_up(&reader));
        if (victim_is_stopped())
            replace_owner(&owner, memory);
        else
            check_participants(1 + has_reader + (owner.publisher != NULL));
        for (int i = 0; owner.publisher && i < SLOTS; i++)
            CHECK_OK(learner_publish(&owner, 1 + i));
    }
    if (has_reader)
        CHECK_OK(actor_catch_up(&reader));
    actor_close(&reader);
    if (owner.publisher)
        learner_close(&owner);
}

static void take_over_with_nobody_else(void) {
    play_take_over(test_device(), false);
}

TEST(an_actor_is_stopped_through_a_take_over) {
    sweep(FAULT_STOP, take_over_with_nobody_else, act);
}

static void take_over_on_the_host(void) {
    play_take_over(WCAST_HOST, true);
}

TEST(an_attached_publisher_is_stopped_through_a_take_over) {
    sweep(FAULT_STOP, take_over_on_the_host, publish_attached);
}
