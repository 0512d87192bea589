/* Learners and actors run flat out while one after another is killed and started again. SOAK_SEED
 * decides who dies and after how much work; the instruction at which it does is left to chance. */
#include "channel/idle.h"
#include "faults/payload.h"
#include "faults/usage.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    WORKERS = 4,
    KILLS_PER_ROLL_CALL = 25,
    KILLS_PER_MASSACRE = 200,
    HANG_SECONDS = 120,
    NUMBER_BITS = 40,
    MOST_KEPT = 2,
    /* A slot for each pin, kept version and claim, and the head's; twice in a take-over or with a
     * mirror; and their segments and arenas. One leaked file in ten kills soon passes it. */
    MAX_FILES = 2 * (2 * WORKERS + MOST_KEPT + 2) + 6
};

typedef enum slot_mode { FIXED, GROWING, SINGLE } slot_mode;

static struct board {
    _Atomic bool ending;
    _Atomic bool finishing; /* the owner is to close, and then to wait for its kill */
    _Atomic uint64_t stamps, publishes, reads;
    _Atomic uint64_t reads_by_number, slots_given_back;
    _Atomic uint64_t progress[WORKERS];
    _Atomic uint64_t newest; /* read by anyone: part of the channel's id, and the number */
    _Atomic uint64_t buried; /* the same, when the whole job was last killed */
} * board;

typedef struct worker {
    int index;
    uint64_t random;
    bool alone; /* the channel's only publisher, which can therefore publish in part */
    slot_mode slots;
} worker;

static bool is_ending(void *unused) {
    (void)unused;
    return board->ending;
}

/* A dying owner's device memory may go before its locks do. */
static bool is_dying_exporter(wcast_status status) {
    return status == WCAST_ERR_DEVICE && strstr(wcast_last_error(), "cudaIpcOpenMemHandle");
}

/* Whether the call succeeded. Losing a peer is the only failure allowed, until the end. */
static bool went_well(wcast_status status) {
    if (status == WCAST_ERR_PEER_LOST || is_dying_exporter(status))
        usleep(200);
    else if (status != WCAST_ERR_INTERRUPTED)
        CHECK_OK(status);
    return status == WCAST_OK;
}

static bool must_close(const worker *self) {
    return board->ending || (self->index == 0 && board->finishing);
}

/* Releases the oldest kept versions, be they a predecessor's or the other learner's, which may
 * release them first. Now and then it lets the free slots go too. */
static void tidy_up(worker *self, wcast_publisher *publisher) {
    wcast_kept kept;
    if (!went_well(wcast_publisher_kept(publisher, &kept)))
        return;
    if (next_random(&self->random) % 16 == 0) {
        backdate_slots(publisher);
        wake_slot_threads(publisher);
    }
    for (size_t i = 0; i + MOST_KEPT <= kept.count; i++) {
        wcast_status status = wcast_publisher_release(publisher, kept.versions[i], WCAST_FOREVER);
        if (status != WCAST_ERR_NOT_FOUND)
            went_well(status);
    }
}

static void count_removals(const wcast_publisher *publisher, uint64_t *counted) {
    const wc_arena_header *header = publisher->writer.arena.header;
    uint64_t removals = atomic_load(&header->removals);
    board->slots_given_back += removals - *counted;
    *counted = removals;
}

static void publish_until_the_end(worker *self, wcast_publisher *publisher, payload *weights) {
    uint64_t removals = atomic_load(&publisher->writer.arena.header->removals);
    for (uint64_t last = 0, number; !must_close(self);) {
        unsigned mask = self->alone && last ? 1 + next_random(&self->random) % 7 : PAYLOAD_ALL;
        wcast_publish_options options = payload_change(weights, mask, ++board->stamps);
        options.timeout_ns = WCAST_FOREVER;
        options.keep = self->slots == GROWING && next_random(&self->random) % 8 == 0;
        if (options.keep)
            tidy_up(self, publisher);
        if (!went_well(wcast_publisher_publish(publisher, weights->tensors, PAYLOAD_TENSORS,
                                               &options, &number)))
            continue;
        CHECK(self->alone && last ? number == last + 1 : number > last);
        last = number;
        board->publishes++;
        board->progress[self->index]++;
        if (self->index == 0)
            count_removals(publisher, &removals);
    }
    CHECK_OK(wcast_publisher_close(publisher));
    while (!board->ending)
        usleep(1000);
}

