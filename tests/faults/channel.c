/* An actor, and an attached publisher, meet a fault at every step of their lives, while the
 * channel's owner carries on or is replaced. owner.c has the owner's own faults. */
#include "cast.h"

enum { SLOTS = 4 };

/* Publishing goes on while all slots but two are pinned here, so none is lost to anyone else. */
static void check_all_slots_are_back(learner *owner, actor *reader) {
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
}

static void publish_on(learner *owner, actor *reader, int count, bool may_lack_turn) {
    for (int i = 0; i < count; i++) {
        CHECK_OK(actor_catch_up(reader));
        wcast_status status = learner_publish(owner, 1 + versions_published() % 6);
        if (status != WCAST_OK && may_lack_turn)
            CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "another publisher's turn");
        else
            CHECK_OK(status);
    }
}

static void play_owner(bool victim_publishes) {
    learner owner;
    actor reader;
    CHECK_OK(learner_create(&owner, test_device(), SLOTS));
    CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    CHECK_OK(actor_open(&reader, test_device(), 0));
    /* A stopped victim sees every slot that it has not pinned written over. */
    while (victim_run())
        publish_on(&owner, &reader, victim_is_stopped() ? SLOTS : 1,
                   victim_publishes && victim_is_stopped());
    CHECK_OK(actor_catch_up(&reader));
    check_all_slots_are_back(&owner, &reader);
    actor_close(&reader);
    learner_close(&owner);
}

static void owner_with_an_actor(void) {
    play_owner(false);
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

static void owner_with_a_partner(void) {
    play_owner(true);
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

/* A successor cannot replace the slots under a publisher that has the turn. */
static void replace_owner(learner *owner, wcast_device memory) {
    learner_close(owner);
    wcast_status status = learner_create(owner, memory, SLOTS + 1);
    if (status != WCAST_OK) {
        CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "another publisher's turn");
        return;
    }
    uint64_t version;
    CHECK_OK(wcast_publisher_version(owner->publisher, &version));
    if (version == 0)
        forget_versions();
    CHECK_OK(learner_publish(owner, PAYLOAD_ALL));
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
