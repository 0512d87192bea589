/* See games.h. */
#include "games.h"

#include "batcher/batcher.h"

#include <stdio.h>
#include <unistd.h>

static const wcast_tensor fields[3] = {
    {.name = "id", .dtype = WCAST_INT64},
    {.name = "board", .dtype = WCAST_FLOAT32, .rank = 1, .shape = (const int64_t[]){CELLS}},
    {.name = "move", .dtype = WCAST_INT64, .rank = 1, .shape = (const int64_t[]){2}},
};

wcast_label act_label(uint32_t batch_size, uint32_t buffers, int64_t deadline_ns) {
    return (wcast_label){"act", fields, 2, fields + 2, 1, batch_size, buffers, deadline_ns};
}

wcast_batcher *create_batcher(uint32_t batch_size, uint32_t buffers, int64_t deadline_ns) {
    wcast_batcher *batcher;
    wcast_label label = act_label(batch_size, buffers, deadline_ns);
    CHECK_OK(wcast_batcher_create(BATCHER, &label, 1, NULL, &batcher));
    return batcher;
}

wcast_batcher *attach_batcher(void) {
    wcast_batcher *batcher;
    CHECK_OK(wcast_batcher_attach(BATCHER, 0, &batcher));
    return batcher;
}

void game_prepare(game *self, wcast_batcher *batcher, int64_t id, uint32_t rows) {
    void *data[3] = {self->ids, self->boards, self->moves};
    for (uint32_t row = 0; row < rows; row++) {
        self->ids[row] = id + row;
        self->moves[row][0] = self->moves[row][1] = -1;
        for (int cell = 0; cell < CELLS; cell++)
            self->boards[row][cell] = (double)(id + row + cell);
    }
    for (int i = 0; i < 3; i++) {
        self->shapes[i][0] = rows;
        self->shapes[i][1] = i == 1 ? CELLS : 2;
        self->tensors[i] = fields[i];
        self->tensors[i].data = data[i];
        self->tensors[i].rank++;
        self->tensors[i].shape = self->shapes[i];
    }
    self->tensors[1].dtype = WCAST_FLOAT64;
    self->request = (wcast_request){sizeof self->request, "act", rows,          self->tensors, 2,
                                    self->tensors + 2,    1,     WCAST_FOREVER, false};
    self->batcher = batcher;
}

wcast_status game_play(game *self) {
    wcast_status status = wcast_batcher_submit(self->batcher, &self->request);
    for (int64_t row = 0; row < self->shapes[0][0]; row++) {
        CHECK_EQ(self->moves[row][0], status == WCAST_OK ? self->ids[row] : -1);
        CHECK_EQ(self->moves[row][1], status == WCAST_OK ? 3 * self->ids[row] : -1);
    }
    return status;
}

wcast_status play(wcast_batcher *batcher, int64_t id, uint32_t rows) {
    game self;
    game_prepare(&self, batcher, id, rows);
    return game_play(&self);
}

static void *play_on_thread(void *argument) {
    game *self = argument;
    self->status = game_play(self);
    self->peer_finished = wcast_peer_finished();
    snprintf(self->message, sizeof self->message, "%s", wcast_last_error());
    return NULL;
}

void game_start_prepared(game *self) {
    CHECK_EQ(pthread_create(&self->thread, NULL, play_on_thread, self), 0);
}

void game_start(game *self, wcast_batcher *batcher, int64_t id, uint32_t rows) {
    game_prepare(self, batcher, id, rows);
    game_start_prepared(self);
}

wcast_status game_join(game *self) {
    pthread_join(self->thread, NULL);
    wc_set_message("%s", self->message);
    return self->status;
}

void await_ready_rows(wcast_batcher *batcher, uint32_t rows) {
    const wc_buffer_group *group = batcher->storage.groups;
    for (uint32_t ready = 0; ready < rows; usleep(200)) {
        ready = 0;
        for (uint32_t buffer = 0; buffer < wc_buffer_count(group); buffer++)
            for (wc_cursor at = wc_cursor_at(group, buffer, 0); wc_cursor_step(&at);)
                ready += wc_word_state(at.word) == WC_READY ? wc_word_rows(at.word) : 0;
    }
}

wc_reservation hold_a_buffer(wcast_batcher *batcher) {
    const wc_storage *storage = &batcher->storage;
    uint64_t word =
        wc_request_word(WC_WRITING, storage->groups->shape.rows, storage->segment.participant_id);
    wc_reservation rows;
    CHECK(wc_request_reserve(storage, storage->groups, word, &rows));
    return rows;
}

int64_t id_of(const wcast_batch *batch, uint32_t row) {
    return ((const int64_t *)batch->inputs[0].data)[row];
}

void check_rows(const wcast_batch *batch) {
    const float *boards = batch->inputs[1].data;
    CHECK_EQ(batch->inputs[1].shape[0], batch->rows);
    for (uint32_t row = 0; row < batch->rows; row++)
        for (int cell = 0; cell < CELLS; cell++)
            CHECK_EQ(boards[row * CELLS + cell], id_of(batch, row) + cell);
}

const wcast_batch *next_batch(wcast_batcher *batcher) {
    const wcast_batch *batch;
    CHECK_OK(wcast_batcher_next(batcher, WCAST_FOREVER, &batch));
    check_rows(batch);
    return batch;
}

void choose_moves(const wcast_batch *batch, void *moves) {
    int64_t(*move)[2] = moves;
    for (uint32_t row = 0; row < batch->rows; row++) {
        move[row][0] = id_of(batch, row);
        move[row][1] = 3 * id_of(batch, row);
    }
}

void answer(const wcast_batch *batch) {
    choose_moves(batch, batch->replies[0].data);
    CHECK_OK(wcast_batch_reply(batch, NULL, 0, NULL));
}

on_device on_device_create(const wcast_batch *batch, wcast_device device) {
    int64_t moves[MAX_ROWS][2];
    on_device self = {batch->inputs[1], batch->replies[0]};
    self.board.device = self.move.device = device;
    self.board.data = test_alloc(device, wcast_tensor_size(&self.board));
    self.move.data = test_alloc(device, wcast_tensor_size(&self.move));
    choose_moves(batch, moves);
    test_write(device, self.move.data, moves, wcast_tensor_size(&self.move));
    return self;
}

void on_device_free(on_device *self) {
    test_free(self->board.device, self->board.data);
    test_free(self->move.device, self->move.data);
}

static void *serve(void *argument) {
    const server *self = argument;
    const wcast_batch *batch;
    wcast_status status;
    while ((status = wcast_batcher_next(self->batcher, WCAST_FOREVER, &batch)) == WCAST_OK) {
        check_rows(batch);
        for (uint32_t row = 0; self->served && row < batch->rows; row++)
            CHECK_EQ(self->served[id_of(batch, row)]++, 0);
        answer(batch);
    }
    CHECK_FAILS(status, WCAST_ERR_PEER_LOST, "shut down");
    return NULL;
}

void server_start(server *self, wcast_batcher *batcher, atomic_uchar *served) {
    *self = (server){.batcher = batcher, .served = served};
    CHECK_EQ(pthread_create(&self->thread, NULL, serve, self), 0);
}

void server_stop(server *self) {
    CHECK_OK(wcast_batcher_shutdown(self->batcher));
    pthread_join(self->thread, NULL);
}
