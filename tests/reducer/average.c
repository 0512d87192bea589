/* A publisher's moving average: what it leaves alone, where it is kept, and what it refuses. */
#include "kit.h"

#include <math.h>
#include <stdlib.h>

static wcast_status create_averaged(const wcast_tensor *tensors, size_t count, wcast_device memory,
                                    wcast_dtype dtype, double decay, wcast_publisher **publisher) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    options.dtype = dtype;
    options.ema_decay = decay;
    return wcast_publisher_create(NAME, tensors, count, &options, publisher);
}

static void publish(wcast_publisher *publisher, const wcast_tensor *tensors, size_t count) {
    CHECK_OK(wcast_publisher_publish(publisher, tensors, count, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
}

static void pull_into(const vector *v) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.subset = true;
    wcast_subscriber *subscriber;
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));
    CHECK_OK(wcast_subscriber_pull(subscriber, &v->tensor, 1, NULL, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

static double pull_value(const vector *v) {
    pull_into(v);
    return vector_value(v);
}

TEST(exact_tensors_and_integers_are_copied) {
    vector weight, statistic, counter;
    vector_create(&weight, "weight", WCAST_FLOAT32, 100, test_device());
    vector_create(&statistic, "statistic", WCAST_FLOAT32, 100, test_device());
    vector_create(&counter, "counter", WCAST_INT64, 1, test_device());
    statistic.tensor.flags = WCAST_TENSOR_EXACT;
    wcast_tensor tensors[] = {statistic.tensor, weight.tensor, counter.tensor, weight.tensor};
    tensors[3].name = "tied";
    wcast_publisher *publisher;
    CHECK_OK(create_averaged(tensors, 4, WCAST_DEVICE_AUTO, WCAST_BFLOAT16, 0.75, &publisher));
    for (uint64_t step = 1; step <= 2; step++) {
        vector_fill(&weight, 8.0 * (double)step);
        vector_fill(&statistic, 1001.0 * (double)step);
        vector_set_bits(&counter, (uint64_t[]){381 + step});
        publish(publisher, tensors, 4);
    }
    CHECK_VALUE(pull_value(&weight), 10);
    CHECK_VALUE(pull_value(&statistic), 2002);
    vector_set_bits(&counter, (uint64_t[]){0});
    pull_into(&counter);
    uint64_t *count = vector_bits(&counter);
    CHECK_EQ(*count, 383);
    free(count);
    CHECK_OK(wcast_publisher_close(publisher));
    vector_free(&weight);
    vector_free(&statistic);
    vector_free(&counter);
}

/* Each step moves it by 0.001, a quarter of what bfloat16 would round away. */
TEST(an_average_stored_as_bfloat16_does_not_stall) {
    vector v;
    vector_create(&v, "x", WCAST_BFLOAT16, 8, test_device());
    wcast_publisher *publisher;
    CHECK_OK(create_averaged(&v.tensor, 1, WCAST_DEVICE_AUTO, WCAST_DTYPE_NONE, 0.999, &publisher));
    vector_fill(&v, 1);
    publish(publisher, &v.tensor, 1);
    vector_fill(&v, 2);
    for (int step = 0; step < 200; step++)
        CHECK_OK(wcast_publisher_publish(publisher, &v.tensor, 1, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK(fabs(pull_value(&v) - (2 - pow(0.999, 200))) <= 0x1p-8);
    CHECK_OK(wcast_publisher_close(publisher));
    vector_free(&v);
}

static void check_moving(wcast_device memory) {
    const wcast_device tour[] = {WCAST_HOST, WCAST_CUDA(0), WCAST_CUDA(1), WCAST_HOST,
                                 WCAST_CUDA(0)};
    wcast_publisher *publisher = NULL;
    vector staying, moving;
    vector_create(&staying, "staying", WCAST_FLOAT32, 300, WCAST_HOST);
    double want = 0;
    for (size_t step = 0; step < COUNT_OF(tour); step++) {
        vector_create(&moving, "moving", WCAST_FLOAT32, 300, tour[step]);
        wcast_tensor tensors[] = {staying.tensor, moving.tensor};
        if (!publisher)
            CHECK_OK(create_averaged(tensors, 2, memory, WCAST_FLOAT16, 0.5, &publisher));
        vector_fill(&staying, -32.0 * (double)step);
        vector_fill(&moving, 32.0 * (double)step);
        publish(publisher, tensors, 2);
        want = (want + 32.0 * (double)step) / 2;
        CHECK_VALUE(pull_value(&moving), want);
        CHECK_VALUE(pull_value(&staying), -want);
        vector_free(&moving);
    }
    CHECK_OK(wcast_publisher_close(publisher));
    vector_free(&staying);
}

TEST(the_average_follows_tensors_that_move_between_devices) {
    require_gpus(2);
    check_moving(WCAST_HOST);
    check_moving(WCAST_CUDA(0));
}

TEST(an_average_has_one_publisher_who_publishes_everything) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 4, test_device());
    wcast_publisher *owner, *early, *late;
    CHECK_OK(create_averaged(&v.tensor, 1, WCAST_HOST, WCAST_DTYPE_NONE, 0, &owner));
    CHECK_OK(wcast_publisher_attach(NAME, 0, &early));
    vector_fill(&v, 100);
    publish(owner, &v.tensor, 1);
    CHECK_OK(wcast_publisher_close(owner));

    CHECK_OK(create_averaged(&v.tensor, 1, WCAST_HOST, WCAST_DTYPE_NONE, 0.5, &owner));
    vector_fill(&v, 3);
    publish(owner, &v.tensor, 1);
    CHECK_FAILS(wcast_publisher_attach(NAME, 0, &late), WCAST_ERR_INVALID, "ema_decay");
    CHECK_FAILS(wcast_publisher_publish(early, &v.tensor, 1, NULL, NULL), WCAST_ERR_INVALID,
                "ema_decay");
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.only = &v.tensor.name;
    options.only_count = 1;
    CHECK_FAILS(wcast_publisher_publish(owner, &v.tensor, 1, &options, NULL), WCAST_ERR_INVALID,
                "`only`");
    const wcast_tensor *claimed;
    size_t count;
    CHECK_FAILS(wcast_publisher_claim(owner, NULL, &claimed, &count), WCAST_ERR_INVALID,
                "in place");
    CHECK_VALUE(pull_value(&v), 3);
    CHECK_OK(wcast_publisher_close(early));
    CHECK_OK(wcast_publisher_close(owner));
    vector_free(&v);
}

TEST(a_wrong_decay_or_dtype_is_refused) {
    wcast_tensor scalar = {.name = "x", .dtype = WCAST_FLOAT32};
    wcast_publisher *publisher;
    const double wrong[] = {-0.1, 1, 2, NAN};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        CHECK_FAILS(create_averaged(&scalar, 1, WCAST_HOST, WCAST_DTYPE_NONE, wrong[i], &publisher),
                    WCAST_ERR_INVALID, "below 1");
    scalar.dtype = WCAST_COMPLEX64;
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.ema_decay = 0.9;
    CHECK_FAILS(wcast_publisher_create_sharded(NAME, NULL, NULL, 0, (wcast_group){.rank_count = 2},
                                               &options, &publisher),
                WCAST_ERR_INVALID, "a group");
    CHECK_FAILS(create_averaged(&scalar, 1, WCAST_HOST, WCAST_DTYPE_NONE, 0.9, &publisher),
                WCAST_ERR_INVALID, "\"x\" is complex64");
}
