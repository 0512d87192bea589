/* What travels beside the tensors: a version's meta, and a subscriber's role. */
#include "idle.h"
#include "weights.h"

#include <stdlib.h>

static wcast_status publish_with(job *run, const char *meta) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.meta = meta;
    wcast_status status =
        wcast_publisher_publish(run->publisher, run->learner.tensors, WEIGHT_COUNT, &options, NULL);
    return status == WCAST_OK ? wcast_publisher_flush(run->publisher, WCAST_FOREVER) : status;
}

static bool is(const char *text, const char *expected) {
    return text && strcmp(text, expected) == 0;
}

TEST(meta_belongs_to_its_version_alone) {
    job run;
    const wcast_snapshot *first;
    const wcast_stats *stats;
    job_start(&run, test_device(), 0);
    CHECK_OK(publish_with(&run, "{\"epsilon\": 0.5}"));
    CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &first));
    CHECK(!wcast_subscriber_meta(run.subscriber));
    for (int i = 0; i < 3; i++) {
        CHECK_OK(publish_with(&run, "[2]"));
        pull(run.subscriber, &run.actor);
        CHECK(is(wcast_subscriber_meta(run.subscriber), "[2]"));
        CHECK_OK(wcast_stats_read(NAME, &stats));
        CHECK(is(stats->channel->meta, "[2]"));
        wcast_stats_free(stats);
    }
    CHECK_OK(publish_with(&run, NULL));
    pull(run.subscriber, &run.actor);
    CHECK(!wcast_subscriber_meta(run.subscriber));
    CHECK(is(first->meta, "{\"epsilon\": 0.5}"));
    CHECK_OK(wcast_snapshot_release(first, NULL));
    job_end(&run);
}

/* The reader's mapping of a removed slot's meta must not serve the slot that takes its index. */
TEST(a_slot_that_is_added_again_has_its_own_meta) {
    job run;
    job_start(&run, test_device(), 0);
    for (int pass = 0; pass < 2; pass++) {
        const wcast_snapshot *held[4];
        for (int i = 0; i < 4; i++) {
            const char text[] = {(char)('1' + 4 * pass + i), '\0'};
            CHECK_OK(publish_with(&run, text));
            CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &held[i]));
            CHECK(is(held[i]->meta, text));
        }
        for (int i = 0; i < 4; i++)
            CHECK_OK(wcast_snapshot_release(held[i], NULL));
        await_slot_count(run.publisher, 2);
    }
    job_end(&run);
}

TEST(meta_must_be_json_within_the_limit) {
    static const char *const right[] = {"0",
                                        " -1.5e+3 ",
                                        "\"\\u00e9\\n\xc3\xa9\"",
                                        "\"\\ud800\"",
                                        "[ ]",
                                        "{ }",
                                        "{\"a\" : [true, false, null], \"\": {}}"};
    static const char *const wrong[] = {"",         "01",  "1.",     "NaN",      "[1,]",
                                        "{1:2}",    "[1}", "\"\n\"", "\"\xff\"", "\"\\x\"",
                                        "{\"a\":}", "1 2", "\"a"};
    job run;
    job_start(&run, test_device(), 1);
    for (size_t i = 0; i < sizeof right / sizeof *right; i++)
        CHECK_OK(publish_with(&run, right[i]));
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        CHECK_FAILS(publish_with(&run, wrong[i]), WCAST_ERR_INVALID, "not JSON");
    char *text = calloc(WCAST_MAX_META + 2, 1);
    CHECK(text);
    CHECK_FAILS(publish_with(&run, memset(text, '[', WCAST_MAX_META)), WCAST_ERR_INVALID, "levels");
    CHECK_FAILS(publish_with(&run, memset(text, '1', WCAST_MAX_META + 1)), WCAST_ERR_LIMIT,
                "65536");
    CHECK_EQ(pull(run.subscriber, &run.actor), sizeof right / sizeof *right);
    CHECK_OK(publish_with(&run, text + 1));
    pull(run.subscriber, &run.actor);
    CHECK(is(wcast_subscriber_meta(run.subscriber), text + 1));
    free(text);
    job_end(&run);
}

TEST(a_learner_waits_for_one_role) {
    job run;
    wcast_subscriber *evaluator;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    const wcast_stats *stats;
    job_start(&run, test_device(), 0);
    options.role = "";
    CHECK_FAILS(wcast_subscriber_open(NAME, &options, &evaluator), WCAST_ERR_INVALID, "1 to 31");
    options.role = "evaluator";
    options.device = WCAST_HOST; /* behind the mirror, if the slots are on a GPU */
    CHECK_OK(wcast_subscriber_open(NAME, &options, &evaluator));
    publish(run.publisher, &run.learner, 1);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(evaluator, WCAST_FOREVER, &snapshot));
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_publisher_wait_for_role(run.publisher, "evaluator", 1, 0));
    CHECK_FAILS(wcast_publisher_wait_for_readers(run.publisher, 1, 0), WCAST_ERR_TIMEOUT, "0 of 1");
    pull(run.subscriber, &run.actor);
    CHECK_OK(wcast_publisher_wait_for_readers(run.publisher, 1, 0));
    CHECK_OK(wcast_stats_read(NAME, &stats));
    const wcast_reader_stats *readers = stats->channel->readers;
    if (is(readers->role, "")) /* the mirror thread, which unpins only after it has committed */
        readers = readers->next;
    CHECK(is(readers->role, "actor"));
    CHECK(is(readers->next->role, "evaluator"));
    wcast_stats_free(stats);
    CHECK_OK(wcast_subscriber_close(evaluator));
    job_end(&run);
}