/* One restart in four of a fixed count brings another count, and so replaces the arena. */
static void own(worker *self, payload *weights) {
    uint32_t fixed = next_random(&self->random) % 4 ? 3 : 5;
    wcast_publisher *publisher;
    CHECK_OK(
        payload_own(weights, self->slots == FIXED ? fixed : self->slots == SINGLE, &publisher));
    publish_until_the_end(self, publisher, weights);
}

static void attach(worker *self, payload *weights) {
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_attach(CHANNEL, WCAST_FOREVER, &publisher));
    publish_until_the_end(self, publisher, weights);
}

static bool same_channel(uint64_t a, uint64_t b) {
    return a >> NUMBER_BITS == b >> NUMBER_BITS;
}

/* `floor` is what some actor had read before this read began. Only on the host must every actor
 * see as much: a mirror lags, and a dead owner's device memory is not read. */
static void check_order(wcast_version version, wcast_version *last, uint64_t floor) {
    uint64_t packed = (version.channel_id >> 8) << NUMBER_BITS | version.number;
    CHECK(!last->number ||
          (version.channel_id == last->channel_id && version.number >= last->number));
    CHECK(!board->buried || !same_channel(packed, board->buried));
    CHECK(test_device() != WCAST_HOST || !same_channel(packed, floor) || packed >= floor);
    if (!same_channel(packed, floor) || packed > floor)
        atomic_compare_exchange_strong(&board->newest, &floor, packed);
    *last = version;
}

static bool read_once(worker *self, wcast_subscriber *subscriber, payload *weights,
                      wcast_version *held, wcast_version *last) {
    uint64_t floor = board->newest, before = held->number;
    const wcast_snapshot *snapshot;
    if (next_random(&self->random) % 2) {
        if (!went_well(
                wcast_subscriber_pull(subscriber, weights->tensors, PAYLOAD_TENSORS, NULL, held)))
            return false;
        CHECK_EQ(payload_read(weights->tensors), held->step);
        if (held->number != before) /* between owners there may be nothing to bring */
            check_order(*held, last, floor);
        return true;
    }
    if (!went_well(wcast_subscriber_snapshot(subscriber, WCAST_FOREVER, &snapshot)))
        return false;
    CHECK_EQ(payload_read(snapshot->tensors), snapshot->version.step);
    check_order(snapshot->version, last, floor);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    return true;
}

/* Reads a kept version, and holds it through a read of the newest, so that slots must be added. It
 * may have been released since it was listed, and a mirror may not have it. */
static bool read_beside_kept(worker *self, wcast_subscriber *subscriber, payload *weights,
                             wcast_version *held, wcast_version *last) {
    wcast_kept kept;
    const wcast_snapshot *snapshot;
    if (!went_well(wcast_subscriber_kept(subscriber, &kept)) || kept.count == 0)
        return false;
    uint64_t number = kept.versions[next_random(&self->random) % kept.count];
    wcast_status status =
        wcast_subscriber_snapshot_of(subscriber, number, WCAST_FOREVER, &snapshot);
    if (status == WCAST_ERR_NOT_FOUND || !went_well(status))
        return false;
    usleep(next_random(&self->random) % 100);
    bool has_read = read_once(self, subscriber, weights, held, last);
    CHECK_EQ(snapshot->version.number, number);
    CHECK_EQ(payload_read(snapshot->tensors), snapshot->version.step);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    board->reads_by_number++;
    return has_read;
}

static void act(worker *self, payload *weights) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = weights->tensors[0].device;
    options.timeout_ns = WCAST_FOREVER;
    wcast_subscriber *subscriber;
    CHECK_OK(wcast_subscriber_open(CHANNEL, &options, &subscriber));
    for (wcast_version held = {0}, last = {0}; !board->ending;) {
        bool by_number = self->slots == GROWING && next_random(&self->random) % 2;
        if (went_well(wcast_subscriber_wait(subscriber, NULL, WCAST_FOREVER, NULL)) &&
            (by_number ? read_beside_kept : read_once)(self, subscriber, weights, &held, &last)) {
            board->reads++;
            board->progress[self->index]++;
        }
    }
    /* It never flushes, so on a GPU the owner's exit may have overtaken its last pull. */
    wcast_status status = wcast_subscriber_close(subscriber);
    if (status != WCAST_OK && options.device != WCAST_HOST)
        CHECK_FAILS(status, WCAST_ERR_PEER_LOST, "no version");
    else
        CHECK_OK(status);
}

