/* What actors behind a mirror are told of the learner. The library's clock stands still here, and
 * moves only when a test moves it. */
#include "model.h"
#include "pair.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { TICKS, HAS_STEPPED };
enum { TICKS_PER_SECOND = 64, LONG_SECONDS = 5 };

static bool clock_is_ours;

int __real_clock_gettime(clockid_t clock, struct timespec *now);
/* The linker wraps the simulator's calls too, and that is a shared library. */
__attribute__((visibility("default"))) int __wrap_clock_gettime(clockid_t clock,
                                                                struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now) {
    if (!clock_is_ours || clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, now);
    long ticks = flag_value(TICKS);
    *now = (struct timespec){1 + ticks / TICKS_PER_SECOND,
                             ticks % TICKS_PER_SECOND * (WCAST_SECOND / TICKS_PER_SECOND)};
    return 0;
}

static void pass_ticks(uint64_t ticks) {
    while (ticks-- > 0)
        flag_raise(TICKS);
}

static void pass_a_long_time(void) {
    pass_ticks((uint64_t)LONG_SECONDS * TICKS_PER_SECOND);
}

static wcast_learner_state observed(const char *name) {
    wc_path path;
    wc_channel channel = {0};
    CHECK_OK(wc_path_of(name, &path));
    CHECK_OK(wc_segment_observe(&channel.segment, &path));
    channel.control = channel.segment.body;
    wcast_learner_state state = wc_learner_state_of(&channel);
    wc_segment_close(&channel.segment);
    return state;
}

static void check_told(const actor *far, wcast_learner_state state) {
    CHECK_EQ(actor_learner(far), state);
    CHECK_EQ(observed(FAR), state);
}

/* Must not move. */
typedef struct scene {
    learner source;
    pair ranks;
    actor far;
} scene;

static void scene_start(scene *self) {
    wcast_device device = test_device();
    clock_is_ours = true;
    self->source = learner_start(device, 3, 0);
    pair_open(&self->ranks);
    learner_publish(&self->source);
    step(&self->ranks);
    self->far = actor_start(FAR, device);
    check_told(&self->far, WCAST_LEARNER_RUNNING);
}

static void scene_end(scene *self) {
    actor_end(&self->far);
    pair_close(&self->ranks);
    learner_end(&self->source);
}

static void *step_alone(void *relay) {
    CHECK_OK(wcast_relay_step(relay, false, NULL));
    return NULL;
}

/* Rank 1 steps and rank 0 does not, until the silence ends. */
static pthread_t begin_silence(pair *ranks) {
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, step_alone, ranks->relays[1]), 0);
    while (ranks->wires[0].arrivals[1] == ranks->wires[0].arrivals[0])
        usleep(100);
    return thread;
}

