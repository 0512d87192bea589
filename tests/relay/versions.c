/* Kept versions, meta, single slots and a learner's last version, behind mirrors of every kind. */
#include "pair.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

/* `expected` is a list such as "2 4 ". */
static void check_kept(const actor *self, const char *expected) {
    wcast_kept kept;
    char list[100] = "";
    CHECK_OK(wcast_subscriber_kept(self->subscriber, &kept));
    for (size_t i = 0, used = 0; i < kept.count; i++)
        used += (size_t)snprintf(list + used, sizeof list - used, "%d ", (int)kept.versions[i]);
    if (strcmp(list, expected) != 0)
        FAIL("kept are \"%s\", not \"%s\"", list, expected);
}

static void check_version(actor *self, uint64_t number, const char *meta) {
    CHECK_OK(actor_pull_number(self, number));
    CHECK_EQ(self->held.step, payload_stamps(PAYLOAD_ALL, number, 0));
    const char *found = wcast_subscriber_meta(self->subscriber);
    CHECK(meta ? found && strcmp(found, meta) == 0 : !found);
}

/* Keeps versions 1 and 3 of four. */
static learner learner_with_history(wcast_device device, uint32_t slots) {
    learner source = learner_start(device, slots, 0);
    learner_keep(&source, "[1]");
    learner_publish(&source);
    learner_keep(&source, "[3]");
    learner_publish(&source);
    return source;
}

static void check_history(actor *self) {
    check_kept(self, "1 3 ");
    CHECK_EQ(actor_pull(self), 4);
    check_version(self, 1, "[1]");
    check_version(self, 3, "[3]");
    check_version(self, 4, NULL);
    CHECK_FAILS(actor_pull_number(self, 2), WCAST_ERR_NOT_FOUND, "1, 3, 4");
}

static void release(const learner *source, uint64_t number) {
    CHECK_OK(wcast_publisher_release(source->publisher, number, WCAST_FOREVER));
}

TEST(versions_kept_before_a_relay_starts_or_restarts_arrive_and_go_when_released) {
    for (uint32_t slots = 0; slots <= 3; slots += 3) {
        learner source = learner_with_history(test_device(), slots);
        pair ranks;
        pair_open(&ranks);
        CHECK_EQ(step(&ranks), 4);
        actor far = actor_start(FAR, test_device()), on_cpu = actor_start(FAR, WCAST_HOST);
        check_history(&far);
        check_history(&on_cpu);
        pair_close(&ranks);

        pair_open(&ranks);
        CHECK_EQ(step(&ranks), 4);
        CHECK_EQ(ranks.ends[1].transfers, test_device() == WCAST_HOST ? 0 : 3);
        check_history(&far);
        check_history(&on_cpu);

        release(&source, 1);
        step(&ranks);
        check_kept(&far, "3 ");
        CHECK_FAILS(actor_pull_number(&far, 1), WCAST_ERR_NOT_FOUND, "3, 4");
        learner_keep(&source, "[5]"); /* the relay skips it, and must come back for it */
        learner_keep(&source, NULL);
        CHECK_EQ(step(&ranks), 6);
        check_kept(&far, "3 5 6 ");
        check_version(&far, 5, "[5]");
        check_version(&far, 6, NULL);
        actor_end(&far);
        actor_end(&on_cpu);
        pair_close(&ranks);
        learner_end(&source);
    }
}

TEST(a_mirror_too_small_for_the_kept_versions_says_so) {
    learner source = learner_with_history(test_device(), 0);
    pair ranks;
    pair_open(&ranks);
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    options.device = test_device();
    options.slots = 2;
    CHECK_OK(wcast_relay_close(ranks.relays[1]));
    CHECK_OK(wcast_relay_open(FAR, &options, &ranks.relays[1]));
    pair_reconnect(&ranks);
    CHECK_FAILS(try_step(&ranks), WCAST_ERR_PEER_LOST, "rank 1 has failed");
    CHECK(ranks.far_status == WCAST_ERR_LIMIT && strstr(ranks.far_message, "more than 2 slots"));
    pair_close(&ranks);
    learner_end(&source);
}

TEST(an_idle_relay_claims_and_adds_no_slot) {
    learner source = learner_start(test_device(), 0, 0);
    pair ranks;
    pair_open(&ranks);
    learner_keep(&source, NULL);
    step(&ranks);
    learner_publish(&source);
    for (int i = 0; i < 3; i++)
        CHECK_EQ(step(&ranks), 2);
    CHECK_EQ(slots_of(FAR), 2);
    pair_close(&ranks);
    learner_end(&source);
}

