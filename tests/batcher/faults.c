/* A client, and the server, meet a fault at every step. Nobody else is held up, no row is served
 * twice or torn, every reply is its client's own, and no buffer is lost. */
#include "batcher/batcher.h"
#include "faults/sweep.h"
#include "games.h"

#include <unistd.h>

enum { ROWS = 4, BUFFERS = 2, VICTIM_IDS = 100, IDS = SWEEP_NOTES_BYTES };

static atomic_uchar *served_ids(void) {
    return sweep_notes();
}

/* All of them can be batches at once. */
static void check_all_buffers_are_back(wcast_batcher *batcher, wcast_batcher *client) {
    static game games[BUFFERS];
    const wcast_batch *batches[BUFFERS];
    for (int i = 0; i < BUFFERS; i++)
        game_start(&games[i], client, IDS + ROWS * i, ROWS);
    for (int held = 0; held < BUFFERS;) {
        batches[held] = next_batch(batcher);
        if (id_of(batches[held], 0) >= IDS)
            held++;
        else /* a dead client's whole row */
            answer(batches[held]);
    }
    for (int i = 0; i < BUFFERS; i++)
        answer(batches[i]);
    for (int i = 0; i < BUFFERS; i++)
        CHECK_OK(game_join(&games[i]));
}

static void close_batcher(wcast_batcher *batcher) {
    victim_begins("close");
    CHECK(wcast_batcher_close(batcher) == WCAST_OK || fault_struck(FAULT_FAIL));
}

static void be_a_client(void) {
    wcast_batcher *batcher;
    SURVIVE(wcast_batcher_attach(BATCHER, 0, &batcher));
    SURVIVE(play(batcher, 0, 1));
    SURVIVE(play(batcher, 10, ROWS - 1));
    close_batcher(batcher);
}

static void server_with_a_client(void) {
    wcast_batcher *batcher = create_batcher(ROWS, BUFFERS, 0);
    server thread;
    server_start(&thread, batcher, served_ids());
    int64_t id = VICTIM_IDS;
    for (bool is_alive = true; is_alive;) {
        is_alive = victim_run();
        for (int i = 0; i < 2 * BUFFERS; i++, id += ROWS)
            CHECK_OK(play(batcher, id, 1 + i % 2));
    }
    server_stop(&thread);
    wcast_batcher *successor = create_batcher(ROWS, BUFFERS, 0);
    check_all_buffers_are_back(successor, batcher);
    CHECK_OK(wcast_batcher_close(successor));
    CHECK_OK(wcast_batcher_close(batcher));
}
SWEEPS(a_client, server_with_a_client, be_a_client)

static atomic_bool is_hurrying;

/* Makes the server's check for stopped clients due at once, so that no play waits for it. */
static void *hurry(void *argument) {
    wcast_batcher *batcher = argument;
    for (; is_hurrying; usleep(500)) {
        pthread_mutex_lock(&batcher->mutex);
        batcher->checked_ns = 0;
        pthread_mutex_unlock(&batcher->mutex);
        wc_futex_wake(&batcher->storage.body->futex);
    }
    return NULL;
}

static void submit_a_whole_batch(void) {
    wcast_batcher *batcher;
    SURVIVE(wcast_batcher_attach(BATCHER, 0, &batcher));
    SURVIVE(play(batcher, 0, ROWS));
    close_batcher(batcher);
}

/* Stopped clients hold every buffer, or all but the first. */
static void server_with_held_buffers(uint32_t buffers, bool is_first_free) {
    wcast_batcher *batcher = create_batcher(ROWS, buffers, 0);
    wc_reservation first = hold_a_buffer(batcher);
    for (uint32_t i = 1; i < buffers; i++)
        hold_a_buffer(batcher);
    if (is_first_free)
        wc_request_finish(batcher->storage.groups, &first);
    server thread;
    server_start(&thread, batcher, served_ids());
    pthread_t hurrier;
    is_hurrying = true;
    CHECK_EQ(pthread_create(&hurrier, NULL, hurry, batcher), 0);
    int64_t id = VICTIM_IDS;
    for (bool is_alive = true; is_alive;) {
        is_alive = victim_run();
        for (int i = 0; i < 2; i++, id += ROWS)
            CHECK_OK(play(batcher, id, ROWS - i));
    }
    is_hurrying = false;
    pthread_join(hurrier, NULL);
    server_stop(&thread);
    CHECK_OK(wcast_batcher_close(batcher));
}

static void server_with_one_buffer(void) {
    server_with_held_buffers(1, true);
}

static void server_with_one_buffer_left(void) {
    server_with_held_buffers(BUFFERS, true);
}

static void server_with_no_buffer_left(void) {
    server_with_held_buffers(1, false);
}

TEST(a_client_is_stopped_in_the_only_buffer) {
    sweep(FAULT_STOP, server_with_one_buffer, submit_a_whole_batch);
}

TEST(a_client_is_stopped_in_the_last_free_buffer) {
    sweep(FAULT_STOP, server_with_one_buffer_left, submit_a_whole_batch);
}

SWEEPS(a_client_in_a_spare, server_with_no_buffer_left, submit_a_whole_batch)

static void give_up_at_once(void) {
    static game self;
    game_prepare(&self, attach_batcher(), 0, 1);
    self.request.timeout_ns = 0;
    victim_begins("submit");
    CHECK_FAILS(game_play(&self), WCAST_ERR_TIMEOUT, "waiting");
    close_batcher(self.batcher);
}

