/* When a batch goes out, what is in it, and who gets which reply. */
#include "base/clock.h"
#include "games.h"

#include <unistd.h>

static void check_no_batch(wcast_batcher *batcher) {
    const wcast_batch *batch;
    CHECK_FAILS(wcast_batcher_next(batcher, 5 * MILLISECOND, &batch), WCAST_ERR_TIMEOUT, "a batch");
}

TEST(without_a_deadline_a_batch_goes_out_only_when_full) {
    wcast_batcher *batcher = create_batcher(4, 0, WCAST_FOREVER);
    game first, second;
    game_start(&first, batcher, 10, 3);
    await_ready_rows(batcher, 3);
    check_no_batch(batcher);
    game_start(&second, batcher, 20, 1);
    const wcast_batch *batch = next_batch(batcher);
    CHECK_EQ(batch->rows, 4);
    CHECK(id_of(batch, 0) == 10 && id_of(batch, 2) == 12 && id_of(batch, 3) == 20);
    answer(batch);
    CHECK_OK(game_join(&first));
    CHECK_OK(game_join(&second));
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(the_deadline_runs_from_the_first_row) {
    const int64_t deadline_ns = 60 * MILLISECOND;
    wcast_batcher *batcher = create_batcher(8, 0, deadline_ns);
    game first, second;
    int64_t began_ns = wc_now_ns();
    game_start(&first, batcher, 1, 1);
    answer(next_batch(batcher));
    CHECK(wc_now_ns() - began_ns >= deadline_ns);
    CHECK_OK(game_join(&first));

    game_start(&first, batcher, 2, 1);
    await_ready_rows(batcher, 1);
    usleep(deadline_ns / 1000);
    game_start(&second, batcher, 3, 1);
    await_ready_rows(batcher, 2);
    const wcast_batch *batch;
    CHECK_OK(wcast_batcher_next(batcher, 0, &batch));
    CHECK_EQ(batch->rows, 2);
    answer(batch);
    CHECK_OK(game_join(&first));
    CHECK_OK(game_join(&second));
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(rows_are_never_split_and_one_buffer_fills_while_another_is_served) {
    wcast_batcher *batcher = create_batcher(4, 2, WCAST_FOREVER);
    game games[4];
    game_start(&games[0], batcher, 10, 3);
    await_ready_rows(batcher, 3);
    game_start(&games[1], batcher, 20, 2);
    const wcast_batch *first = next_batch(batcher);
    CHECK_EQ(first->rows, 3);
    game_start(&games[2], batcher, 30, 2);
    const wcast_batch *second = next_batch(batcher);
    CHECK(second->rows == 4 && second->buffer != first->buffer);
    game_start(&games[3], batcher, 40, 4);
    check_no_batch(batcher);
    answer(second);
    answer(next_batch(batcher));
    check_rows(first);
    answer(first);
    for (int i = 0; i < 4; i++)
        CHECK_OK(game_join(&games[i]));
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(a_rejection_reaches_its_clients_and_the_next_batch_is_served) {
    wcast_batcher *batcher = create_batcher(1, 1, 0);
    game one;
    game_start(&one, batcher, 1, 1);
    const wcast_batch *batch = next_batch(batcher);
    choose_moves(batch, batch->replies[0].data);
    CHECK_OK(wcast_batch_reject(batch, "out of ideas"));
    CHECK_FAILS(wcast_batch_reply(batch, NULL, 0, NULL), WCAST_ERR_INVALID, "has been answered");
    CHECK_FAILS(game_join(&one), WCAST_ERR_REJECTED, "out of ideas");
    game_start(&one, batcher, 2, 1);
    answer(next_batch(batcher));
    CHECK_OK(game_join(&one));
    CHECK_OK(wcast_batcher_close(batcher));
}

/* With one buffer the batch is staged, and with three it is served in place. */
TEST(rows_that_a_reply_in_place_skips_are_zeros_even_under_a_new_server) {
    for (uint32_t buffers = 1; buffers <= 3; buffers += 2) {
        wcast_batcher *batcher = create_batcher(2, buffers, 0), *client = attach_batcher();
        for (int round = 0; round < 6; round++) {
            static game self;
            game_start(&self, client, 10 + round, 2);
            const wcast_batch *batch = next_batch(batcher);
            CHECK(memcmp(batch->replies[0].data, (int64_t[4]){0}, 4 * sizeof(int64_t)) == 0);
            answer(batch);
            CHECK_OK(game_join(&self));
            if (round % 2) {
                CHECK_OK(wcast_batcher_close(batcher));
                batcher = create_batcher(2, buffers, 0);
            }
        }
        CHECK_OK(wcast_batcher_close(batcher));
        CHECK_OK(wcast_batcher_close(client));
    }
}

TEST(a_request_that_timed_out_is_withdrawn_and_the_batch_is_still_full) {
    wcast_batcher *batcher = create_batcher(2, 1, WCAST_FOREVER);
    game hasty, others[2];
    game_prepare(&hasty, batcher, 1, 1);
    hasty.request.timeout_ns = MILLISECOND;
    CHECK_FAILS(game_play(&hasty), WCAST_ERR_TIMEOUT, "a reply");
    for (int i = 0; i < 2; i++)
        game_start(&others[i], batcher, 10 + i, 1);
    const wcast_batch *batch = next_batch(batcher);
    CHECK(batch->rows == 2 && id_of(batch, 0) + id_of(batch, 1) == 21);
    answer(batch);
    for (int i = 0; i < 2; i++)
        CHECK_OK(game_join(&others[i]));
    CHECK_OK(wcast_batcher_close(batcher));
}

/* One row without its first dimension, from and to every other element. */
static void *send_state(void *batcher) {
    int32_t state[6] = {1, 0, 2, 0, 3, 0};
    wcast_tensor tensor = {"state", state, WCAST_INT32, 1, (int64_t[]){3}, (int64_t[]){2}, 0, 0};
    wcast_request request = WCAST_REQUEST_INIT;
    request.label = "ping";
    CHECK_OK(wcast_batcher_submit(batcher, &request));
    request =
        (wcast_request){sizeof request, "step", 0, &tensor, 1, &tensor, 1, WCAST_FOREVER, false};
    CHECK_OK(wcast_batcher_submit(batcher, &request));
    CHECK(memcmp(state, (int32_t[]){-1, 0, -2, 0, -3, 0}, sizeof state) == 0);
    return NULL;
}

TEST(a_label_may_have_no_fields_or_one_that_is_both_input_and_reply) {
    wcast_tensor state = {
        .name = "state", .dtype = WCAST_INT32, .rank = 1, .shape = (int64_t[]){3}};
    wcast_label labels[] = {{"step", &state, 1, &state, 1, 4, 0, 0}, {"ping", .batch_size = 1}};
    wcast_batcher *batcher;
    CHECK_OK(wcast_batcher_create(BATCHER, labels, 2, NULL, &batcher));
    wcast_batcher *client = attach_batcher();
    const wcast_label *seen;
    size_t count;
    CHECK_OK(wcast_batcher_labels(client, &seen, &count));
    CHECK(count == 2 && seen[0].buffers == 3 && seen[0].replies[0].shape[0] == 3);
    pthread_t thread;
    const wcast_batch *batch;
    CHECK_EQ(pthread_create(&thread, NULL, send_state, client), 0);
    CHECK_OK(wcast_batcher_next(batcher, WCAST_FOREVER, &batch));
    CHECK(batch->label == 1 && batch->rows == 1 && batch->input_count == 0);
    CHECK_OK(wcast_batch_reply(batch, NULL, 0, NULL));
    CHECK_OK(wcast_batcher_next(batcher, WCAST_FOREVER, &batch));
    CHECK(batch->label == 0 && batch->inputs[0].data == batch->replies[0].data);
    for (int i = 0; i < 3; i++)
        ((int32_t *)batch->inputs[0].data)[i] *= -1;
    CHECK_OK(wcast_batch_reply(batch, NULL, 0, NULL));
    pthread_join(thread, NULL);
    CHECK_OK(wcast_batcher_close(client));
    CHECK_OK(wcast_batcher_close(batcher));
}

enum { CLIENTS = 9, ROUNDS = 200, IDS = ROUNDS * MAX_ROWS };

/* Requests of any size, a few of which give up, leaving holes. */
static void *play_many(void *argument) {
    game *self = argument;
    int64_t first = self->ids[0];
    uint64_t seed = (uint64_t)first;
    for (int64_t id = first; id < first + IDS; id += MAX_ROWS) {
        bool is_hasty = next_random(&seed) % 8 == 0;
        game_prepare(self, self->batcher, id, 1 + next_random(&seed) % 3);
        self->request.timeout_ns = is_hasty ? (int64_t)(next_random(&seed) % 50000) : WCAST_FOREVER;
        wcast_status status = game_play(self);
        CHECK(status == WCAST_OK || (is_hasty && status == WCAST_ERR_TIMEOUT));
    }
    return NULL;
}

static void play_as(long first, int count) {
    wcast_batcher *batcher = attach_batcher();
    static game games[CLIENTS];
    for (int i = 0; i < count; i++) {
        game_prepare(&games[i], batcher, (first + i) * IDS, 1);
        CHECK_EQ(pthread_create(&games[i].thread, NULL, play_many, &games[i]), 0);
    }
    for (int i = 0; i < count; i++)
        pthread_join(games[i].thread, NULL);
    CHECK_OK(wcast_batcher_close(batcher));
}

CHILD(be_one_client) {
    play_as(argument, 1);
}

CHILD(be_all_clients) {
    play_as(0, CLIENTS);
}

/* Not both threads and processes: TSan cannot see that another process puts two threads in order.
 */
static void serve_many(uint32_t buffers, int processes) {
    atomic_uchar served[CLIENTS * IDS] = {0};
    wcast_batcher *batcher = create_batcher(6, buffers, MILLISECOND / 10);
    pid_t children[CLIENTS];
    for (int i = 0; i < processes; i++)
        children[i] = processes > 1 ? SPAWN(be_one_client, i) : SPAWN(be_all_clients, 0);
    server servers[2];
    for (int i = 0; i < 2; i++)
        server_start(&servers[i], batcher, served);
    for (int i = 0; i < processes; i++)
        join_child(children[i]);
    for (int i = 0; i < 2; i++)
        server_stop(&servers[i]);
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(many_clients_each_get_their_own_replies_from_two_serving_threads) {
    for (uint32_t buffers = 1; buffers <= 3; buffers += 2) {
        serve_many(buffers, 1);
        serve_many(buffers, CLIENTS);
    }
}
