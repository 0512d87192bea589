/* The learner and an actor of a single slot meet a fault at every step. */
#include "cast.h"

#include <unistd.h>

static bool must_persist(wcast_status status) {
    if (status != WCAST_ERR_TIMEOUT)
        return victim_must_retry(status);
    usleep(200); /* an unpin on a GPU takes a moment */
    victim_yield();
    return true;
}

/* As SURVIVE, for a call that also times out while the scene has the slot. */
#define PERSIST(call)                                                                              \
    do                                                                                             \
        victim_begins(#call);                                                                      \
    while (must_persist(call))

static bool is_empty(wcast_status status) {
    return status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST;
}

/* With or without a version in the slot, the actor has one that is whole, or never had any. */
static void read_what_there_is(actor *reader) {
    wcast_status status = actor_pull(reader);
    CHECK(status == WCAST_OK || (is_empty(status) && reader->held.number == 0));
}

static void check_recovery_and_close(learner *owner, actor *reader) {
    owner->timeout_ns = WCAST_FOREVER;
    for (unsigned mask = PAYLOAD_ALL; mask; mask /= 2) {
        CHECK_OK(learner_publish(owner, mask));
        CHECK_OK(actor_catch_up(reader));
    }
    actor_close(reader);
    learner_close(owner);
}

/* A snapshot that it gets while the learner is stopped is held while the learner goes on. */
static void actor_of_a_single_slot(void) {
    actor reader = {0};
    learner successor;
    const wcast_snapshot *held = NULL;
    forbid_orphaned_memory();
    while (victim_run()) {
        if (held)
            check_version(held->tensors, held->version);
        CHECK_OK(wcast_snapshot_release(held, NULL));
        held = NULL;
        if (!reader.subscriber && actor_open(&reader, test_device(), 0) != WCAST_OK)
            continue;
        read_what_there_is(&reader);
        if (victim_is_stopped()) {
            wcast_status status = wcast_subscriber_snapshot(reader.subscriber, 0, &held);
            CHECK(status == WCAST_OK || is_empty(status));
        }
    }
    CHECK_OK(wcast_snapshot_release(held, NULL));
    if (reader.subscriber)
        read_what_there_is(&reader);
    else
        forget_versions();
    CHECK_OK(learner_create(&successor, test_device(), 1));
    if (!reader.subscriber)
        CHECK_OK(actor_open(&reader, test_device(), 0));
    read_what_there_is(&reader);
    check_recovery_and_close(&successor, &reader);
}

static void overwrite(void) {
    learner self;
    SURVIVE(learner_create(&self, test_device(), 1));
    victim_yield();
    PERSIST(learner_publish(&self, PAYLOAD_ALL));
    victim_yield();
    PERSIST(learner_publish(&self, 1));
    victim_yield();
    PERSIST(learner_cancel(&self));
    victim_yield();
    PERSIST(learner_publish_in_place(&self, PAYLOAD_ALL));
    victim_yield();
    PERSIST(learner_publish(&self, 6));
    victim_yield();
    victim_begins("close");
    learner_close(&self);
    if (test_device() != WCAST_HOST)
        victim_keeps_resources();
}
SWEEPS(a_learner_with_a_single_slot, actor_of_a_single_slot, overwrite)

/* Only an actor that was stopped can be in the way, and the version then stays readable. */
static bool got_the_slot(wcast_status status, actor *reader) {
    if (status == WCAST_OK)
        return true;
    CHECK(victim_is_stopped());
    CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "pins version");
    CHECK_OK(actor_catch_up(reader));
    return false;
}

/* The victim resumes while the slot is being written every other time, and after each stop. */
static void owner_of_a_single_slot(void) {
    learner owner;
    actor reader;
    CHECK_OK(learner_create(&owner, test_device(), 1));
    CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    CHECK_OK(actor_open(&reader, test_device(), 0));
    for (bool present = true, writes = false; present; writes = !writes || victim_is_stopped()) {
        bool has_claim = writes && got_the_slot(learner_scribble(&owner), &reader);
        present = victim_run();
        owner.timeout_ns = victim_is_stopped() ? 0 : WCAST_FOREVER;
        if (has_claim)
            CHECK_OK(wcast_publisher_cancel(owner.publisher));
        if (got_the_slot(learner_publish(&owner, PAYLOAD_ALL), &reader))
            CHECK_OK(actor_catch_up(&reader));
    }
    check_recovery_and_close(&owner, &reader);
}

static wcast_status look_at_the_slot(const actor *self, const wcast_snapshot **snapshot) {
    wcast_status status = wcast_subscriber_snapshot(self->subscriber, 0, snapshot);
    if (status == WCAST_OK)
        check_version((*snapshot)->tensors, (*snapshot)->version);
    return status;
}

static void act(void) {
    actor self;
    SURVIVE(actor_open(&self, test_device(), WCAST_FOREVER));
    PERSIST(actor_pull(&self));
    victim_yield();
    PERSIST(wcast_subscriber_wait(self.subscriber, NULL, 0, NULL));
    PERSIST(actor_pull(&self));
    victim_yield();
    PERSIST(actor_pull(&self));
    victim_yield();
    const wcast_snapshot *snapshot;
    PERSIST(look_at_the_slot(&self, &snapshot));
    victim_begins("close");
    actor_close(&self);
    if (wcast_snapshot_release(snapshot, NULL) != WCAST_OK) { /* no yield, with the pin held */
        CHECK(fault_struck(FAULT_FAIL));
        CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    }
}
SWEEPS(an_actor_of_a_single_slot, owner_of_a_single_slot, act)
