/* Pulls of boxes, and transfers that span devices or are longer than the bounce buffer. */
#include "weights.h"

#include <stdlib.h>

enum { ROWS = 6, COLUMNS = 10, UNTOUCHED = -1 };

/* A channel with one matrix, in which each element is its own number plus the version's step. */
typedef struct matrix {
    int64_t shape[2];
    int32_t *values;
    wcast_tensor tensor;
    wcast_publisher *publisher;
} matrix;

static void publish_matrix(matrix *source, int32_t step) {
    for (int32_t i = 0; i < source->shape[0] * source->shape[1]; i++)
        source->values[i] = i + step;
    CHECK_OK(wcast_publisher_publish(source->publisher, &source->tensor, 1, NULL, NULL));
}

static void create_matrix(matrix *source, int64_t rows, int64_t columns, wcast_device memory) {
    *source = (matrix){{rows, columns}, .values = malloc((size_t)(rows * columns) * 4)};
    source->tensor = (wcast_tensor){"m", source->values, WCAST_INT32, 2, .shape = source->shape};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    CHECK_OK(wcast_publisher_create(NAME, &source->tensor, 1, &options, &source->publisher));
    publish_matrix(source, 0);
}

static void close_matrix(matrix *source) {
    CHECK_OK(wcast_publisher_close(source->publisher));
    free(source->values);
}

typedef struct box {
    int64_t offset[2], shape[2];
    bool transposed; /* in the destination */
} box;

/* Room for the box and a guard element on each side. */
static wcast_tensor destination_for(const box *part, wcast_device device, int64_t *strides) {
    size_t size_bytes = (size_t)(part->shape[0] * part->shape[1] + 2) * 4;
    int32_t *memory = test_alloc(device, size_bytes);
    test_fill(device, memory, 0xff, size_bytes, NULL);
    strides[0] = part->transposed ? 1 : part->shape[1];
    strides[1] = part->transposed ? part->shape[0] : 1;
    return (wcast_tensor){"m", memory + 1, WCAST_INT32, 2, part->shape, strides, device, 0};
}

static void check_box(const matrix *source, const box *part, const wcast_tensor *got,
                      int32_t step) {
    size_t count = (size_t)(part->shape[0] * part->shape[1]);
    int32_t *values = malloc((count + 2) * 4);
    test_read(got->device, values, (int32_t *)got->data - 1, (count + 2) * 4);
    CHECK(values[0] == UNTOUCHED && values[count + 1] == UNTOUCHED);
    for (int64_t row = 0; row < part->shape[0]; row++)
        for (int64_t column = 0; column < part->shape[1]; column++)
            CHECK_EQ(values[1 + row * got->strides[0] + column * got->strides[1]],
                     (part->offset[0] + row) * source->shape[1] + part->offset[1] + column + step);
    free(values);
}

static wcast_status pull_regions(wcast_subscriber *subscriber, const wcast_tensor *tensors,
                                 const wcast_shard *shards, size_t count, wcast_version *since) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.shards = shards;
    wcast_status status = wcast_subscriber_pull(subscriber, tensors, count, &options, since);
    CHECK_OK(wcast_subscriber_flush(subscriber, WCAST_FOREVER));
    return status;
}

