/* Sums of gradients: by tensor, replaced, looked at, clipped, and from many processes at once. */
#include "kit.h"

#include <float.h>
#include <math.h>
#include <unistd.h>

/* Two workers, and tensors "a" and "b". Must not move. */
typedef struct pair {
    vector a, b;
    wcast_reducer *first, *second;
} pair;

static void pair_open(pair *p) {
    vector_create(&p->a, "a", WCAST_FLOAT32, 9, test_device());
    vector_create(&p->b, "b", WCAST_BFLOAT16, 16, test_device());
    p->first = create((wcast_tensor[]){p->a.tensor, p->b.tensor}, 2, options_for(WCAST_SUM));
    p->second = attach(WCAST_NO_RANK);
}

static void pair_close(pair *p) {
    CHECK_OK(wcast_reducer_close(p->second));
    CHECK_OK(wcast_reducer_close(p->first));
    vector_free(&p->a);
    vector_free(&p->b);
}

static void check_pending(wcast_reducer *reducer, bool a, bool b) {
    const bool *pending;
    CHECK_OK(wcast_reducer_pending(reducer, WCAST_FOREVER, &pending));
    CHECK(pending[0] == a && pending[1] == b);
}

TEST(tensors_add_up_one_by_one_and_the_rest_are_zeros) {
    pair p;
    pair_open(&p);
    give(p.first, &p.a, 1);
    give(p.first, &p.a, 2); /* now in the second buffer, while b will be in the first */
    vector_fill(&p.a, 4);
    vector_fill(&p.b, 8);
    CHECK_OK(wcast_reducer_contribute(p.first, (wcast_tensor[]){p.b.tensor, p.a.tensor}, 2, NULL));
    CHECK_OK(wcast_reducer_contribute(p.first, (wcast_tensor[]){p.b.tensor, p.a.tensor}, 2, NULL));
    give(p.second, &p.b, 32);
    take(p.second, &p.a);
    CHECK_VALUE(vector_value(&p.a), 11);
    CHECK_VALUE(read_value(p.first, &p.b), 48);
    check_pending(p.first, false, false);

    for (int round = 0; round < 4; round++) { /* through every slot */
        give(p.second, &p.a, 5);
        check_pending(p.first, true, false);
        const wcast_fold *fold = take(p.first, &p.b);
        CHECK(fold->contributed[0] && !fold->contributed[1]);
        CHECK_VALUE(vector_value(&p.b), 0);
    }
    pair_close(&p);
}

/* Slots get values from folds, loads and peeks, and a fold zeroes only what it must. */
TEST(whatever_a_slot_held_a_version_has_zeros_where_nobody_contributed) {
    pair p;
    pair_open(&p);
    const vector *both[] = {&p.a, &p.b};
    wcast_tensor tensors[] = {p.a.tensor, p.b.tensor};
    /* The digits of a history say what comes before each of its three folds. */
    for (int history = 0; history < 4 * 4 * 4; history++) {
        for (int shift = 0; shift < 6; shift += 2) {
            int step = history >> shift & 3;
            const vector *given = both[step == 1], *other = both[step != 1];
            wcast_reducer *folder = shift == 2 ? p.second : p.first;
            if (step == 3) {
                give(p.first, other, 7);
                peek(p.first, other);
            }
            if (step >= 2) { /* a load also drops what the peek saw */
                vector_fill(other, 9);
                CHECK_OK(wcast_reducer_load(p.second, tensors, 2, WCAST_FOREVER, NULL));
            }
            give(p.second, given, 5);
            if (history % 2)
                peek(folder, given);
            take(folder, given);
            CHECK_VALUE(vector_value(given), 5);
            CHECK_VALUE(read_value(p.first, other), 0);
        }
    }
    pair_close(&p);
}

