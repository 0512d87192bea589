/* An owner, an attached publisher and an actor each meet a fault at every step, while slots are
 * added, kept, read by number and given back. */
#include "cast.h"
#include "usage.h"

#include "channel/idle.h"

enum { SLOTS_LIE_IDLE }; /* odd while the scene must hold no snapshot */
enum { MOST_HELD = 16 };

/* Snapshots, each of which makes the learner look for another slot. */
typedef struct hoard {
    const wcast_snapshot *snapshots[MOST_HELD];
    size_t count;
} hoard;

static wcast_status hoard_version(hoard *held, const actor *reader, uint64_t number) {
    CHECK(held->count < MOST_HELD);
    wcast_status status =
        wcast_subscriber_snapshot_of(reader->subscriber, number, 0, &held->snapshots[held->count]);
    held->count += status == WCAST_OK;
    return status;
}

static void check_hoard(const hoard *held) {
    for (size_t i = 0; i < held->count; i++)
        check_version(held->snapshots[i]->tensors, held->snapshots[i]->version);
}

static void release_hoard(hoard *held) {
    while (held->count > 0)
        CHECK_OK(wcast_snapshot_release(held->snapshots[--held->count], NULL));
}

/* Whatever is listed as kept is visible and whole. Returns how many are. */
static size_t check_kept(actor *reader, wcast_kept *kept) {
    CHECK_OK(wcast_subscriber_kept(reader->subscriber, kept));
    for (size_t i = 0; i < kept->count; i++)
        CHECK_OK(actor_pull_number(reader, kept->versions[i]));
    return kept->count;
}

static void release_kept(learner *owner) {
    wcast_kept kept;
    CHECK_OK(wcast_publisher_kept(owner->publisher, &kept));
    for (size_t i = 0; i < kept.count; i++)
        CHECK_OK(wcast_publisher_release(owner->publisher, kept.versions[i], WCAST_FOREVER));
}

/* The channel grows and shrinks as it should, so no slot, pin or file was lost. A file that could
 * not be removed goes with the channel. */
static void check_recovery_and_close(learner *owner, actor *reader) {
    hoard held = {0};
    owner->timeout_ns = WCAST_FOREVER;
    release_kept(owner);
    for (int i = 0; i < 3; i++) {
        CHECK_OK(learner_publish(owner, 1 << i));
        CHECK_OK(actor_catch_up(reader));
        CHECK_OK(hoard_version(&held, reader, 0));
    }
    check_hoard(&held);
    release_hoard(&held);
    await_slot_count(owner->publisher, WC_SLOTS_AT_REST);
    int files_per_slot = test_device() == WCAST_HOST ? 2 : 1; /* one is for its meta */
    CHECK(shared_files() == 2 + files_per_slot * WC_SLOTS_AT_REST || fault_struck(FAULT_FAIL));
    CHECK_OK(learner_publish(owner, 3));
    CHECK_OK(actor_catch_up(reader));
    actor_close(reader);
    learner_close(owner);
}

/* A victim's part. It keeps one version, so with the scene's snapshots it needs four slots. */
static void grow_and_shrink(learner *self) {
    self->timeout_ns = WCAST_FOREVER;
    SURVIVE(learner_publish(self, PAYLOAD_ALL | AND_KEEP));
    uint64_t kept;
    CHECK_OK(wcast_publisher_version(self->publisher, &kept));
    victim_yield();
    SURVIVE(learner_publish(self, 1));
    await_planned_slot(self->publisher);
    victim_yield();
    SURVIVE(learner_publish(self, 2));
    victim_yield();
    SURVIVE(learner_publish_in_place(self, 4));
    CHECK(slot_count(self->publisher) >= 4 || fault_struck(FAULT_STOP) || fault_struck(FAULT_FAIL));
    SURVIVE(wcast_publisher_release(self->publisher, kept, WCAST_FOREVER));
    flag_raise(SLOTS_LIE_IDLE);
    victim_yield();
    victim_begins("giving back");
    await_slot_count(self->publisher, WC_SLOTS_AT_REST);
    flag_raise(SLOTS_LIE_IDLE);
    victim_yield();
    SURVIVE(learner_publish(self, 3));
    victim_yield();
    SURVIVE(learner_publish(self, 5)); /* into a slot that comes again */
    victim_yield();
    victim_begins("close");
    learner_close(self);
}

/* The flag outlasts a play, and a victim may have been killed with it odd. */
static void begin_play(void) {
    if (flag_value(SLOTS_LIE_IDLE) % 2)
        flag_raise(SLOTS_LIE_IDLE);
}

