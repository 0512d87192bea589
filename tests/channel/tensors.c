/* Tensors as users have them: dtypes, strides, casts, ties, and those that do not fit. */
#include "weights.h"

#include <stdio.h>
#include <stdlib.h>

#define SHAPE(...) ((const int64_t[]){__VA_ARGS__})
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Both ends of a channel, each with a block of memory for its tensors to point into. */
enum { BLOCK_BYTES = 4096 };
static char *source, *destination;
static wcast_publisher *publisher;
static wcast_subscriber *subscriber;

static void start(const void *bytes, size_t size_bytes) {
    static const char zeros[BLOCK_BYTES];
    source = test_alloc(test_device(), BLOCK_BYTES);
    destination = test_alloc(test_device(), BLOCK_BYTES);
    test_write(test_device(), source, bytes, size_bytes);
    test_write(test_device(), destination, zeros, BLOCK_BYTES);
}

static wcast_tensor tensor(const char *name, char *data, wcast_dtype dtype, int rank,
                           const int64_t *shape, const int64_t *strides) {
    return (wcast_tensor){name, data, dtype, rank, shape, strides, test_device(), 0};
}

static wcast_tensor floats(const char *name, char *block, size_t first, const int64_t *shape) {
    return tensor(name, block + 4 * first, WCAST_FLOAT32, 1, shape, NULL);
}

static void send(const wcast_tensor *tensors, size_t count, wcast_dtype stored) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.dtype = stored;
    CHECK_OK(wcast_publisher_create(NAME, tensors, count, &options, &publisher));
    CHECK_OK(wcast_publisher_publish(publisher, tensors, count, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    subscriber = subscribe(test_device());
}

static void check_destination(const void *bytes, size_t size_bytes) {
    char got[BLOCK_BYTES], want[BLOCK_BYTES] = {0};
    memcpy(want, bytes, size_bytes);
    test_read(test_device(), got, destination, BLOCK_BYTES);
    for (size_t i = 0; i < BLOCK_BYTES; i++)
        if (got[i] != want[i])
            FAIL("byte %zu is %d, not %d", i, got[i], want[i]);
}

static void receive(const wcast_tensor *tensors, size_t count, const void *bytes,
                    size_t size_bytes) {
    CHECK_OK(wcast_subscriber_pull(subscriber, tensors, count, NULL, NULL));
    check_destination(bytes, size_bytes);
}

static void finish(void) {
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    test_free(test_device(), source);
    test_free(test_device(), destination);
}

static const float six[] = {1, 2, 3, 4, 5, 6};

TEST(every_dtype_arrives_bit_for_bit_in_any_order) {
    unsigned char bytes[BLOCK_BYTES], want[BLOCK_BYTES] = {0};
    uint64_t random = 1;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)next_random(&random);
    start(bytes, sizeof bytes);
    wcast_tensor from[WCAST_FLOAT4_E2M1FN_X2], to[WCAST_FLOAT4_E2M1FN_X2];
    const int64_t three = 3;
    for (size_t i = 0; i < COUNT(from); i++) {
        wcast_dtype dtype = (wcast_dtype)(i + 1);
        size_t offset = 128 * i + wcast_dtype_size(dtype);
        from[i] = tensor(wcast_dtype_name(dtype), source + offset, dtype, 1, &three, NULL);
        to[COUNT(to) - 1 - i] = tensor(from[i].name, destination + offset, dtype, 1, &three, NULL);
        memcpy(want + offset, bytes + offset, 3 * wcast_dtype_size(dtype));
    }
    send(from, COUNT(from), WCAST_DTYPE_NONE);
    receive(to, COUNT(to), want, sizeof want);
    finish();
}

TEST(scalars_and_empty_tensors_travel) {
    start(six, sizeof six);
    wcast_tensor both[] = {tensor("scalar", source, WCAST_FLOAT32, 0, NULL, NULL),
                           tensor("empty", NULL, WCAST_FLOAT32, 2, SHAPE(0, 3), SHAPE(3, 1))};
    send(both, 2, WCAST_DTYPE_NONE);
    both[0].data = destination;
    receive(both, 2, six, 4);
    finish();
}

