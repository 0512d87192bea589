/* An actor is stopped at every step of opening and pulling, and meanwhile the owner of the slots is
 * killed. The simulator counts each access to a dead owner's memory, and may make it a fault. */
#include "cast.h"

#include <unistd.h>

#ifdef TEST_CUDA
#include <gpusim.h>
#else
#define gpusim_counter(name, index) 0
#endif

enum { OWNER_READY };

static bool orphans_fault, pulls_to_host;

static void owner_who_is_killed(void) {
    long before = flag_value(OWNER_READY);
    pid_t child = fork_bound();
    if (child == 0) {
        learner owner;
        CHECK_OK(learner_create(&owner, test_device(), 0));
        CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
        flag_raise(OWNER_READY);
        pause();
    }
    flag_await(OWNER_READY, before + 1);
    victim_run();
    kill_child(child);
    while (victim_run()) {
    }
    CHECK_OK(wcast_objects_collect(NULL, NULL));
}

static void check_nothing_is_held(actor *self) {
    wcast_version newest;
    CHECK(!wcast_subscriber_is_current(self->subscriber, &self->held));
    CHECK_OK(wcast_subscriber_version(self->subscriber, &newest));
    CHECK_EQ(newest.number, 0);
    CHECK(actor_pull(self) != WCAST_OK);
    CHECK_EQ(self->held.number, 0);
}

/* A pull has either read all of its bytes while their owner lived, or counts for nothing. */
static void pull_from_the_doomed(actor *self) {
    wcast_status status = actor_pull(self);
    if (status == WCAST_OK) {
        CHECK_EQ(gpusim_counter("orphan_accesses", 0), 0);
        return;
    }
    CHECK(!pulls_to_host || self->held.number == 0);
    CHECK(test_device() != WCAST_HOST && fault_struck(FAULT_STOP));
    CHECK(status == WCAST_ERR_PEER_LOST || (orphans_fault && status == WCAST_ERR_DEVICE));
    check_nothing_is_held(self);
}

static void act(void) {
    actor self = {.weights = payload_create(pulls_to_host ? WCAST_HOST : test_device())};
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.timeout_ns = 0;
    if (orphans_fault)
        forbid_orphaned_memory();
    wcast_status status = wcast_subscriber_open(CHANNEL, &options, &self.subscriber);
    if (status == WCAST_OK) {
        victim_begins("pull");
        pull_from_the_doomed(&self);
        CHECK_OK(wcast_subscriber_close(self.subscriber));
    } else {
        CHECK(fault_struck(FAULT_STOP) && status == WCAST_ERR_TIMEOUT);
    }
    if (orphans_fault)
        victim_keeps_resources(); /* after a device error its weights cannot be freed */
    else
        payload_free(&self.weights);
}

TEST(a_dead_owners_memory_keeps_its_bytes) {
    sweep(FAULT_STOP, owner_who_is_killed, act);
}

TEST(a_dead_owners_memory_faults) {
    orphans_fault = true;
    sweep(FAULT_STOP, owner_who_is_killed, act);
}

/* Such a pull goes through the bounce, and ends within its call. */
TEST(the_tensors_are_on_the_host) {
    pulls_to_host = true;
    sweep(FAULT_STOP, owner_who_is_killed, act);
}
