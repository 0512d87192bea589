/* The batcher that these tests use. A row's inputs and its reply all derive from its id, so a torn
 * row and another's reply both show. */
#ifndef TESTS_BATCHER_GAMES_H
#define TESTS_BATCHER_GAMES_H

#include "batcher/queue.h"
#include "support/memory.h"

#include <pthread.h>
#include <stdatomic.h>

#define BATCHER "games"
#define MILLISECOND (WCAST_SECOND / 1000)
enum { CELLS = 256, MAX_ROWS = 8 };

/* Label "act": inputs "id", int64[], and "board", float32[CELLS]; reply "move", int64[2]. */
wcast_label act_label(uint32_t batch_size, uint32_t buffers, int64_t deadline_ns);

wcast_batcher *create_batcher(uint32_t batch_size, uint32_t buffers, int64_t deadline_ns);
wcast_batcher *attach_batcher(void);

/* A request for rows `id`, `id + 1` and so on. Must not move once prepared. */
typedef struct game {
    int64_t ids[MAX_ROWS], moves[MAX_ROWS][2];
    double boards[MAX_ROWS][CELLS]; /* wider than the field, so that the copy is a kernel's */
    int64_t shapes[3][2];
    wcast_tensor tensors[3];
    wcast_request request;
    wcast_batcher *batcher;
    pthread_t thread;
    wcast_status status;
    bool peer_finished;
    char message[1024];
} game;

void game_prepare(game *self, wcast_batcher *batcher, int64_t id, uint32_t rows);

/* Submits. Checks that the replies are its own, or after a failure untouched. */
wcast_status game_play(game *self);

/* Both in one. */
wcast_status play(wcast_batcher *batcher, int64_t id, uint32_t rows);

/* Plays on a thread, which game_start prepares first. The join gives the status. */
void game_start_prepared(game *self);
void game_start(game *self, wcast_batcher *batcher, int64_t id, uint32_t rows);
wcast_status game_join(game *self);

/* Until that many rows of the label's buffers are written and wait for the server. */
void await_ready_rows(wcast_batcher *batcher, uint32_t rows);

/* Reserves a whole free buffer and writes nothing, as a client that is stopped would. */
wc_reservation hold_a_buffer(wcast_batcher *batcher);

/* Waits for a batch, and checks that its rows are whole. */
const wcast_batch *next_batch(wcast_batcher *batcher);

int64_t id_of(const wcast_batch *batch, uint32_t row);
void check_rows(const wcast_batch *batch);

/* Writes the right replies, as int64[rows, 2]. */
void choose_moves(const wcast_batch *batch, void *moves);

/* Answers with them, in place. */
void answer(const wcast_batch *batch);

/* A batch's boards and its right replies on a device, for an upload and a reply. */
typedef struct on_device {
    wcast_tensor board, move;
} on_device;
on_device on_device_create(const wcast_batch *batch, wcast_device device);
void on_device_free(on_device *self);

/* A thread that answers until the batcher is shut down, counting in `served` how often it saw
 * each id, unless that is NULL. */
typedef struct server {
    wcast_batcher *batcher;
    atomic_uchar *served;
    pthread_t thread;
} server;
void server_start(server *self, wcast_batcher *batcher, atomic_uchar *served);
void server_stop(server *self);

#endif