static void end_silence(pair *ranks, pthread_t thread) {
    step_alone(ranks->relays[0]);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

/* One more beat may come just after its rank has begun to wait. */
static void await_unreachable(const actor *far) {
    for (int tries = 0; tries < 2 && actor_learner(far) != WCAST_LEARNER_UNREACHABLE; tries++)
        pass_a_long_time();
    check_told(far, WCAST_LEARNER_UNREACHABLE);
}

TEST(a_rank_that_waits_long_in_a_collective_is_silent_until_that_ends) {
    scene run;
    scene_start(&run);
    pthread_t thread = begin_silence(&run.ranks);
    pass_ticks(TICKS_PER_SECOND);
    check_told(&run.far, WCAST_LEARNER_RUNNING);
    await_unreachable(&run.far);
    CHECK_EQ(actor_pull(&run.far), 1);
    end_silence(&run.ranks, thread);
    check_told(&run.far, WCAST_LEARNER_RUNNING);
    scene_end(&run);
}

TEST(a_relay_that_is_seldom_stepped_is_not_silent) {
    scene run;
    scene_start(&run);
    pass_a_long_time();
    while (actor_learner(&run.far) != WCAST_LEARNER_RUNNING) /* until its next beat */
        usleep(1000);
    scene_end(&run);
}

TEST(the_learners_end_arrives_through_a_live_relay_and_stays) {
    for (int finishes = 0; finishes < 2; finishes++) {
        scene run;
        scene_start(&run);
        CHECK_OK(
            (finishes ? wcast_publisher_close : wcast_publisher_abandon)(run.source.publisher));
        run.source.publisher = NULL;
        for (int steps = 0; steps < 2; steps++)
            step(&run.ranks);
        pair_reconnect(&run.ranks);
        pass_a_long_time();
        check_told(&run.far, finishes ? WCAST_LEARNER_FINISHED : WCAST_LEARNER_LOST);
        scene_end(&run);
    }
}

static wcast_relay *open_on_wire(const char *name, wire_end *end) {
    wcast_relay *relay;
    wcast_link link = wire_link(end);
    CHECK_OK(wcast_relay_open(name, NULL, &relay));
    CHECK_OK(wcast_relay_connect(relay, &link));
    return relay;
}

TEST(a_rank_that_is_stopped_or_killed_is_silent) {
    clock_is_ours = true;
    wire *shared =
        mmap(NULL, sizeof(wire), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    pid_t rank = fork_bound();
    wire_end end = {.shared = shared, .rank = rank == 0};
    if (rank == 0) {
        step_alone(open_on_wire(FAR, &end));
        for (flag_raise(HAS_STEPPED);;)
            pause();
    }
    learner source = learner_start(WCAST_HOST, 3, 0);
    wcast_relay *relay = open_on_wire(NAME, &end);
    step_alone(relay);
    flag_await(HAS_STEPPED, 1);
    actor far = actor_start(FAR, WCAST_HOST);
    CHECK(kill(rank, SIGSTOP) == 0 && waitpid(rank, NULL, WUNTRACED) == rank);
    pass_a_long_time();
    check_told(&far, WCAST_LEARNER_UNREACHABLE);
    CHECK(kill(rank, SIGCONT) == 0);
    while (actor_learner(&far) != WCAST_LEARNER_RUNNING)
        usleep(1000);
    kill_child(rank);
    check_told(&far, WCAST_LEARNER_UNREACHABLE);
    actor_end(&far);
    CHECK_OK(wcast_relay_close(relay));
    learner_end(&source);
    CHECK(munmap(shared, sizeof(wire)) == 0);
}

enum { SLOW_BYTES_PER_TICK = 8 << 10, LARGE_BYTES = 10 << 20, ROOM_BYTES = 1 << 20 };

typedef struct slow_link {
    const wire_end *end;
    uint64_t paid_bytes;
} slow_link;

static void crawl(void *context) {
    slow_link *link = context;
    pass_ticks((link->end->bytes - link->paid_bytes) / SLOW_BYTES_PER_TICK);
    link->paid_bytes = link->end->bytes;
    CHECK_EQ(observed(FAR), WCAST_LEARNER_RUNNING);
}

TEST(a_long_transfer_over_a_slow_link_is_no_silence) {
    clock_is_ours = true;
    model weights;
    model_create(&weights, LARGE_BYTES);
    wcast_publisher *publisher = model_own(&weights, WCAST_HOST, 1);
    CHECK_OK(model_publish(&weights, publisher, MODEL_ALL, false));
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    char *room = malloc(ROOM_BYTES);
    for (int rank = 0; rank < 2; rank++) {
        ranks.ends[rank].room = room;
        ranks.ends[rank].room_bytes = ROOM_BYTES;
    }
    slow_link link = {.end = &ranks.ends[1]};
    ranks.ends[1].in_transfer = crawl;
    ranks.ends[1].context = &link;
    CHECK_EQ(step(&ranks), 1);
    CHECK(flag_value(TICKS) > 30L * TICKS_PER_SECOND);
    CHECK(ranks.relays[1]->session.call_bytes < SLOW_BYTES_PER_TICK * (uint64_t)TICKS_PER_SECOND);
    pair_close(&ranks);
    CHECK_OK(wcast_publisher_close(publisher));
    model_free(&weights);
    free(room);
}

TEST(a_relay_that_reads_a_mirror_passes_its_silence_on) {
    scene run;
    scene_start(&run);
    pair onward;
    pair_open_between(&onward, FAR, "further", test_device(), test_device());
    CHECK_EQ(step(&onward), 1);
    actor further = actor_start("further", test_device());
    run.ranks.wires[0].cut = true;
    CHECK_EQ(try_step(&run.ranks), WCAST_ERR_PEER_LOST);
    step(&onward);
    CHECK_EQ(actor_learner(&further), WCAST_LEARNER_UNREACHABLE);
    CHECK_EQ(actor_pull(&further), 1);
    pair_reconnect(&run.ranks);
    step(&run.ranks);
    step(&onward);
    CHECK_EQ(actor_learner(&further), WCAST_LEARNER_RUNNING);
    CHECK_OK(wcast_relay_close(run.ranks.relays[1]));
    run.ranks.relays[1] = NULL;
    step(&onward);
    CHECK_EQ(actor_learner(&further), WCAST_LEARNER_UNREACHABLE);
    actor_end(&further);
    pair_close(&onward);
    scene_end(&run);
}

TEST(actors_beside_the_learner_leave_a_silent_mirror_and_come_back) {
    require_gpus(2);
    clock_is_ours = true;
    learner source = learner_start(WCAST_HOST, 3, 0);
    actor near = actor_start(NAME, WCAST_CUDA(1));
    pair ranks;
    pair_open_on(&ranks, NAME, WCAST_CUDA(0), WCAST_CUDA(1));
    learner_publish(&source);
    step(&ranks);
    CHECK_EQ(actor_route(&near), WCAST_ROUTE_CUDA_MIRROR);
    pthread_t thread = begin_silence(&ranks);
    learner_publish(&source);
    for (int tries = 0; tries < 2 && actor_pull(&near) != 2; tries++)
        pass_a_long_time();
    CHECK_EQ(actor_pull(&near), 2);
    CHECK_EQ(actor_route(&near), WCAST_ROUTE_HOST);
    CHECK_EQ(actor_learner(&near), WCAST_LEARNER_RUNNING);
    end_silence(&ranks, thread);
    CHECK_EQ(actor_route(&near), WCAST_ROUTE_CUDA_MIRROR);
    actor_end(&near);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(a_gpus_mirror_on_another_host_hides_no_silence_while_it_lags) {
    require_gpus(2);
    scene run;
    scene_start(&run);
    pair local;
    pair_open_between(&local, FAR, FAR, WCAST_CUDA(0), WCAST_CUDA(1));
    step(&local);
    actor second = actor_start(FAR, WCAST_CUDA(1));
    learner_publish(&run.source);
    step(&run.ranks);
    run.ranks.wires[0].cut = true;
    CHECK_EQ(try_step(&run.ranks), WCAST_ERR_PEER_LOST);
    CHECK_EQ(actor_route(&second), WCAST_ROUTE_CUDA_MIRROR);
    check_told(&second, WCAST_LEARNER_UNREACHABLE);
    actor_end(&second);
    pair_close(&local);
    scene_end(&run);
}
