/* A learner meets a fault at every step of finishing ahead of its actor. From device memory that
 * includes moving its last version to the host. */
#include "cast.h"
#include "usage.h"

enum { LAST_VERSION = 2 };

static void finish(void) {
    learner self;
    SURVIVE(learner_create(&self, test_device(), 0));
    SURVIVE(learner_publish(&self, PAYLOAD_ALL));
    victim_yield();
    SURVIVE(learner_publish(&self, 1));
    victim_begins("close");
    learner_close(&self);
    if (test_device() != WCAST_HOST)
        victim_keeps_resources();
}

/* Its loop ends well only with the last version, and does so unless the learner was killed or
 * was told of the loss. */
static void follow_to_the_end(actor *reader) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    options.timeout_ns = 0;
    wcast_status status;
    for (bool more = true; more;) {
        status = wcast_subscriber_follow(reader->subscriber, &reader->held, &options, &more);
        more = status == WCAST_OK && more;
        if (more)
            CHECK_OK(actor_pull(reader));
    }
    if (status == WCAST_OK)
        CHECK_EQ(reader->held.number, LAST_VERSION);
    else
        CHECK(status == WCAST_ERR_PEER_LOST && (fault_struck(FAULT_KILL) || close_has_failed()));
}

/* One actor reads whenever it can. The other reads only the first version until the end. */
static void actors_of_a_finishing_learner(void) {
    actor laggard = {0}, eager = {0};
    learner successor;
    forbid_orphaned_memory();
    while (victim_run()) {
        actor *reader = laggard.subscriber ? &eager : &laggard;
        if (versions_published() == 0)
            continue;
        if (!reader->subscriber && actor_open(reader, test_device(), 0) != WCAST_OK) {
            CHECK(fault_struck(FAULT_FAIL) || reader == &eager); /* it would wait for a mirror */
            continue;
        }
        wcast_status status = actor_pull(reader);
        CHECK(status == WCAST_OK ||
              (reader == &eager && (status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST)));
    }
    actor_close(&eager);
    if (laggard.subscriber)
        follow_to_the_end(&laggard);
    else
        forget_versions();
    CHECK_OK(learner_create(&successor, WCAST_HOST, 0));
    CHECK_OK(learner_publish(&successor, PAYLOAD_ALL));
    /* A segment, an arena, and two slots with their meta. */
    CHECK(shared_files() == 6 || fault_struck(FAULT_FAIL));
    if (laggard.subscriber)
        CHECK_OK(actor_catch_up(&laggard));
    actor_close(&laggard);
    learner_close(&successor);
}
SWEEPS(a_learner_who_finishes, actors_of_a_finishing_learner, finish)
