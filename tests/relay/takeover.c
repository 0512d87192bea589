/* A learner that takes over a mirror is killed, stopped and failed at every step. The mirror has
 * version 2 of a run whose own learner has gone on to 3. */
#include "pair.h"

#include "base/clock.h"
#include "channel/subscriber/subscriber.h"
#include "faults/sweep.h"

enum { SLOTS = 3, MIRRORED = 2 };

static wcast_publisher_options resuming(uint32_t slots) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = slots;
    options.resume = true;
    return options;
}

static void take_over(uint32_t slots) {
    learner self = {.weights = payload_create(test_device()), .stamp = 100};
    wcast_publisher_options options = resuming(slots);
    SURVIVE(wcast_publisher_create(FAR, self.weights.tensors, PAYLOAD_TENSORS, &options,
                                   &self.publisher));
    victim_yield();
    SURVIVE(learner_try_publish(&self, NULL));
    victim_yield();
    victim_begins("close");
    wcast_publisher_close(self.publisher); /* a fault may keep it from saving its last version */
    payload_free(&self.weights);
    victim_keeps_resources();
}

/* Whatever is later than the mirror's last version belongs to another run, and has its own time. */
static void check_head(actor *far, uint64_t old_run, int64_t mirrored_ns) {
    const wc_channel *channel = far->subscriber->home;
    CHECK(wc_channel_version(channel) >= MIRRORED);
    if (wc_channel_version(channel) > MIRRORED) {
        CHECK(atomic_load(&channel->control->id) != old_run);
        CHECK(atomic_load(&channel->control->last_commit_ns) > mirrored_ns);
    }
    bool is_readable =
        test_device() == WCAST_HOST && wc_head_bit(atomic_load(&channel->control->head));
    if (is_readable && actor_pull(far) > MIRRORED)
        CHECK(far->held.channel_id != old_run);
}

static void scene(void) {
    learner source = learner_start(test_device(), SLOTS, 0);
    uint64_t old_run = wcast_publisher_run(source.publisher);
    pair ranks;
    pair_open(&ranks);
    while (learner_publish(&source) <= MIRRORED)
        step(&ranks);
    actor far = actor_start(FAR, test_device());
    CHECK_EQ(actor_pull(&far), MIRRORED);
    pair_close(&ranks);

    int64_t mirrored_ns = wc_now_ns();
    const wc_channel *channel = far.subscriber->home;
    while (victim_run())
        check_head(&far, old_run, mirrored_ns);
    check_head(&far, old_run, mirrored_ns);
    CHECK(actor_learner(&far) != WCAST_LEARNER_RUNNING);

    /* Only a version of the new run can be resumed from. */
    bool has_published = wc_channel_version(channel) > MIRRORED;
    wcast_publisher_options options = resuming(SLOTS);
    learner successor = learner_start_as(FAR, test_device(), &options, 200);
    CHECK(wcast_publisher_run(successor.publisher) != old_run);
    payload_change(&successor.weights, PAYLOAD_ALL, ++successor.stamp);
    uint64_t number = learner_publish_some(&successor, has_published ? PAYLOAD_ALL : 1);
    CHECK(number > MIRRORED);
    CHECK_EQ(actor_pull(&far), number);
    CHECK_EQ(far.held.channel_id, wcast_publisher_run(successor.publisher));
    actor_end(&far);
    learner_end(&successor);
    learner_end(&source);
}

static void reuser(void) {
    take_over(SLOTS);
}

SWEEPS(a_learner_that_keeps_a_mirrors_slots, scene, reuser)

static void replacer(void) {
    take_over(SLOTS + 1);
}

TEST(a_learner_that_replaces_a_mirrors_slots_is_killed) {
    sweep(FAULT_KILL, scene, replacer);
}
