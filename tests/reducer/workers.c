/* Workers and owners that come and go. */
#include "kit.h"

#include <unistd.h>

enum { GAVE };

static wcast_reducer *create_for(vector *v, wcast_reduction reduction, uint32_t workers) {
    vector_create(v, "x", WCAST_FLOAT32, 10, test_device());
    wcast_reducer_options options = options_for(reduction);
    options.workers = workers;
    return create(&v->tensor, 1, options);
}

CHILD(give_and_stay) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 10, test_device());
    give(attach(WCAST_NO_RANK), &v, (double)argument);
    flag_raise(GAVE);
    pause();
}

TEST(a_killed_worker_leaves_its_contribution_and_frees_its_place) {
    vector v;
    wcast_reducer *owner = create_for(&v, WCAST_SUM, 2);
    for (long i = 1; i <= 4; i++) {
        pid_t child = SPAWN(give_and_stay, 1 << i);
        flag_await(GAVE, i);
        kill_child(child);
    }
    take(owner, &v);
    CHECK_VALUE(vector_value(&v), 30);
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

TEST(a_mean_is_folded_to_make_room_but_no_live_worker_is_turned_out) {
    vector v;
    wcast_reducer *owner = create_for(&v, WCAST_MEAN, 2), *second = attach(1), *third = attach(2);
    give(owner, &v, 1);
    give(second, &v, 3);
    CHECK_FAILS(wcast_reducer_contribute(third, &v.tensor, 1, NULL), WCAST_ERR_LIMIT,
                "all its 2 places");
    CHECK_OK(wcast_reducer_close(second));
    give(third, &v, 10);
    CHECK_VALUE(read_value(third, &v), 2);
    take(owner, &v);
    CHECK_VALUE(vector_value(&v), 10);
    CHECK_OK(wcast_reducer_close(third));
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

TEST(workers_follow_a_take_over) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 10, test_device());
    wcast_reducer_options options = options_for(WCAST_MEAN);
    options.load_initial = true;
    vector_fill(&v, 100);
    wcast_reducer *owner = create(&v.tensor, 1, options), *worker = attach(0);
    give(worker, &v, 1);
    give(worker, &v, 2);
    CHECK_OK(wcast_reducer_close(owner));
    bool survives = test_device() == WCAST_HOST;
    if (!survives)
        CHECK_FAILS(wcast_reducer_contribute(worker, &v.tensor, 1, NULL), WCAST_ERR_PEER_LOST,
                    "gone");
    vector_fill(&v, 100);
    owner = create(&v.tensor, 1, options);
    CHECK_VALUE(read_value(worker, &v), survives ? 1 : 100);
    give(worker, &v, 3);
    CHECK_VALUE(read_value(owner, &v), survives ? 2 : 100);
    CHECK_EQ(take(owner, &v)->workers, 1);
    CHECK_OK(wcast_reducer_close(owner));

    owner = create(&v.tensor, 1, options_for(WCAST_SUM));
    for (int attempt = 0; attempt < 2; attempt++)
        CHECK_FAILS(wcast_reducer_contribute(worker, &v.tensor, 1, NULL), WCAST_ERR_MISMATCH,
                    "attach again");
    CHECK_OK(wcast_reducer_close(worker));
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

TEST(a_successor_says_whether_it_resumed_and_may_start_afresh) {
    vector v;
    wcast_reducer *owner = create_for(&v, WCAST_SUM, 2), *worker = attach(0);
    bool resumed = false, survives = test_device() == WCAST_HOST;
    wcast_reducer_options options = options_for(WCAST_SUM);
    options.workers = 2;
    options.resumed = &resumed;
    give(worker, &v, 1);
    take(worker, &v);
    give(worker, &v, 2);
    CHECK_OK(wcast_reducer_close(owner));
    owner = create(&v.tensor, 1, options);
    CHECK_EQ(resumed, survives);
    CHECK_OK(wcast_reducer_close(owner));

    options.afresh = true;
    owner = create(&v.tensor, 1, options);
    CHECK(!resumed);
    wcast_pull_options at_once = WCAST_PULL_OPTIONS_INIT;
    at_once.timeout_ns = 0;
    CHECK_FAILS(wcast_reducer_read(worker, &v.tensor, 1, &at_once, NULL), WCAST_ERR_TIMEOUT,
                "a first version");
    give(worker, &v, 4);
    take(owner, &v);
    CHECK_VALUE(vector_value(&v), 4);
    CHECK_OK(wcast_reducer_close(worker));
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

/* On the host a worker needs its owner only for a first version. */
TEST(a_worker_learns_whether_its_lost_owner_had_finished) {
    vector v;
    wcast_reducer *owner = create_for(&v, WCAST_SUM, 2), *worker = attach(0);
    for (int round = 0; round < 3; round++) {
        bool finishes = round != 1;
        CHECK_OK((finishes ? wcast_reducer_close : wcast_reducer_abandon)(owner));
        for (int call = 0; call < 2; call++) {
            CHECK_FAILS(wcast_reducer_read(worker, &v.tensor, 1, NULL, NULL), WCAST_ERR_PEER_LOST,
                        "gone");
            CHECK_EQ(wcast_peer_finished(), finishes);
        }
        wcast_reducer_options options = options_for(WCAST_SUM);
        options.workers = 2;
        owner = create(&v.tensor, 1, options);
    }
    CHECK_OK(wcast_reducer_close(worker));
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

TEST(a_forked_child_cannot_use_or_harm_its_parents_place) {
    vector v;
    wcast_reducer *reducer = create_for(&v, WCAST_SUM, 1);
    give(reducer, &v, 6);
    pid_t child = fork();
    if (child == 0)
        _exit(wcast_reducer_contribute(reducer, &v.tensor, 1, NULL) != WCAST_ERR_FORKED ||
              wcast_reducer_close(reducer) != WCAST_OK);
    join_child(child);
    take(reducer, &v);
    CHECK_VALUE(vector_value(&v), 6);
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}

TEST(a_fold_that_finds_no_slot_leaves_everything_pending) {
    vector v;
    wcast_reducer *reducer = create_for(&v, WCAST_SUM, 1);
    wcast_subscriber *subscriber;
    enum { SLOTS = 3 };
    const wcast_snapshot *held[SLOTS];
    CHECK_OK(wcast_subscriber_open(NAME, NULL, &subscriber));
    for (size_t i = 0; i < SLOTS; i++) {
        give(reducer, &v, 1);
        take(reducer, &v);
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &held[i]));
    }
    give(reducer, &v, 8);
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    options.timeout_ns = 0;
    CHECK_FAILS(wcast_reducer_fold(reducer, &options, NULL), WCAST_ERR_TIMEOUT, "a free slot");
    for (size_t i = 0; i < SLOTS; i++)
        CHECK_OK(wcast_snapshot_release(held[i], NULL));
    take(reducer, &v);
    CHECK_VALUE(vector_value(&v), 8);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}
