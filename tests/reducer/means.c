/* Running means: burn's rules for workers anywhere, loads, norms, and calls that are refused. */
#include "kit.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

/* A script is steps by workers A (0) and B (1), each followed by the value that both must read. */
typedef struct step {
    int worker;
    enum { UPDATE, VALUE_SYNC, SYNC, LOAD } action;
    double argument, value;
} step;

static const step script[] = {
    {0, LOAD, 100, 100},     {0, UPDATE, 1, 100},   {0, LOAD, 100, 100}, {0, UPDATE, 1, 100},
    {0, UPDATE, 2, 1},       {0, VALUE_SYNC, 0, 2}, {0, LOAD, 100, 100}, {0, UPDATE, 1, 100},
    {1, UPDATE, 3, 100},     {0, VALUE_SYNC, 0, 2}, {0, LOAD, 100, 100}, {1, UPDATE, 3, 100},
    {0, VALUE_SYNC, 0, 100}, {0, SYNC, 0, 3},       {0, LOAD, 100, 100}, {1, UPDATE, 10, 100},
    {0, UPDATE, 1, 100},     {0, UPDATE, 2, 5.5},   {0, UPDATE, 3, 2},   {1, UPDATE, 9, 2},
    {0, LOAD, 7, 7},         {1, SYNC, 0, 7},       {1, UPDATE, 4, 7},   {1, VALUE_SYNC, 0, 4},
};
enum { STEPS_DONE };

static void perform(wcast_reducer *reducer, const vector *v, const step *next) {
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    options.if_pending = next->action == VALUE_SYNC;
    if (next->action == UPDATE) {
        give(reducer, v, next->argument);
    } else if (next->action == LOAD) {
        vector_fill(v, next->argument);
        CHECK_OK(wcast_reducer_load(reducer, &v->tensor, 1, WCAST_FOREVER, NULL));
    } else {
        CHECK_OK(wcast_reducer_fold(reducer, &options, NULL));
    }
}

/* On GPUs, each worker has its own. */
static void play(long worker) {
    vector v;
    vector_create(&v, "mean", WCAST_FLOAT32, 50,
                  test_device() ? WCAST_CUDA((int)worker) : WCAST_HOST);
    wcast_reducer *reducer = attach(WCAST_NO_RANK);
    for (long i = 0; i < (long)COUNT_OF(script); i++) {
        flag_await(STEPS_DONE, 2 * i + (script[i].worker != worker));
        if (script[i].worker == worker)
            perform(reducer, &v, &script[i]);
        CHECK_VALUE(read_value(reducer, &v), script[i].value);
        flag_raise(STEPS_DONE);
    }
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}

static wcast_reducer *set_the_stage(wcast_device memory) {
    if (test_device() != WCAST_HOST)
        require_gpus(2);
    wcast_reducer_options options = options_for(WCAST_MEAN);
    options.memory = memory;
    return create(&(wcast_tensor){"mean", NULL, WCAST_FLOAT32, 1, (int64_t[]){50}, NULL, 0, 0}, 1,
                  options);
}

static void *play_b(void *unused) {
    play(1);
    return unused;
}

TEST(the_table_holds_for_threads) {
    wcast_reducer *owner = set_the_stage(test_device());
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, play_b, NULL), 0);
    play(0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_OK(wcast_reducer_close(owner));
}

CHILD(player) {
    play(argument);
}

static void play_in_processes(wcast_device memory) {
    wcast_reducer *owner = set_the_stage(memory);
    pid_t a = SPAWN(player, 0), b = SPAWN(player, 1);
    join_child(a);
    join_child(b);
    CHECK_OK(wcast_reducer_close(owner));
}

TEST(the_table_holds_for_processes) {
    play_in_processes(test_device());
}

TEST(the_table_holds_for_gpus_that_meet_in_host_memory) {
    require_gpus(2);
    play_in_processes(WCAST_HOST);
}

/* The simulator reads the setting; real GPUs just play it again. */
TEST(the_table_holds_without_peer_access) {
    setenv("GPUSIM_PEER_ACCESS", "0", 1);
    require_gpus(2);
    play_in_processes(test_device());
}

/* 1e8 + 1 - 1e8 is 0 in float32, and 1e8 - 1e8 + 1 is 1. */
static double sum_in_order(const int64_t *ranks) {
    const double values[] = {1e8, 1, -1e8};
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 1, test_device());
    wcast_reducer *owner = create(&v.tensor, 1, options_for(WCAST_SUM));
    for (int i = 0; i < 3; i++) {
        wcast_reducer *worker = attach(ranks[i]);
        give(worker, &v, values[i]);
        CHECK_OK(wcast_reducer_close(worker));
    }
    take(owner, &v);
    double sum = vector_value(&v);
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
    return sum;
}

TEST(sums_run_by_rank_and_then_by_arrival) {
    CHECK_VALUE(sum_in_order((int64_t[]){WCAST_NO_RANK, WCAST_NO_RANK, WCAST_NO_RANK}), 0);
    CHECK_VALUE(sum_in_order((int64_t[]){0, 2, 1}), 1);
    CHECK_VALUE(sum_in_order((int64_t[]){5, WCAST_NO_RANK, 5}), 1);
}

