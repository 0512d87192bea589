/* What serve, save and stat do with metadata, steps and meta. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "run.h"

#define SAVED(step) "\"weightcast.version\":\"1\",\"weightcast.step\":\"" step "\""

static process server, command;

static void check_text(const char *got, size_t size, const char *want) {
    if (size != strlen(want) || memcmp(got, want, size) != 0)
        FAIL("got %.*s\nnot %s", (int)size, got, want);
}

/* The channel's version has that step and meta, or "" for none. */
static void check_served(int64_t step, const char *meta) {
    const wcast_stats *stats = NULL;
    CHECK_OK(wcast_stats_read("policy", &stats));
    const char *got = stats->channel->meta ? stats->channel->meta : "";
    check_text(got, strlen(got), meta);
    CHECK_EQ(stats->channel->step, step);
    wcast_stats_free(stats);
}

/* Serves the file "in" and saves it over itself. */
static void pass_through(int64_t step, const char *meta, const char *metadata) {
    start_serving(&server, "in");
    server.may_warn = true;
    check_served(step, meta);
    RUN(&command, 0, "save", "policy", "in");
    stop_serving(&server);
    wc_safetensors saved;
    CHECK_OK(wc_safetensors_open(&saved, "in"));
    check_text(saved.metadata.start, saved.metadata.size, metadata);
    wc_safetensors_close(&saved);
}

TEST(a_file_that_the_first_release_saved_is_served_whole) {
    static const uint16_t tied[] = {0,      0x3e80, 0x3f00, 0x3f40, 0x3f80, 0x3fa0,
                                    0x3fc0, 0x3fe0, 0x4000, 0x4010, 0x4020, 0x4030};
    const wcast_tensor want[] = {
        {"embed.weight", (void *)tied, WCAST_BFLOAT16, 2, .shape = (int64_t[]){3, 4}},
        {"head.weight", (void *)tied, WCAST_BFLOAT16, 2, .shape = (int64_t[]){3, 4}},
        {"norm.weight", (float[]){0.5F, -1.25F}, WCAST_FLOAT32, 1, .shape = (int64_t[]){2}},
        {"scale", (double[]){1.0 / 3}, WCAST_FLOAT64, 1, .shape = (int64_t[]){1}},
        {"half", (uint16_t[]){0x3c00, 0xc000, 0x7bff}, WCAST_FLOAT16, 1, .shape = (int64_t[]){3}},
        {"count", (int64_t[]){(INT64_C(1) << 40) + 3}, WCAST_INT64, .rank = 0},
        {"mask", (bool[]){true, false, true}, WCAST_BOOL, 1, .shape = (int64_t[]){3}},
        {"empty", NULL, WCAST_FLOAT32, 2, .shape = (int64_t[]){0, 4}},
        {"層.é", (int8_t[]){-7}, WCAST_INT8, 1, .shape = (int64_t[]){1}},
    };
    char path[4096];
    const char *folder = getenv("TEST_FIXTURES");
    CHECK(folder);
    snprintf(path, sizeof path, "%s/saved-by-0.1.0.safetensors", folder);
    enter_scratch();
    start_serving(&server, path);
    check_served(1234, "");
    RUN(&command, 0, "save", "policy", "saved");
    stop_serving(&server);
    wc_safetensors saved;
    CHECK_OK(wc_safetensors_open(&saved, "saved"));
    check_same_tensors(&saved, want, sizeof want / sizeof *want);
    wc_safetensors_close(&saved);
    CHECK_EQ(unlink("saved"), 0);
}

TEST(a_files_metadata_and_step_survive_serve_and_save) {
    enter_scratch();
    write_checkpoint("in",
                     "{\"z\" : \"\\u0000\\n\\\"é\", \"weightcast.step\":\"-5\",\"format\":\"mlx\","
                     "\"weightcast.version\":\"9\",\"weightcast.meta\":\"{\\\"eps\\\":0.5}\"}",
                     "w");
    for (int round = 0; round < 2; round++) {
        pass_through(
            -5, "{\"eps\":0.5,\"__metadata__\":{\"z\":\"\\u0000\\n\\\"é\",\"format\":\"mlx\"}}",
            "{" SAVED("-5") ",\"weightcast.meta\":\"{\\\"eps\\\":0.5}\","
                            "\"z\":\"\\u0000\\n\\\"é\",\"format\":\"mlx\"}");
        CHECK(!*server.err);
    }
    CHECK_EQ(unlink("in"), 0);
}