static void *step_until_cut(void *ranks) {
    while (try_step(ranks) == WCAST_OK)
        usleep(1000);
    return NULL;
}

TEST(a_pull_by_number_waits_for_a_relay_on_its_own_host) {
    require_gpus(2);
    learner source = learner_start(WCAST_CUDA(0), 0, 0);
    pair ranks;
    pair_open_on(&ranks, NAME, WCAST_CUDA(0), WCAST_CUDA(1));
    step(&ranks);
    actor near = actor_start(NAME, WCAST_CUDA(1));
    CHECK_EQ(actor_route(&near), WCAST_ROUTE_CUDA_MIRROR);
    pthread_t relay;
    CHECK_EQ(pthread_create(&relay, NULL, step_until_cut, &ranks), 0);
    for (uint64_t kept = 1; kept < 20; kept += 2) {
        learner_keep(&source, NULL);
        learner_publish(&source);
        check_version(&near, kept, NULL);
        check_version(&near, kept + 1, NULL);
        release(&source, kept);
    }
    ranks.wires[0].cut = true;
    CHECK_EQ(pthread_join(relay, NULL), 0);
    actor_end(&near);
    pair_close(&ranks);
    learner_end(&source);
}

TEST(the_host_mirror_has_kept_versions_and_fetches_pinned_ones) {
    require_gpus(1);
    for (uint32_t slots = 0; slots <= 4; slots += 4) {
        learner source = learner_with_history(WCAST_CUDA(0), slots);
        actor on_gpu = actor_start(NAME, WCAST_CUDA(0));
        const wcast_snapshot *pinned;
        CHECK_OK(wcast_subscriber_snapshot_of(on_gpu.subscriber, 1, 0, &pinned));
        actor on_cpu = actor_start(NAME, WCAST_HOST);
        CHECK_EQ(actor_route(&on_cpu), WCAST_ROUTE_HOST_MIRROR);
        check_history(&on_cpu);
        release(&source, 1);
        release(&source, 3);
        check_kept(&on_cpu, "");
        for (uint64_t number = 5; number < 15; number++) {
            CHECK_OK(learner_try_publish(&source,
                                         &(wcast_publish_options){.timeout_ns = WCAST_FOREVER}));
            check_version(&on_cpu, number, NULL); /* at once, whether or not the mirror lags */
        }
        CHECK_FAILS(actor_pull_number(&on_cpu, 3), WCAST_ERR_NOT_FOUND, "1, 14");
        check_version(&on_cpu, 1, "[1]");
        CHECK_OK(wcast_snapshot_release(pinned, NULL));
        actor_end(&on_gpu);
        while (actor_pull_number(&on_cpu, 1) == WCAST_OK)
            usleep(2000);
        CHECK_EQ(actor_pull(&on_cpu), 14);
        actor_end(&on_cpu);
        learner_end(&source);
    }
}

typedef struct busy_learner {
    learner source;
    pthread_t thread;
    _Atomic bool stops;
} busy_learner;

static void *publish_without_pause(void *context) {
    busy_learner *self = context;
    while (!self->stops)
        CHECK_OK(learner_try_publish(&self->source,
                                     &(wcast_publish_options){.timeout_ns = WCAST_FOREVER}));
    return NULL;
}

static void busy_start(busy_learner *self, wcast_device device, uint32_t slots) {
    *self = (busy_learner){.source = learner_start(device, slots, 0)};
    learner_publish(&self->source);
    CHECK_EQ(pthread_create(&self->thread, NULL, publish_without_pause, self), 0);
}

static void busy_stop(busy_learner *self) {
    self->stops = true;
    CHECK_EQ(pthread_join(self->thread, NULL), 0);
}

enum { CHANGES = 10 };

TEST(a_single_slot_reaches_the_host_mirror_under_a_learner_that_never_pauses) {
    require_gpus(1);
    busy_learner busy;
    busy_start(&busy, WCAST_CUDA(0), 1);
    actor on_cpu = actor_start(NAME, WCAST_HOST);
    for (int changes = 0; changes < CHANGES;) {
        uint64_t last = on_cpu.held.number;
        changes += actor_pull(&on_cpu) > last;
    }
    busy_stop(&busy);
    check_version(&on_cpu, busy.source.number, NULL);
    CHECK_EQ(slots_of(NAME "@host"), 1);
    actor_end(&on_cpu);
    learner_end(&busy.source);
}

