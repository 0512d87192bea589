/* Running statistics, against sums in long double. */
#include "kernels/reference.h"
#include "kit.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_COLUMNS = 300 };

typedef struct reading {
    double mean[MOST_COLUMNS], var[MOST_COLUMNS], residual[MOST_COLUMNS];
    wcast_moments moments;
} reading;

static void read_into(wcast_mean_std *stats, reading *r) {
    r->moments = (wcast_moments){0, r->mean, r->var, r->residual};
    CHECK_OK(wcast_mean_std_read(stats, &r->moments));
}

static wcast_mean_std *create_stats(int64_t columns) {
    wcast_mean_std *stats;
    CHECK_OK(wcast_mean_std_create(NAME, &columns, 1, NULL, &stats));
    return stats;
}

static wcast_mean_std *attach_stats(void) {
    wcast_mean_std *stats;
    CHECK_OK(wcast_mean_std_attach(NAME, WCAST_FOREVER, &stats));
    return stats;
}

/* Updates with float64s that are first put on the test's device. */
static wcast_status update(wcast_mean_std *stats, const double *values, int64_t rows,
                           int64_t columns) {
    size_t size_bytes = (size_t)(rows * columns) * sizeof *values;
    wcast_tensor batch = {.data = test_alloc(test_device(), size_bytes),
                          .dtype = WCAST_FLOAT64,
                          .rank = 2,
                          .shape = (int64_t[]){rows, columns},
                          .device = test_device()};
    test_write(batch.device, batch.data, values, size_bytes);
    wcast_status status = wcast_mean_std_update(stats, &batch, WCAST_FOREVER, NULL);
    test_free(batch.device, batch.data);
    return status;
}

/* The sums are taken from the last row, and then from the mean, so that they keep their digits. */
static void check_against(wcast_mean_std *stats, const double *values, int64_t rows,
                          int64_t columns) {
    reading got;
    read_into(stats, &got);
    CHECK_EQ(got.moments.count, rows);
    for (int64_t c = 0; c < columns; c++) {
        long double origin = values[(rows - 1) * columns + c], shift = 0, var = 0;
        for (int64_t r = 0; r < rows; r++)
            shift += (values[r * columns + c] - origin) / rows;
        for (int64_t r = 0; r < rows; r++) {
            long double gap = values[r * columns + c] - origin - shift;
            var += gap * gap / rows;
        }
        long double mean_error = got.mean[c] - origin + got.residual[c] - shift;
        if (!(fabsl(mean_error) <= 1e-14 * sqrtl(var) && fabsl(got.var[c] - var) <= 1e-13 * var))
            FAIL("column %lld of %lld: the mean is off by %Lg, and the variance is %.17g, not "
                 "%.17Lg",
                 (long long)c, (long long)columns, mean_error, got.var[c], var);
    }
}

static double uniform(uint64_t *random) {
    return (double)(next_random(random) >> 11) * 0x1p-53;
}

/* The widths and batch sizes lie on both sides of those at which the loops change their way. */
TEST(workers_with_different_counts_and_means_give_the_moments_of_all_rows) {
    const int64_t widths[] = {1, 3, 32, 33, MOST_COLUMNS}, sizes[] = {1, 2, 7, 64, 65, 259, 1, 700};
    const double offsets[][2] = {{0, 0}, {1e9, 1e9}, {-1e15, -1e15}, {0, 1e9}, {1e12, 0}};
    enum { ROWS = 1099 };
    double *values = calloc((size_t)ROWS * MOST_COLUMNS, sizeof *values);
    uint64_t random = 1;
    CHECK(values);
    for (size_t i = 0; i < COUNT_OF(widths) * COUNT_OF(offsets); i++) {
        int64_t columns = widths[i % COUNT_OF(widths)], rows = 0;
        wcast_mean_std *workers[] = {create_stats(columns), attach_stats(), attach_stats()};
        for (size_t batch = 0; batch < COUNT_OF(sizes); rows += sizes[batch++]) {
            double *next = values + rows * columns;
            double offset = offsets[i / COUNT_OF(widths)][batch > 0] + (double)(batch % 3);
            for (int64_t at = 0; at < sizes[batch] * columns; at++)
                next[at] = offset + 3 * uniform(&random);
            CHECK_OK(update(workers[batch % 3], next, sizes[batch], columns));
        }
        check_against(workers[0], values, ROWS, columns);
        for (size_t w = 0; w < 3; w++)
            CHECK_OK(wcast_mean_std_close(workers[w]));
    }
    free(values);
}

