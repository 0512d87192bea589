/* What a log keeps, what a host has to download, and what pruning leaves alone. */
#include "disk.h"
#include "job.h"
#include "stored.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* What a host that joins now would have to download, by the head alone. */
static bool is_cheap_to_join(void) {
    const stored_head *head = read_head(WC_HEAD_KEY);
    uint64_t patch_bytes = 0;
    for (uint32_t i = head->is.entry_count, patches = 0; i-- > 0; patches++) {
        const wc_log_entry *entry = &head->entries[i];
        if (entry->base == 0)
            return patches <= 32 && 2 * patch_bytes <= entry->size_bytes;
        patch_bytes += entry->size_bytes;
    }
    return false;
}

/* Gives the keyframes' thread its time, as a learner that trains between its publishes does. */
static void push_at_leisure(learner *trainer, unsigned changes, int count) {
    for (int i = 0; i < count; i++) {
        learner_push(trainer, changes);
        AWAIT(is_cheap_to_join());
    }
}

TEST(by_default_a_log_keeps_two_keyframes_the_patches_since_and_the_kept_versions) {
    learner trainer;
    learner_start(&trainer, 0);
    wcast_version kept = learner_push(&trainer, ALL | KEPT);
    push_at_leisure(&trainer, FEW, 110);
    CHECK_OK(learner_close(&trainer));
    size_t count = check_finished_log(trainer.last), keyframes = 0;

    wcast_log *log;
    CHECK_OK(wcast_log_open(NAME, remote_folder(), NULL, &log));
    const wcast_log_entry *entry = wcast_log_list(log)->entries;
    CHECK(entry->is_kept && entry->version.number == kept.number);
    CHECK(entry->next->keyframe_bytes != 0);
    for (uint64_t number = trainer.last.number - count + 2; (entry = entry->next); number++) {
        CHECK_EQ(entry->version.number, number);
        CHECK(!entry->is_kept);
        keyframes += entry->keyframe_bytes != 0;
    }
    CHECK_EQ(keyframes, 2);
    const wcast_snapshot *read;
    CHECK_FAILS(wcast_log_read(log, &(wcast_version){.number = 2}, NULL, NULL, &read),
                WCAST_ERR_NOT_FOUND, "no version 2");
    wcast_log_close(log);
}

TEST(a_log_of_the_whole_history_drops_nothing_under_any_later_learner) {
    enum { EACH = 170 };
    learner trainer;
    for (int host = 0; host < 2; host++) {
        remote_options.keeps_all = host == 0;
        learner_start(&trainer, host);
        for (int i = 0; i < EACH; i++)
            learner_push(&trainer, i % 10 ? FEW | WITH_META : ALL);
        CHECK_OK(learner_close(&trainer));
    }
    CHECK_EQ(check_finished_log(trainer.last), 2 * EACH);
    const stored_head *head = read_head(WC_HEAD_KEY);
    CHECK(head->is.archive != 0 && head->is.entry_count < EACH);
}

TEST(a_host_that_joins_downloads_at_most_one_and_a_half_models_and_32_patches) {
    learner trainer;
    learner_start(&trainer, 0);
    uint64_t model_bytes = stored_entry(learner_push(&trainer, ALL), false).size_bytes;
    for (int round = 0; round < 12; round++) {
        push_at_leisure(&trainer, round < 6 ? FEW : MANY, round < 6 ? 11 : 1);
        disk.got_parts = disk.got_bytes = 0;
        actor joiner = actor_open(1);
        actor_reach(&joiner, trainer.last);
        actor_close(&joiner);
        CHECK(disk.got_parts <= 1 + 32);
        CHECK(2 * (uint64_t)disk.got_bytes <= 3 * model_bytes);
    }
    CHECK_OK(learner_close(&trainer));
}

TEST(a_host_that_keeps_up_downloads_only_patches) {
    learner trainer;
    learner_start(&trainer, 0);
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, ALL));
    disk.got_bytes = 0;
    for (int i = 0; i < 40; i++)
        actor_reach(&reader, learner_publish(&trainer, i % 2 ? FEW | ONLY_ONE : FEW | WITH_META));
    CHECK(disk.got_bytes < MODEL_BYTES);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
}

TEST(a_slow_keyframe_holds_no_patch_back_and_still_arrives) {
    learner trainer;
    learner_start(&trainer, 0);
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, ALL));
    disk.held_put_bytes = MODEL_BYTES;
    for (int i = 0; i < 25; i++)
        actor_reach(&reader, learner_publish(&trainer, FEW));
    AWAIT(disk.held_puts == 1);
    wcast_version slow = trainer.last;
    for (int i = 0; i < 10; i++)
        actor_reach(&reader, learner_publish(&trainer, FEW));
    CHECK_EQ(disk.held_puts, 1);
    disk.held_put_bytes = 0;
    AWAIT(stored_entry(slow, false).id != 0);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}

