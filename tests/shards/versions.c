/* Shards become whole versions, wherever they and the slots are, and whoever is late or dies. */
#include "rank.h"

#include <stdlib.h>

enum { READY, GO };

/* Children inherit these. The simulator's settings do nothing elsewhere. */
static void choose(const char *setting) {
    setenv("GPUSIM_GPUS", "3", 1);
    setenv(setting, "1", 1);
}

/* Version 4 has the first four tensors from seeds 4, 3, 4 and 3, and version 5 adds REPLICATED. */
static void publish_partly(rank *self) {
    self->publishing.only = (const char *[]){"rows_tied", "middle", "replicated"};
    self->publishing.only_count = 2;
    CHECK_OK(rank_publish(self, 4, NULL));
    self->publishing.only += 2;
    self->publishing.only_count = 1;
    CHECK_OK(rank_publish(self, 5, NULL));
    self->publishing.only = NULL;
    if (self->group.rank != 0)
        return;
    wcast_subscriber *subscriber = subscribe();
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    for (int i = 0; i < TENSOR_COUNT; i++)
        check_tensor(snapshot->tensors, i, (int[]){4, 3, 4, 3, 5, 3, 4, 3}[i]);
    CHECK(snapshot->tensors[ROWS].data == snapshot->tensors[ROWS_TIED].data);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

CHILD(publish_versions) {
    rank self;
    rank_init(&self, argument, 3,
              argument == 1 && getenv("RANK_1_ON_HOST") ? WCAST_HOST : device_of(argument));
    self.options.memory = getenv("SLOTS_ON_HOST") ? WCAST_HOST : WCAST_DEVICE_AUTO;
    self.options.dtype = getenv("STORE_WIDE") ? WCAST_FLOAT64 : WCAST_DTYPE_NONE;
    CHECK_OK(rank_create(&self));
    self.publishing.only = (const char *[]){"scalar"}; /* which a first version ignores */
    self.publishing.only_count = 1;
    for (int seed = 1; seed <= 3; seed++) {
        uint64_t version = 0, visible = 0;
        CHECK_OK(rank_publish(&self, seed, &version));
        CHECK_OK(wcast_publisher_version(self.publisher, &visible));
        CHECK(version == (uint64_t)seed && visible == version);
        if (argument == 0)
            expect(seed, seed);
        self.publishing.only = NULL;
    }
    publish_partly(&self);
    rank_end(&self);
}

/* Both names of each tie come, so a rank must compare its own shard of them and no other. Another
 * rank's failure may reach this one as early as its begin. */
static wcast_status stream_all_but(rank *self, int64_t seed, int left_out) {
    rank_fill(self, seed);
    self->publishing.step = seed;
    wcast_status status = wcast_publisher_begin(self->publisher, &self->publishing);
    if (status != WCAST_OK)
        return status;
    for (int i = TENSOR_COUNT - 1; i >= 0; i--)
        if (i != left_out)
            CHECK_OK(wcast_publisher_write(self->publisher, &self->tensors[i], NULL, 1, NULL));
    return wcast_publisher_commit(self->publisher, NULL);
}

CHILD(stream_versions) {
    rank self;
    rank_init(&self, argument, 3, device_of(argument));
    CHECK_OK(rank_create(&self));
    CHECK_OK(stream_all_but(&self, 1, -1));
    CHECK(stream_all_but(&self, 2, argument == 1 ? COLUMNS : -1) == WCAST_ERR_MISMATCH);
    if (argument == 0)
        expect(1, 1);
    CHECK_OK(stream_all_but(&self, 3, -1));
    if (argument == 0)
        expect(2, 3);
    rank_end(&self);
}

TEST(streamed_shards_make_whole_versions_or_none) {
    choose("GPUSIM_PEER_ACCESS");
    RUN_RANKS(3, stream_versions);
}

TEST(shards_make_whole_versions) {
    choose("GPUSIM_PEER_ACCESS");
    RUN_RANKS(3, publish_versions);
}

TEST(shards_are_cast) {
    choose("STORE_WIDE");
    RUN_RANKS(3, publish_versions);
}

TEST(gpus_write_slots_on_the_host) {
    choose("SLOTS_ON_HOST");
    require_gpus(1);
    RUN_RANKS(3, publish_versions);
}

TEST(gpus_write_host_slots_that_cannot_be_pinned) {
    choose("SLOTS_ON_HOST");
    choose("GPUSIM_REGISTER_FAILS");
    require_gpus(1);
    RUN_RANKS(3, publish_versions);
}

TEST(gpus_need_no_peer_access) {
    choose("STORE_WIDE");
    setenv("GPUSIM_PEER_ACCESS", "0", 1);
    require_gpus(1);
    RUN_RANKS(3, publish_versions);
}

TEST(a_cpu_rank_writes_slots_on_a_gpu) {
    choose("RANK_1_ON_HOST");
    require_gpus(1);
    RUN_RANKS(3, publish_versions);
}

static void start(rank *self, long number, uint32_t size) {
    rank_init(self, number, size, device_of(number));
    CHECK_OK(rank_create(self));
    CHECK_OK(rank_publish(self, 1, NULL));
}

TEST(a_group_may_be_one_rank) {
    rank self;
    start(&self, 0, 1);
    expect(1, 1);
    rank_end(&self);
}

/* The late one makes its call for seed 2 while the others already wait with seed 3. */
static void play_late(long number, long late, const char *complaint) {
    rank self;
    start(&self, number, 3);
    if (number == late) {
        flag_await(READY, 2);
        CHECK_FAILS(rank_publish(&self, 2, NULL), WCAST_ERR_TIMEOUT, "gave up: timed out");
    } else {
        flag_raise(GO);
        flag_await(GO, 2);
        self.publishing.timeout_ns = number == 2 ? 10 * BRIEF_NS : PATIENCE_NS;
        wcast_status status = rank_publish(&self, 2, NULL);
        CHECK_FAILS(status, WCAST_ERR_TIMEOUT, complaint);
        expect(1, 1);
        flag_raise(READY);
    }
    self.publishing.timeout_ns = PATIENCE_NS;
    CHECK_OK(rank_publish(&self, 3, NULL));
    if (number == 0)
        expect(2, 3);
    rank_end(&self);
}

CHILD(rank_0_is_late) {
    play_late(argument, 0, "waiting for rank 0 to call too");
}

CHILD(rank_1_is_late) {
    play_late(argument, 1, "to call too");
}

TEST(a_late_rank_0_costs_one_version) {
    RUN_RANKS(3, rank_0_is_late);
}

TEST(a_late_rank_1_costs_one_version) {
    RUN_RANKS(3, rank_1_is_late);
}

CHILD(fall_far_behind) {
    rank self;
    start(&self, argument, 2);
    self.publishing.timeout_ns = 0;
    flag_await(GO, argument);
    CHECK_FAILS(rank_publish(&self, 2, NULL), WCAST_ERR_TIMEOUT, argument ? "is behind" : "rank 1");
    CHECK_FAILS(rank_publish(&self, 3, NULL), WCAST_ERR_TIMEOUT, "waiting for rank 1");
    flag_raise(GO);
    self.publishing.timeout_ns = PATIENCE_NS;
    CHECK_OK(rank_publish(&self, 4, NULL));
    if (argument == 0)
        expect(2, 4);
    rank_end(&self);
}

TEST(a_rank_that_is_two_calls_behind_catches_up) {
    RUN_RANKS(2, fall_far_behind);
}

CHILD(publish_once_and_idle) {
    rank self;
    start(&self, argument, 2);
    flag_raise(READY);
    flag_await(GO, 1);
}

CHILD(publish_after_restart) {
    rank self;
    rank_init(&self, argument, 2, device_of(argument));
    CHECK_OK(rank_create(&self));
    CHECK_OK(rank_publish(&self, 3, NULL));
    flag_await(GO, 1);
    rank_end(&self);
}

static void outlive(long victim) {
    rank self;
    test_device();
    pid_t other = SPAWN(publish_once_and_idle, victim);
    start(&self, 1 - victim, 2);
    wcast_subscriber *subscriber = subscribe();
    flag_await(READY, 1);
    kill_child(other);
    for (int call = 0; call < 2; call++)
        CHECK_FAILS(rank_publish(&self, 2, NULL), WCAST_ERR_PEER_LOST,
                    victim ? "rank 1 has died" : "rank 0 has died");
    if (victim == 1) /* which must not join the group that is ending */
        other = SPAWN(publish_after_restart, victim);
    CHECK_OK(wcast_publisher_close(self.publisher));
    if (victim == 0)
        other = SPAWN(publish_after_restart, victim);
    CHECK_OK(rank_create(&self));
    CHECK_OK(rank_publish(&self, 3, NULL));
    expect(2, 3);
    CHECK_OK(wcast_subscriber_close(subscriber));
    flag_raise(GO);
    join_child(other);
    rank_end(&self);
}

TEST(a_new_group_carries_on_after_rank_0_dies) {
    outlive(0);
}

TEST(a_new_group_carries_on_after_rank_1_dies) {
    outlive(1);
}
