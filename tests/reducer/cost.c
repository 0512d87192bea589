/* What only the simulator can count, hold back or break. */
#include "kit.h"

#include "gpusim/await.h"

enum { WORKERS = 8, ELEMENTS = 1 << 18, BYTES = ELEMENTS * sizeof(float) };

static gpusim_counters counters(void) {
    gpusim_counters now;
    gpusim_read_counters(&now);
    return now;
}

TEST(a_fold_is_one_launch_that_reads_each_contribution_once) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, ELEMENTS, test_device());
    wcast_reducer_options options = options_for(WCAST_MEAN);
    options.workers = WORKERS;
    wcast_reducer *workers[WORKERS] = {create(&v.tensor, 1, options)};
    gpusim_counters before, after;
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < WORKERS; i++)
            give(workers[i] = workers[i] ? workers[i] : attach(i), &v, i);
        before = counters();
        CHECK_OK(wcast_reducer_fold(workers[0], NULL, NULL));
        after = counters();
    }
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK_EQ(after.allocations - before.allocations, 0);
    CHECK_EQ(after.stored_by_width[4] - before.stored_by_width[4], BYTES);
    CHECK_EQ(after.stored_bytes - before.stored_bytes, BYTES);
    uint64_t loaded = after.loaded_bytes - before.loaded_bytes, least = (uint64_t)WORKERS * BYTES;
    CHECK(loaded >= least && loaded < least + least / 50); /* the rest is the table */
    CHECK(after.copied_bytes - before.copied_bytes < 1024);
    CHECK_VALUE(read_value(workers[0], &v), 3.5);
    for (int i = WORKERS; i-- > 0;)
        CHECK_OK(wcast_reducer_close(workers[i]));
    vector_free(&v);
    CHECK_EQ(counters().live, 0);
}

TEST(a_fold_does_not_write_the_zeros_that_its_slot_has) {
    vector busy, idle;
    vector_create(&busy, "busy", WCAST_FLOAT32, 64, test_device());
    vector_create(&idle, "idle", WCAST_FLOAT32, 1024, test_device());
    wcast_reducer_options options = options_for(WCAST_SUM);
    wcast_reducer *reducer = create((wcast_tensor[]){busy.tensor, idle.tensor}, 2, options);
    give(reducer, &idle, 1);
    uint64_t stored = 0;
    for (uint32_t round = 0; round <= 2 * options.slots; round++) {
        give(reducer, &busy, 1);
        if (round == 2 * options.slots) /* which gives its slot up */
            peek(reducer, &busy);
        stored = counters().stored_bytes;
        CHECK_OK(wcast_reducer_fold(reducer, NULL, NULL));
        stored = counters().stored_bytes - stored;
    }
    CHECK_EQ(stored, wcast_tensor_size(&busy.tensor));
    CHECK_VALUE(read_value(reducer, &idle), 0);
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&busy);
    vector_free(&idle);
}

TEST(an_averaged_publish_is_one_launch_and_no_wait) {
    vector v, counter;
    vector_create(&v, "x", WCAST_FLOAT32, ELEMENTS, test_device());
    vector_create(&counter, "counter", WCAST_INT64, 1, test_device());
    wcast_tensor tensors[] = {v.tensor, counter.tensor};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.dtype = WCAST_BFLOAT16;
    options.ema_decay = 0.99;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, tensors, 2, &options, &publisher));
    gpusim_counters before, after;
    for (int round = 0; round < 2; round++) {
        before = counters();
        CHECK_OK(wcast_publisher_publish(publisher, tensors, 2, NULL, NULL));
        CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
        after = counters();
    }
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK_EQ(after.thread_syncs - before.thread_syncs, 0);
    CHECK_EQ(after.allocations - before.allocations, 0);
    CHECK_EQ(after.stored_by_width[4] - before.stored_by_width[4], BYTES + BYTES / 2);
    CHECK(after.loaded_bytes - before.loaded_bytes < 2 * BYTES + BYTES / 25); /* with the table */
    CHECK_OK(wcast_publisher_close(publisher));
    vector_free(&v);
    vector_free(&counter);
    CHECK_EQ(counters().live, 0);
}

TEST(the_first_fold_loads_no_kernel) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *reducer = create(&v.tensor, 1, options_for(WCAST_MEAN));
    uint64_t loads = counters().kernel_loads;
    give(reducer, &v, 5);
    CHECK_OK(wcast_reducer_fold(reducer, NULL, NULL));
    CHECK_EQ(counters().kernel_loads, loads);
    CHECK_EQ(counters().cold_loads, 0);
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}

/* With slots in host memory, only the tensors tell which GPU will average. */
TEST(the_first_averaged_publish_loads_no_kernel) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = WCAST_HOST;
    options.ema_decay = 0.99;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, &v.tensor, 1, &options, &publisher));
    uint64_t loads = counters().kernel_loads;
    CHECK_OK(wcast_publisher_publish(publisher, &v.tensor, 1, NULL, NULL));
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_EQ(counters().kernel_loads, loads);
    CHECK_EQ(counters().cold_loads, 0);
    vector_free(&v);
}

TEST(a_channels_last_weight_is_averaged_in_wide_accesses) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 32 * 256 * 9, test_device());
    wcast_tensor weight = v.tensor;
    weight.rank = 4;
    weight.shape = (int64_t[]){32, 256, 3, 3};
    weight.strides = (int64_t[]){2304, 1, 768, 256};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.ema_decay = 0.99;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, &weight, 1, &options, &publisher));
    for (int round = 0; round < 2; round++) /* the first has no averages to read */
        CHECK_OK(wcast_publisher_publish(publisher, &weight, 1, NULL, NULL));
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_EQ(counters().stored_by_width[4], 4 * wcast_tensor_size(&weight));
    CHECK(counters().loaded_by_width[4] >= 3 * wcast_tensor_size(&weight));
    CHECK(counters().divisions < wcast_tensor_size(&weight) / sizeof(float) / 32);
    vector_free(&v);
}

