/* Uploads, to the host or a GPU alike. */
#include "sets.h"

TEST(every_upload_brings_its_own_set_though_the_set_is_released_at_once) {
    enum { ROUNDS = 12 };
    wcast_device device = test_device();
    void *stream = test_stream_create(device);
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    copy copies[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        copies[round] = copy_create(device);
    for (int round = 0; round < ROUNDS; round++) {
        const wcast_buffer_set *set;
        CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
        stamp_set(set, round);
        CHECK_OK(wcast_buffer_set_upload(set, copies[round].tensors, 2, stream));
        wcast_buffer_set_release(set);
    }
    CHECK_OK(wcast_pool_close(pool));
    for (int round = 0; round < ROUNDS; round++) {
        check_stamp(copies[round].tensors, round);
        copy_free(&copies[round]);
    }
    test_stream_destroy(device, stream);
}

TEST(a_write_has_ended_when_the_set_is_put) {
    wcast_device device = test_device();
    void *stream = test_stream_create(device);
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    copy source = copy_create(device);
    const wcast_buffer_set *from = acquire(pool), *to = acquire(pool);
    stamp_set(from, 6);
    CHECK_OK(wcast_buffer_set_upload(from, source.tensors, 2, stream));
    CHECK_OK(wcast_buffer_set_write(to, source.tensors, 2, stream));
    CHECK_OK(wcast_buffer_set_put(to));
    CHECK_EQ(get_stamp(pool), 6);
    wcast_buffer_set_release(from);
    wcast_buffer_set_release(to);
    CHECK_OK(wcast_pool_close(pool));
    copy_free(&source);
    test_stream_destroy(device, stream);
}

TEST(an_upload_may_take_one_tensor_transposed_and_cast) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = acquire(pool);
    double wide[PIXELS];
    wcast_tensor image = set_tensors[0];
    image.device = test_device();
    image.dtype = WCAST_FLOAT64;
    image.strides = (int64_t[]){1, 20};
    image.data = test_alloc(image.device, sizeof wide);
    stamp_set(set, 3);
    CHECK_OK(wcast_buffer_set_upload(set, &image, 1, NULL));
    test_read(image.device, wide, image.data, sizeof wide);
    for (int i = 0; i < PIXELS; i++)
        CHECK_EQ(wide[i / 30 + i % 30 * 20], 3 + i);

    image.name = "label";
    CHECK_FAILS(wcast_buffer_set_upload(set, &image, 1, NULL), WCAST_ERR_MISMATCH, "int64[5]");
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
    test_free(image.device, image.data);
}
