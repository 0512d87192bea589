/* One writer at a time, and how learners and fetchers take each other's places. */
#include "disk.h"
#include "job.h"
#include "stored.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { READY, GO };

/* Long enough that no load makes a live writer seem gone. A refusal takes a fifth of it. */
#define LONG_SILENCE_NS (4 * WCAST_SECOND)

static _Noreturn void await_kill(void) {
    flag_raise(READY);
    for (;;)
        pause();
}

/* Until then it must keep the head changing, which saves the wait for a beat. */
CHILD(busy_learner) {
    learner trainer;
    remote_options.silence_ns = LONG_SILENCE_NS;
    learner_start(&trainer, 0);
    for (; flag_value(GO) == 0; usleep(5000)) {
        learner_push(&trainer, FEW);
        flag_raise(READY);
    }
    CHECK_OK(learner_close(&trainer));
    check_finished_log(trainer.last);
}

TEST(a_second_live_writer_is_refused_and_damages_nothing) {
    go_to_host(0);
    pid_t first = SPAWN(busy_learner, 0);
    flag_await(READY, 1);
    wc_head_fields before = read_head(WC_HEAD_KEY)->is;
    learner rival;
    learner_init(&rival, 1, MODEL_BYTES);
    CHECK_FAILS(learner_create(&rival), WCAST_ERR_EXISTS, "has a live writer");
    CHECK_OK(learner_close(&rival));
    wcast_pusher *pusher;
    go_to_host(0);
    CHECK_FAILS(wcast_pusher_open(NAME, remote_folder(), &remote_options, &pusher),
                WCAST_ERR_EXISTS, "has a live writer");
    learner_init(&rival, 2, MODEL_BYTES);
    CHECK_EQ(learner_resume(&rival), WCAST_ERR_EXISTS);
    CHECK_OK(learner_close(&rival));
    flag_raise(GO);
    join_child(first);
    CHECK_EQ(read_head(WC_HEAD_KEY)->is.writer, before.writer);
}

/* It is stopped just before it would store a patch and back its head up. */
CHILD(learner_that_is_stopped) {
    learner trainer;
    disk.holds_syncs = true;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    disk.held_put_bytes = 1;
    learner_publish(&trainer, FEW);
    AWAIT(disk.held_puts == 1 && disk.held_syncs == 1);
    raise(SIGSTOP);
    disk.held_put_bytes = 0;
    disk.holds_syncs = false;
    AWAIT(disk.held_syncs == 0);
    AWAIT(learner_try_publish(&trainer, FEW) != WCAST_OK);
    CHECK_FAILS(learner_try_publish(&trainer, FEW), WCAST_ERR_EXISTS, "taken over");
    CHECK_FAILS(learner_close(&trainer), WCAST_ERR_EXISTS, "taken over");
}

TEST(a_stopped_writer_that_was_replaced_commits_nothing) {
    go_to_host(0);
    pid_t stopped = SPAWN(learner_that_is_stopped, 0);
    CHECK_EQ(waitpid(stopped, NULL, WUNTRACED), stopped);
    learner successor;
    learner_start(&successor, 1);
    CHECK_EQ(learner_push(&successor, ALL).number, 2);
    CHECK_OK(learner_close(&successor));
    wc_head_fields before = read_head(WC_HEAD_KEY)->is;
    kill(stopped, SIGCONT);
    join_child(stopped);
    CHECK_EQ(read_head(WC_HEAD_KEY)->is.writer, before.writer);
    CHECK_EQ(read_head(WC_HEAD_KEY)->is.sequence, before.sequence);
    CHECK_EQ(read_head(WC_BACKUP_KEY)->is.writer, before.writer);
    CHECK_EQ(check_log(), 2);

    learner_start(&successor, 1);
    learner_publish(&successor, ALL);
    CHECK_OK(learner_close(&successor));
    check_finished_log(successor.last);
}

TEST(a_writer_whose_reply_was_lost_does_not_take_itself_for_another) {
    learner trainer;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    disk.lost_replies = 1;
    learner_push(&trainer, FEW);
    learner_push(&trainer, FEW);
    CHECK_EQ(disk.lost_replies, 0);
    CHECK_OK(learner_close(&trainer));
    CHECK_EQ(check_finished_log(trainer.last), 3);
}

