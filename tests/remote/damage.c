/* Damaged files and a disk that fails: an error or a repair, and never a wrong version. */
#include "disk.h"
#include "job.h"
#include "stored.h"

#include <errno.h>
#include <unistd.h>

static int warning_count;
static const char *awaited_warning = "";

static void count_warning(const char *message) {
    warning_count += strstr(message, awaited_warning) != NULL;
}

TEST(a_damaged_patch_makes_the_pusher_write_a_keyframe) {
    learner trainer;
    learner_start(&trainer, 0);
    wcast_version first = learner_push(&trainer, ALL);
    flip_bit(part_file(stored_entry(learner_push(&trainer, FEW), true), 0), 999);
    learner_push(&trainer, FEW);
    CHECK(log_has(first) && stored_entry(trainer.last, false).id == 0);
    actor reader = actor_open(1);
    actor_reach(&reader, trainer.last);
    CHECK(stored_entry(trainer.last, false).id != 0);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
}

TEST(no_flipped_bit_or_cut_of_a_part_gives_a_wrong_version) {
    learner trainer;
    learner_init(&trainer, 0, 4096);
    CHECK_OK(learner_create(&trainer));
    learner_push(&trainer, ALL | WITH_META);
    wc_log_entry entries[] = {stored_entry(trainer.last, false),
                              stored_entry(learner_push(&trainer, FEW | WITH_META), true)};
    CHECK_OK(learner_close(&trainer));
    for (int i = 0; i < 2; i++) {
        char whole[8192];
        file_path part = part_file(entries[i], 0);
        size_t size_bytes = read_file(part, whole, sizeof whole);
        CHECK_EQ(size_bytes, entries[i].size_bytes);
        for (size_t at = 0; at < 2 * size_bytes; at += at < 1024 ? 1 : 61) {
            write_file(part, whole, at % 2 ? at / 2 : size_bytes);
            if (at % 2 == 0)
                flip_bit(part, at / 2 * 8 + at / 2 % 8);
            wcast_log *log;
            const wcast_snapshot *read;
            CHECK_OK(wcast_log_open(NAME, remote_folder(), NULL, &log));
            if (wcast_log_read(log, NULL, NULL, NULL, &read) == WCAST_OK) /* a bit of padding */
                check_version(read->version, read->tensors, read->count, read->meta);
            else
                CHECK_FAILS(wcast_log_read(log, NULL, NULL, NULL, &read), WCAST_ERR_REFUSED,
                            "damaged");
            wcast_log_close(log);
        }
        write_file(part, whole, size_bytes);
    }
}

TEST(a_finished_learners_damaged_last_version_is_an_error_and_the_one_before_is_resumed) {
    learner trainer;
    learner_start(&trainer, 0);
    wcast_version sound = learner_push(&trainer, ALL), lost = learner_push(&trainer, FEW);
    CHECK_OK(learner_close(&trainer));
    CHECK_EQ(unlink(part_file(stored_entry(lost, true), 0).text), 0);
    wcast_fetcher *fetcher = fetcher_open(1);
    CHECK_FAILS(wcast_fetcher_wait(fetcher, PATIENCE_NS, NULL), WCAST_ERR_REFUSED,
                "version 2 cannot be had");
    wcast_fetcher_close(fetcher);

    awaited_warning = "resumes from version 1 and not from 2";
    wcast_set_warning_handler(count_warning);
    learner_init(&trainer, 2, MODEL_BYTES);
    CHECK_OK(learner_resume(&trainer));
    CHECK(trainer.last.step == sound.step && warning_count == 1);
    CHECK_EQ(learner_push(&trainer, FEW | ONLY_ONE).number, 3);
    CHECK_OK(learner_close(&trainer));
    actor reader = actor_open(1);
    actor_finish(&reader, trainer.last);
}

TEST(a_damaged_head_falls_back_on_its_backup) {
    learner trainer;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    learner_push(&trainer, FEW);
    CHECK_OK(learner_close(&trainer));
    flip_bit(log_file(WC_HEAD_KEY), 777);
    CHECK_EQ(check_log(), 2);
    actor reader = actor_open(1);
    actor_reach(&reader, trainer.last);

    learner_start(&trainer, 2);
    CHECK_EQ(learner_push(&trainer, ALL).number, 3);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}

