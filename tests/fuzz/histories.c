/* Random models live through random histories, and every byte that readers get, and every byte
 * around it, is compared with a plain model of the channel. FUZZ_SEED is the first history's. */
#include "strided.h"

#include "channel/idle.h"

#include <stdio.h>

enum { MAX_TENSORS = 7, READERS = 2, EVENTS = 24, MAX_ELEMENTS = 3000 };

static const char *const names[MAX_TENSORS] = {"a", "b", "c", "d", "e", "f", "g"};

static struct history {
    uint64_t seed, random, version;
    size_t count;
    int64_t shapes[MAX_TENSORS][WCAST_MAX_RANK];
    wcast_publisher_options options;
    wcast_publisher *publisher;
    bool needs_full_version;
    strided sources[MAX_TENSORS];
    wcast_tensor stored[MAX_TENSORS]; /* with the newest version as its data, on the host */
    struct reader {
        wcast_subscriber *subscriber;
        strided destinations[MAX_TENSORS];
        wcast_version since;
        const wcast_snapshot *snapshot;
    } readers[READERS];
} run;

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : FAIL("FUZZ_SEED=%llu: %s", (unsigned long long)run.seed, #condition))

static uint64_t below(uint64_t limit) {
    return next_random(&run.random) % limit;
}

static wcast_device some_device(void) {
    return below(3) ? test_device() : WCAST_HOST;
}

static wcast_dtype some_float(void) {
    return (wcast_dtype)(WCAST_FLOAT64 + below(4));
}

static void add_tensor(size_t i) {
    wcast_tensor tensor = {.name = names[i],
                           .dtype = below(2) ? some_float() : 1 + below(WCAST_COMPLEX128),
                           .rank = (int32_t)below(below(4) ? 4 : WCAST_MAX_RANK + 1),
                           .shape = run.shapes[i],
                           .device = some_device(),
                           .flags = below(5) ? 0 : WCAST_TENSOR_EXACT};
    for (int64_t axis = 0, room = MAX_ELEMENTS; axis < tensor.rank; axis++) {
        int64_t extent = 1 + (int64_t)below(below(3) ? 4 : 200);
        extent = extent < room ? extent : room;
        room /= extent;
        run.shapes[i][axis] = below(40) ? extent : 0;
    }
    strided_create(&run.sources[i], tensor, true, &run.random);
    if (run.options.dtype && can_be_cast(tensor.dtype) && !tensor.flags)
        tensor.dtype = run.options.dtype;
    tensor.data = test_alloc(WCAST_HOST, wcast_tensor_size(&tensor) + 1);
    run.stored[i] = tensor;
}

/* Lists the tensors in `mask`, from a random one on. */
static size_t list(const strided *views, unsigned mask, wcast_tensor *tensors) {
    size_t count = 0, first = below(run.count);
    for (size_t i = first; i < first + run.count; i++)
        if (mask >> i % run.count & 1)
            tensors[count++] = views[i % run.count].tensor;
    return count;
}

/* A successor often has its tensors in another order, and sometimes another count of slots. */
static void take_over(void) {
    wcast_tensor tensors[MAX_TENSORS];
    CHECK_OK(wcast_publisher_close(run.publisher));
    if (!run.publisher || below(3) == 0)
        run.options.slots = below(2) ? 0 : 2 * READERS + 2 + (uint32_t)below(2);
    CHECK_OK(wcast_publisher_create("history", tensors, list(run.sources, ~0U, tensors),
                                    &run.options, &run.publisher));
    run.needs_full_version = true;
}

/* Every source changes, and only those in the mask may reach the channel. */
static unsigned choose_changes(wcast_publish_options *options, const char **only) {
    unsigned mask = run.needs_full_version || below(4) == 0 ? ~0U : (unsigned)below(1 << run.count);
    *options = (wcast_publish_options)WCAST_PUBLISH_OPTIONS_INIT;
    options->only = mask == ~0U ? NULL : only;
    options->step = -(int64_t)run.version;
    for (size_t i = 0; i < run.count; i++) {
        strided_randomise(&run.sources[i], &run.random);
        if (mask >> i & 1) {
            strided_gather(&run.sources[i], run.stored[i].data, run.stored[i].dtype);
            only[options->only_count++] = names[i];
        }
    }
    return mask;
}

static const wcast_tensor *model_of(const wcast_tensor *tensor) {
    return &run.stored[tensor->name[0] - 'a'];
}

static void fill_in_place(const wcast_publish_options *options, unsigned mask) {
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_claim(run.publisher, options, &slot, &count));
    for (const wcast_tensor *tensor = slot; tensor < slot + count; tensor++)
        if (mask >> (model_of(tensor) - run.stored) & 1 && wcast_tensor_size(tensor))
            test_write(tensor->device, tensor->data, model_of(tensor)->data,
                       wcast_tensor_size(tensor));
}

