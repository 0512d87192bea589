/* Kept versions and a learner's last, which no pusher or fetcher may skip. The slots are on the
 * test's device. */
#include "disk.h"
#include "job.h"
#include "stored.h"

enum { KEPT_COUNT = 3 };

/* With unkept versions before, between and after them. */
static void publish_kept(learner *trainer, wcast_version kept[KEPT_COUNT]) {
    for (int i = 0; i < KEPT_COUNT; i++) {
        learner_publish(trainer, FEW);
        kept[i] = learner_publish(trainer, (i == 1 ? ALL : FEW) | KEPT | WITH_META);
    }
    learner_publish(trainer, FEW);
}

static void check_kept(actor *reader, const wcast_version kept[KEPT_COUNT]) {
    for (int i = 0; i < KEPT_COUNT; i++) {
        AWAIT(actor_keeps(reader, kept[i].number));
        CHECK_OK(actor_pull(reader, kept[i].number, PATIENCE_NS));
        CHECK_EQ(reader->held.step, kept[i].step);
    }
}

TEST(a_slow_pusher_skips_versions_but_no_kept_one) {
    learner trainer;
    wcast_version kept[KEPT_COUNT];
    remote_options.keeps_all = true;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    disk.held_put_bytes = 1;
    learner_publish(&trainer, FEW);
    AWAIT(disk.held_puts == 1);
    publish_kept(&trainer, kept);
    disk.held_put_bytes = 0;
    CHECK_OK(learner_close(&trainer));
    CHECK(check_finished_log(trainer.last) < trainer.last.number);
    for (int i = 0; i < KEPT_COUNT; i++)
        CHECK(log_has(kept[i]));
}

TEST(a_slow_fetcher_skips_no_kept_version) {
    learner trainer;
    wcast_version kept[KEPT_COUNT];
    learner_start(&trainer, 0);
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, ALL));
    disk.allowed_gets = 0;
    publish_kept(&trainer, kept);
    AWAIT(log_has(trainer.last));
    disk.allowed_gets = -1;
    actor_reach(&reader, trainer.last);
    for (int i = 0; i < KEPT_COUNT; i++)
        CHECK(actor_keeps(&reader, kept[i].number));
    check_kept(&reader, kept);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
}

TEST(kept_versions_outlast_the_pruning_reach_late_hosts_and_leave_on_release) {
    learner trainer;
    wcast_version kept[KEPT_COUNT];
    learner_start(&trainer, 0);
    publish_kept(&trainer, kept);
    for (int i = 0; i < 4; i++)
        learner_push(&trainer, ALL);
    actor late = actor_open(1);
    CHECK_OK(actor_pull(&late, kept[2].number, PATIENCE_NS));
    check_kept(&late, kept);

    CHECK_OK(wcast_publisher_release(trainer.publisher, kept[2].number, PATIENCE_NS));
    AWAIT(!actor_keeps(&late, kept[2].number));
    CHECK(actor_keeps(&late, kept[0].number) && actor_keeps(&late, kept[1].number));
    CHECK_OK(learner_close(&trainer));
    actor_finish(&late, trainer.last);
    check_finished_log(trainer.last);
    CHECK(log_has(kept[0]) && log_has(kept[1]) && !log_has(kept[2]));
}

/* No version is stored until the learner has begun to close. */
static void check_finish(bool has_own_pusher) {
    learner trainer;
    wcast_version kept[KEPT_COUNT];
    wcast_pusher *pusher = has_own_pusher ? NULL : pusher_open(0);
    learner_init(&trainer, 0, MODEL_BYTES);
    trainer.options.remote = has_own_pusher ? remote_folder() : NULL;
    CHECK_OK(learner_create(&trainer));
    learner_push(&trainer, ALL);
    disk.held_put_bytes = 1;
    learner_publish(&trainer, FEW);
    AWAIT(disk.held_puts == 1);
    publish_kept(&trainer, kept);
    disk.held_put_bytes = !has_own_pusher;
    CHECK_OK(learner_close(&trainer));
    disk.held_put_bytes = 0;
    if (pusher)
        CHECK_OK(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
    wcast_pusher_close(pusher);
    check_finished_log(trainer.last);
    for (int i = 0; i < KEPT_COUNT; i++)
        CHECK(stored_entry(kept[i], true).flags & WC_ENTRY_KEPT ||
              stored_entry(kept[i], false).flags & WC_ENTRY_KEPT);
    actor late = actor_open(1);
    check_kept(&late, kept);
    actor_finish(&late, trainer.last);
}

TEST(a_close_stores_the_last_version_and_the_kept_ones) {
    check_finish(true);
}

TEST(so_does_a_separate_pusher_after_its_learner_has_closed) {
    check_finish(false);
}

TEST(a_separate_pusher_serves_a_learner_that_closes_at_once) {
    for (int round = 0; round < 5; round++) {
        learner trainer;
        wcast_pusher *pusher = pusher_open(0);
        learner_init(&trainer, 0, MODEL_BYTES);
        trainer.options.remote = NULL;
        CHECK_OK(learner_create(&trainer));
        wcast_version kept = learner_publish(&trainer, ALL | KEPT);
        learner_publish(&trainer, FEW);
        CHECK_OK(learner_close(&trainer));
        CHECK_OK(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
        wcast_pusher_close(pusher);
        check_finished_log(trainer.last);
        CHECK(log_has(kept));
    }
}

TEST(a_restart_does_not_release_what_the_earlier_learner_kept) {
    learner trainer;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    wcast_version kept = learner_push(&trainer, FEW | KEPT);
    CHECK_OK(learner_abandon(&trainer));
    learner_start(&trainer, 1);
    for (int i = 0; i < 4; i++)
        learner_push(&trainer, ALL);
    CHECK_OK(learner_close(&trainer));
    check_finished_log(trainer.last);
    CHECK(log_has(kept));
}