TEST(a_new_learner_continues_the_count_on_any_host) {
    learner trainer;
    actor reader = {0};
    for (int round = 0; round < 4; round++) {
        bool is_separate = round % 2;
        wcast_pusher *pusher = is_separate ? pusher_open(round / 2) : NULL;
        learner_init(&trainer, round / 2, MODEL_BYTES);
        trainer.options.remote = is_separate ? NULL : remote_folder();
        CHECK_OK(learner_create(&trainer));
        CHECK_EQ(learner_publish(&trainer, ALL).number, 2 * round + 1);
        if (round == 0)
            reader = actor_open(2);
        actor_reach(&reader, trainer.last);
        actor_reach(&reader, learner_publish(&trainer, FEW));
        CHECK_OK(learner_close(&trainer));
        if (pusher)
            CHECK_OK(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
        wcast_pusher_close(pusher);
    }
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}

CHILD(learner_that_is_killed) {
    learner trainer;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    learner_push(&trainer, FEW | WITH_META);
    await_kill();
}

TEST(a_learner_resumes_on_another_host_from_the_last_version_and_number) {
    go_to_host(0);
    pid_t first = SPAWN(learner_that_is_killed, 0);
    flag_await(READY, 1);
    kill_child(first);
    reclaim_host(0);
    learner trainer;
    learner_init(&trainer, 1, MODEL_BYTES);
    CHECK_OK(learner_resume(&trainer));
    CHECK_EQ(trainer.last.number, 2);
    actor reader = actor_open(2);
    CHECK_EQ(learner_publish(&trainer, FEW | ONLY_ONE).number, 3);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}

TEST(a_mirror_gives_way_to_a_learner_and_is_back_when_that_moves_on) {
    learner trainer;
    learner_start(&trainer, 0);
    actor reader = actor_open(1);
    for (int host = 1; host <= 2; host++) {
        actor_reach(&reader, learner_publish(&trainer, FEW));
        CHECK_OK(learner_abandon(&trainer));
        learner_start(&trainer, host);
        disk.got_parts = 0;
        actor_reach(&reader, learner_publish(&trainer, ALL));
        CHECK_EQ(trainer.last.number, 2 * host);
        CHECK_EQ(disk.got_parts != 0, host != reader.host);
    }
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
}

CHILD(first_fetcher) {
    actor reader = actor_open(1);
    CHECK_OK(actor_pull(&reader, 0, PATIENCE_NS));
    flag_raise(READY);
    flag_await(GO, 1);
    actor_close(&reader);
}

/* The wait begins while nobody fetches, and a wait for a lost learner would fail at once. */
static void check_hand_over(bool is_killed) {
    learner trainer;
    remote_options.silence_ns = PATIENCE_NS;
    learner_start(&trainer, 0);
    learner_push(&trainer, ALL);
    pid_t first = SPAWN(first_fetcher, 0);
    flag_await(READY, 1);
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, FEW));
    CHECK_EQ(disk.got_parts, 0);
    if (is_killed) {
        kill_child(first);
    } else {
        flag_raise(GO);
        join_child(first);
    }
    learner_publish(&trainer, FEW);
    CHECK_OK(wcast_subscriber_wait(reader.subscriber, NULL, PATIENCE_NS, NULL));
    actor_reach(&reader, trainer.last);
    CHECK(disk.got_parts == 1 && disk.got_bytes < MODEL_BYTES / 8);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
}

TEST(another_process_fetches_on_without_a_keyframe_when_the_first_closes) {
    check_hand_over(false);
}

TEST(another_process_fetches_on_without_a_keyframe_when_the_first_is_killed) {
    check_hand_over(true);
}

TEST(a_learner_waits_for_the_readers_of_other_hosts) {
    learner trainer;
    learner_start(&trainer, 0);
    actor readers[] = {actor_open(1), actor_open(1), actor_open(2)};
    learner_publish(&trainer, ALL);
    for (size_t i = 0; i < 3; i++) {
        CHECK_EQ(wcast_publisher_wait_for_readers(trainer.publisher, i + 1, 30 * MILLISECOND),
                 WCAST_ERR_TIMEOUT);
        actor_reach(&readers[i], trainer.last);
        CHECK_OK(wcast_publisher_wait_for_readers(trainer.publisher, i + 1, PATIENCE_NS));
    }
    CHECK_OK(learner_close(&trainer));
    for (size_t i = 0; i < 3; i++)
        actor_finish(&readers[i], trainer.last);
}

TEST(handles_are_dead_in_a_forked_child_and_its_closes_harm_nothing) {
    learner trainer;
    wcast_pusher *pusher = pusher_open(0);
    learner_init(&trainer, 0, MODEL_BYTES);
    trainer.options.remote = NULL;
    CHECK_OK(learner_create(&trainer));
    wcast_fetcher *fetcher = fetcher_open(1);
    actor reader = actor_open(2);
    actor_reach(&reader, learner_publish(&trainer, ALL));
    pid_t child = fork_bound();
    if (child == 0) {
        CHECK_EQ(wcast_pusher_wait(pusher, 0, NULL), WCAST_ERR_FORKED);
        CHECK_EQ(wcast_fetcher_wait(fetcher, 0, NULL), WCAST_ERR_FORKED);
        wcast_pusher_close(pusher);
        wcast_fetcher_close(fetcher);
        wcast_subscriber_close(reader.subscriber);
        wcast_publisher_close(trainer.publisher);
        _exit(0);
    }
    join_child(child);
    CHECK(read_head(WC_HEAD_KEY)->is.flags & WC_HEAD_HAS_WRITER);
    learner_publish(&trainer, FEW);
    CHECK_OK(learner_close(&trainer));
    CHECK_OK(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
    CHECK_OK(wcast_fetcher_wait(fetcher, PATIENCE_NS, NULL));
    wcast_pusher_close(pusher);
    wcast_fetcher_close(fetcher);
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}