/* The mirror thread waits for a reader to leave the host mirror's only slot. That reader may be
 * waiting in turn for a rank on another host to get the same version. */
TEST(a_relay_takes_the_version_that_the_mirror_thread_waits_to_overwrite) {
    require_gpus(1);
    const wcast_publish_options patient = {.timeout_ns = WCAST_FOREVER};
    learner source = learner_start(WCAST_CUDA(0), 1, 0);
    pair ranks;
    pair_open_on(&ranks, FAR, WCAST_HOST, WCAST_HOST);
    learner_publish(&source);
    CHECK_EQ(step(&ranks), 1);
    actor near = actor_start(NAME, WCAST_HOST), watcher = actor_start(NAME, WCAST_HOST);
    CHECK_OK(learner_try_publish(&source, &patient));
    const wcast_snapshot *pinned;
    CHECK_OK(wcast_subscriber_snapshot_of(near.subscriber, 2, WCAST_FOREVER, &pinned));
    CHECK_OK(learner_try_publish(&source, &patient));
    for (wcast_version newest = {.number = 2}; newest.number != 0; usleep(2000))
        CHECK_OK(wcast_subscriber_version(watcher.subscriber, &newest));
    ranks.relays[0]->options.timeout_ns = 0; /* or it might catch the head between two attempts */
    CHECK_EQ(step(&ranks), 2);
    actor far = actor_start(FAR, WCAST_HOST);
    check_version(&far, 2, NULL);
    CHECK_OK(wcast_snapshot_release(pinned, NULL));
    actor_end(&far);
    actor_end(&watcher);
    actor_end(&near);
    pair_close(&ranks);
    learner_end(&source);
}

static void relay_busy_learner(uint32_t slots, wcast_device link) {
    busy_learner busy;
    busy_start(&busy, test_device(), slots);
    pair ranks;
    pair_open_on(&ranks, FAR, link, link);
    step(&ranks);
    actor far = actor_start(FAR, link);
    for (int changes = 0; changes < CHANGES;) {
        uint64_t number = step(&ranks);
        if (number > far.held.number) {
            CHECK_EQ(actor_pull(&far), number);
            changes++;
        }
    }
    busy_stop(&busy);
    while (step(&ranks) < busy.source.number)
        continue;
    check_version(&far, busy.source.number, NULL);
    CHECK_EQ(slots_of(FAR), slots);
    actor_end(&far);
    pair_close(&ranks);
    learner_end(&busy.source);
}

TEST(one_or_two_slots_are_relayed_under_a_learner_that_never_pauses) {
    for (uint32_t slots = 1; slots <= 2; slots++) {
        relay_busy_learner(slots, test_device());
        if (test_device() != WCAST_HOST)
            relay_busy_learner(slots, WCAST_HOST);
    }
}

TEST(the_last_version_of_a_learner_on_a_gpu_outlives_it_behind_every_mirror) {
    require_gpus(1);
    static const uint32_t slots[] = {0, 1, 3};
    for (int i = 0; i < 6; i++) {
        wcast_device link = i % 2 ? WCAST_HOST : WCAST_CUDA(0);
        learner source = learner_start(WCAST_CUDA(0), slots[i / 2], 0);
        pair ranks;
        pair_open_on(&ranks, FAR, link, link);
        learner_publish(&source);
        CHECK_EQ(step(&ranks), 1);
        actor actors[] = {actor_start(NAME, WCAST_HOST), actor_start(FAR, link),
                          actor_start(FAR, WCAST_HOST)};
        CHECK_OK(learner_try_publish(
            &source, &(wcast_publish_options){.timeout_ns = WCAST_FOREVER, .meta = "2"}));
        learner_end(&source);
        CHECK_EQ(step(&ranks), 2);
        CHECK_EQ(slots_of(FAR), slots[i / 2] ? slots[i / 2] : 2);
        CHECK_EQ(step(&ranks), 2);
        for (int a = 0; a < 3; a++) {
            CHECK_EQ(actor_follow_to_end(&actors[a]), 2);
            check_version(&actors[a], 2, "2");
            actor_end(&actors[a]);
        }
        pair_close(&ranks);
    }
}