TEST(any_meta_of_a_learners_comes_back_from_its_file) {
    static char largest[WCAST_MAX_META + 1];
    snprintf(largest, sizeof largest, "\"%*s\"", WCAST_MAX_META - 2, "");
    const char *const metas[] = {"{\"a\": [1e-3, null],\n\"b\": \"\\\\é\\u001b\"}",
                                 "[1]",
                                 "{}",
                                 "{\"__metadata__\":{}}",
                                 "{\"__metadata__\":{\"n\":1}}",
                                 "{\"__metadata__\":{\"weightcast.step\":\"1\"}}",
                                 "{\"a\":1,\"__metadata__\":{\"b\":\"c\"}}",
                                 largest};
    wcast_tensor tensor = {.name = "w", .data = &(int32_t){7}, .dtype = WCAST_INT32};
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_publisher *publisher = NULL;
    enter_scratch();
    CHECK_OK(wcast_publisher_create("learner", &tensor, 1, NULL, &publisher));
    for (size_t i = 0; i < sizeof metas / sizeof *metas; i++) {
        options.meta = metas[i];
        options.step = INT64_MIN + (int64_t)i;
        CHECK_OK(wcast_publisher_publish(publisher, &tensor, 1, &options, NULL));
        RUN(&command, 0, "save", "learner", "in");
        start_serving(&server, "in");
        check_served(options.step, metas[i]);
        stop_serving(&server);
    }
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_EQ(unlink("in"), 0);
}

TEST(metadata_that_a_version_cannot_carry_is_named_and_the_rest_is_served) {
    char *metadata = NULL;
    CHECK(
        asprintf(&metadata,
                 "{\"tags\":\"%*s\",\"n\":1,\"weightcast.step\":\"1.5\",\"weightcast.meta\":\"{\","
                 "\"a\":\"first\",\"a\":\"second\"}",
                 WCAST_MAX_META, "") > 0);
    enter_scratch();
    write_checkpoint("in", metadata, "w");
    free(metadata);
    pass_through(0, "{\"__metadata__\":{\"a\":\"first\"}}",
                 "{\"format\":\"pt\"," SAVED("0") ",\"a\":\"first\"}");
    CHECK_HAS(server.err, "metadata \"tags\": a version carries at most 64 KiB");
    CHECK_EQ(occurrences(server.err, "warning: leaving out"), 4);
    CHECK_EQ(unlink("in"), 0);
}

TEST(metadata_around_the_limit_never_stops_a_file) {
    enter_scratch();
    for (int size = WCAST_MAX_META - 32; size <= WCAST_MAX_META - 22; size++) {
        char *metadata = NULL;
        CHECK(asprintf(&metadata, "{\"k\":\"%*s\"}", size, "") > 0);
        write_checkpoint("in", metadata, "w");
        free(metadata);
        start_serving(&server, "in");
        server.may_warn = true;
        stop_serving(&server);
        CHECK_EQ(*server.err != '\0',
                 size + strlen("{\"__metadata__\":{\"k\":\"\"}}") > WCAST_MAX_META);
    }
    CHECK_EQ(unlink("in"), 0);
}

TEST(stat_shows_meta_kept_versions_and_roles) {
    wcast_tensor tensor = {.name = "w", .data = &(int32_t){7}, .dtype = WCAST_INT32};
    wcast_publish_options publishing = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_subscriber_options opening = WCAST_SUBSCRIBER_OPTIONS_INIT;
    wcast_publisher *publisher = NULL;
    wcast_subscriber *subscriber = NULL;
    publishing.keep = true;
    publishing.meta = "{\"a\":\n\"\xc2\x9b\"}";
    opening.role = "evaluator";
    CHECK_OK(wcast_publisher_create("job", &tensor, 1, NULL, &publisher));
    for (int i = 0; i < 2; i++)
        CHECK_OK(wcast_publisher_publish(publisher, &tensor, 1, &publishing, NULL));
    CHECK_OK(wcast_subscriber_open("job", &opening, &subscriber));
    RUN(&command, 0, "stat", "job");
    CHECK_HAS(command.out, "\nmeta        {\"a\":\\x0a\"\\u009b\"}\nkept        1, 2\n");
    CHECK_HAS(command.out, "  evaluator\n");
    RUN(&command, 0, "stat", "job", "--json");
    CHECK_HAS(command.out, "\"kept\":[1,2],\"meta\":{\"a\": \"\\u009b\"},");
    CHECK_HAS(command.out, "\"role\":\"evaluator\"");
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
}
