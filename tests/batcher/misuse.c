/* Wrong labels, requests and calls are named, and cost nobody a row. */
#include "games.h"

#include <unistd.h>

static wcast_status create(const wcast_label *labels, size_t count) {
    wcast_batcher *batcher;
    return wcast_batcher_create(BATCHER, labels, count, NULL, &batcher);
}

TEST(wrong_labels_are_named) {
    wcast_label labels[2] = {act_label(4, 0, 0), act_label(4, 0, 0)};
    CHECK_FAILS(create(labels, 0), WCAST_ERR_INVALID, "1 to 256 labels");
    CHECK_FAILS(create(labels, 2), WCAST_ERR_INVALID, "label \"act\" is given twice");
    labels[0] = act_label(0, 0, 0);
    CHECK_FAILS(create(labels, 1), WCAST_ERR_INVALID, "1 to 65536 rows");
    labels[0] = act_label(4, WCAST_MAX_BUFFERS + 1, 0);
    CHECK_FAILS(create(labels, 1), WCAST_ERR_LIMIT, "64 buffers");
    wcast_tensor other = {.name = "id", .dtype = WCAST_INT32};
    labels[1].replies = &other;
    CHECK_FAILS(create(labels + 1, 1), WCAST_ERR_INVALID, "int64[] as an input and int32[]");
    other = (wcast_tensor){"deep", .dtype = WCAST_BOOL, .rank = 8, .shape = (int64_t[8]){0}};
    CHECK_FAILS(create(labels + 1, 1), WCAST_ERR_LIMIT, "rank 7");
}

TEST(wrong_requests_are_named_and_claim_nothing) {
    wcast_batcher *batcher = create_batcher(2, 1, WCAST_FOREVER);
    game self;
    game_prepare(&self, batcher, 1, 3);
    CHECK_FAILS(game_play(&self), WCAST_ERR_LIMIT, "3 rows do not fit");
    game_prepare(&self, batcher, 1, 1);
    self.request.label = "think";
    CHECK_FAILS(game_play(&self), WCAST_ERR_MISMATCH, "no label \"think\"");
    game_prepare(&self, batcher, 1, 1);
    self.request.input_count = 1;
    CHECK_FAILS(game_play(&self), WCAST_ERR_MISMATCH, "input \"board\" is missing");
    self.request.input_count = 3;
    CHECK_FAILS(game_play(&self), WCAST_ERR_MISMATCH, "no input \"move\"");
    game_prepare(&self, batcher, 1, 1);
    self.request.rows = 0;
    CHECK_FAILS(game_play(&self), WCAST_ERR_MISMATCH, "int64[1] here");
    game_prepare(&self, batcher, 1, 1);
    self.tensors[2].dtype = WCAST_INT32;
    CHECK_FAILS(game_play(&self), WCAST_ERR_MISMATCH, "tensor \"move\"");
    game_prepare(&self, batcher, 1, 1);
    self.tensors[0].device = WCAST_CUDA(0);
    CHECK_FAILS(game_play(&self), WCAST_ERR_INVALID, "on the host");
    self.tensors[0] = self.tensors[1];
    CHECK_FAILS(game_play(&self), WCAST_ERR_INVALID, "twice");

    game_start(&self, batcher, 1, 2);
    const wcast_batch *batch = next_batch(batcher);
    CHECK_FAILS(wcast_batch_reply(batch, self.tensors, 0, NULL), WCAST_ERR_MISMATCH, "missing");
    CHECK_FAILS(wcast_batch_reply(batch, batch->inputs, 1, NULL), WCAST_ERR_MISMATCH, "no reply");
    answer(batch);
    CHECK_OK(game_join(&self));
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(only_the_creator_serves_and_a_successor_must_have_the_same_labels) {
    wcast_batcher *batcher = create_batcher(2, 1, 0), *client = attach_batcher();
    const wcast_batch *batch;
    wcast_pool *pool;
    wcast_label label = act_label(3, 1, 0);
    CHECK_FAILS(wcast_batcher_next(client, 0, &batch), WCAST_ERR_INVALID, "only its server");
    CHECK_FAILS(wcast_batcher_shutdown(client), WCAST_ERR_INVALID, "only its server");
    CHECK_FAILS(wcast_pool_attach(BATCHER, 0, &pool), WCAST_ERR_REFUSED, "belongs to a batcher");
    CHECK_FAILS(create(&label, 1), WCAST_ERR_EXISTS, "already owns");
    pid_t child = fork();
    if (child == 0) {
        CHECK_FAILS(play(client, 1, 1), WCAST_ERR_FORKED, "fork");
        _exit(wcast_batcher_close(batcher));
    }
    join_child(child);
    CHECK_FAILS(wcast_batcher_next(batcher, 0, &batch), WCAST_ERR_TIMEOUT, "a batch");
    CHECK_OK(wcast_batcher_close(batcher));
    CHECK_FAILS(create(&label, 1), WCAST_ERR_MISMATCH, "was int64[2] and is now int64[3]");
    CHECK_OK(wcast_batcher_close(client));
}
