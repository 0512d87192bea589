/* An actor that reads through a window meets a fault at every step of its switches, while the
 * learner writes over every slot that the actor does not hold. */
#include "cast.h"

static void learn(uint32_t slots) {
    learner owner;
    actor witness;
    CHECK_OK(learner_create(&owner, WCAST_HOST, slots));
    CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    CHECK_OK(actor_open(&witness, WCAST_HOST, 0));
    CHECK_OK(actor_catch_up(&witness));
    for (bool present = true; present;) {
        present = victim_run();
        if (slots == 1 && victim_is_stopped()) /* it may be copying */
            continue;
        for (uint32_t i = 0; i <= slots; i++) {
            CHECK_OK(learner_publish(&owner, 1 + versions_published() % 6));
            CHECK_OK(actor_catch_up(&witness));
        }
    }
    /* The victim has left no pin behind: the witness can hold all slots but two. */
    const wcast_snapshot *held[2] = {0};
    for (uint32_t i = 0; i < slots; i++) {
        if (i + 2 < slots)
            CHECK_OK(wcast_subscriber_snapshot(witness.subscriber, 0, &held[i]));
        CHECK_OK(learner_publish(&owner, PAYLOAD_ALL));
    }
    for (int i = 0; i < 2; i++)
        CHECK_OK(wcast_snapshot_release(held[i], NULL));
    actor_close(&witness);
    learner_close(&owner);
}

static void learner_with_four_slots(void) {
    learn(4);
}

static void learner_with_one_slot(void) {
    learn(1);
}

static void check_window(const wcast_window *window) {
    if (window->version.number != 0)
        check_version(window->tensors, window->version);
}

/* A show that fails must leave the last version whole. */
static wcast_status show_newest(wcast_subscriber *subscriber, const wcast_window *window) {
    const wcast_snapshot *snapshot;
    wcast_status status = wcast_subscriber_snapshot(subscriber, WCAST_FOREVER, &snapshot);
    if (status == WCAST_OK)
        status = wcast_window_show(window, snapshot);
    wcast_snapshot_release(snapshot, NULL);
    check_window(window);
    return status;
}

static void act_through_a_window(void) {
    actor self;
    const wcast_window *window;
    SURVIVE(actor_open(&self, WCAST_HOST, WCAST_FOREVER));
    SURVIVE(wcast_window_open(self.subscriber, NULL, 0, &window));
    for (int i = 0; i < 3; i++) {
        SURVIVE(show_newest(self.subscriber, window));
        victim_yield();
        check_window(window);
    }
    SURVIVE(wcast_window_detach(window));
    victim_yield();
    check_window(window);
    SURVIVE(show_newest(self.subscriber, window));
    victim_begins("close");
    actor_close(&self);
    check_window(window);
    wcast_window_close(window);
}
SWEEPS(a_window, learner_with_four_slots, act_through_a_window)
SWEEPS(a_window_on_a_single_slot, learner_with_one_slot, act_through_a_window)
