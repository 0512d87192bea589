/* Kills, stops and fails a pusher at each step. The log must open whole, a successor must carry on
 * and remove what was left, and an actor on another host must end on the successor's version. */
#include "steps.h"

#include <stdatomic.h>

enum { VICTIM_HOST, ACTOR_HOST, OTHER_HOST };

/* With a keyframe that replaces the patches, one beside them, and entries that are pruned. */
static const unsigned script[] = {FEW | WITH_META, FEW | KEPT, MANY, MANY, MANY, ALL, ONLY_ONE};
enum { VERSIONS = sizeof script / sizeof *script };

static uint64_t writer_now(void) {
    return read_head(WC_HEAD_KEY)->is.writer;
}

/* Only a victim that has been stopped may find another writer in its place. */
static bool is_replaced(wcast_status status) {
    return status == WCAST_ERR_EXISTS && fault_struck(FAULT_STOP);
}

static wcast_status unless_replaced(wcast_status status) {
    return is_replaced(status) ? WCAST_OK : status;
}

static void check_any_version(actor *reader) {
    wcast_status status = actor_pull(reader, 0, 0);
    CHECK(status == WCAST_OK || status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST);
}

/* Resumes, and finishes after one more version. */
static wcast_version succeed(int host) {
    const stored_head *head = read_head(WC_HEAD_KEY);
    uint64_t stored = head->is.last_number;
    learner successor;
    learner_init(&successor, host, MODEL_BYTES);
    CHECK_OK(learner_resume(&successor));
    CHECK(successor.last.number >= stored);
    CHECK(learner_publish(&successor, FEW | ONLY_ONE).number > stored);
    CHECK_OK(learner_close(&successor));
    check_finished_log(successor.last);
    return successor.last;
}

/* A victim that had the log when it was replaced must not change the head. */
static void replace_stopped_victim(uint64_t earlier_writer) {
    bool had_log = writer_now() != earlier_writer;
    check_log();
    succeed(OTHER_HOST);
    wc_head_fields head = read_head(WC_HEAD_KEY)->is;
    while (victim_run()) {
    }
    if (!had_log)
        return;
    CHECK_EQ(writer_now(), head.writer);
    CHECK_EQ(read_head(WC_HEAD_KEY)->is.sequence, head.sequence);
}

/* A learner with the option `remote`. */

static void learner_victim(void) {
    begin_play();
    learner trainer;
    learner_init(&trainer, VICTIM_HOST, MODEL_BYTES);
    SURVIVE(unless_replaced(learner_create(&trainer)));
    victim_begins(unswept);
    uint64_t own = writer_now();
    for (int i = 0; trainer.publisher && i < VERSIONS; i++) {
        wcast_status status = learner_try_publish(&trainer, script[i]);
        if (is_replaced(status))
            break;
        CHECK_OK(status);
        AWAIT(log_has(trainer.last) || writer_now() != own || fault_struck(FAULT_STOP));
    }
    victim_begins("the close");
    wcast_status status = learner_close(&trainer);
    CHECK(status == WCAST_OK || is_replaced(status) ||
          (fault_struck(FAULT_FAIL) && *wcast_last_error()));
    CHECK(status != WCAST_OK || fault_struck(FAULT_STOP) || log_has(trainer.last));
}

/* An earlier learner has left a log with a stray part, so the victim has all of a take-over to do.
 */
static void learner_scene(void) {
    begin_play();
    learner earlier;
    learner_start(&earlier, OTHER_HOST);
    actor reader = actor_open(ACTOR_HOST);
    actor_reach(&reader, learner_publish(&earlier, ALL));
    CHECK_OK(learner_abandon(&earlier));
    write_file(part_file((wc_log_entry){.id = stored_entry(earlier.last, false).id + 1}, 0), "", 0);
    uint64_t earlier_writer = writer_now();
    if (victim_run_until_stopped())
        replace_stopped_victim(earlier_writer);
    check_any_version(&reader);
    CHECK(check_log() > 0);
    bool moves = read_head(WC_HEAD_KEY)->is.sequence % 2;
    actor_finish(&reader, succeed(moves ? OTHER_HOST : VICTIM_HOST));
    end_play(VICTIM_HOST);
}

SWEEPS(a_learner_that_pushes, learner_scene, learner_victim)

