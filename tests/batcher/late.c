/* What only the simulator can show: late and failed copies, and who touches CUDA. */
#include "games.h"
#include "gpusim/gpusim.h"

enum { ANSWERED };

CHILD(play_without_cuda) {
    wcast_batcher *batcher = attach_batcher();
    CHECK_OK(play(batcher, 7, 2));
    flag_raise(ANSWERED);
    CHECK_OK(wcast_batcher_close(batcher));
    CHECK_EQ(gpusim_counter("initialised", 0), 0);
}

static void serve_late(bool replies_in_place) {
    wcast_device gpu = test_device();
    void *stream = test_stream_create(gpu);
    wcast_batcher *batcher = create_batcher(4, 1, 0);
    CHECK_OK(wcast_batcher_pin(batcher, gpu));
    pid_t child = SPAWN(play_without_cuda, 0);
    const wcast_batch *batch = next_batch(batcher);
    on_device work = on_device_create(batch, gpu);
    gpusim_hold(stream);
    CHECK_OK(wcast_batch_upload(batch, &work.board, 1, stream));
    if (replies_in_place)
        answer(batch);
    else
        CHECK_OK(wcast_batch_reply(batch, &work.move, 1, stream));
    game next;
    game_start(&next, batcher, 50, 4);
    CHECK_FAILS(wcast_batcher_next(batcher, 30 * MILLISECOND, &batch), WCAST_ERR_TIMEOUT, "batch");
    CHECK_EQ(flag_value(ANSWERED), 0);
    gpusim_resume(stream);
    join_child(child);
    answer(next_batch(batcher));
    CHECK_OK(game_join(&next));
    float first_cell;
    test_read(gpu, &first_cell, work.board.data, sizeof first_cell);
    CHECK_EQ(first_cell, 7);
    CHECK_EQ(gpusim_counter("registrations", 0), 1);
    CHECK_OK(wcast_batcher_close(batcher));
    on_device_free(&work);
    test_stream_destroy(gpu, stream);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(clients_wake_only_after_a_late_reply) {
    serve_late(false);
}

TEST(a_buffer_is_not_refilled_before_its_late_upload) {
    serve_late(true);
}

TEST(a_reply_that_fails_on_the_gpu_rejects_its_clients) {
    wcast_batcher *batcher = create_batcher(4, 1, 0);
    game self;
    game_start(&self, batcher, 1, 2);
    const wcast_batch *batch = next_batch(batcher);
    on_device work = on_device_create(batch, test_device());
    gpusim_hold(NULL);
    CHECK_OK(wcast_batch_reply(batch, &work.move, 1, NULL));
    gpusim_set("DEVICE_ERROR", 1);
    gpusim_resume(NULL);
    CHECK_FAILS(game_join(&self), WCAST_ERR_REJECTED, "GPU failed");
    CHECK_FAILS(wcast_batcher_close(batcher), WCAST_ERR_DEVICE, "queued earlier");
}

TEST(a_batcher_that_cannot_be_pinned_still_replies_from_the_gpu) {
    gpusim_set("REGISTER_FAILS", 1);
    wcast_batcher *batcher = create_batcher(4, 1, 0);
    for (uint32_t rows = 1; rows <= 4; rows += 3) {
        game self;
        game_start(&self, batcher, 10 * rows, rows);
        const wcast_batch *batch = next_batch(batcher);
        on_device work = on_device_create(batch, test_device());
        CHECK_OK(wcast_batch_reply(batch, &work.move, 1, NULL));
        CHECK_OK(game_join(&self));
        on_device_free(&work);
    }
    CHECK_OK(wcast_batcher_close(batcher));
}
