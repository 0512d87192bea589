/* Either of two ranks meets a fault at every step of its life. The other runs on a thread of the
 * scene, since they wait for each other. */
#include "faults/sweep.h"
#include "rank.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

/* The first rounds give up on a stopped rank, and the rest wait for it. */
enum { HASTY_ROUNDS = 2, ROUNDS = 4, OTHER_SEED = 9 };

typedef enum outcome { UNKNOWN, FAILED, PUBLISHED } outcome;

typedef struct record {
    _Atomic bool formed[2];
    _Atomic outcome outcomes[2][ROUNDS + 1];
    _Atomic int rounds_done[2];
    _Atomic bool victim_gone;
    bool seen[OTHER_SEED + 1];
    wcast_device victims_device; /* the scene asks, since the victim's question could be failed */
} record;

static uint32_t victims_rank;

static record *notes(void) {
    return sweep_notes();
}

static void live(rank *self) {
    uint32_t number = self->group.rank;
    victim_begins("create");
    if (rank_create(self) != WCAST_OK)
        return;
    notes()->formed[number] = true;
    for (int round = 1; round <= ROUNDS; round++) {
        victim_begins(round <= HASTY_ROUNDS ? "a hasty publish" : "a patient publish");
        self->publishing.timeout_ns = round <= HASTY_ROUNDS ? BRIEF_NS : PATIENCE_NS;
        wcast_status status = rank_publish(self, round, NULL);
        if (status == WCAST_OK || !strstr(wcast_last_error(), "may still appear"))
            notes()->outcomes[number][round] = status == WCAST_OK ? PUBLISHED : FAILED;
        notes()->rounds_done[number] = round;
    }
}

static void victim(void) {
    rank self;
    rank_init(&self, victims_rank, 2, notes()->victims_device);
    live(&self);
    if (self.publisher)
        victim_yield();
    victim_begins("close");
    if (victims_rank == 0 && self.device != WCAST_HOST)
        victim_keeps_resources();
    rank_end(&self);
}

static bool is_victim_gone(void *unused) {
    (void)unused;
    return notes()->victim_gone && !notes()->formed[1 - victims_rank];
}

static void *partner(void *self) {
    wcast_set_interrupt_check(is_victim_gone, NULL);
    live(self);
    return NULL;
}

/* Has another publisher use every slot that it can get, and holds on to the last. */
static const wcast_snapshot *overwrite_and_hold(bool overwrites) {
    rank other;
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot = NULL;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    rank_init(&other, 0, 1, device_of(0));
    other.publishing.timeout_ns = options.timeout_ns = 0;
    if (wcast_subscriber_open(NAME, &options, &subscriber) == WCAST_OK) {
        for (int i = 0; i <= 2 * overwrites; i++) {
            if (i > 0 &&
                (other.publisher || wcast_publisher_attach(NAME, 0, &other.publisher) == WCAST_OK))
                rank_publish(&other, OTHER_SEED, NULL);
            CHECK_OK(wcast_snapshot_release(snapshot, NULL));
            if (wcast_subscriber_snapshot(subscriber, 0, &snapshot) != WCAST_OK)
                snapshot = NULL;
            if (snapshot) {
                check_tensors(snapshot->tensors, snapshot->version.step);
                notes()->seen[snapshot->version.step] = true;
            }
        }
        CHECK_OK(wcast_subscriber_close(subscriber));
    }
    rank_end(&other);
    return snapshot;
}

/* The ranks agree on every round, and nobody has seen one that failed. */
static void check_outcomes(void) {
    const record *all = notes();
    int patient_successes = 0;
    for (int round = 1; round <= ROUNDS; round++) {
        outcome first = all->outcomes[0][round], second = all->outcomes[1][round];
        CHECK(first == second || first == UNKNOWN || second == UNKNOWN);
        CHECK(!all->seen[round] || (first != FAILED && second != FAILED));
        patient_successes += round > HASTY_ROUNDS && first == PUBLISHED;
    }
    if (fault_struck(FAULT_KILL) || (fault_struck(FAULT_FAIL) && !all->formed[victims_rank]))
        return;
    CHECK(patient_successes >= ROUNDS - HASTY_ROUNDS - fault_struck(FAULT_FAIL));
    CHECK(all->seen[ROUNDS] || fault_struck(FAULT_FAIL) || fault_struck(FAULT_STOP));
}

/* Whatever is left is no obstacle to the next learner, which removes it. */
static void start_afresh(void) {
    rank self;
    rank_init(&self, 0, 1, device_of(0));
    CHECK_OK(rank_create(&self));
    CHECK_OK(rank_publish(&self, 1, NULL));
    expect(1, 1);
    rank_end(&self);
}

static void scene(void) {
    rank self;
    pthread_t thread;
    const wcast_snapshot *held = NULL;
    uint32_t number = 1 - victims_rank;
    notes()->victims_device = device_of(victims_rank);
    rank_init(&self, number, 2, device_of(number));
    CHECK_EQ(pthread_create(&thread, NULL, partner, &self), 0);
    while (victim_run()) {
        for (int i = 0;
             i < 60 && notes()->formed[number] && notes()->rounds_done[number] < HASTY_ROUNDS; i++)
            usleep(1000);
        const wcast_snapshot *newest = overwrite_and_hold(victim_is_stopped());
        if (held) /* whatever the victim has written since went elsewhere */
            check_tensors(held->tensors, held->version.step);
        CHECK_OK(wcast_snapshot_release(held, NULL));
        held = newest;
    }
    notes()->victim_gone = true;
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_OK(wcast_snapshot_release(held, NULL));
    CHECK_OK(wcast_snapshot_release(overwrite_and_hold(false), NULL));
    check_outcomes();
    rank_end(&self);
    start_afresh();
}

static void sweep_rank(uint32_t number, fault kind) {
    victims_rank = number;
    sweep(kind, scene, victim);
}

TEST(a_rank_is_killed) {
    sweep_rank(0, FAULT_KILL);
    sweep_rank(1, FAULT_KILL);
}

TEST(a_rank_is_stopped) {
    sweep_rank(0, FAULT_STOP);
    sweep_rank(1, FAULT_STOP);
}

TEST(a_rank_meets_a_failure) {
    sweep_rank(0, FAULT_FAIL);
    sweep_rank(1, FAULT_FAIL);
}