/* A pusher in a process of its own, which makes the log. The learner has two slots and no timeout,
 * so it fails if the victim ever makes it wait. */

typedef struct orders {
    _Atomic uint64_t run, number; /* of the version that the victim must store before it yields */
    _Atomic bool is_over;
} orders;

static void separate_victim(void) {
    begin_play();
    orders *shared = sweep_notes();
    wcast_pusher *pusher;
    go_to_host(VICTIM_HOST);
    SURVIVE(wcast_pusher_open(NAME, remote_folder(), &remote_options, &pusher));
    victim_begins(unswept);
    while (!shared->is_over) {
        AWAIT(shared->is_over ||
              log_has((wcast_version){.number = shared->number, .channel_id = shared->run}));
        victim_yield();
    }
    SURVIVE(wcast_pusher_wait(pusher, PATIENCE_NS, NULL));
    victim_begins("the close");
    wcast_pusher_close(pusher);
}

static void separate_scene(void) {
    begin_play();
    orders *shared = sweep_notes();
    learner trainer;
    learner_init(&trainer, VICTIM_HOST, MODEL_BYTES);
    trainer.options.remote = NULL;
    trainer.options.slots = 2;
    CHECK_OK(learner_create(&trainer));
    bool lives = true;
    for (int i = 0; lives && i < 4; i++) {
        learner_publish(&trainer, i ? MANY : ALL);
        if (victim_is_stopped())
            learner_publish(&trainer, FEW);
        shared->run = trainer.last.channel_id;
        shared->number = trainer.last.number;
        lives = victim_run();
        check_log();
    }
    wcast_pusher *successor = lives ? NULL : pusher_open(VICTIM_HOST);
    learner_publish(&trainer, FEW);
    actor bystander = {0}; /* keeps the finished channel for a successor */
    if (lives)
        CHECK_OK(actor_try_open(&bystander, VICTIM_HOST, PATIENCE_NS));
    CHECK_OK(learner_close(&trainer));
    shared->is_over = true;
    while (victim_run()) {
    }
    if (lives && (fault_struck(FAULT_KILL) || fault_struck(FAULT_FAIL)))
        successor = pusher_open(VICTIM_HOST);
    if (successor)
        CHECK_OK(wcast_pusher_wait(successor, PATIENCE_NS, NULL));
    wcast_pusher_close(successor);
    actor_close(&bystander);
    check_finished_log(trainer.last);
    actor reader = actor_open(ACTOR_HOST);
    actor_finish(&reader, trainer.last);
    end_play(VICTIM_HOST);
}

SWEEPS(a_separate_pusher, separate_scene, separate_victim)

/* A log of the whole history, whose head is full enough that the victim must write an archive. */

enum { BEFORE_ARCHIVE = 128, TINY_BYTES = 256 };

static void archiving_victim(void) {
    begin_play();
    learner trainer;
    learner_init(&trainer, VICTIM_HOST, TINY_BYTES);
    CHECK_OK(learner_create(&trainer));
    while (read_head(WC_HEAD_KEY)->is.archive == 0)
        learner_push(&trainer, ALL);
    AWAIT(read_head(WC_BACKUP_KEY)->is.archive != 0);
    CHECK_OK(learner_close(&trainer));
}

/* Adds at least one version, and goes on up to that number. */
static wcast_version add_history(uint64_t last) {
    learner trainer;
    learner_init(&trainer, OTHER_HOST, TINY_BYTES);
    CHECK_OK(learner_create(&trainer));
    while (learner_push(&trainer, ALL).number < last) {
    }
    CHECK_OK(learner_close(&trainer));
    return trainer.last;
}

static void archiving_scene(void) {
    begin_play();
    remote_options.keeps_all = true;
    add_history(BEFORE_ARCHIVE);
    CHECK_EQ(read_head(WC_HEAD_KEY)->is.archive, 0);
    CHECK(!victim_run_until_stopped());
    CHECK_EQ(check_log(), read_head(WC_HEAD_KEY)->is.last_number);
    wcast_version last = add_history(0);
    CHECK_EQ(check_finished_log(last), last.number);
    end_play(VICTIM_HOST);
}

TEST(a_learner_that_archives_is_killed) {
    sweep_only_changes();
    sweep(FAULT_KILL, archiving_scene, archiving_victim);
}