static void publish(void) {
    wcast_publish_options options;
    const char *only[MAX_TENSORS];
    wcast_tensor tensors[MAX_TENSORS];
    uint64_t version;
    unsigned mask = choose_changes(&options, only);
    if (below(6) == 0) {
        fill_in_place(&options, mask);
        CHECK_OK(wcast_publisher_cancel(run.publisher));
    }
    if (below(4) == 0) {
        fill_in_place(&options, mask);
        CHECK_OK(wcast_publisher_commit(run.publisher, &version));
    } else {
        size_t count = list(run.sources, below(2) ? mask : ~0U, tensors);
        CHECK_OK(wcast_publisher_publish(run.publisher, tensors, count, &options, &version));
    }
    CHECK_OK(wcast_publisher_flush(run.publisher, WCAST_FOREVER));
    EXPECT(version == ++run.version);
    run.needs_full_version = false;
}

/* A slot that is added ahead of need may be there in time, be on its way, or not be begun. */
static void let_slots_change(void) {
    uint64_t dice = below(4);
    if (dice == 0)
        await_planned_slot(run.publisher);
    else if (dice == 1)
        hasten_planned_slot(run.publisher);
    else if (dice == 2)
        backdate_slots(run.publisher);
}

static void open_reader(struct reader *reader) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = some_device();
    CHECK_OK(wcast_subscriber_open("history", &options, &reader->subscriber));
    for (size_t i = 0; i < run.count; i++) {
        wcast_tensor like = run.stored[i];
        like.dtype = can_be_cast(like.dtype) && below(2) ? some_float() : like.dtype;
        like.device = below(4) ? options.device : some_device();
        strided_create(&reader->destinations[i], like, false, &run.random);
    }
}

static void pull(struct reader *reader) {
    wcast_tensor tensors[MAX_TENSORS];
    for (size_t i = 0; i < run.count; i++)
        tensors[i] = reader->destinations[i].tensor;
    CHECK_OK(wcast_subscriber_pull(reader->subscriber, tensors, run.count, NULL, &reader->since));
    CHECK_OK(wcast_subscriber_flush(reader->subscriber, WCAST_FOREVER));
    EXPECT(reader->since.number == run.version && reader->since.step == 1 - (int64_t)run.version);
    for (size_t i = 0; i < run.count; i++) {
        strided *view = &reader->destinations[i];
        strided_scatter(view, run.stored[i].data, run.stored[i].dtype);
        EXPECT(holds(view->tensor.device, view->buffer, view->record, view->size_bytes));
    }
}

/* It stays pinned until the next, so that slots fall behind by uneven amounts. */
static void snapshot(struct reader *reader) {
    CHECK_OK(wcast_snapshot_release(reader->snapshot, NULL));
    CHECK_OK(wcast_subscriber_snapshot(reader->subscriber, 0, &reader->snapshot));
    EXPECT(reader->snapshot->count == run.count);
    for (size_t i = 0; i < run.count; i++) {
        const wcast_tensor *tensor = &reader->snapshot->tensors[i], *model = model_of(tensor);
        EXPECT(tensor->dtype == model->dtype && (uintptr_t)tensor->data % 64 == 0);
        EXPECT(holds(tensor->device, tensor->data, model->data, wcast_tensor_size(model)));
    }
}

static void live(void) {
    for (int event = 0; event < EVENTS; event++) {
        uint64_t dice = below(16);
        if (dice == 0)
            take_over();
        if (dice < 8 || run.needs_full_version) {
            publish();
            let_slots_change();
            continue;
        }
        struct reader *reader = &run.readers[below(READERS)];
        CHECK_OK(wcast_subscriber_wait(reader->subscriber,
                                       &(wcast_version){.number = run.version - 1}, WCAST_FOREVER,
                                       NULL)); /* for a mirror */
        (dice < 14 ? pull : snapshot)(reader);
    }
}

static void play_history(uint64_t seed) {
    run = (struct history){.seed = seed, .random = seed, .options = WCAST_PUBLISHER_OPTIONS_INIT};
    run.count = 1 + below(MAX_TENSORS);
    run.options.dtype = below(2) ? some_float() : WCAST_DTYPE_NONE;
    run.options.memory = some_device();
    for (size_t i = 0; i < run.count; i++)
        add_tensor(i);
    take_over();
    for (int r = 0; r < READERS; r++)
        open_reader(&run.readers[r]);
    live();
    for (struct reader *reader = run.readers; reader < run.readers + READERS; reader++) {
        CHECK_OK(wcast_snapshot_release(reader->snapshot, NULL));
        CHECK_OK(wcast_subscriber_close(reader->subscriber));
        for (size_t i = 0; i < run.count; i++)
            strided_free(&reader->destinations[i]);
    }
    CHECK_OK(wcast_publisher_close(run.publisher));
    for (size_t i = 0; i < run.count; i++) {
        strided_free(&run.sources[i]);
        test_free(WCAST_HOST, run.stored[i].data);
    }
}

TEST(readers_get_exactly_what_the_model_says) {
    long first = setting("FUZZ_SEED", 1);
    long count =
        setting("FUZZ_RUNS", (test_device() == WCAST_HOST ? 400 : 80) / (SANITIZED ? 8 : 1));
    for (long seed = first; seed < first + count; seed++)
        play_history((uint64_t)seed);
}