/* A scene's part: reads all that can be read, and then holds on to the newest or lets all go. */
static void read_everything(actor *reader, hoard *held) {
    wcast_kept kept;
    wcast_status status = actor_pull(reader);
    if (status == WCAST_OK) {
        check_hoard(held);
        check_kept(reader, &kept);
        status = hoard_version(held, reader, 0);
    }
    CHECK(status == WCAST_OK || status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST);
    if (flag_value(SLOTS_LIE_IDLE) % 2)
        release_hoard(held);
}

static void actor_of_a_growing_channel(void) {
    actor reader = {0};
    hoard held = {0};
    learner successor;
    wcast_kept kept;
    begin_play();
    forbid_orphaned_memory();
    while (victim_run())
        if (reader.subscriber || actor_open(&reader, test_device(), 0) == WCAST_OK)
            read_everything(&reader, &held);
    bool survives = reader.subscriber && test_device() == WCAST_HOST;
    if (survives)
        read_everything(&reader, &held);
    if (!reader.subscriber)
        forget_versions();
    CHECK_OK(learner_create(&successor, test_device(), 0)); /* beside the old pins */
    successor.timeout_ns = WCAST_FOREVER;
    CHECK_OK(learner_publish(&successor, PAYLOAD_ALL));
    if (!reader.subscriber)
        CHECK_OK(actor_open(&reader, test_device(), 0));
    size_t count = check_kept(&reader, &kept);
    if (survives && versions_published() >= 2 && versions_published() <= 4)
        CHECK_EQ(count, 1); /* it had published the kept one, and not yet released it */
    if (survives)
        check_hoard(&held);
    release_hoard(&held);
    check_recovery_and_close(&successor, &reader);
}

static void own_a_growing_channel(void) {
    learner self;
    SURVIVE(learner_create(&self, test_device(), 0));
    grow_and_shrink(&self);
    if (test_device() != WCAST_HOST)
        victim_keeps_resources();
}
SWEEPS(an_owner_of_growing_slots, actor_of_a_growing_channel, own_a_growing_channel)

static void open_channel(learner *owner, actor *reader) {
    CHECK_OK(learner_create(owner, test_device(), 0));
    owner->timeout_ns = WCAST_FOREVER;
    CHECK_OK(learner_publish(owner, PAYLOAD_ALL));
    CHECK_OK(actor_open(reader, test_device(), 0));
    CHECK_OK(actor_pull(reader));
}

/* On a GPU the owner's thread adds and gives back the victim's slots. */
static void owner_with_a_growing_partner(void) {
    learner owner;
    actor reader;
    hoard held = {0};
    begin_play();
    open_channel(&owner, &reader);
    while (victim_run())
        read_everything(&reader, &held);
    read_everything(&reader, &held);
    CHECK_OK(learner_publish(&owner, 6));
    check_hoard(&held);
    release_hoard(&held);
    check_recovery_and_close(&owner, &reader);
}

static void attach_to_a_growing_channel(void) {
    learner self;
    SURVIVE(learner_attach(&self));
    grow_and_shrink(&self);
}
SWEEPS(a_partner_in_growing_slots, owner_with_a_growing_partner, attach_to_a_growing_channel)

/* Publishes wherever the victim stands, unless that holds the writer lock. So it removes the slot
 * that the victim is adding, and adds its own with the same index. */
static void owner_who_overtakes_a_partner(void) {
    learner owner;
    actor reader;
    hoard held = {0};
    if (test_device() != WCAST_HOST)
        skip("device memory is not added ahead of need");
    open_channel(&owner, &reader);
    CHECK_OK(hoard_version(&held, &reader, 0));
    owner.timeout_ns = 0;
    for (bool present = true; present;) {
        present = victim_run();
        CHECK_OK(actor_pull(&reader)); /* the victim may not have recorded its last version yet */
        wcast_status status = learner_publish(&owner, 2);
        CHECK(status == WCAST_OK || (status == WCAST_ERR_TIMEOUT && victim_is_stopped()));
        await_planned_slot(owner.publisher);
        CHECK_OK(actor_pull(&reader));
        CHECK_OK(hoard_version(&held, &reader, 0));
        check_hoard(&held);
    }
    release_hoard(&held);
    check_recovery_and_close(&owner, &reader);
}

