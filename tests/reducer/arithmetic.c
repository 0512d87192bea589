/* Folds and moving averages give the bits of plain scalar arithmetic, with every instruction set
 * and on a GPU: so all of those agree with each other. */
#include "kernels/reference.h"
#include "kit.h"

#include <math.h>
#include <stdlib.h>

enum { STEPS = 3 };
static const wcast_dtype floats[] = {WCAST_FLOAT64, WCAST_FLOAT32, WCAST_FLOAT16, WCAST_BFLOAT16};
static const int64_t counts[] = {1, 31, 9001};

static double weight_of(int rank) {
    return (double[]){0.3, 7, 1.1}[rank % 3] * (1 + rank / 3.0);
}

/* Mostly near 1, where sums round; one in eight is any bit pattern, or a special value. */
static uint64_t *random_floats(int64_t count, wcast_dtype dtype, uint64_t *seed) {
    static const double special[] = {0, -0.0, INFINITY, -INFINITY, NAN, 1e-40, 6e-8, 65504};
    uint64_t *bits = calloc(count, sizeof *bits);
    CHECK(bits);
    for (int64_t i = 0; i < count; i++) {
        uint64_t choice = next_random(seed), any = next_random(seed);
        bits[i] = choice % 16 == 0   ? any >> (64 - 8 * wcast_dtype_size(dtype))
                  : choice % 16 == 1 ? bits_of(special[any % COUNT_OF(special)], dtype)
                                     : bits_of((double)(int64_t)any * 0x1p-61, dtype);
    }
    return bits;
}

/* As what `stored` is computed in. */
static double value_of(uint64_t bits, wcast_dtype dtype, wcast_dtype stored) {
    double value;
    if (dtype != WCAST_FLOAT64)
        bits = reference_cast(bits, dtype, WCAST_FLOAT64);
    memcpy(&value, &bits, sizeof value);
    return stored == WCAST_FLOAT64 ? value : (float)value;
}

/* A double is so wide that a float32 operation done in it and then rounded is exact. */
static double rounded(double value, wcast_dtype stored) {
    return stored == WCAST_FLOAT64 ? value : (float)value;
}

static void check_bits(uint64_t got, double want, wcast_dtype dtype, int64_t index) {
    uint64_t bits =
        isnan(want) ? UINT64_MAX >> (64 - 8 * wcast_dtype_size(dtype)) : bits_of(want, dtype);
    if (got != bits)
        FAIL("%s element %lld is %llx, not %llx", wcast_dtype_name(dtype), (long long)index,
             (unsigned long long)got, (unsigned long long)bits);
}

/* Each worker's part of a sum is added up first. */
static void add_contribution(wcast_reducer *worker, const vector *v, double weight, double *part,
                             uint64_t *seed) {
    wcast_dtype dtype = v->tensor.dtype;
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    options.weight = weight;
    uint64_t *bits = random_floats(v->count, dtype, seed);
    vector_set_bits(v, bits);
    CHECK_OK(wcast_reducer_contribute(worker, &v->tensor, 1, &options));
    CHECK_OK(wcast_reducer_flush(worker, WCAST_FOREVER));
    for (int64_t i = 0; i < v->count; i++)
        part[i] = rounded(
            part[i] + rounded(value_of(bits[i], dtype, dtype) * rounded(weight, dtype), dtype),
            dtype);
    free(bits);
}

