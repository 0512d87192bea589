/* A relay's rank is killed, stopped and failed at every step. The scene has the learner, an actor
 * on the far host, and the other rank on a thread. */
#include "wire.h"

#include "faults/sweep.h"

#include <pthread.h>
#include <unistd.h>

/* A failure ends a link, so each attempt has a wire of its own. */
typedef struct notes {
    _Atomic int attempt;
    _Atomic bool goes_on; /* the victim has come to its second step */
    wire wires[3];
} notes;
_Static_assert(sizeof(notes) <= SWEEP_NOTES_BYTES, "room");

typedef struct rank {
    int number;
    wcast_relay *relay;
    wire_end ends[3];
} rank;

static wcast_status open_rank(rank *self) {
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    options.device = test_device();
    return wcast_relay_open(self->number == 0 ? NAME : FAR, &options, &self->relay);
}

/* Connects over that attempt's wire, and takes a step. */
static wcast_status attempt_step(rank *self, int attempt) {
    notes *shared = sweep_notes();
    self->ends[attempt] = (wire_end){
        .shared = &shared->wires[attempt], .rank = self->number, .device = test_device()};
    wcast_link link = wire_link(&self->ends[attempt]);
    CHECK_OK(wcast_relay_connect(self->relay, &link));
    return wcast_relay_step(self->relay, false, NULL);
}

/* Takes a step over the link that it has, or after a failure over the next. */
static wcast_status step_again(rank *self, bool *has_link) {
    notes *shared = sweep_notes();
    wcast_status status = *has_link ? wcast_relay_step(self->relay, false, NULL)
                                    : attempt_step(self, shared->attempt++);
    *has_link = status == WCAST_OK;
    return status;
}

/* Its first step opens the mirror, and its second goes by a forecast. */
static void victim(int number) {
    rank self = {.number = number};
    bool has_link = false;
    SURVIVE(open_rank(&self));
    SURVIVE(step_again(&self, &has_link));
    victim_yield();
    int sums = self.ends[0].sums;
    ((notes *)sweep_notes())->goes_on = true;
    SURVIVE(step_again(&self, &has_link));
    CHECK(fault_struck(FAULT_STOP) || fault_struck(FAULT_FAIL) || self.ends[0].sums <= sums + 2);
    victim_yield();
    victim_begins("close");
    CHECK_OK(wcast_relay_close(self.relay));
    victim_keeps_resources();
}

static void *partner_victim(void *self) {
    const notes *shared = sweep_notes();
    for (int attempt = 0; attempt < 2; attempt++) {
        if (attempt_step(self, attempt) != WCAST_OK)
            continue;
        while (!shared->goes_on && !shared->wires[attempt].cut)
            usleep(100);
        if (wcast_relay_step(((rank *)self)->relay, false, NULL) == WCAST_OK)
            break;
    }
    return NULL;
}

static void *partner_successor(void *self) {
    CHECK_OK(attempt_step(self, 2));
    return NULL;
}

/* Starts the actor once there is a mirror, and checks whatever version that has. */
static void look_from_afar(actor *far) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.timeout_ns = 0;
    if (!far->subscriber && wcast_subscriber_open(FAR, &options, &far->subscriber) == WCAST_OK)
        far->weights = payload_create(test_device());
    wcast_version version = {0};
    if (far->subscriber)
        CHECK_OK(wcast_subscriber_version(far->subscriber, &version));
    if (version.number != 0)
        actor_pull(far);
}

static void scene(int victim_number) {
    notes *shared = sweep_notes();
    learner source = learner_start(test_device(), 4, 0);
    learner_keep(&source, "{}");
    learner_publish(&source);
    actor far = {0};

    rank other = {.number = !victim_number}, successor = {.number = victim_number};
    pthread_t thread;
    CHECK_OK(open_rank(&other));
    CHECK_EQ(pthread_create(&thread, NULL, partner_victim, &other), 0);
    while (victim_run()) {
        for (int i = 0; i < 3; i++)
            learner_publish(&source);
        look_from_afar(&far);
    }
    look_from_afar(&far);
    shared->wires[0].cut = shared->wires[1].cut = true;
    CHECK_EQ(pthread_join(thread, NULL), 0);

    learner_publish(&source);
    CHECK_OK(open_rank(&successor));
    CHECK_EQ(pthread_create(&thread, NULL, partner_successor, &other), 0);
    CHECK_OK(attempt_step(&successor, 2));
    CHECK_EQ(pthread_join(thread, NULL), 0);
    look_from_afar(&far);
    CHECK_EQ(actor_pull(&far), source.stamp);
    CHECK_OK(actor_pull_number(&far, 1));
    actor_end(&far);
    CHECK_OK(wcast_relay_close(successor.relay));
    CHECK_OK(wcast_relay_close(other.relay));
    learner_end(&source);
}

static void sender(void) {
    victim(0);
}

static void beside_sender(void) {
    scene(0);
}

SWEEPS(the_sender, beside_sender, sender)

static void receiver(void) {
    victim(1);
}

static void beside_receiver(void) {
    scene(1);
}

SWEEPS(the_receiver, beside_receiver, receiver)

/* The receiver takes over a channel that a learner has left, and then a learner comes back. */
static void beside_receiver_on_a_former_channel(void) {
    notes *shared = sweep_notes();
    learner source = learner_start(test_device(), 4, 0);
    learner_publish(&source);
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = 4;
    learner moved = learner_start_as(FAR, test_device(), &options, 100);
    uint64_t former_run = wcast_publisher_run(moved.publisher);
    actor far = actor_start(FAR, test_device());
    learner_publish(&moved);
    learner_publish(&moved);
    CHECK_EQ(actor_pull(&far), 2);
    learner_end(&moved);

    rank other = {0};
    pthread_t thread;
    CHECK_OK(open_rank(&other));
    CHECK_EQ(pthread_create(&thread, NULL, partner_victim, &other), 0);
    while (victim_run())
        continue;
    shared->wires[0].cut = shared->wires[1].cut = true;
    CHECK_EQ(pthread_join(thread, NULL), 0);

    moved = learner_start_as(FAR, test_device(), &options, 200);
    uint64_t run = wcast_publisher_run(moved.publisher), number = learner_publish(&moved);
    CHECK(run != wcast_publisher_run(source.publisher) && (run != former_run || number == 3));
    CHECK_EQ(actor_follow(&far, 201), number);
    actor_end(&far);
    CHECK_OK(wcast_relay_close(other.relay));
    learner_end(&moved);
    learner_end(&source);
}

TEST(the_receiver_is_killed_while_it_takes_a_channel_over) {
    sweep(FAULT_KILL, beside_receiver_on_a_former_channel, receiver);
}