static void add_ahead_of_need(void) {
    learner self;
    SURVIVE(learner_attach(&self));
    self.timeout_ns = WCAST_FOREVER;
    SURVIVE(learner_publish(&self, PAYLOAD_ALL));
    await_planned_slot(self.publisher);
    CHECK(slot_count(self.publisher) >= 3 || fault_struck(FAULT_FAIL) || fault_struck(FAULT_STOP));
    SURVIVE(learner_publish(&self, 1));
    learner_close(&self);
}

static bool is_on_slot_thread(const char *call, const char *site, unsigned visit) {
    (void)site;
    return !call && visit <= 3;
}

static void sweep_slot_thread(fault kind) {
    sweep_only(is_on_slot_thread);
    sweep(kind, owner_who_overtakes_a_partner, add_ahead_of_need);
}

TEST(a_thread_that_adds_a_slot_ahead_of_need_is_killed) {
    sweep_slot_thread(FAULT_KILL);
}

TEST(a_thread_that_adds_a_slot_ahead_of_need_is_stopped) {
    sweep_slot_thread(FAULT_STOP);
}

TEST(a_thread_that_adds_a_slot_ahead_of_need_meets_a_failure) {
    sweep_slot_thread(FAULT_FAIL);
}

/* Gives back every slot that it can, and then makes new ones under the same indices. */
static void renew_slots(learner *owner) {
    release_kept(owner);
    CHECK_OK(learner_publish(owner, 1));
    const wc_writer *writer = &owner->publisher->writer;
    for (; wc_bit_count(wc_writer_free_slots(writer)) > 1; usleep(200)) {
        backdate_slots(owner->publisher);
        wake_slot_threads(owner->publisher);
    }
    for (unsigned mask = 2; mask < 5; mask++)
        CHECK_OK(learner_publish(owner, mask | AND_KEEP));
    CHECK_OK(learner_publish(owner, 5));
}

/* The victim always resumes while a slot is being written. */
static void owner_who_renews_its_slots(void) {
    learner owner;
    actor reader;
    open_channel(&owner, &reader);
    for (bool present = true; present;) {
        renew_slots(&owner);
        CHECK_OK(learner_scribble(&owner));
        present = victim_run();
        CHECK_OK(wcast_publisher_cancel(owner.publisher));
    }
    check_recovery_and_close(&owner, &reader);
}

/* A version that was listed can have gone only while this process stood still. */
static wcast_status read_kept(actor *self, size_t index, const wcast_snapshot **snapshot) {
    for (;;) {
        wcast_kept kept;
        bool had_stopped = fault_struck(FAULT_STOP);
        wcast_status status = wcast_subscriber_kept(self->subscriber, &kept);
        if (status != WCAST_OK)
            return status;
        CHECK_EQ(kept.count, 3);
        uint64_t number = kept.versions[index];
        status = snapshot ? wcast_subscriber_snapshot_of(self->subscriber, number, 0, snapshot)
                          : actor_pull_number(self, number);
        CHECK(status != WCAST_OK || !snapshot || (*snapshot)->version.number == number);
        if (status != WCAST_ERR_NOT_FOUND || had_stopped == fault_struck(FAULT_STOP))
            return status;
    }
}

/* After a failure it may have fallen back on a mirror, which lags behind what is kept. */
static wcast_status open_on_the_slots(actor *self) {
    wcast_transport transport;
    wcast_status status = actor_open(self, test_device(), WCAST_FOREVER);
    if (status != WCAST_OK)
        return status;
    CHECK_OK(wcast_subscriber_transport(self->subscriber, &transport));
    if (transport.route != WCAST_ROUTE_HOST_MIRROR)
        return WCAST_OK;
    actor_close(self);
    return actor_open(self, test_device(), WCAST_FOREVER);
}

static void act_by_number(void) {
    actor self;
    const wcast_snapshot *snapshot = NULL;
    SURVIVE(open_on_the_slots(&self));
    SURVIVE(actor_catch_up(&self));
    SURVIVE(read_kept(&self, 0, NULL));
    victim_yield();
    SURVIVE(read_kept(&self, 2, &snapshot));
    CHECK(snapshot);
    victim_yield();
    SURVIVE(read_kept(&self, 1, NULL));
    SURVIVE(actor_pull_number(&self, snapshot->version.number)); /* released, but pinned */
    SURVIVE(actor_catch_up(&self));
    victim_begins("close");
    actor_close(&self);
    check_version(snapshot->tensors, snapshot->version);
    SURVIVE(wcast_snapshot_release(snapshot, NULL));
}
SWEEPS(an_actor_who_reads_by_number, owner_who_renews_its_slots, act_by_number)