enum { READY, GO, WORKERS = 4, UPDATES = 200 };

static double value_of(long worker, long index) {
    uint64_t random = (uint64_t)(worker * UPDATES + index);
    return 1e9 + (double)worker + uniform(&random);
}

CHILD(update_when_told) {
    wcast_mean_std *stats = attach_stats();
    flag_raise(READY);
    flag_await(GO, 1);
    for (long i = 0; i < UPDATES; i++)
        CHECK_OK(update(stats, &(double){value_of(argument, i)}, 1, 1));
    CHECK_OK(wcast_mean_std_close(stats));
}

TEST(processes_that_begin_together_lose_nothing_while_the_owner_restarts) {
    wcast_mean_std *owner = create_stats(1), *observer = attach_stats();
    pid_t children[WORKERS];
    double values[WORKERS * UPDATES];
    for (long i = 0; i < WORKERS; i++)
        children[i] = SPAWN(update_when_told, i);
    for (long i = 0; i < (long)COUNT_OF(values); i++)
        values[i] = value_of(i / UPDATES, i % UPDATES);
    flag_await(READY, WORKERS);
    flag_raise(GO);
    for (int restart = 0; restart < 20; restart++) {
        CHECK_OK(wcast_mean_std_abandon(owner));
        owner = create_stats(1);
    }
    for (long i = 0; i < WORKERS; i++)
        join_child(children[i]);
    check_against(owner, values, COUNT_OF(values), 1);
    CHECK_OK(wcast_mean_std_close(observer));
    CHECK_OK(wcast_mean_std_close(owner));
}

static bool is_taken(wcast_dtype dtype) {
    return dtype <= WCAST_BFLOAT16 || (dtype >= WCAST_INT8 && dtype <= WCAST_BOOL);
}

/* The batch is every other element of a vector, backwards, and so is the result. */
TEST(every_real_dtype_is_counted_and_normalised_whatever_its_strides) {
    for (wcast_dtype dtype = WCAST_FLOAT64; wcast_dtype_name(dtype); dtype++) {
        wcast_mean_std *stats = create_stats(1);
        vector in, out;
        vector_create(&in, NULL, dtype, 3, test_device());
        vector_create(&out, NULL, dtype <= WCAST_BFLOAT16 ? dtype : WCAST_FLOAT32, 3,
                      test_device());
        wcast_tensor batch = in.tensor, result = out.tensor;
        batch.rank = result.rank = 2;
        batch.shape = result.shape = (int64_t[]){2, 1};
        batch.strides = result.strides = (int64_t[]){-2, 1};
        batch.data = (char *)batch.data + 2 * wcast_dtype_size(batch.dtype);
        result.data = (char *)result.data + 2 * wcast_dtype_size(result.dtype);
        if (is_taken(dtype)) {
            bool is_float = dtype <= WCAST_BFLOAT16, is_signed = dtype <= WCAST_INT64;
            double values[] = {dtype == WCAST_BOOL ? 1 : 100, is_signed ? -4 : 0};
            uint64_t low = is_float ? bits_of(values[1], dtype) : (uint64_t)(int64_t)values[1];
            uint64_t high = is_float ? bits_of(values[0], dtype) : (uint64_t)values[0];
            vector_set_bits(&in, (uint64_t[]){low, high, high});
            vector_fill(&out, 7);
            CHECK_OK(wcast_mean_std_update(stats, &batch, 0, NULL));
            check_against(stats, values, 2, 1);
            wcast_normalize_options options = WCAST_NORMALIZE_OPTIONS_INIT;
            options.epsilon = 0;
            CHECK_OK(wcast_mean_std_normalize(stats, &batch, &result, &options));
            uint64_t *bits = vector_bits(&out);
            for (int i = 0; i < 3; i++)
                CHECK_VALUE(reference_value(bits[i], result.dtype), ((double[]){-1, 7, 1})[i]);
            free(bits);
        } else {
            CHECK_FAILS(wcast_mean_std_update(stats, &batch, 0, NULL), WCAST_ERR_MISMATCH,
                        wcast_dtype_name(dtype));
        }
        CHECK_OK(wcast_mean_std_close(stats));
        vector_free(&in);
        vector_free(&out);
    }
}