/* The last worker reads on the CPU, and so through a mirror if the slots are on a GPU. */
static pid_t start(worker self) {
    pid_t child = fork_bound();
    if (child != 0)
        return child;
    payload weights = payload_create(self.index == WORKERS - 1 ? WCAST_HOST : test_device());
    wcast_set_interrupt_check(is_ending, NULL);
    (self.index == 0 ? own : self.index == 1 && !self.alone ? attach : act)(&self, &weights);
    _exit(0);
}

/* A hang ends in the alarm. */
static void await_count(_Atomic uint64_t *counter, uint64_t more) {
    alarm(HANG_SECONDS);
    for (uint64_t wanted = *counter + more; *counter < wanted; usleep(100))
        if (waitpid(-1, NULL, WNOHANG) != 0)
            FAIL("a worker has failed");
}

static void call_the_roll(void) {
    for (int i = 0; i < WORKERS; i++)
        await_count(&board->progress[i], 2);
    CHECK(shared_files() <= MAX_FILES);
}

CHILD(look_for_the_device) {
    test_device();
}

static void skip_without_the_device(void) {
    int status;
    CHECK(waitpid(SPAWN(look_for_the_device, 0), &status, 0) > 0);
    if (status != 0)
        skip("the workers would have no GPU");
}

static void soak(bool alone, slot_mode slots, long kills) {
    skip_without_the_device(); /* asked in a child, as this process must not start CUDA */
    uint64_t random = (uint64_t)setting("SOAK_SEED", 1);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    pid_t pids[WORKERS] = {0};
    for (long done = 0, victim = 0;; done++) {
        for (int i = 0; i < WORKERS; i++)
            pids[i] = pids[i] ? pids[i] : start((worker){i, next_random(&random), alone, slots});
        if (done % KILLS_PER_ROLL_CALL == 0 || done == kills)
            call_the_roll();
        if (done == kills)
            break;
        if (next_random(&random) % 4) { /* or else the newcomer dies, early in its life */
            await_count(&board->reads, next_random(&random) % 8);
            victim = (long)(next_random(&random) % WORKERS);
        }
        /* An owner that finishes on a GPU leaves its last version in host memory. */
        board->finishing = victim == 0 && next_random(&random) % 2;
        usleep(next_random(&random) % (board->finishing ? 5000 : 1000));
        bool everyone = done % KILLS_PER_MASSACRE == KILLS_PER_MASSACRE / 4;
        for (int i = 0; i < WORKERS; i++) {
            if (everyone || i == victim) {
                kill_child(pids[i]);
                pids[i] = 0;
            }
        }
        board->finishing = false;
        board->buried = everyone ? board->newest : board->buried;
    }
    if (slots == GROWING) { /* so that even a short run has had both */
        await_count(&board->reads_by_number, 1);
        await_count(&board->slots_given_back, 1);
    }
    board->ending = true;
    for (int i = 0; i < WORKERS; i++)
        join_child(pids[i]);
    printf("     %ld kills, %" PRIu64 " publishes, %" PRIu64 " reads checked, %" PRIu64
           " by number, %" PRIu64 " slots given back\n",
           kills, (uint64_t)board->publishes, (uint64_t)board->reads,
           (uint64_t)board->reads_by_number, (uint64_t)board->slots_given_back);
}

/* The six runs share SOAK_KILLS. */
#define SOAKS(name, slots, share)                                                                  \
    TEST(a_learner_and_three_actors_are_killed_##name) {                                           \
        soak(true, slots, setting("SOAK_KILLS", 400) / (share));                                   \
    }                                                                                              \
    TEST(two_learners_and_two_actors_are_killed_##name) {                                          \
        soak(false, slots, setting("SOAK_KILLS", 400) / (share));                                  \
    }

SOAKS(while_slots_come_and_go, GROWING, 4)
SOAKS(with_a_fixed_count_of_slots, FIXED, 8)
SOAKS(with_a_single_slot, SINGLE, 8)