TEST(strides_keep_values_by_index) {
    start(six, sizeof six);
    wcast_tensor from[] = {
        tensor("transposed", source, WCAST_FLOAT32, 2, SHAPE(3, 2), SHAPE(1, 3)),
        tensor("reversed", source + 20, WCAST_FLOAT32, 2, SHAPE(1, 3), SHAPE(77, -2)),
        tensor("expanded", source + 4, WCAST_FLOAT32, 2, SHAPE(2, 2), SHAPE(0, 1))};
    send(from, 3, WCAST_DTYPE_NONE);
    wcast_tensor to[] = {
        tensor("transposed", destination, WCAST_FLOAT32, 2, SHAPE(3, 2), NULL),
        tensor("reversed", destination + 24, WCAST_FLOAT32, 2, SHAPE(1, 3), SHAPE(0, 2)),
        tensor("expanded", destination + 48, WCAST_FLOAT32, 2, SHAPE(2, 2), SHAPE(1, 2))};
    const float want[] = {1, 4, 2, 5, 3, 6, 6, 0, 4, 0, 2, 0, 2, 2, 3, 3};
    receive(to, 3, want, sizeof want);
    to[2].strides = SHAPE(0, 1);
    CHECK_FAILS(wcast_subscriber_pull(subscriber, to, 3, NULL, NULL), WCAST_ERR_INVALID,
                "\"expanded\": its elements share memory");
    finish();
}

TEST(a_storage_dtype_touches_only_floats_that_are_not_exact) {
    struct {
        int64_t count;
        float weight, statistic;
    } values = {383, 383, 383};
    start(&values, sizeof values);
    wcast_tensor all[] = {tensor("count", source, WCAST_INT64, 0, NULL, NULL),
                          floats("weight", source, 2, SHAPE(1)),
                          floats("statistic", source, 3, SHAPE(1))};
    all[2].flags = WCAST_TENSOR_EXACT;
    send(all, 3, WCAST_BFLOAT16);
    for (int i = 0; i < 3; i++)
        all[i].data = destination + ((char *)all[i].data - source);
    values.weight = 384;
    receive(all, 3, &values, sizeof values);
    const wcast_tensor *stored;
    size_t count;
    CHECK_OK(wcast_subscriber_tensors(subscriber, &stored, &count));
    CHECK(count == 3 && stored[1].dtype == WCAST_BFLOAT16 && stored[2].dtype == WCAST_FLOAT32);
    finish();
}