TEST(a_subscriber_follows_the_folds) {
    vector v, seen;
    vector_create(&v, "x", WCAST_FLOAT32, 9, test_device());
    vector_create(&seen, "x", WCAST_FLOAT64, 9, WCAST_HOST);
    wcast_reducer_options options = options_for(WCAST_MEAN);
    options.load_initial = true;
    vector_fill(&v, 100);
    wcast_reducer *reducer = create(&v.tensor, 1, options);
    wcast_subscriber_options on_host = WCAST_SUBSCRIBER_OPTIONS_INIT;
    on_host.device = WCAST_HOST;
    wcast_subscriber *subscriber;
    wcast_version held = {0};
    CHECK_OK(wcast_subscriber_open(NAME, &on_host, &subscriber));
    for (uint64_t version = 1; version < 6; version++) {
        CHECK_OK(wcast_subscriber_wait(subscriber, NULL, WCAST_FOREVER, NULL));
        CHECK_OK(wcast_subscriber_pull(subscriber, &seen.tensor, 1, NULL, &held));
        CHECK_EQ(held.number, version);
        CHECK_VALUE(vector_value(&seen), 99.0 + (double)version);
        give(reducer, &v, 100.0 + (double)version);
        CHECK_EQ(take(reducer, &v)->version, version + 1);
    }
    wcast_publisher *publisher;
    CHECK_FAILS(wcast_publisher_attach(NAME, 0, &publisher), WCAST_ERR_INVALID, "a reducer's");
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
    vector_free(&seen);
}

TEST(a_fold_that_is_not_finite_is_dropped_on_request) {
    vector v;
    vector_create(&v, "x", WCAST_BFLOAT16, 100, test_device());
    wcast_reducer_options options = options_for(WCAST_MEAN);
    options.finite_only = true;
    wcast_reducer *reducer = create(&v.tensor, 1, options);
    give(reducer, &v, 3);
    CHECK(fabs(take(reducer, &v)->norm - 30) < 1e-5);
    const double wrong[] = {NAN, INFINITY};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        give(reducer, &v, wrong[i]);
        const wcast_fold *fold = take(reducer, &v);
        CHECK(fold->dropped && fold->version == 0 && !isfinite(fold->norm));
        CHECK_EQ(take(reducer, &v)->workers, 0);
        CHECK_VALUE(read_value(reducer, &v), 3);
    }
    give(reducer, &v, 4);
    CHECK_EQ(take(reducer, &v)->version, 2);
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}

TEST(a_wrong_contribution_changes_nothing) {
    vector v, other;
    vector_create(&v, "x", WCAST_FLOAT32, 8, test_device());
    vector_create(&other, "y", WCAST_FLOAT32, 8, test_device());
    wcast_tensor both[] = {other.tensor, v.tensor};
    wcast_reducer *reducer = create(both, 2, options_for(WCAST_MEAN));
    vector_fill(&v, 5);
    vector_fill(&other, 6);
    CHECK_OK(wcast_reducer_contribute(reducer, both, 2, NULL));
    CHECK_FAILS(wcast_reducer_contribute(reducer, both, 1, NULL), WCAST_ERR_MISMATCH,
                "\"x\" is missing");
    both[1].dtype = WCAST_FLOAT16;
    CHECK_FAILS(wcast_reducer_contribute(reducer, both, 2, NULL), WCAST_ERR_MISMATCH, "float16[8]");
    CHECK_FAILS(wcast_reducer_load(reducer, both, 2, WCAST_FOREVER, NULL), WCAST_ERR_MISMATCH,
                "float16[8]");
    both[1] = v.tensor;
    both[1].shape = (int64_t[]){7};
    CHECK_FAILS(wcast_reducer_contribute(reducer, both, 2, NULL), WCAST_ERR_MISMATCH, "float32[7]");
    both[1] = v.tensor;
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    const double weights[] = {0, -1, NAN, INFINITY};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        options.weight = weights[i];
        CHECK_FAILS(wcast_reducer_contribute(reducer, both, 2, &options), WCAST_ERR_INVALID,
                    "weight");
    }
    const wcast_fold *fold = take(reducer, &v);
    CHECK(fold->version == 1 && fold->workers == 1);
    CHECK_VALUE(vector_value(&v), 5);
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
    vector_free(&other);
}

TEST(wrong_options_are_refused) {
    wcast_tensor scalar = {.name = "x", .dtype = WCAST_FLOAT8_E5M2};
    wcast_reducer *reducer;
    wcast_reducer_options options = WCAST_REDUCER_OPTIONS_INIT;
    CHECK_FAILS(wcast_reducer_create(NAME, &scalar, 1, NULL, &reducer), WCAST_ERR_INVALID,
                "float8_e5m2");
    for (scalar.dtype = WCAST_FLOAT8_E4M3FNUZ; wcast_dtype_name(scalar.dtype); scalar.dtype++)
        CHECK_FAILS(wcast_reducer_create("tiny", &scalar, 1, NULL, &reducer), WCAST_ERR_INVALID,
                    "cannot be summed");
    scalar.dtype = WCAST_FLOAT32;
    CHECK_FAILS(wcast_reducer_create(NAME, &scalar, 0, NULL, &reducer), WCAST_ERR_INVALID,
                "no tensors");
    options.workers = WCAST_MAX_WORKERS + 1;
    CHECK_FAILS(wcast_reducer_create(NAME, &scalar, 1, &options, &reducer), WCAST_ERR_LIMIT,
                "1024 workers");
    CHECK_FAILS(wcast_reducer_attach(NAME, -2, 0, &reducer), WCAST_ERR_INVALID, "rank");
    CHECK_FAILS(wcast_reducer_attach(NAME, 0, 0, &reducer), WCAST_ERR_TIMEOUT, "created");
    CHECK_FAILS(wcast_reducer_fold(NULL, NULL, NULL), WCAST_ERR_INVALID, "NULL");
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, &scalar, 1, NULL, &publisher));
    CHECK_FAILS(wcast_reducer_attach(NAME, 0, 0, &reducer), WCAST_ERR_REFUSED, "not a reducer");
    CHECK_OK(wcast_publisher_close(publisher));
}
