/* A channel's owner meets a fault at every step of creating, taking over, publishing, closing and
 * clearing up. On the simulator, touching a dead owner's device memory is an error. */
#include "cast.h"
#include "usage.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HAS_READ };
enum { SLOTS = 3 };

static const wcast_tensor other_tensor = {.name = "other", .dtype = WCAST_FLOAT32};

/* Reads what there is, as a process might that starts at any moment. */
static void watch(actor *reader, wcast_device device) {
    forbid_orphaned_memory();
    wcast_status status = reader->subscriber ? WCAST_OK : actor_open(reader, device, 0);
    if (status == WCAST_OK)
        status = actor_pull(reader);
    if (status != WCAST_OK)
        CHECK(status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST); /* no version yet */
    if (reader->subscriber && test_device() == WCAST_HOST)
        CHECK(reader->held.number >= versions_published());
}

/* Whether or not it gets the name, the victim must find the channel as it would have. */
static void try_rival(void) {
    learner rival;
    wcast_status status = learner_create(&rival, test_device(), SLOTS);
    if (status == WCAST_OK)
        learner_close(&rival);
    else if (status != WCAST_ERR_TIMEOUT)
        CHECK_FAILS(status, WCAST_ERR_EXISTS, "owner");
}

static void check_told_of_loss(actor *reader) {
    bool alive;
    CHECK_OK(wcast_subscriber_publisher_alive(reader->subscriber, &alive));
    CHECK(!alive);
    CHECK_FAILS(wcast_subscriber_wait(reader->subscriber, NULL, WCAST_FOREVER, NULL),
                WCAST_ERR_PEER_LOST, "died or closed");
}

/* Writes every slot, mostly by catching up, so that it would show if a spoilt one were trusted. */
static void succeed(actor *reader, wcast_device reads_on, wcast_device memory) {
    learner successor;
    const wcast_snapshot *held;
    if (!reader->subscriber)
        forget_versions();
    CHECK_OK(learner_create(&successor, memory, SLOTS));
    CHECK_OK(learner_publish(&successor, PAYLOAD_ALL));
    if (!reader->subscriber)
        CHECK_OK(actor_open(reader, reads_on, WCAST_FOREVER));
    CHECK_OK(actor_catch_up(reader));
    CHECK_OK(wcast_subscriber_snapshot(reader->subscriber, 0, &held));
    for (int i = 0; i < 3; i++) {
        CHECK_OK(learner_publish(&successor, 1 << i));
        CHECK_OK(actor_catch_up(reader));
    }
    check_version(held->tensors, held->version);
    CHECK_OK(wcast_snapshot_release(held, NULL));
    actor_close(reader);
    learner_close(&successor);
}

static void outlive(actor *reader, wcast_device reads_on, wcast_device memory) {
    while (victim_run()) {
        if (victim_is_stopped())
            try_rival();
        watch(reader, reads_on);
    }
    if (reader->subscriber) {
        watch(reader, reads_on);
        check_told_of_loss(reader);
    }
    succeed(reader, reads_on, memory);
}

static void live_as_owner(wcast_device memory, uint32_t slots) {
    learner self;
    SURVIVE(learner_create(&self, memory, slots));
    victim_yield();
    SURVIVE(learner_publish(&self, PAYLOAD_ALL));
    victim_yield();
    SURVIVE(learner_publish(&self, 1));
    victim_yield();
    SURVIVE(learner_cancel(&self));
    SURVIVE(learner_publish_in_place(&self, 2));
    victim_yield();
    victim_begins("close");
    learner_close(&self);
    if (memory != WCAST_HOST)
        victim_keeps_resources();
}

static void own(void) {
    live_as_owner(test_device(), SLOTS);
}

static void actor_from_the_start(void) {
    outlive(&(actor){0}, test_device(), test_device());
}
SWEEPS(a_creator, actor_from_the_start, own)

static void actor_of_a_predecessor(void) {
    learner predecessor;
    actor reader;
    CHECK_OK(learner_create(&predecessor, WCAST_HOST, SLOTS));
    CHECK_OK(actor_open(&reader, test_device(), 0));
    CHECK_OK(learner_publish(&predecessor, PAYLOAD_ALL));
    CHECK_OK(learner_publish(&predecessor, 4));
    CHECK_OK(actor_catch_up(&reader));
    learner_close(&predecessor);
    outlive(&reader, test_device(), WCAST_HOST);
}

static void own_the_same_slots(void) {
    live_as_owner(WCAST_HOST, SLOTS);
}
SWEEPS(a_successor_who_keeps_the_slots, actor_of_a_predecessor, own_the_same_slots)

static void own_other_slots(void) {
    live_as_owner(test_device(), SLOTS + 1);
}
SWEEPS(a_successor_who_replaces_the_slots, actor_of_a_predecessor, own_other_slots)