TEST(a_queued_contribution_is_not_counted_and_holds_nobody_up) {
    vector slow, quick;
    vector_create(&slow, "x", WCAST_FLOAT32, 100, test_device());
    vector_create(&quick, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *owner = create(&slow.tensor, 1, options_for(WCAST_MEAN)), *worker = attach(0);
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    options.stream = test_stream_create(test_device());
    vector_fill(&slow, 1);
    gpusim_hold(options.stream);
    test_fill(test_device(), slow.tensor.data, 0, wcast_tensor_size(&slow.tensor), options.stream);
    CHECK_OK(wcast_reducer_contribute(worker, &slow.tensor, 1, &options));
    give(owner, &quick, 8);
    CHECK_EQ(take(owner, &quick)->workers, 1);
    CHECK_FAILS(wcast_reducer_flush(worker, 0), WCAST_ERR_TIMEOUT, "queued");
    gpusim_resume(options.stream);
    CHECK_EQ(take(worker, &quick)->workers, 1);
    CHECK_VALUE(vector_value(&quick), 0);
    CHECK_OK(wcast_reducer_close(worker));
    CHECK_OK(wcast_reducer_close(owner));
    test_stream_destroy(test_device(), options.stream);
    vector_free(&slow);
    vector_free(&quick);
}

CHILD(meet_a_device_error) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *reducer = attach(0);
    CHECK_VALUE(read_value(reducer, &v), 1000);
    gpusim_set("DEVICE_ERROR", 2); /* the kernel, after its table's upload */
    wcast_status status = argument ? wcast_reducer_fold(reducer, NULL, NULL)
                                   : wcast_reducer_contribute(reducer, &v.tensor, 1, NULL);
    CHECK_EQ(status == WCAST_OK ? wcast_reducer_flush(reducer, WCAST_FOREVER) : status,
             WCAST_ERR_DEVICE);
    wcast_reducer_close(reducer);
}

TEST(a_device_error_commits_neither_a_contribution_nor_a_fold) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer_options options = options_for(WCAST_SUM);
    options.load_initial = true;
    vector_fill(&v, 1000);
    wcast_reducer *owner = create(&v.tensor, 1, options);
    give(owner, &v, 5);
    join_child(SPAWN(meet_a_device_error, 0));
    join_child(SPAWN(meet_a_device_error, 1));
    CHECK_EQ(take(owner, &v)->version, 2);
    CHECK_VALUE(vector_value(&v), 5);
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
}

enum { HAS_GIVEN, MAY_CLOSE, OWNER_READY };

CHILD(doomed_owner) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *reducer = create(&v.tensor, 1, options_for(WCAST_SUM));
    give(reducer, &v, 1);
    take(reducer, &v);
    flag_raise(OWNER_READY);
    pause();
}

TEST(a_read_that_its_owners_death_overtakes_is_reported) {
    vector v;
    pid_t owner = SPAWN(doomed_owner, 0);
    flag_await(OWNER_READY, 1);
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *worker = attach(0);
    gpusim_hold(NULL);
    CHECK_OK(wcast_reducer_read(worker, &v.tensor, 1, NULL, NULL));
    kill_child(owner);
    gpusim_resume(NULL);
    CHECK_FAILS(wcast_reducer_flush(worker, WCAST_FOREVER), WCAST_ERR_PEER_LOST, "no version");
    CHECK_OK(wcast_reducer_close(worker));
    vector_free(&v);
}

CHILD(idle_worker) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *reducer = attach(0);
    give(reducer, &v, 1);
    flag_raise(HAS_GIVEN);
    flag_await(MAY_CLOSE, 1);
    CHECK_FAILS(wcast_reducer_contribute(reducer, &v.tensor, 1, NULL), WCAST_ERR_PEER_LOST,
                "owner");
    CHECK_OK(wcast_reducer_close(reducer));
    vector_free(&v);
}

TEST(a_closed_owners_memory_is_freed_though_a_worker_is_idle) {
    vector v;
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *owner = create(&v.tensor, 1, options_for(WCAST_SUM));
    pid_t worker = SPAWN(idle_worker, 0);
    flag_await(HAS_GIVEN, 1);
    CHECK_OK(wcast_reducer_close(owner));
    vector_free(&v);
    await_counter("live", 0);
    flag_raise(MAY_CLOSE);
    join_child(worker);
}

TEST(a_dead_owners_buffers_stay_mapped_until_a_queued_contribution_ends) {
    vector v;
    pid_t owner = SPAWN(doomed_owner, 0);
    flag_await(OWNER_READY, 1);
    vector_create(&v, "x", WCAST_FLOAT32, 100, test_device());
    wcast_reducer *worker = attach(0);
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    options.stream = test_stream_create(test_device());
    gpusim_hold(options.stream);
    CHECK_OK(wcast_reducer_contribute(worker, &v.tensor, 1, &options));
    uint64_t mappings = gpusim_counter("live_ipc_opens", 0);
    kill_child(owner);
    /* The cleanup thread passes the buffers by, and unmaps a slot, which waits for the GPU. */
    await_counter("live_ipc_opens", mappings - 1);
    gpusim_resume(options.stream);
    await_counter("live_ipc_opens", 0);
    CHECK_FAILS(wcast_reducer_flush(worker, WCAST_FOREVER), WCAST_ERR_PEER_LOST, "owner");
    CHECK_OK(wcast_reducer_close(worker));
    test_stream_destroy(test_device(), options.stream);
    vector_free(&v);
}