/* The victim has a buffer to open. While it is stopped another does, and waits in it. */
static void client_who_overtakes(void) {
    static game other;
    wcast_batcher *batcher = create_batcher(ROWS, BUFFERS, 0);
    game_start(&other, batcher, VICTIM_IDS, ROWS);
    answer(next_batch(batcher));
    CHECK_OK(game_join(&other));
    bool is_waiting = false;
    while (victim_run()) {
        game_start(&other, batcher, VICTIM_IDS + ROWS, 2);
        await_ready_rows(batcher, 2);
        is_waiting = true;
    }
    server thread;
    server_start(&thread, batcher, served_ids());
    CHECK_OK(is_waiting ? game_join(&other) : play(batcher, 1, 1));
    server_stop(&thread);
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(a_client_is_stopped_while_another_opens_its_buffer) {
    sweep(FAULT_STOP, client_who_overtakes, give_up_at_once);
}

static const wcast_batch *take_batch(wcast_batcher *batcher) {
    const wcast_batch *batch;
    SURVIVE(wcast_batcher_next(batcher, WCAST_FOREVER, &batch));
    check_rows(batch);
    for (uint32_t row = 0; row < batch->rows; row++)
        CHECK_EQ(served_ids()[id_of(batch, row)]++, 0);
    return batch;
}

static void be_the_server(void) {
    wcast_batcher *batcher;
    wcast_label label = act_label(ROWS, BUFFERS, WCAST_FOREVER);
    SURVIVE(wcast_batcher_create(BATCHER, &label, 1, NULL, &batcher));
    atomic_store(&served_ids()[IDS - 1], 1);
    victim_yield();
    const wcast_batch *first = take_batch(batcher), *second = take_batch(batcher);
    on_device work = on_device_create(first, test_device());
    SURVIVE(wcast_batch_upload(first, &work.board, 1, NULL));
    SURVIVE(wcast_batch_reply(first, &work.move, 1, NULL));
    SURVIVE(wcast_batch_reject(second, "no"));
    close_batcher(batcher);
    on_device_free(&work);
}

/* Two clients for each buffer begin once the victim serves. A successor then starts at once, while
 * they may still be waiting, and must not serve what the victim took. */
static void clients_of_a_server(void) {
    static game games[2 * BUFFERS];
    wcast_batcher *first = create_batcher(ROWS, BUFFERS, WCAST_FOREVER), *client = attach_batcher();
    CHECK_OK(wcast_batcher_close(first));
    int started = 0;
    while (victim_run())
        for (; served_ids()[IDS - 1] && started < 2 * BUFFERS; started++) {
            game_start(&games[started], client, ROWS * started, ROWS / 2);
            await_ready_rows(client, ROWS / 2 * (started + 1));
        }
    server thread;
    server_start(&thread, create_batcher(ROWS, BUFFERS, 0), served_ids());
    for (int i = 0; i < started; i++) {
        wcast_status status = game_join(&games[i]);
        CHECK(status == WCAST_OK || status == WCAST_ERR_REJECTED || status == WCAST_ERR_PEER_LOST);
        if (!fault_struck(FAULT_KILL) && !fault_struck(FAULT_FAIL))
            CHECK_EQ(status, i < 2 ? WCAST_OK : WCAST_ERR_REJECTED);
    }
    server_stop(&thread);
    CHECK_OK(wcast_batcher_close(thread.batcher));
    wcast_batcher *last = create_batcher(ROWS, BUFFERS, 0);
    check_all_buffers_are_back(last, client);
    CHECK_OK(wcast_batcher_close(last));
    CHECK_OK(wcast_batcher_close(client));
}
SWEEPS(a_server, clients_of_a_server, be_the_server)

/* Two checks in a row find the only buffer held. */
static void add_a_spare(void) {
    wcast_batcher *batcher;
    wcast_label label = act_label(ROWS, 1, 0);
    SURVIVE(wcast_batcher_create(BATCHER, &label, 1, NULL, &batcher));
    victim_begins("add a spare");
    for (int check = 0; check < 2; check++) {
        const wcast_batch *batch;
        batcher->checked_ns = 0;
        CHECK_EQ(wcast_batcher_next(batcher, 0, &batch), WCAST_ERR_TIMEOUT);
    }
    close_batcher(batcher);
}

static void successor_with_a_held_buffer(void) {
    wcast_batcher *batcher = create_batcher(ROWS, 1, 0), *client = attach_batcher();
    hold_a_buffer(client);
    CHECK_OK(wcast_batcher_close(batcher));
    while (victim_run()) {
    }
    static game self;
    batcher = create_batcher(ROWS, 1, 0);
    game_start(&self, client, 1, ROWS);
    const wcast_batch *batch;
    do
        batcher->checked_ns = 0;
    while (wcast_batcher_next(batcher, MILLISECOND, &batch) == WCAST_ERR_TIMEOUT);
    answer(batch);
    CHECK_OK(game_join(&self));
    CHECK_OK(wcast_batcher_close(batcher));
    CHECK_OK(wcast_batcher_close(client));
}

TEST(a_server_is_killed_while_it_adds_a_spare) {
    sweep(FAULT_KILL, successor_with_a_held_buffer, add_a_spare);
}

TEST(a_server_fails_to_add_a_spare) {
    sweep(FAULT_FAIL, successor_with_a_held_buffer, add_a_spare);
}