/* All in one call, twice, with box i on devices[i % 2]. */
static void pull_boxes(matrix *source, const box *boxes, size_t count,
                       const wcast_device devices[2]) {
    enum { MOST = 8 };
    wcast_tensor tensors[MOST];
    wcast_shard shards[MOST];
    int64_t strides[MOST][2];
    for (size_t i = 0; i < count; i++) {
        tensors[i] = destination_for(&boxes[i], devices[i % 2], strides[i]);
        shards[i] = (wcast_shard){{source->shape[0], source->shape[1]},
                                  {boxes[i].offset[0], boxes[i].offset[1]}};
    }
    wcast_subscriber *subscriber = subscribe(WCAST_DEVICE_AUTO);
    wcast_version since = {0};
    for (int32_t step = 1; step <= 2; step++) {
        publish_matrix(source, step);
        CHECK_OK(pull_regions(subscriber, tensors, shards, count, &since));
        for (size_t i = 0; i < count; i++)
            check_box(source, &boxes[i], &tensors[i], step);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    for (size_t i = 0; i < count; i++)
        test_free(tensors[i].device, (int32_t *)tensors[i].data - 1);
}

TEST(each_destination_gets_its_own_box) {
    static const box boxes[] = {{{2, 0}, {3, COLUMNS}, false},    {{0, 7}, {ROWS, 3}, false},
                                {{1, 2}, {4, 5}, true},           {{5, 9}, {1, 1}, false},
                                {{ROWS, 0}, {0, COLUMNS}, false}, {{0, 0}, {ROWS, COLUMNS}, true},
                                {{0, 4}, {ROWS, 1}, false}};
    wcast_device gpu = test_device();
    for (wcast_device memory = WCAST_HOST; memory <= gpu; memory++) {
        matrix source;
        create_matrix(&source, ROWS, COLUMNS, memory);
        pull_boxes(&source, boxes, 7, (wcast_device[]){gpu, WCAST_HOST});
        pull_boxes(&source, boxes, 7, (wcast_device[]){WCAST_HOST, gpu});
        close_matrix(&source);
    }
}

/* The matrix is 20 MB, and the bounce buffer of 16 MiB ends within a row. */
TEST(boxes_longer_than_the_bounce_buffer_arrive_whole) {
    require_gpus(1);
    static const box boxes[] = {{{0, 0}, {5, 1000003}, false},
                                {{0, 0}, {5, 1000003}, true},
                                {{0, 190000}, {5, 9000}, true},
                                {{0, 999999}, {5, 3}, false}};
    matrix source;
    create_matrix(&source, 5, 1000003, WCAST_CUDA(0));
    pull_boxes(&source, boxes, 4, (wcast_device[]){WCAST_HOST, WCAST_HOST});
    close_matrix(&source);
}

TEST(a_box_that_moves_is_copied_though_nothing_is_new) {
    matrix source;
    create_matrix(&source, ROWS, COLUMNS, test_device());
    wcast_subscriber *subscriber = subscribe(test_device());
    box part = {{0, 0}, {2, COLUMNS}, false};
    int64_t strides[2];
    wcast_tensor tensor = destination_for(&part, test_device(), strides);
    wcast_version since = {0};
    for (; part.offset[0] < ROWS; part.offset[0] += 2) {
        wcast_shard shard = {{ROWS, COLUMNS}, {part.offset[0], 0}};
        CHECK_OK(pull_regions(subscriber, &tensor, &shard, 1, &since));
        check_box(&source, &part, &tensor, 0);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    test_free(tensor.device, (int32_t *)tensor.data - 1);
    close_matrix(&source);
}

TEST(a_region_that_does_not_fit_writes_nothing) {
    matrix source;
    create_matrix(&source, ROWS, COLUMNS, WCAST_HOST);
    wcast_subscriber *subscriber = subscribe(WCAST_HOST);
    static const int64_t shape[] = {2, COLUMNS};
    int32_t memory[2][2 * COLUMNS] = {{0}};
    wcast_tensor tensors[] = {{"m", memory[0], WCAST_INT32, 2, .shape = shape},
                              {"m", memory[1], WCAST_INT32, 2, .shape = shape}};
    static const struct {
        wcast_shard shard;
        const char *text;
    } mistakes[] = {{{{ROWS, COLUMNS}, {5, 0}}, "lies outside"},
                    {{{ROWS, COLUMNS}, {-1, 0}}, "lies outside"},
                    {{{ROWS, COLUMNS}, {INT64_MAX, 0}}, "lies outside"},
                    {{{ROWS + 1, COLUMNS}, {0, 0}}, "int32[7, 10] here, but is stored as"},
                    {{{0, 0}, {0, 0}}, "int32[2, 10] here, but is stored as"}};
    wcast_shard shards[2] = {{{ROWS, COLUMNS}, {2, 0}}};
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++) {
        shards[1] = mistakes[i].shard;
        CHECK_FAILS(wcast_subscriber_check_shards(subscriber, tensors, shards, 2),
                    WCAST_ERR_MISMATCH, mistakes[i].text);
        CHECK_EQ(pull_regions(subscriber, tensors, shards, 2, NULL), WCAST_ERR_MISMATCH);
    }
    shards[1] = (wcast_shard){{ROWS, COLUMNS}, {4, 0}};
    tensors[1].data = memory[0];
    CHECK_FAILS(pull_regions(subscriber, tensors, shards, 2, NULL), WCAST_ERR_MISMATCH,
                "their shards differ");
    CHECK(memcmp(memory, (int32_t[2][2 * COLUMNS]){{0}}, sizeof memory) == 0);
    CHECK_OK(wcast_subscriber_close(subscriber));
    close_matrix(&source);
}