/* Each batch is larger than the last, and is written on a stream that nobody else waits for. */
TEST(a_batch_is_normalised_in_place_and_in_order_with_its_stream) {
    wcast_mean_std *stats = create_stats(1);
    CHECK_OK(wcast_mean_std_load(stats, &(wcast_moments){9, &(double){-8}, &(double){3}, NULL}, 0));
    wcast_normalize_options options = WCAST_NORMALIZE_OPTIONS_INIT;
    options.stream = test_stream_create(test_device());
    options.epsilon = 1;
    for (int64_t rows = 1; rows < 100000; rows *= 200) {
        vector v;
        vector_create(&v, NULL, WCAST_FLOAT32, rows, test_device());
        wcast_tensor batch = v.tensor;
        batch.rank = 2;
        batch.shape = (int64_t[]){rows, 1};
        test_fill(test_device(), batch.data, 0, wcast_tensor_size(&batch), options.stream);
        options.clip = rows > 1 ? 0 : 2.5;
        CHECK_OK(wcast_mean_std_normalize(stats, &batch, &batch, &options));
        CHECK_VALUE(vector_value(&v), rows > 1 ? 4 : 2.5);
        vector_free(&v);
    }
    CHECK_OK(wcast_mean_std_close(stats));
    test_stream_destroy(test_device(), options.stream);
}

TEST(what_would_spoil_the_statistics_is_refused_and_changes_nothing) {
    wcast_mean_std *stats = create_stats(2);
    const double good[] = {1, 2, 3, 6}, bad[] = {NAN, INFINITY, -INFINITY, 1e200};
    CHECK_OK(update(stats, good, 2, 2));
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        CHECK_FAILS(update(stats, (double[]){0, bad[i]}, 1, 2), WCAST_ERR_INVALID, "element 1");
        CHECK_FAILS(update(stats, (double[]){0, 0, bad[i], 0}, 2, 2), WCAST_ERR_INVALID,
                    "element 0");
    }
    CHECK_FAILS(update(stats, good, 1, 4), WCAST_ERR_MISMATCH, "a row's shape, [2]");
    double mean[2] = {0};
    CHECK_FAILS(wcast_mean_std_load(stats, &(wcast_moments){1, mean, (double[]){1, -1}, NULL}, 0),
                WCAST_ERR_INVALID, "element 1");
    CHECK_FAILS(wcast_mean_std_load(stats, &(wcast_moments){-1, mean, mean, NULL}, 0),
                WCAST_ERR_INVALID, "count");
    wcast_tensor row = {.data = mean, .dtype = WCAST_FLOAT64, .rank = 1, .shape = (int64_t[]){2}};
    wcast_tensor integers = row;
    integers.dtype = WCAST_INT64;
    CHECK_FAILS(wcast_mean_std_normalize(stats, &row, &integers, NULL), WCAST_ERR_MISMATCH,
                "floats");
    CHECK_FAILS(wcast_mean_std_update(NULL, &row, 0, NULL), WCAST_ERR_INVALID, "NULL");
    check_against(stats, good, 2, 2);

    CHECK_OK(wcast_mean_std_load(stats, &(wcast_moments){INT64_MAX, mean, mean, NULL}, 0));
    CHECK_FAILS(update(stats, good, 1, 2), WCAST_ERR_LIMIT, "count");
    CHECK_OK(wcast_mean_std_close(stats));
}

TEST(statistics_and_other_reducers_refuse_each_others_handles) {
    wcast_mean_std *stats = create_stats(1);
    wcast_reducer *reducer;
    CHECK_FAILS(wcast_reducer_attach(NAME, 0, 0, &reducer), WCAST_ERR_REFUSED,
                "running statistics");
    CHECK_OK(wcast_mean_std_close(stats));
    wcast_tensor scalar = {.name = "x", .dtype = WCAST_FLOAT32};
    wcast_reducer_options options = options_for(WCAST_MEAN_STD);
    CHECK_FAILS(wcast_reducer_create(NAME, &scalar, 1, &options, &reducer), WCAST_ERR_INVALID,
                "WCAST_MEAN or WCAST_SUM");
    reducer = create(&scalar, 1, options_for(WCAST_SUM));
    CHECK_FAILS(wcast_mean_std_attach(NAME, 0, &stats), WCAST_ERR_REFUSED, "sums");
    CHECK_OK(wcast_reducer_close(reducer));
}

TEST(a_forked_child_cannot_use_its_parents_statistics) {
    wcast_mean_std *stats = create_stats(1);
    pid_t child = fork();
    if (child == 0)
        _exit(wcast_mean_std_read(stats, &(wcast_moments){0}) != WCAST_ERR_FORKED ||
              wcast_mean_std_close(stats) != WCAST_OK);
    join_child(child);
    CHECK_OK(update(stats, &(double){1}, 1, 1));
    CHECK_OK(wcast_mean_std_close(stats));
}
