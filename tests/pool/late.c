/* What only the simulator can show: a late copy, a failed one, and who touches CUDA. */
#include "gpusim/gpusim.h"
#include "sets.h"

CHILD(count_free_sets) {
    wcast_pool *pool = attach_pool();
    CHECK_EQ(free_sets(pool), argument);
    CHECK_OK(wcast_pool_close(pool));
    CHECK_EQ(gpusim_counter("initialised", 0), 0);
}

TEST(a_set_is_not_reused_before_its_late_copy_has_run) {
    wcast_device gpu = test_device();
    void *stream = test_stream_create(gpu);
    wcast_pool *pool = create_pool(2, 0);
    copy uploaded = copy_create(gpu);
    const wcast_buffer_set *set = redeem(pool, send_stamped(pool, 8)), *both[2];
    gpusim_hold(stream);
    CHECK_OK(wcast_buffer_set_upload(set, uploaded.tensors, 2, stream));
    CHECK_FAILS(wcast_buffer_set_flush(set, 0), WCAST_ERR_TIMEOUT, "GPU");
    wcast_buffer_set_release(set);
    join_child(SPAWN(count_free_sets, 1));
    CHECK_EQ(free_sets(pool), 1);
    gpusim_resume(stream);
    for (int i = 0; i < 2; i++)
        CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &both[i]));
    check_stamp(uploaded.tensors, 8);
    for (int i = 0; i < 2; i++)
        wcast_buffer_set_release(both[i]);
    CHECK_OK(wcast_pool_close(pool));
    copy_free(&uploaded);
    test_stream_destroy(gpu, stream);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(a_set_that_is_put_during_an_upload_is_got_at_once_but_not_reused) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    copy uploaded = copy_create(test_device());
    const wcast_buffer_set *set = acquire(pool);
    stamp_set(set, 4);
    gpusim_hold(NULL);
    CHECK_OK(wcast_buffer_set_upload(set, uploaded.tensors, 2, NULL));
    CHECK_OK(wcast_buffer_set_put(set));
    wcast_buffer_set_release(set);
    CHECK_EQ(get_stamp(pool), 4);
    CHECK_EQ(free_sets(pool), 0);
    gpusim_resume(NULL);
    CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
    check_stamp(uploaded.tensors, 4);
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
    copy_free(&uploaded);
}

TEST(the_mapping_is_pinned_once_and_an_upload_then_allocates_nothing_and_never_waits) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    copy uploaded = copy_create(test_device());
    CHECK_OK(wcast_pool_pin(pool, test_device()));
    CHECK_OK(wcast_pool_pin(pool, test_device()));
    const wcast_buffer_set *sets[2] = {acquire(pool), acquire(pool)};
    CHECK_OK(wcast_buffer_set_upload(sets[0], uploaded.tensors, 2, NULL));
    gpusim_counters before, after;
    gpusim_read_counters(&before);
    CHECK_OK(wcast_buffer_set_upload(sets[1], uploaded.tensors, 2, NULL));
    gpusim_read_counters(&after);
    CHECK_EQ(after.registrations, 1);
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK_EQ(after.allocations, before.allocations);
    CHECK_EQ(after.thread_syncs, before.thread_syncs);
    for (int i = 0; i < 2; i++)
        wcast_buffer_set_release(sets[i]);
    CHECK_OK(wcast_pool_close(pool));
    copy_free(&uploaded);
}

TEST(a_mapping_that_cannot_be_pinned_is_still_uploaded) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    copy uploaded = copy_create(test_device());
    gpusim_set("REGISTER_FAILS", 1);
    CHECK_FAILS(wcast_pool_pin(pool, test_device()), WCAST_ERR_DEVICE, "cudaHostRegister");
    send_stamped(pool, 1);
    const wcast_buffer_set *set = redeem(pool, send_stamped(pool, 2));
    CHECK_OK(wcast_buffer_set_upload(set, uploaded.tensors, 2, NULL));
    check_stamp(uploaded.tensors, 2);
    gpusim_set("REGISTER_FAILS", 0);
    CHECK_OK(wcast_pool_pin(pool, test_device()));
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
    copy_free(&uploaded);
}

TEST(a_copy_that_fails_frees_its_set_and_is_reported) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    copy uploaded = copy_create(test_device());
    const wcast_buffer_set *set = acquire(pool);
    gpusim_hold(NULL);
    CHECK_OK(wcast_buffer_set_upload(set, uploaded.tensors, 2, NULL));
    wcast_buffer_set_release(set);
    gpusim_set("DEVICE_ERROR", 1);
    gpusim_resume(NULL);
    CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
    wcast_buffer_set_release(set);
    CHECK_FAILS(wcast_pool_close(pool), WCAST_ERR_DEVICE, "queued earlier");
}