TEST(tied_sources_are_stored_once_and_must_stay_tied) {
    start(six, sizeof six);
    wcast_tensor from[] = {floats("embedding", source, 0, SHAPE(3)),
                           floats("head", source, 0, SHAPE(3))};
    send(from, 2, WCAST_DTYPE_NONE);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK(snapshot->tensors[0].data == snapshot->tensors[1].data);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));

    from[1].data = source + 12;
    CHECK_FAILS(wcast_publisher_publish(publisher, from, 2, NULL, NULL), WCAST_ERR_MISMATCH,
                "\"embedding\" and \"head\" were tied");
    from[0].data = source + 12;
    CHECK_OK(wcast_publisher_publish(publisher, from, 2, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    wcast_tensor to[] = {floats("embedding", destination, 0, SHAPE(3)),
                         floats("head", destination, 3, SHAPE(3))};
    receive(to, 2, (const float[]){4, 5, 6, 4, 5, 6}, sizeof six);
    finish();
}

TEST(tied_destinations_need_equal_values_or_nothing_is_written) {
    start(six, sizeof six);
    wcast_tensor from[] = {floats("other", source, 0, SHAPE(1)), floats("x", source, 0, SHAPE(3)),
                           floats("y", source, 3, SHAPE(3))};
    send(from, 3, WCAST_DTYPE_NONE);
    wcast_tensor to[] = {floats("other", destination, 3, SHAPE(1)),
                         floats("x", destination, 0, SHAPE(3)),
                         floats("y", destination, 0, SHAPE(3))};
    wcast_version since = {0};
    CHECK_FAILS(wcast_subscriber_pull(subscriber, to, 3, NULL, &since), WCAST_ERR_MISMATCH,
                "\"x\" and \"y\" are tied");
    check_destination(six, 0);

    const float want[] = {1, 2, 3, 1};
    test_write(test_device(), source + 12, six, 12);
    CHECK_OK(wcast_publisher_publish(publisher, from, 3, NULL, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK_OK(wcast_subscriber_pull(subscriber, to, 3, NULL, &since));
    check_destination(want, sizeof want);

    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.only = &from[1].name;
    options.only_count = 1;
    test_write(test_device(), source + 8, six, 4);
    CHECK_OK(wcast_publisher_publish(publisher, from, 3, &options, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK_FAILS(wcast_subscriber_pull(subscriber, to, 3, NULL, &since), WCAST_ERR_MISMATCH, "tied");
    check_destination(want, sizeof want);
    finish();
}

TEST(a_name_that_the_channel_lacks_is_filled_only_while_it_is_tied_to_one_that_it_has) {
    start(six, sizeof six);
    wcast_tensor from = floats("embedding", source, 0, SHAPE(3));
    send(&from, 1, WCAST_DTYPE_NONE);
    wcast_tensor to[] = {floats("head", destination, 0, SHAPE(3)),
                         floats("embedding", destination, 0, SHAPE(3))};
    receive(to, 2, six, 12);
    receive(to, 2, six, 12);
    to[0].name = "embedding";
    CHECK_FAILS(wcast_subscriber_pull(subscriber, to, 2, NULL, NULL), WCAST_ERR_INVALID, "twice");
    to[0] = floats("head", destination, 3, SHAPE(3));
    CHECK_FAILS(wcast_subscriber_pull(subscriber, to, 2, NULL, NULL), WCAST_ERR_MISMATCH, "head");
    finish();
}

TEST(where_destinations_overlap_in_part_the_later_one_wins) {
    start(six, sizeof six);
    wcast_tensor from[] = {floats("x", source, 0, SHAPE(3)), floats("y", source, 3, SHAPE(3))};
    send(from, 2, WCAST_DTYPE_NONE);
    wcast_tensor to[] = {floats("y", destination, 2, SHAPE(3)),
                         floats("x", destination, 0, SHAPE(3))};
    wcast_version since = {0};
    const float want[] = {1, 2, 3, 5, 6};
    CHECK_OK(wcast_subscriber_pull(subscriber, to, 2, NULL, &since));
    check_destination(want, sizeof want);

    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.only = &from[1].name;
    options.only_count = 1;
    CHECK_OK(wcast_publisher_publish(publisher, from, 2, &options, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK_OK(wcast_subscriber_pull(subscriber, to, 2, NULL, &since));
    check_destination(want, sizeof want);
    finish();
}

static void refused_both_ways(wcast_tensor second, size_t count, wcast_status status,
                              const char *text) {
    wcast_tensor tensors[] = {floats("x", destination, 0, SHAPE(3)), second};
    CHECK_FAILS(wcast_publisher_publish(publisher, tensors, count, NULL, NULL), status, text);
    CHECK_FAILS(wcast_subscriber_check(subscriber, tensors, count), status, text);
    CHECK_FAILS(wcast_subscriber_pull(subscriber, tensors, count, NULL, NULL), status, text);
    check_destination("", 0);
}

TEST(a_tensor_that_does_not_fit_is_named_and_nothing_is_written) {
    start(six, sizeof six);
    wcast_tensor from[] = {floats("x", source, 0, SHAPE(3)), floats("y", source, 3, SHAPE(3))};
    send(from, 2, WCAST_DTYPE_NONE);
    char *at = destination + 12;
    refused_both_ways(from[1], 1, WCAST_ERR_MISMATCH, "\"y\" is missing");
    refused_both_ways(floats("z\033[2J", at, 0, SHAPE(3)), 2, WCAST_ERR_MISMATCH, "\"z\\x1b[2J\"");
    refused_both_ways(floats("x", at, 0, SHAPE(3)), 2, WCAST_ERR_INVALID,
                      "\"x\": it is given twice");
    refused_both_ways(floats("y", at, 0, SHAPE(4)), 2, WCAST_ERR_MISMATCH,
                      "\"y\": it is float32[4] here, but is stored as float32[3]");
    refused_both_ways(tensor("y", at, WCAST_INT32, 1, SHAPE(3), NULL), 2, WCAST_ERR_MISMATCH,
                      "int32[3]");
    if (test_device() != WCAST_HOST)
        refused_both_ways(floats("y", at + 1, 0, SHAPE(3)), 2, WCAST_ERR_INVALID, "not aligned");
    refused_both_ways(tensor("y", NULL, WCAST_FLOAT32, 1, SHAPE(3), NULL), 2, WCAST_ERR_INVALID,
                      "no data");
    refused_both_ways(tensor("y", at, WCAST_FLOAT32, 9, SHAPE(3), NULL), 2, WCAST_ERR_LIMIT,
                      "rank 9");
    refused_both_ways(floats("y", at, 0, SHAPE(INT64_MAX)), 2, WCAST_ERR_LIMIT, "64 TiB");
    refused_both_ways(tensor("y", at, WCAST_FLOAT32, 1, SHAPE(3), SHAPE(INT64_MIN)), 2,
                      WCAST_ERR_LIMIT, "strides");
    uint64_t version;
    CHECK_OK(wcast_publisher_version(publisher, &version));
    CHECK_EQ(version, 1);
    finish();
}

TEST(a_subscriber_can_take_a_prefix_or_a_subset) {
    start(six, sizeof six);
    wcast_tensor from[] = {floats("critic.w", source, 0, SHAPE(2)),
                           floats("actor.w", source, 2, SHAPE(2)),
                           floats("actor.b", source, 4, SHAPE(2))};
    send(from, 3, WCAST_DTYPE_NONE);
    CHECK_OK(wcast_subscriber_close(subscriber));
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.prefix = "judge.";
    CHECK_FAILS(wcast_subscriber_open(NAME, &options, &subscriber), WCAST_ERR_MISMATCH,
                "\"judge.\"");
    options.prefix = "actor.";
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));
    wcast_tensor to[] = {floats("w", destination, 0, SHAPE(2)),
                         floats("b", destination, 2, SHAPE(2))};
    CHECK_FAILS(wcast_subscriber_check(subscriber, to, 1), WCAST_ERR_MISMATCH, "\"b\" is missing");
    CHECK_OK(wcast_subscriber_check(subscriber, to, 2));
    CHECK_OK(wcast_subscriber_close(subscriber));
    options.subset = true;
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));
    receive(to, 1, six + 2, 8);
    receive(to, 2, six + 2, 16);
    finish();
}

TEST(a_snapshot_finds_and_compares_tensors_by_name_after_its_subscriber_has_closed) {
    static const float values[] = {1, 2, 1, 2, 1, 3};
    start(values, sizeof values);
    wcast_tensor from[] = {floats("x", source, 0, SHAPE(2)), floats("p.a", source, 0, SHAPE(2)),
                           floats("p.b", source, 2, SHAPE(2)), floats("p.c", source, 4, SHAPE(2))};
    send(from, 4, WCAST_DTYPE_NONE);
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.prefix = "p.";
    wcast_subscriber *prefixed;
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_open(NAME, &options, &prefixed));
    CHECK_OK(wcast_subscriber_snapshot(prefixed, WCAST_FOREVER, &snapshot));
    CHECK_OK(wcast_subscriber_close(prefixed));
    wcast_tensor found;
    for (size_t i = 0; i < snapshot->count; i++) {
        const wcast_tensor *listed = &snapshot->tensors[i];
        CHECK(wcast_snapshot_find(snapshot, listed->name, &found));
        CHECK(found.name == listed->name && found.data == listed->data);
        CHECK(found.device == listed->device && found.shape == listed->shape);
    }
    CHECK(!wcast_snapshot_find(snapshot, "x", &found));
    CHECK_OK(wcast_snapshot_check_tie(snapshot, "a", "b"));
    CHECK_FAILS(wcast_snapshot_check_tie(snapshot, "a", "c"), WCAST_ERR_MISMATCH, "are tied");
    CHECK_FAILS(wcast_snapshot_check_tie(snapshot, "a", "x"), WCAST_ERR_MISMATCH, "\"x\"");
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    finish();
}

TEST(many_tensors_with_long_names_travel) {
    enum { MANY = 65536, LONG = 1024 };
    char(*names)[8] = calloc(MANY, sizeof *names), longest[LONG + 1] = {0};
    wcast_tensor *tensors = calloc(MANY, sizeof *tensors);
    uint8_t *want = malloc(MANY), *got = malloc(MANY);
    char *memory = test_alloc(test_device(), MANY);
    CHECK(names && tensors && want && got);
    memset(longest, 'n', LONG);
    for (int i = 0; i < MANY; i++) {
        snprintf(names[i], sizeof *names, "%d", i);
        tensors[i] = tensor(i ? names[i] : longest, memory + i, WCAST_UINT8, 0, NULL, NULL);
        want[i] = (uint8_t)(i % 251);
    }
    test_write(test_device(), memory, want, MANY);
    start("", 1);
    send(tensors, MANY, WCAST_DTYPE_NONE);
    test_fill(test_device(), memory, 0, MANY, NULL);
    CHECK_OK(wcast_subscriber_pull(subscriber, tensors, MANY, NULL, NULL));
    test_read(test_device(), got, memory, MANY);
    CHECK(memcmp(got, want, MANY) == 0);
    finish();
    test_free(test_device(), memory);
    free(names);
    free(tensors);
    free(want);
    free(got);
}

TEST(wrong_arguments_are_errors) {
    wcast_tensor one = {.name = "x", .dtype = WCAST_FLOAT32, .device = test_device()};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    CHECK_FAILS(wcast_publisher_create("../x", &one, 1, NULL, &publisher), WCAST_ERR_INVALID,
                "'/'");
    CHECK_FAILS(wcast_publisher_create(NULL, &one, 1, NULL, &publisher), WCAST_ERR_INVALID,
                "empty");
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 0, NULL, &publisher), WCAST_ERR_INVALID,
                "no tensors");
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 1, NULL, NULL), WCAST_ERR_INVALID, "NULL");
    options.slots = 65;
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 1, &options, &publisher), WCAST_ERR_LIMIT,
                "1 to 64");
    options.slots = 0;
    options.dtype = WCAST_INT8;
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 1, &options, &publisher), WCAST_ERR_INVALID,
                "bfloat16");
    options.dtype = WCAST_DTYPE_NONE;
    options.memory = WCAST_CUDA(999);
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 1, &options, &publisher), WCAST_ERR_UNAVAILABLE,
                "CUDA");
    options.size = 0;
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 1, &options, &publisher), WCAST_ERR_INVALID,
                "_INIT");
    CHECK_FAILS(wcast_publisher_publish(NULL, &one, 1, NULL, NULL), WCAST_ERR_INVALID, "NULL");
    CHECK_FAILS(wcast_subscriber_pull(NULL, &one, 1, NULL, NULL), WCAST_ERR_INVALID, "NULL");

    one.rank = 1;
    one.shape = SHAPE(INT64_C(1) << 42);
    CHECK_FAILS(wcast_publisher_create(NAME, &one, 1, NULL, &publisher), WCAST_ERR_NO_MEMORY,
                "fewer slots");
}
