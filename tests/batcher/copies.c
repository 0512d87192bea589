/* Uploads and replies by copy, on the host or a GPU alike. */
#include "games.h"

TEST(batches_of_every_size_go_to_the_device_and_their_replies_come_back) {
    wcast_device device = test_device();
    void *stream = test_stream_create(device);
    wcast_batcher *batcher = create_batcher(MAX_ROWS, 2, 0);
    static const uint32_t sizes[] = {3, MAX_ROWS, 1, 1, 5};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        game self;
        game_start(&self, batcher, 100 * (int64_t)i, sizes[i]);
        const wcast_batch *batch = next_batch(batcher);
        on_device work = on_device_create(batch, device);
        wcast_tensor longer = work.move;
        longer.shape = (int64_t[]){sizes[i] + 1, 2};
        CHECK_FAILS(wcast_batch_reply(batch, &longer, 1, stream), WCAST_ERR_MISMATCH, "\"move\"");
        CHECK_OK(wcast_batch_upload(batch, &work.board, 1, stream));
        CHECK_OK(wcast_batch_reply(batch, &work.move, 1, stream));
        CHECK_OK(game_join(&self));
        float boards[MAX_ROWS][CELLS];
        test_read(device, boards, work.board.data, sizes[i] * sizeof *boards);
        for (uint32_t at = 0; at < sizes[i] * CELLS; at++)
            CHECK_EQ(boards[at / CELLS][at % CELLS], self.boards[at / CELLS][at % CELLS]);
        on_device_free(&work);
    }
    CHECK_OK(wcast_batcher_close(batcher));
    test_stream_destroy(device, stream);
}