/* An owner that cannot learn whether its device memory is mapped leaves it to the cleanup thread,
 * or to its next close if that comes first. */
static void close_for_good(learner *self) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = test_device();
    wcast_publisher *next;
    victim_begins("close");
    learner_close(self);
    if (fault_struck(FAULT_FAIL)) {
        CHECK_OK(wcast_publisher_create("next", &other_tensor, 1, &options, &next));
        CHECK_OK(wcast_publisher_close(next));
    }
}

/* Its own actor on the CPU sets the mirror thread to work while the victim runs. */
static void own_with_a_mirror(void) {
    learner self;
    actor reader;
    require_gpus(1);
    SURVIVE(learner_create(&self, test_device(), SLOTS));
    SURVIVE(actor_open(&reader, WCAST_HOST, WCAST_FOREVER));
    for (unsigned mask = PAYLOAD_ALL; mask; mask /= 2) {
        SURVIVE(learner_publish(&self, mask));
        SURVIVE(actor_catch_up(&reader));
        victim_yield();
    }
    victim_begins("close");
    actor_close(&reader);
    close_for_good(&self);
}

static void actor_on_the_cpu(void) {
    outlive(&(actor){0}, WCAST_HOST, test_device());
}
SWEEPS(an_owner_of_a_host_mirror, actor_on_the_cpu, own_with_a_mirror)

/* Leaves every kind of file. No record has its step, so an actor that reads it fails. */
CHILD(killed_job) {
    payload weights = payload_create(test_device());
    wcast_publisher *publisher;
    actor reader;
    CHECK_OK(payload_own(&weights, 0, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 12345));
    CHECK_OK(actor_open(&reader, WCAST_HOST, WCAST_FOREVER));
    raise(SIGKILL);
}

/* What nobody holds counts as absent, and the next create clears it, whatever its tensors. */
static void check_absent(void) {
    actor reader;
    wcast_publisher *publisher;
    CHECK_FAILS(actor_open(&reader, WCAST_HOST, 0), WCAST_ERR_TIMEOUT, "to be created");
    CHECK_OK(wcast_publisher_create(CHANNEL, &other_tensor, 1, NULL, &publisher));
    CHECK(shared_files() == 6 || fault_struck(FAULT_FAIL)); /* the rest then goes at the close */
    CHECK_OK(wcast_publisher_close(publisher));
}

static void leave_a_killed_job(void) {
    int status;
    CHECK(waitpid(SPAWN(killed_job, 0), &status, 0) > 0);
    CHECK_EQ(status, SIGKILL);
    CHECK(shared_files() >= 2);
}

static void passers_by_after_a_killed_job(void) {
    leave_a_killed_job();
    while (victim_run()) {
        actor reader = {0};
        watch(&reader, test_device());
        actor_close(&reader);
    }
    check_absent();
}

static void own_alone(void) {
    learner self;
    SURVIVE(learner_create(&self, test_device(), SLOTS));
    SURVIVE(learner_publish(&self, PAYLOAD_ALL));
    close_for_good(&self);
}
SWEEPS(an_owner_who_clears_up, passers_by_after_a_killed_job, own_alone)

/* The name comes into use again while the collector is stopped, unless it holds the old file. */
static void job_that_restarts(void) {
    learner owner = {0};
    actor reader;
    leave_a_killed_job();
    while (victim_run())
        if (victim_is_stopped() && learner_create(&owner, test_device(), SLOTS) == WCAST_OK)
            CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    CHECK_OK(wcast_objects_collect(NULL, NULL));
    if (owner.publisher) {
        CHECK_OK(actor_open(&reader, test_device(), 0));
        CHECK_OK(actor_catch_up(&reader));
        actor_close(&reader);
        learner_close(&owner);
    }
}

static void collect(void) {
    SURVIVE(wcast_objects_collect(NULL, NULL));
}
SWEEPS(a_collector, job_that_restarts, collect)

static void owner_who_leaves_first(void) {
    learner owner;
    long before = flag_value(HAS_READ);
    CHECK_OK(learner_create(&owner, WCAST_HOST, SLOTS));
    CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    while (victim_run() && flag_value(HAS_READ) == before) {
    }
    learner_close(&owner);
    while (victim_run()) {
    }
    check_absent();
}

static void act_last(void) {
    actor self;
    SURVIVE(actor_open(&self, test_device(), 0));
    SURVIVE(actor_pull(&self));
    flag_raise(HAS_READ);
    victim_yield();
    SURVIVE(actor_pull(&self)); /* the last version stays readable */
    victim_begins("close");
    actor_close(&self);
}
SWEEPS(the_last_actor, owner_who_leaves_first, act_last)