static void check_fold(wcast_reduction reduction, wcast_dtype dtype, int64_t count, int workers) {
    vector v;
    vector_create(&v, "x", dtype, count, test_device());
    wcast_reducer_options options = options_for(reduction);
    options.workers = workers;
    wcast_reducer *owner = create(&v.tensor, 1, options);
    double(*parts)[9001] = calloc(workers, sizeof *parts), divisor = 0;
    CHECK(parts);
    uint64_t seed = (uint64_t)count;
    for (int rank = workers; rank-- > 0;) { /* against the order of summing */
        wcast_reducer *worker = attach(rank);
        for (int64_t i = 0; i < count; i++)
            parts[rank][i] = -0.0;
        for (int step = 0; step < (reduction == WCAST_SUM ? STEPS : 1); step++)
            add_contribution(worker, &v, reduction == WCAST_SUM ? 1 : weight_of(rank), parts[rank],
                             &seed);
        CHECK_OK(wcast_reducer_close(worker));
    }
    for (int rank = 0; rank < workers; rank++)
        divisor += weight_of(rank);
    CHECK_EQ(take(owner, &v)->workers, workers);
    uint64_t *got = vector_bits(&v);
    for (int64_t i = 0; i < count; i++) {
        double sum = parts[0][i];
        for (int rank = 1; rank < workers; rank++)
            sum = rounded(sum + parts[rank][i], dtype);
        check_bits(got[i],
                   reduction == WCAST_SUM ? sum : rounded(sum / rounded(divisor, dtype), dtype),
                   dtype, i);
    }
    free(got);
    free(parts);
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

/* A view of a dense vector as a matrix. With a negative stride it begins at the vector's end. */
typedef struct matrix {
    int64_t shape[2], strides[2];
} matrix;

static matrix as_row(int64_t count, int64_t stride) {
    return (matrix){{1, count}, {0, stride}};
}

static void check_average(wcast_dtype stored, wcast_dtype dtype, matrix m) {
    int64_t count = m.shape[0] * m.shape[1], origin = m.strides[1] < 0 ? count - 1 : 0;
    vector source, result;
    vector_create(&source, "x", dtype, count, test_device());
    vector_create(&result, "x", stored, count, WCAST_HOST);
    source.tensor.rank = result.tensor.rank = 2;
    source.tensor.shape = result.tensor.shape = m.shape;
    wcast_tensor view = source.tensor;
    view.strides = m.strides;
    view.data = (char *)view.data + origin * wcast_dtype_size(dtype);
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.dtype = stored;
    options.ema_decay = 0.9;
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_OK(wcast_publisher_create(NAME, &view, 1, &options, &publisher));
    CHECK_OK(wcast_subscriber_open(NAME, NULL, &subscriber));
    double *averages = calloc(count, sizeof *averages),
           rate = rounded(1 - options.ema_decay, stored);
    CHECK(averages);
    uint64_t seed = (uint64_t)count;
    for (int step = 0; step < STEPS; step++) {
        uint64_t *bits = random_floats(count, dtype, &seed);
        vector_set_bits(&source, bits);
        CHECK_OK(wcast_publisher_publish(publisher, &view, 1, NULL, NULL));
        CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
        for (int64_t i = 0; i < count; i++) {
            int64_t at = origin + i / m.shape[1] * m.strides[0] + i % m.shape[1] * m.strides[1];
            double value = value_of(bits[at], dtype, stored);
            double difference = value == averages[i] ? 0 : rounded(value - averages[i], stored);
            averages[i] =
                step ? rounded(averages[i] + rounded(difference * rate, stored), stored) : value;
        }
        free(bits);
    }
    CHECK_OK(wcast_subscriber_pull(subscriber, &result.tensor, 1, NULL, NULL));
    uint64_t *got = vector_bits(&result);
    for (int64_t i = 0; i < count; i++)
        check_bits(got[i], averages[i], stored, i);
    free(got);
    free(averages);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    vector_free(&source);
    vector_free(&result);
}

static void check_norm(wcast_dtype dtype, double scale) {
    vector v;
    vector_create(&v, "x", dtype, 10000 + 201, test_device());
    wcast_reducer *reducer = create(&v.tensor, 1, options_for(WCAST_MEAN));
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    options.norm = true;
    const wcast_fold *fold;
    give(reducer, &v, -scale);
    CHECK_OK(wcast_reducer_fold(reducer, &options, &fold));
    CHECK(fabs(fold->norm / (101 * scale) - 1) < 1e-6);
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}

/* Long enough for several blocks of the host's, and a last one that is cut short. */
static void check_integer_fold(wcast_reduction reduction, wcast_dtype dtype) {
    enum { COUNT = 301, WORKERS = 3 };
    vector v;
    vector_create(&v, "x", dtype, COUNT, test_device());
    wcast_reducer *workers[WORKERS] = {create(&v.tensor, 1, options_for(reduction)), attach(0),
                                       attach(1)};
    uint64_t seed = 5, ones = UINT64_MAX >> (64 - 8 * wcast_dtype_size(dtype));
    uint64_t sign = dtype <= WCAST_INT64 ? ones / 2 + 1 : 0, bits[COUNT], wanted[COUNT];
    for (int worker = 0; worker < WORKERS; worker++) {
        for (int i = 0; i < COUNT; i++) {
            bits[i] = next_random(&seed) & ones;
            if (worker > 0 && reduction == WCAST_SUM)
                wanted[i] = (wanted[i] + bits[i]) & ones;
            else if (worker == 0 || (bits[i] ^ sign) > (wanted[i] ^ sign))
                wanted[i] = bits[i];
        }
        vector_set_bits(&v, bits);
        CHECK_OK(wcast_reducer_contribute(workers[worker], &v.tensor, 1, NULL));
        CHECK_OK(wcast_reducer_flush(workers[worker], WCAST_FOREVER));
    }
    take(workers[0], &v);
    uint64_t *got = vector_bits(&v);
    CHECK(memcmp(got, wanted, sizeof wanted) == 0);
    free(got);
    for (int worker = WORKERS; worker-- > 0;)
        CHECK_OK(wcast_reducer_close(workers[worker]));
    vector_free(&v);
}

static void check_everything(void) {
    for (wcast_dtype dtype = WCAST_INT8; dtype <= WCAST_UINT64; dtype++)
        check_integer_fold(dtype % 3 ? WCAST_MEAN : WCAST_SUM, dtype);
    for (size_t i = 0; i < COUNT_OF(floats); i++) {
        for (size_t size = 0; size < COUNT_OF(counts); size++) {
            check_fold(WCAST_MEAN, floats[i], counts[size], 3);
            check_fold(WCAST_SUM, floats[i], counts[size], 3);
        }
        /* The host adds eight workers at a time, in blocks of 4,096 elements. */
        check_fold(WCAST_MEAN, floats[i], 4096 + 75, 16);
        check_fold(WCAST_MEAN, floats[i], 4096 + 75, 17);
        check_fold(WCAST_SUM, floats[i], 75, 9);
        for (size_t j = 0; j < COUNT_OF(floats); j++) {
            check_average(floats[i], floats[j], as_row(5003, 1));
            check_average(floats[i], floats[j], as_row(2500, -1));
            check_average(floats[i], floats[j], (matrix){{160, 9}, {1, 160}});
            check_average(floats[i], floats[j], (matrix){{21, 75}, {1, 21}});
        }
        check_norm(floats[i], 4096); /* the norm is past float16's range */
    }
    check_norm(WCAST_FLOAT64, 0x1p900);
}

static void check_with(const char *isa) {
    if (test_device() != WCAST_HOST)
        skip("instruction sets are the host's");
    setenv("WEIGHTCAST_ISA", isa, 1);
    if (strcmp(wcast_host_isa(), isa) != 0)
        skip("this CPU lacks the instruction set");
    check_everything();
}

TEST(the_best_kernels_give_the_bits_of_scalar_arithmetic) {
    check_everything();
}

TEST(so_do_the_avx512_kernels) {
    check_with("avx512");
}

TEST(so_do_the_avx2_kernels) {
    check_with("avx2");
}

TEST(so_do_the_portable_kernels) {
    check_with("portable");
}

static uint64_t fold_two_integers(wcast_reduction reduction, wcast_dtype dtype, uint64_t a,
                                  uint64_t b) {
    vector v;
    vector_create(&v, "count", dtype, 2, test_device());
    wcast_reducer *workers[] = {create(&v.tensor, 1, options_for(reduction)), attach(0)};
    for (int i = 0; i < 2; i++) {
        vector_set_bits(&v, i ? (uint64_t[]){a, b} : (uint64_t[]){b, a});
        CHECK_OK(wcast_reducer_contribute(workers[i], &v.tensor, 1, NULL));
        CHECK_OK(wcast_reducer_flush(workers[i], WCAST_FOREVER));
    }
    take(workers[0], &v);
    uint64_t *bits = vector_bits(&v), result = bits[0];
    CHECK_EQ(bits[1], result);
    free(bits);
    CHECK_OK(wcast_reducer_close(workers[1]));
    CHECK_OK(wcast_reducer_close(workers[0]));
    vector_free(&v);
    return result;
}

TEST(integers_never_pass_through_a_float) {
    const uint64_t odd = (UINT64_C(1) << 62) + 1;
    CHECK_EQ(fold_two_integers(WCAST_MEAN, WCAST_INT64, odd, odd - 1), odd);
    CHECK_EQ(fold_two_integers(WCAST_SUM, WCAST_INT64, odd, 2), odd + 2);
    for (wcast_dtype dtype = WCAST_INT8; dtype <= WCAST_UINT64; dtype++) {
        uint64_t ones = UINT64_MAX >> (64 - 8 * wcast_dtype_size(dtype));
        CHECK_EQ(fold_two_integers(WCAST_MEAN, dtype, ones, 5), dtype <= WCAST_INT64 ? 5 : ones);
        CHECK_EQ(fold_two_integers(WCAST_SUM, dtype, ones, 5), 4);
    }
    CHECK_EQ(fold_two_integers(WCAST_SUM, WCAST_BOOL, 1, 1), 1);
    CHECK_EQ(fold_two_integers(WCAST_MEAN, WCAST_BOOL, 0, 1), 1);
}

TEST(complex_numbers_are_folded_by_parts) {
    uint64_t a = bits_of(1, WCAST_FLOAT32) | bits_of(-4, WCAST_FLOAT32) << 32;
    uint64_t b = bits_of(2, WCAST_FLOAT32) | bits_of(10, WCAST_FLOAT32) << 32;
    CHECK_EQ(fold_two_integers(WCAST_MEAN, WCAST_COMPLEX64, a, b),
             bits_of(1.5, WCAST_FLOAT32) | bits_of(3, WCAST_FLOAT32) << 32);
}

/* Large enough for threads and streaming stores, with ends that are no multiple of anything. */
TEST(a_large_fold_and_average_reach_every_element) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, elements_are_slow() ? 100001 : 3000001, test_device());
    wcast_set_threads(3);
    wcast_reducer *a = create(&v.tensor, 1, options_for(WCAST_MEAN)), *b = attach(1);
    give(a, &v, 1);
    give(b, &v, 4);
    take(a, &v);
    CHECK_VALUE(vector_value(&v), 2.5);
    CHECK_OK(wcast_reducer_close(b));
    CHECK_OK(wcast_reducer_close(a));
    check_average(WCAST_BFLOAT16, WCAST_FLOAT32, as_row(v.count * 2 / 3, 1));
    vector_free(&v);
}