/* Each download lasts until the learner has written three more keyframes and pruned the rest. */
TEST(a_host_that_is_slower_than_the_pruning_still_gets_versions) {
    learner trainer;
    learner_start(&trainer, 0);
    for (int i = 0; i < 3; i++)
        learner_push(&trainer, ALL);
    disk.allowed_gets = 0;
    wcast_fetcher *fetcher = fetcher_open(1);
    wcast_progress progress = {0};
    for (int downloads = 0; progress.version.number == 0; downloads++) {
        CHECK(downloads < 10);
        AWAIT(disk.held_gets == 1);
        for (int i = 0; i < 3; i++)
            learner_push(&trainer, ALL);
        AWAIT(count_strays(false) == 0);
        disk.allowed_gets = 1;
        learner_push(&trainer, ALL);
        AWAIT(disk.allowed_gets == 0);
        usleep(1000);
        AWAIT(disk.held_gets == 1);
        CHECK_EQ(wcast_fetcher_wait(fetcher, 0, &progress), WCAST_ERR_TIMEOUT);
    }
    witness(progress.version);
    disk.allowed_gets = -1;
    CHECK_OK(learner_close(&trainer));
    CHECK_OK(wcast_fetcher_wait(fetcher, PATIENCE_NS, &progress));
    CHECK_EQ(progress.version.number, trainer.last.number);
    wcast_fetcher_close(fetcher);
}

TEST(pruning_touches_no_file_that_is_not_the_logs) {
    static const char text[] = "a user's own";
    learner trainer;
    learner_start(&trainer, 0);
    wc_log_entry first = stored_entry(learner_push(&trainer, ALL), false);
    wc_log_entry second = stored_entry(learner_push(&trainer, ALL), false);
    CHECK_OK(learner_abandon(&trainer));

    /* An id of the first writer's that it never used, so that such a part would be removed. */
    uint64_t log_id = read_head(WC_HEAD_KEY)->is.log_id, id = second.id + 100;
    wc_key part = wc_part_key(log_id, id, 0);
    static const char *const patterns[] = {"%s.copy",
                                           "%s0",
                                           "%s ",
                                           "0%s",
                                           "%.33s",
                                           "%.34s",
                                           "%.34s+1",
                                           "old/%s",
                                           "hosts/%s",
                                           "pending/%s",
                                           "%.33s.archive.bak",
                                           "../%s"};
    enum { PATTERNS = sizeof patterns / sizeof *patterns };
    file_path foreign[PATTERNS + 6] = {log_file("notes.txt"),
                                       log_file("head.old"),
                                       log_file("hosts/0000000000000001.report"),
                                       log_file(wc_part_key(log_id + 1, id, 0).text),
                                       log_file(wc_archive_key(log_id + 1, id).text),
                                       outside_file("target")};
    mkdir(log_file("old").text, 0700);
    mkdir(log_file("hosts").text, 0700);
    for (size_t i = 0; i < PATTERNS; i++) {
        char key[128];
        snprintf(key, sizeof key, patterns[i], part.text);
        foreign[6 + i] = log_file(key);
    }
    for (size_t i = 0; i < PATTERNS + 6; i++)
        write_file(foreign[i], text, sizeof text);
    file_path folder = log_file(wc_part_key(log_id, id, 1).text);
    file_path link = log_file(wc_part_key(log_id, id, 2).text), replaced = part_file(first, 0);
    CHECK_EQ(mkdir(folder.text, 0700), 0);
    CHECK_EQ(symlink(outside_file("target").text, link.text), 0);
    CHECK(unlink(replaced.text) == 0 && mkdir(replaced.text, 0700) == 0);
    write_file(log_file(part.text), text, sizeof text);

    learner_start(&trainer, 1);
    for (int i = 0; i < 4; i++)
        learner_push(&trainer, ALL);
    CHECK_OK(learner_close(&trainer));
    CHECK(!file_exists(log_file(part.text)) && !file_exists(part_file(second, 0)));
    CHECK(file_exists(folder) && file_exists(link) && file_exists(replaced));
    for (size_t i = 0; i < PATTERNS + 6; i++) {
        char found[2 * sizeof text] = "";
        if (read_file(foreign[i], found, sizeof found) != sizeof text || strcmp(found, text) != 0)
            FAIL("%s has been touched", foreign[i].text);
    }
}
