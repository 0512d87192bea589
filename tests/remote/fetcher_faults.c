/* Kills, stops and fails a fetcher at each step. An actor on its host must see only whole versions
 * and end on the last, and neither the learner nor another host may notice. */
#include "steps.h"

#include <stdatomic.h>

enum { LEARNER_HOST, VICTIM_HOST, OTHER_HOST };

typedef struct orders {
    _Atomic uint64_t number; /* of the version that the victim must fetch before it yields */
    _Atomic bool is_over;
} orders;

/* A look that has failed is reported to those who wait, and the next one may succeed. */
static bool has_fetched(wcast_fetcher *fetcher, const orders *shared) {
    wcast_progress progress;
    wcast_status status = wcast_fetcher_wait(fetcher, 0, &progress);
    if (status != WCAST_OK && status != WCAST_ERR_TIMEOUT && !fault_struck(FAULT_FAIL))
        FAIL("status %d: %s", status, wcast_last_error());
    return shared->is_over ? status == WCAST_OK : progress.version.number >= shared->number;
}

static void victim(void) {
    begin_play();
    orders *shared = sweep_notes();
    wcast_fetcher *fetcher;
    go_to_host(VICTIM_HOST);
    SURVIVE(wcast_fetcher_open(NAME, remote_folder(), &remote_options, &fetcher));
    victim_begins(unswept);
    for (bool is_last = false; !is_last; victim_yield()) {
        is_last = shared->is_over;
        AWAIT(has_fetched(fetcher, shared));
    }
    victim_begins("the close");
    wcast_fetcher_close(fetcher);
}

/* It names no remote, so that only the victim fetches. */
static void check_mirror(wcast_subscriber **subscriber) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.timeout_ns = 0;
    go_to_host(VICTIM_HOST);
    if (!*subscriber && wcast_subscriber_open(NAME, &options, subscriber) != WCAST_OK)
        return;
    wcast_kept kept;
    CHECK_OK(wcast_subscriber_kept(*subscriber, &kept));
    for (size_t i = 0; i <= kept.count; i++) {
        const wcast_snapshot *read;
        uint64_t number = i < kept.count ? kept.versions[i] : 0;
        if (wcast_subscriber_snapshot_of(*subscriber, number, 0, &read) != WCAST_OK)
            continue;
        check_version(read->version, read->tensors, read->count, read->meta);
        CHECK_OK(wcast_snapshot_release(read, NULL));
    }
}

/* The victim joins by a keyframe and patches, fetches an older kept version, follows a partial
 * publish and a release, and then a new run. */
static void take_turn(learner *trainer, int turn, wcast_version *kept) {
    if (turn == 0) {
        *kept = learner_push(trainer, ALL | KEPT);
        learner_push(trainer, FEW);
    } else if (turn == 1) {
        CHECK_OK(wcast_publisher_release(trainer->publisher, kept->number, PATIENCE_NS));
    } else {
        CHECK_OK(learner_abandon(trainer));
        learner_start(trainer, LEARNER_HOST);
        *kept = learner_push(trainer, ALL | KEPT);
    }
    learner_push(trainer, turn == 1 ? FEW | ONLY_ONE : FEW | WITH_META);
}

static void scene(void) {
    begin_play();
    orders *shared = sweep_notes();
    wcast_subscriber *watcher = NULL;
    wcast_version kept;
    learner trainer;
    learner_start(&trainer, LEARNER_HOST);
    actor reader = {0};
    for (int turn = 0; turn < 3; turn++) {
        take_turn(&trainer, turn, &kept);
        shared->number = trainer.last.number;
        bool lives = victim_run();
        check_mirror(&watcher);
        if (lives && victim_is_stopped()) {
            actor elsewhere = actor_open(OTHER_HOST);
            actor_reach(&elsewhere, trainer.last);
            actor_close(&elsewhere);
        }
        if (!lives && !reader.subscriber)
            reader = actor_open(VICTIM_HOST);
        if (!lives)
            actor_reach(&reader, trainer.last);
    }
    CHECK_OK(learner_close(&trainer));
    shared->is_over = true;
    while (victim_run())
        check_mirror(&watcher);
    if (!reader.subscriber)
        reader = actor_open(VICTIM_HOST);
    AWAIT(actor_keeps(&reader, kept.number));
    CHECK_OK(actor_pull(&reader, kept.number, PATIENCE_NS));
    actor_finish(&reader, trainer.last);
    CHECK_OK(wcast_subscriber_close(watcher));
    check_finished_log(trainer.last);
    end_play(VICTIM_HOST);
}

SWEEPS(a_fetcher, scene, victim)
