/* Publishes whose tensors come a few at a time, whole or as regions. */
#include "weights.h"

static wcast_status write_one(job *run, int index) {
    return wcast_publisher_write(run->publisher, &run->learner.tensors[index], NULL, 1, NULL);
}

static void begin(job *run, uint64_t seed) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.step = (int64_t)seed;
    weights_set(run->learner.tensors, seed);
    CHECK_OK(wcast_publisher_begin(run->publisher, &options));
}

TEST(a_streamed_tensor_may_be_reused_as_soon_as_it_is_written) {
    job run;
    uint64_t version = 0;
    job_start(&run, test_device(), 2);
    begin(&run, 5);
    for (int i = WEIGHT_COUNT - 1; i >= 0; i--) {
        CHECK_OK(write_one(&run, i));
        tensor_set(&run.learner.tensors[i], 99);
    }
    CHECK_OK(wcast_publisher_commit(run.publisher, &version));
    CHECK(version == 1);
    expect(run.subscriber, &run.actor, 1);
    job_end(&run);
}

TEST(a_stream_that_is_short_spoilt_or_cancelled_leaves_no_version) {
    job run;
    job_start(&run, test_device(), 2);
    publish(run.publisher, &run.learner, 1);
    CHECK(write_one(&run, 0) == WCAST_ERR_INVALID);

    begin(&run, 2);
    CHECK_OK(write_one(&run, 0));
    CHECK(wcast_publisher_commit(run.publisher, NULL) == WCAST_ERR_MISMATCH);
    CHECK(strstr(wcast_last_error(), "\"b\" is missing"));

    begin(&run, 3);
    CHECK_OK(wcast_publisher_write(run.publisher, run.learner.tensors, NULL, WEIGHT_COUNT, NULL));
    CHECK(write_one(&run, 2) == WCAST_ERR_INVALID);
    CHECK(wcast_publisher_commit(run.publisher, NULL) == WCAST_ERR_INVALID);
    CHECK(strstr(wcast_last_error(), "\"c\" is given twice"));

    begin(&run, 4);
    CHECK_OK(write_one(&run, 1));
    CHECK_OK(wcast_publisher_cancel(run.publisher));
    expect(run.subscriber, &run.actor, 1);
    CHECK(publish(run.publisher, &run.learner, 5) == 2);
    begin(&run, 6); /* which the close cancels */
    expect(run.subscriber, &run.actor, 2);
    job_end(&run);
}

static int32_t table[3][4] = {{1, 2, 3, 4}, {5, 6, 7, 8}, {9, 10, 11, 12}};

static wcast_status write_columns(wcast_publisher *publisher, int64_t first, int64_t count) {
    wcast_tensor part = {.name = "w",
                         .data = &table[0][first],
                         .dtype = WCAST_INT32,
                         .rank = 2,
                         .shape = (int64_t[]){3, count},
                         .strides = (int64_t[]){4, 1}};
    return wcast_publisher_write(publisher, &part, &(wcast_shard){{3, 4}, {0, first}}, 1, NULL);
}

TEST(streamed_regions_must_tile_their_tensor) {
    int32_t pulled[3][4] = {{0}};
    wcast_tensor whole = {.name = "w", .dtype = WCAST_INT32, .rank = 2, .shape = (int64_t[]){3, 4}};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    wcast_publisher *publisher;
    options.memory = test_device();
    CHECK_OK(wcast_publisher_create(NAME, &whole, 1, &options, &publisher));

    CHECK_OK(wcast_publisher_begin(publisher, NULL));
    CHECK_OK(write_columns(publisher, 0, 3));
    CHECK(wcast_publisher_commit(publisher, NULL) == WCAST_ERR_MISMATCH);

    CHECK_OK(wcast_publisher_begin(publisher, NULL));
    CHECK_OK(write_columns(publisher, 0, 2));
    CHECK(write_columns(publisher, 1, 2) == WCAST_ERR_MISMATCH); /* though the sizes add up */
    CHECK(wcast_publisher_commit(publisher, NULL) == WCAST_ERR_MISMATCH);

    CHECK_OK(wcast_publisher_begin(publisher, NULL));
    CHECK_OK(write_columns(publisher, 3, 1));
    CHECK_OK(write_columns(publisher, 0, 3));
    CHECK_OK(wcast_publisher_commit(publisher, NULL));
    wcast_subscriber *subscriber = subscribe(test_device());
    whole.data = pulled;
    CHECK_OK(wcast_subscriber_pull(subscriber, &whole, 1, NULL, NULL));
    CHECK(memcmp(pulled, table, sizeof table) == 0);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
}
