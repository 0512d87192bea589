/* The sharded model and the shorthands. */
#include "rank.h"

enum { MOST_ELEMENTS = 2048, MOST_RANKS = 4, UNCUT = -1 };

static const struct {
    const char *name;
    int64_t shape[3];
    int dimensions, cut, root;
} model[TENSOR_COUNT] = {
    [ROWS] = {"rows", {31, 50}, 2, 0, ROWS},
    [COLUMNS] = {"columns", {6, 41}, 2, 1, COLUMNS},
    [MIDDLE] = {"middle", {3, 2, 9}, 3, 1, MIDDLE},
    [LAST] = {"last", {1, 4}, 2, 0, LAST},
    [REPLICATED] = {"replicated", {5}, 1, UNCUT, REPLICATED},
    [SCALAR] = {"scalar", {0}, 0, UNCUT, SCALAR},
    [ROWS_TIED] = {"rows_tied", {31, 50}, 2, 0, ROWS},
    [LAST_TIED] = {"last_tied", {1, 4}, 2, 0, LAST},
};

wcast_device device_of(uint32_t number) {
    int count = 0;
    if (test_device() == WCAST_HOST)
        return WCAST_HOST;
    CHECK_OK(wcast_gpu_count(&count));
    return WCAST_CUDA((int)number % count);
}

static int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static void cut(rank *self, int index) {
    int axis = model[index].cut;
    int64_t extent = model[index].shape[axis], size = self->group.rank_count,
            number = self->group.rank;
    int64_t piece = (extent + size - 1) / size;
    int64_t begin =
        lesser(extent, piece * (model[index].root == LAST ? size - 1 - number : number));
    self->shards[index].offset[axis] = begin;
    self->shapes[index][axis] = lesser(piece, extent - begin);
}

void rank_init(rank *self, uint32_t number, uint32_t size, wcast_device device) {
    *self = (rank){.group = {number, size, 7},
                   .device = device,
                   .options = WCAST_PUBLISHER_OPTIONS_INIT,
                   .publishing = WCAST_PUBLISH_OPTIONS_INIT};
    self->options.timeout_ns = self->publishing.timeout_ns = PATIENCE_NS;
    self->options.slots = 3;
    for (int i = 0; i < TENSOR_COUNT; i++) {
        memcpy(self->shapes[i], model[i].shape, sizeof model[i].shape);
        memcpy(self->shards[i].whole_shape, model[i].shape, sizeof model[i].shape);
        if (model[i].cut != UNCUT)
            cut(self, i);
        wcast_tensor *tensor = &self->tensors[i];
        *tensor = (wcast_tensor){model[i].name,   NULL, WCAST_FLOAT32, model[i].dimensions,
                                 self->shapes[i], NULL, device,        0};
        if (model[i].root != i)
            tensor->data = self->tensors[model[i].root].data;
        else if (wcast_tensor_size(tensor) > 0)
            tensor->data = test_alloc(device, wcast_tensor_size(tensor));
    }
    self->transposed[0] = 1;
    self->transposed[1] = self->shapes[COLUMNS][0];
    self->tensors[COLUMNS].strides = self->transposed;
}

wcast_status rank_create(rank *self) {
    return wcast_publisher_create_sharded(NAME, self->tensors, self->shards, TENSOR_COUNT,
                                          self->group, &self->options, &self->publisher);
}

static float value(int index, int64_t element, int64_t seed) {
    return (float)((seed * TENSOR_COUNT + model[index].root) * MOST_ELEMENTS + element);
}

static void fill_shard(const rank *self, int index, int64_t seed) {
    const wcast_tensor *tensor = &self->tensors[index];
    float values[MOST_ELEMENTS];
    size_t count = wcast_tensor_size(tensor) / sizeof *values;
    for (size_t own = 0; own < count; own++) {
        int64_t rest = (int64_t)own, in_whole = 0, step = 1, strided = 0;
        for (int axis = tensor->rank - 1; axis >= 0; axis--) {
            int64_t at = rest % tensor->shape[axis];
            rest /= tensor->shape[axis];
            in_whole += (at + self->shards[index].offset[axis]) * step;
            step *= model[index].shape[axis];
            strided += tensor->strides ? at * tensor->strides[axis] : 0;
        }
        bool is_ignored = model[index].cut == UNCUT && self->group.rank > 0;
        values[tensor->strides ? strided : (int64_t)own] =
            is_ignored ? -1 : value(index, in_whole, seed);
    }
    if (count > 0)
        test_write(tensor->device, tensor->data, values, count * sizeof *values);
}

void rank_fill(rank *self, int64_t seed) {
    for (int i = 0; i < ROWS_TIED; i++)
        fill_shard(self, i, seed);
    self->publishing.step = seed;
}

wcast_status rank_publish(rank *self, int64_t seed, uint64_t *version) {
    rank_fill(self, seed);
    wcast_status status = wcast_publisher_publish(self->publisher, self->tensors, TENSOR_COUNT,
                                                  &self->publishing, version);
    return status == WCAST_OK ? wcast_publisher_flush(self->publisher, WCAST_FOREVER) : status;
}

void rank_end(rank *self) {
    CHECK_OK(wcast_publisher_close(self->publisher));
    for (int i = 0; i < ROWS_TIED; i++)
        if (self->tensors[i].data)
            test_free(self->device, self->tensors[i].data);
}

void run_ranks(uint32_t size, const char *name, void (*part)(long)) {
    pid_t others[MOST_RANKS];
    test_device(); /* skips before there are children */
    for (uint32_t i = 1; i < size; i++)
        others[i] = spawn_child(name, i);
    part(0);
    for (uint32_t i = 1; i < size; i++)
        join_child(others[i]);
}

void check_tensor(const wcast_tensor *wholes, int index, int64_t seed) {
    const wcast_tensor *tensor = &wholes[index];
    union {
        float narrow[MOST_ELEMENTS];
        double wide[MOST_ELEMENTS];
    } values;
    size_t size_bytes = wcast_tensor_size(tensor);
    test_read(tensor->device, &values, tensor->data, size_bytes);
    for (size_t i = 0; i < size_bytes / wcast_dtype_size(tensor->dtype); i++) {
        double got = tensor->dtype == WCAST_FLOAT64 ? values.wide[i] : values.narrow[i];
        if (got != value(index, (int64_t)i, seed))
            FAIL("element %zu of \"%s\" is %g, not from seed %d", i, tensor->name, got, (int)seed);
    }
}

void check_tensors(const wcast_tensor *wholes, int64_t seed) {
    for (int i = 0; i < TENSOR_COUNT; i++)
        check_tensor(wholes, i, seed);
}

wcast_subscriber *subscribe(void) {
    wcast_subscriber *subscriber;
    CHECK_OK(wcast_subscriber_open(NAME, NULL, &subscriber));
    return subscriber;
}

void expect(uint64_t version, int64_t seed) {
    wcast_subscriber *subscriber = subscribe();
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(subscriber, PATIENCE_NS, &snapshot));
    CHECK_EQ(snapshot->version.number, version);
    CHECK_EQ(snapshot->version.step, seed);
    check_tensors(snapshot->tensors, seed);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
}