/* What a handle knows about the slot of its last fold says nothing about an older slot. */
TEST(a_slot_that_another_workers_peek_left_is_zeroed) {
    pair p;
    pair_open(&p);
    wcast_subscriber *subscriber;
    const wcast_snapshot *first, *fourth;
    CHECK_OK(wcast_subscriber_open(NAME, NULL, &subscriber));
    for (int version = 1; version <= 5; version++) {
        give(p.first, version == 1 ? &p.b : &p.a, 1);
        take(p.first, &p.a);
        if (version == 1 || version == 4)
            CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, version == 1 ? &first : &fourth));
    }
    CHECK_OK(wcast_snapshot_release(first, NULL)); /* of the three slots, only this one is free */
    give(p.second, &p.a, 2);
    peek(p.second, &p.a);
    take(p.first, &p.a);
    CHECK_VALUE(vector_value(&p.a), 2);
    CHECK_VALUE(read_value(p.first, &p.b), 0);
    CHECK_OK(wcast_snapshot_release(fourth, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    pair_close(&p);
}

TEST(a_strict_fold_takes_nothing_unless_it_can_deliver_everything) {
    pair p;
    pair_open(&p);
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    options.strict = true;
    give(p.first, &p.a, 1);
    CHECK_FAILS(wcast_reducer_fold(p.first, &options, NULL), WCAST_ERR_MISMATCH,
                "\"a\" is missing");
    options.into = &p.a.tensor;
    options.into_count = 1;
    vector_fill(&p.a, 0);
    CHECK_OK(wcast_reducer_fold(p.first, &options, NULL));
    CHECK_VALUE(vector_value(&p.a), 1);

    give(p.first, &p.a, 2);
    give(p.second, &p.b, 4);
    CHECK_FAILS(wcast_reducer_fold(p.first, &options, NULL), WCAST_ERR_MISMATCH,
                "\"b\" is missing");
    check_pending(p.first, true, true);
    CHECK_EQ(take(p.first, &p.b)->version, 2);
    CHECK_VALUE(vector_value(&p.b), 4);
    CHECK_VALUE(read_value(p.first, &p.a), 2);
    pair_close(&p);
}

/* In bfloat16, 256 + 1 is 256. */
TEST(a_worker_adds_in_float32) {
    pair p;
    pair_open(&p);
    give(p.first, &p.b, 256);
    for (int i = 0; i < 10; i++)
        give(p.first, &p.b, 1);
    take(p.first, &p.b);
    CHECK_VALUE(vector_value(&p.b), 266);
    pair_close(&p);
}

TEST(a_replacement_drops_what_every_worker_had_of_that_tensor) {
    pair p;
    pair_open(&p);
    give(p.first, &p.a, 100);
    give(p.second, &p.a, 200);
    give(p.second, &p.b, 7);
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    options.replace = true;
    vector_fill(&p.a, 1);
    CHECK_OK(wcast_reducer_contribute(p.first, &p.a.tensor, 1, &options));
    give(p.second, &p.a, 2);
    give(p.first, &p.a, 4);
    take(p.first, &p.a);
    CHECK_VALUE(vector_value(&p.a), 7);
    CHECK_VALUE(read_value(p.first, &p.b), 7);
    pair_close(&p);
}

TEST(a_peek_consumes_and_publishes_nothing) {
    pair p;
    pair_open(&p);
    give(p.first, &p.a, 1);
    give(p.second, &p.a, 2);
    CHECK_EQ(peek(p.first, &p.a)->version, 0);
    CHECK_VALUE(vector_value(&p.a), 3);
    give(p.second, &p.a, 4);
    CHECK_EQ(take(p.first, &p.a)->version, 1);
    CHECK_VALUE(vector_value(&p.a), 7);
    pair_close(&p);
}

TEST(a_sum_is_clipped_to_its_norm) {
    pair p;
    pair_open(&p);
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    const double limits[] = {5, 21};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        const wcast_fold *fold;
        give(p.first, &p.a, 4);  /* norm 12 */
        give(p.second, &p.b, 4); /* norm 16 */
        options.max_norm = limits[i];
        CHECK_OK(wcast_reducer_fold(p.first, &options, &fold));
        /* cuBLAS's norm may be off in the last place. A sum that is not clipped stays exact. */
        double tolerance = test_device() == WCAST_HOST ? 0 : FLT_EPSILON;
        bool is_clipped = limits[i] < 20;
        CHECK(fabs(fold->norm / 20 - 1) <= tolerance);
        CHECK(fabs(read_value(p.first, &p.a) - (is_clipped ? 1 : 4)) <= is_clipped * tolerance);
        CHECK(fabs(read_value(p.first, &p.b) - (is_clipped ? 1 : 4)) <= is_clipped * tolerance);
    }
    pair_close(&p);
}

enum { ADDERS = 4, FINISHED = 0 };

static int64_t gradient_size(void) {
    return elements_are_slow() ? 1000 : 1000000;
}

static long gradient_count(void) {
    return elements_are_slow() ? 100 : 500;
}

CHILD(adder) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, gradient_size(), test_device());
    vector_fill(&v, (double)(1 << 3 * argument));
    wcast_reducer *reducer = attach(argument);
    for (long i = 0; i < gradient_count(); i++)
        CHECK_OK(wcast_reducer_contribute(reducer, &v.tensor, 1, NULL));
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
    flag_raise(FINISHED);
}

TEST(four_processes_add_while_another_takes_and_the_total_is_exact) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, gradient_size(), test_device());
    wcast_reducer *taker = create(&v.tensor, 1, options_for(WCAST_SUM));
    pid_t adders[ADDERS];
    for (long i = 0; i < ADDERS; i++)
        adders[i] = SPAWN(adder, i);
    double total = 0;
    for (bool finished = false; !finished;) {
        finished = flag_value(FINISHED) == ADDERS;
        if (take(taker, &v)->workers > 0)
            total += vector_value(&v);
        else
            usleep(200);
    }
    CHECK_VALUE(total, (double)gradient_count() * (1 + 8 + 64 + 512));
    for (long i = 0; i < ADDERS; i++)
        join_child(adders[i]);
    CHECK_OK(wcast_reducer_close(taker));
    vector_free(&v);
}
