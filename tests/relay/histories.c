/* Random histories of changes, skips, joins, restarts, kills and moves of the learner. After each
 * the mirror must equal the learner, and no run and number may ever mean two sets of weights. Rank
 * 1 is a process. RELAY_SEED and RELAY_HISTORIES choose others, and more. */
#include "model.h"
#include "wire.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { EVENTS = 60, LARGE_BYTES = 300000, ROOM_BYTES = 1 << 20 };

static const char *const hosts[] = {NAME, FAR};

/* A failure ends a link, so each attempt has a wire of its own. */
typedef struct wires {
    wire attempts[EVENTS + 1];
    char room[ROOM_BYTES];
    int home; /* which of the hosts has the learner */
} wires;

static const char *wires_path(void) {
    static char path[256];
    snprintf(path, sizeof path, "%s/wires", getenv("WEIGHTCAST_DIR"));
    return path;
}

static wires *map_wires(void) {
    int fd = open(wires_path(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    CHECK(fd >= 0 && ftruncate(fd, sizeof(wires)) == 0);
    void *shared = mmap(NULL, sizeof(wires), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(shared != MAP_FAILED && close(fd) == 0);
    return shared;
}

static wcast_relay *open_rank(const char *name) {
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    options.device = test_device();
    wcast_relay *relay;
    CHECK_OK(wcast_relay_open(name, &options, &relay));
    return relay;
}

static void connect_rank(wcast_relay *relay, wire_end *end, wires *shared, int rank, long attempt) {
    *end = (wire_end){.shared = &shared->attempts[attempt],
                      .rank = rank,
                      .device = test_device(),
                      .room = shared->room,
                      .room_bytes = ROOM_BYTES};
    wcast_link link = wire_link(end);
    CHECK_OK(wcast_relay_connect(relay, &link));
}

CHILD(far_rank) {
    wires *shared = map_wires();
    wcast_relay *relay = open_rank(hosts[!shared->home]);
    for (wire_end end;; argument++) {
        connect_rank(relay, &end, shared, 1, argument);
        wcast_status status;
        while ((status = wcast_relay_step(relay, false, NULL)) == WCAST_OK)
            continue;
        CHECK_FAILS(status, WCAST_ERR_PEER_LOST, "its link failed");
    }
}

/* Must not move. */
typedef struct history {
    uint64_t random;
    uint32_t slots;
    model learner, actors[2]; /* one actor on each host */
    unsigned unpublished;     /* tensors */
    uint64_t number;          /* of the learner's newest version */
    wcast_version published[16 * EVENTS];
    size_t publishes;
    wcast_publisher *publisher;
    wcast_subscriber *subscribers[2]; /* NULL until they join */

    wires *shared;
    long attempt;
    wcast_relay *relay;
    wire_end end;
    pid_t far; /* 0 once killed */
    int patches;
} history;

static uint64_t roll(history *self, uint64_t sides) {
    return next_random(&self->random) % sides;
}

static wcast_kept kept_now(const history *self) {
    wcast_kept kept;
    CHECK_OK(wcast_publisher_kept(self->publisher, &kept));
    return kept;
}

/* The step, and so the digest, that was published under that run and number, or 0. */
static int64_t digest_of(const history *self, uint64_t run, uint64_t number) {
    for (size_t i = 0; i < self->publishes; i++)
        if (self->published[i].channel_id == run && self->published[i].number == number)
            return self->published[i].step;
    return 0;
}

static void publish(history *self) {
    static const uint64_t rarities[] = {1, 3, 20, 300, 300, 100000};
    unsigned mask = roll(self, 2) ? MODEL_ALL : 1 + (unsigned)roll(self, MODEL_ALL);
    for (int i = 0; i < MODEL_TENSORS; i++)
        if (mask >> i & 1)
            model_change(&self->learner, i, rarities[roll(self, 6)], &self->random);
    self->unpublished |= mask;
    bool keep = roll(self, 4) == 0 && kept_now(self).count + 2 < (self->slots ? self->slots : 5);
    wcast_status status = model_publish(&self->learner, self->publisher, self->unpublished, keep);
    if (status == WCAST_ERR_TIMEOUT && self->slots) /* the relay's second attempt pins a slot */
        return;
    CHECK_OK(status);
    self->unpublished = 0;
    CHECK_OK(wcast_publisher_version(self->publisher, &self->number));
    uint64_t run = wcast_publisher_run(self->publisher);
    CHECK_EQ(digest_of(self, run, self->number), 0);
    CHECK(self->publishes < sizeof self->published / sizeof *self->published);
    self->published[self->publishes++] = (wcast_version){
        .number = self->number, .step = model_digest(&self->learner), .channel_id = run};
}

static void start_learner(history *self) {
    self->publisher =
        model_own_as(hosts[self->shared->home], &self->learner, test_device(), self->slots);
    self->unpublished = MODEL_ALL;
    publish(self);
}

static void release_one(history *self) {
    wcast_kept kept = kept_now(self);
    if (kept.count)
        CHECK_OK(wcast_publisher_release(self->publisher, kept.versions[roll(self, kept.count)],
                                         WCAST_FOREVER));
}

static void check_version(history *self, int host, uint64_t number) {
    CHECK_OK(model_pull(&self->actors[host], self->subscribers[host], number, WCAST_FOREVER));
    CHECK_EQ(self->actors[host].held.step,
             digest_of(self, wcast_publisher_run(self->publisher), number));
}

/* Rank 1 has committed what the first step brought by the time that it joins the second. */
static void catch_up(history *self) {
    for (int steps = 0; steps < 2; steps++)
        CHECK_OK(wcast_relay_step(self->relay, false, NULL));
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    int home = self->shared->home, away = !home;
    if (!self->subscribers[away])
        CHECK_OK(wcast_subscriber_open(hosts[away], &options, &self->subscribers[away]));
    wcast_kept kept = kept_now(self), mirrored;
    CHECK_OK(wcast_subscriber_kept(self->subscribers[away], &mirrored));
    CHECK_EQ(mirrored.count, kept.count);
    for (size_t i = 0; i < kept.count; i++)
        check_version(self, away, kept.versions[i]);
    check_version(self, away, self->number);
    if (self->subscribers[home])
        check_version(self, home, self->number);
}

static void reconnect(history *self) {
    self->patches += self->end.patches;
    self->shared->attempts[self->attempt++].cut = true;
    if (!self->far)
        self->far = SPAWN(far_rank, self->attempt);
    connect_rank(self->relay, &self->end, self->shared, 0, self->attempt);
}

static void publish_in_transfer(void *context) {
    history *self = context;
    self->end.in_transfer = NULL;
    for (uint64_t count = 1 + roll(self, 3); count > 0; count--)
        publish(self);
}

static void cut_in_transfer(void *context) {
    history *self = context;
    if (self->far && roll(self, 2)) {
        kill_child(self->far);
        self->far = 0;
    }
    self->end.shared->cut = true;
}

static void step_with(history *self, void (*in_transfer)(void *context)) {
    publish(self);
    self->end.in_transfer = in_transfer;
    self->end.context = self;
    wcast_status status = wcast_relay_step(self->relay, false, NULL);
    self->end.in_transfer = NULL;
    if (!self->end.shared->cut)
        CHECK_OK(status);
    int away = !self->shared->home;
    const wcast_version *held = &self->actors[away].held;
    if (self->subscribers[away] && /* whatever it finds now must be whole */
        model_pull(&self->actors[away], self->subscribers[away], 0, 0) == WCAST_OK)
        CHECK_EQ(held->step, digest_of(self, held->channel_id, held->number));
    if (self->end.shared->cut)
        reconnect(self);
}

/* The learner moves to the mirror's host, and the relay is turned round. */
static void move_learner(history *self) {
    kill_child(self->far);
    self->far = 0;
    CHECK_OK(wcast_relay_close(self->relay));
    CHECK_OK(wcast_publisher_abandon(self->publisher));
    self->shared->home = !self->shared->home;
    start_learner(self);
    self->relay = open_rank(hosts[self->shared->home]);
    reconnect(self);
}

static void happen(history *self) {
    uint64_t dice = roll(self, 22);
    if (dice < 7) {
        publish(self);
    } else if (dice < 13) {
        publish(self);
        catch_up(self);
    } else if (dice < 15) {
        step_with(self, publish_in_transfer);
    } else if (dice == 15) {
        step_with(self, cut_in_transfer);
    } else if (dice == 16) {
        release_one(self);
    } else if (dice == 17) {
        wcast_subscriber **subscriber = &self->subscribers[roll(self, 2)];
        CHECK_OK(wcast_subscriber_close(*subscriber));
        *subscriber = NULL;
    } else if (dice == 18) {
        CHECK_OK(wcast_relay_close(self->relay));
        self->relay = open_rank(hosts[self->shared->home]);
        reconnect(self);
    } else if (dice > 19) {
        move_learner(self);
    } else {
        CHECK_OK(wcast_publisher_close(self->publisher));
        if (roll(self, 2)) /* the relay sees the end, and the next learner may count from 1 */
            for (int steps = 0; steps < 2; steps++)
                CHECK_OK(wcast_relay_step(self->relay, false, NULL));
        start_learner(self);
    }
}

/* Gives how many patches crossed. */
static int live_through(uint64_t seed) {
    static const uint32_t slots[] = {0, 1, 0, 2, 4};
    printf("     seed %llu\n", (unsigned long long)seed);
    history self = {.random = seed, .slots = slots[seed % 5], .shared = map_wires()};
    model_create(&self.learner, LARGE_BYTES);
    for (int host = 0; host < 2; host++)
        model_create(&self.actors[host], LARGE_BYTES);
    start_learner(&self);
    self.far = SPAWN(far_rank, 0);
    self.relay = open_rank(NAME);
    connect_rank(self.relay, &self.end, self.shared, 0, 0);
    for (int event = 0; event < EVENTS; event++)
        happen(&self);
    catch_up(&self);
    kill_child(self.far);
    for (int host = 0; host < 2; host++) {
        CHECK_OK(wcast_subscriber_close(self.subscribers[host]));
        model_free(&self.actors[host]);
    }
    CHECK_OK(wcast_relay_close(self.relay));
    CHECK_OK(wcast_publisher_close(self.publisher));
    CHECK_OK(wcast_objects_collect(NULL, NULL));
    CHECK(munmap(self.shared, sizeof(wires)) == 0 && unlink(wires_path()) == 0);
    model_free(&self.learner);
    return self.patches + self.end.patches;
}

TEST(after_any_history_the_mirror_has_the_learners_bits) {
    bool on_host = test_device() == WCAST_HOST;
    long first = setting("RELAY_SEED", 0), count = setting("RELAY_HISTORIES", on_host ? 5 : 2);
    int patches = 0;
    for (long seed = first; seed < first + count; seed++)
        patches += live_through((uint64_t)seed);
    CHECK(!on_host || count == 1 || patches > 0);
}