TEST(an_old_head_that_has_come_back_takes_no_number_back) {
    static stored_head old;
    learner trainer;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    CHECK_OK(learner_close(&trainer));
    size_t old_bytes = read_file(log_file(WC_HEAD_KEY), &old, sizeof old);
    actor reader = actor_open(1);
    for (int i = 0; i < 2; i++) {
        learner_start(&trainer, 0);
        actor_reach(&reader, learner_publish(&trainer, ALL));
        CHECK_OK(learner_close(&trainer));
    }
    wcast_version newest = trainer.last;
    write_file(log_file(WC_HEAD_KEY), &old, old_bytes);

    learner_start(&trainer, 2);
    CHECK_EQ(learner_publish(&trainer, ALL).number, newest.number + 1);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
    CHECK(log_has(newest));
}

TEST(a_live_writer_mends_its_head) {
    learner trainer;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    AWAIT(file_exists(log_file(WC_BACKUP_KEY)));
    write_file(log_file(WC_HEAD_KEY), "", 0);
    learner_push(&trainer, FEW);
    CHECK_OK(learner_close(&trainer));
    CHECK_EQ(check_finished_log(trainer.last), 2);
}

TEST(a_log_whose_head_and_backup_are_both_damaged_is_refused_and_left_alone) {
    learner trainer;
    learner_start(&trainer, 0);
    file_path part = part_file(stored_entry(learner_push(&trainer, ALL), false), 0);
    CHECK_OK(learner_close(&trainer));
    flip_bit(log_file(WC_HEAD_KEY), 777);
    flip_bit(log_file(WC_BACKUP_KEY), 777);
    actor reader;
    CHECK_FAILS(actor_try_open(&reader, 1, PATIENCE_NS), WCAST_ERR_REFUSED, "head: it is damaged");
    learner_init(&trainer, 2, MODEL_BYTES);
    CHECK_FAILS(learner_create(&trainer), WCAST_ERR_REFUSED, "head: it is damaged");
    CHECK_OK(learner_close(&trainer));
    CHECK(file_exists(part));
    flip_bit(log_file(WC_HEAD_KEY), 777);
    CHECK_EQ(check_log(), 1);
}

TEST(a_disk_that_stays_full_or_broken_fails_the_close_and_the_log_stays_whole) {
    static const int errors[] = {ENOSPC, EIO};
    learner trainer;
    for (size_t i = 0; i < 2; i++) {
        learner_start(&trainer, 0);
        wcast_version stored = learner_push(&trainer, ALL);
        disk.write_error = errors[i];
        learner_publish(&trainer, FEW);
        CHECK(learner_close(&trainer) != WCAST_OK);
        CHECK(strstr(wcast_last_error(), "its last version could not be stored"));
        CHECK(strstr(wcast_last_error(), strerror(errors[i])));
        CHECK(strstr(wcast_last_error(), remote_folder()));
        disk.write_error = 0;
        CHECK(read_head(WC_HEAD_KEY)->is.learner != WCAST_LEARNER_FINISHED);
        CHECK(check_log() == i + 1 && log_has(stored));
    }
    learner_start(&trainer, 0);
    learner_publish(&trainer, ALL);
    CHECK_OK(learner_close(&trainer));
    check_finished_log(trainer.last);
}

TEST(a_wait_for_a_separate_pusher_fails_on_a_full_disk_and_succeeds_once_there_is_room) {
    learner trainer;
    wcast_pusher *pusher = pusher_open(0);
    learner_init(&trainer, 0, MODEL_BYTES);
    trainer.options.remote = NULL;
    disk.write_error = ENOSPC;
    CHECK_OK(learner_create(&trainer));
    learner_publish(&trainer, ALL);
    CHECK_OK(learner_close(&trainer));
    CHECK_FAILS(wcast_pusher_wait(pusher, PATIENCE_NS, NULL), WCAST_ERR_NO_MEMORY,
                strerror(ENOSPC));
    disk.write_error = 0;
    CHECK_OK(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
    wcast_pusher_close(pusher);
    check_finished_log(trainer.last);
}

TEST(a_disk_that_is_full_for_a_while_costs_a_warning_and_no_kept_version) {
    learner trainer;
    learner_start(&trainer, 0);
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, ALL));
    awaited_warning = strerror(ENOSPC);
    wcast_set_warning_handler(count_warning);
    disk.write_error = ENOSPC;
    wcast_version kept = learner_publish(&trainer, FEW | KEPT);
    AWAIT(learner_publish(&trainer, FEW).number != 0 && warning_count != 0);
    disk.write_error = 0;
    actor_reach(&reader, trainer.last);
    CHECK_OK(actor_pull(&reader, kept.number, PATIENCE_NS));
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}
