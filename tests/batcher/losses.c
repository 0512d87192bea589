/* Clients and servers that die, stall or leave. */
#include "batcher/batcher.h"
#include "games.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STUCK, RESUME, SERVING, TRAPS };

static char *trap;
static size_t page_bytes;

static void stick(int signal) {
    (void)signal;
    flag_raise(STUCK);
    flag_await(RESUME, flag_value(STUCK));
    mprotect(trap, page_bytes, PROT_READ);
}

static void set_trap(int signal) {
    (void)signal;
    mprotect(trap, page_bytes, PROT_NONE);
    flag_raise(TRAPS);
}

/* Prepares a row whose board has its second half on the page `trap`, and its first before that. */
static void prepare_across_pages(game *self, int64_t id, void (*on_fault)(int)) {
    game_prepare(self, attach_batcher(), id, 1);
    page_bytes = (size_t)getpagesize();
    char *pages =
        mmap(NULL, 2 * page_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    trap = pages + page_bytes;
    self->tensors[1].data =
        memcpy(trap - sizeof *self->boards / 2, self->boards[0], sizeof *self->boards);
    CHECK_EQ(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, NULL), 0);
}

CHILD(stick_in_mid_row) {
    game self;
    prepare_across_pages(&self, argument, stick);
    CHECK_EQ(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = set_trap}, NULL), 0);
    set_trap(0);
    CHECK_OK(game_play(&self));
    CHECK_OK(wcast_batcher_close(self.batcher));
}

TEST(a_half_written_row_is_never_served_and_its_batch_is_filled_again) {
    wcast_batcher *batcher = create_batcher(3, 1, WCAST_FOREVER);
    game games[3];
    game_start(&games[0], batcher, 1, 1);
    await_ready_rows(batcher, 1);
    pid_t child = SPAWN(stick_in_mid_row, 1000);
    flag_await(STUCK, 1);
    game_start(&games[1], batcher, 2, 1);
    await_ready_rows(batcher, 2);
    kill_child(child);
    game_start(&games[2], batcher, 4, 1);
    const wcast_batch *batch = next_batch(batcher);
    CHECK(batch->rows == 3 && id_of(batch, 0) + id_of(batch, 1) + id_of(batch, 2) == 7);
    answer(batch);
    for (int i = 0; i < 3; i++)
        CHECK_OK(game_join(&games[i]));
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(a_stalled_writer_holds_up_nobody_and_is_served_when_it_resumes) {
    atomic_uchar served[128] = {0};
    wcast_batcher *batcher = create_batcher(3, 2, 0);
    pid_t child = SPAWN(stick_in_mid_row, 100);
    server thread;
    server_start(&thread, batcher, served);
    flag_await(STUCK, 1);
    for (int id = 0; id < 10; id++)
        CHECK_OK(play(batcher, id, 1));
    CHECK_EQ(served[100], 0);
    flag_raise(RESUME);
    join_child(child);
    CHECK_EQ(served[100], 1);
    server_stop(&thread);
    CHECK_OK(wcast_batcher_close(batcher));
}

/* The writers resume while the server has another client's batch open. */
TEST(others_are_served_while_stopped_writers_hold_every_buffer_and_a_spare) {
    for (int buffers = 1; buffers <= 2; buffers++) {
        wcast_batcher *batcher = create_batcher(1, buffers, 0);
        const wcast_batch *batch;
        pid_t children[3];
        long stuck = flag_value(STUCK);
        for (int i = 0; i <= buffers; i++) {
            children[i] = SPAWN(stick_in_mid_row, 100 * (i + 1));
            while (flag_value(STUCK) == stuck + i)
                CHECK_EQ(wcast_batcher_next(batcher, MILLISECOND, &batch), WCAST_ERR_TIMEOUT);
        }
        game mine;
        game_start(&mine, batcher, 7, 1);
        batch = next_batch(batcher);
        CHECK(batch->buffer < (uint32_t)buffers);
        for (int i = 0; i <= buffers; i++)
            flag_raise(RESUME);
        await_ready_rows(batcher, buffers + 1);
        CHECK_EQ(id_of(batch, 0), 7);
        check_rows(batch);
        answer(batch);
        CHECK_OK(game_join(&mine));
        for (int i = 0; i <= buffers; i++)
            answer(next_batch(batcher));
        for (int i = 0; i <= buffers; i++)
            join_child(children[i]);
        CHECK_OK(wcast_batcher_close(batcher));
    }
}

TEST(a_spares_batch_waits_until_the_one_before_it_is_answered) {
    wcast_batcher *batcher = create_batcher(1, 1, 0);
    wc_reservation held = hold_a_buffer(batcher);
    game first, second;
    game_start(&first, batcher, 1, 1);
    const wcast_batch *batch = next_batch(batcher), *early;
    wc_request_finish(batcher->storage.groups, &held);
    game_start(&second, batcher, 2, 1);
    await_ready_rows(batcher, 1);
    CHECK_FAILS(wcast_batcher_next(batcher, 0, &early), WCAST_ERR_TIMEOUT, "batch");
    answer(batch);
    answer(next_batch(batcher));
    CHECK_OK(game_join(&first));
    CHECK_OK(game_join(&second));
    CHECK_OK(wcast_batcher_close(batcher));
}

/* The first batch is staged. The second begins in a spare, and fills the first buffer once that is
 * free again, whether that buffer is empty or a client has opened it. */
TEST(a_spare_does_not_keep_a_server_from_having_two_batches_open) {
    for (uint32_t clients = 2; clients <= 3; clients++) {
        wcast_batcher *batcher = create_batcher(2, 2, WCAST_FOREVER);
        wc_reservation held = hold_a_buffer(batcher);
        game first, others[4];
        game_start(&first, batcher, 10, 2);
        const wcast_batch *batch = next_batch(batcher), *second;
        while (wc_buffer_count(batcher->storage.groups) == 2)
            CHECK_EQ(wcast_batcher_next(batcher, MILLISECOND, &second), WCAST_ERR_TIMEOUT);
        for (uint32_t i = 0; i < clients; i++) {
            game_start(&others[i], batcher, i, 1);
            await_ready_rows(batcher, i + 1);
            if (i == 1)
                wc_request_finish(batcher->storage.groups, &held);
        }
        second = next_batch(batcher);
        CHECK(second->buffer != batch->buffer);
        answer(batch);
        answer(second);
        if (clients == 3) {
            game_start(&others[3], batcher, 3, 1);
            answer(next_batch(batcher));
        }
        CHECK_OK(game_join(&first));
        for (uint32_t i = 0; i < (clients == 3 ? 4 : 2); i++)
            CHECK_OK(game_join(&others[i]));
        CHECK_OK(wcast_batcher_close(batcher));
    }
}

TEST(timeouts_name_the_stopped_clients_that_fill_the_buffers) {
    wcast_batcher *batcher = create_batcher(1, 2, 0);
    pid_t children[2];
    for (int i = 0; i < 2; i++) {
        children[i] = SPAWN(stick_in_mid_row, 100);
        flag_await(STUCK, i + 1);
    }
    game mine;
    game_prepare(&mine, batcher, 1, 1);
    mine.request.timeout_ns = 0;
    for (int i = 0; i < 2; i++) {
        const wcast_batch *batch;
        char culprit[64];
        snprintf(culprit, sizeof culprit, "pid %d keeps a buffer", children[i]);
        CHECK_FAILS(game_play(&mine), WCAST_ERR_TIMEOUT, culprit);
        CHECK_FAILS(wcast_batcher_next(batcher, WC_PATIENCE_NS, &batch), WCAST_ERR_TIMEOUT,
                    culprit);
    }
    for (int i = 0; i < 2; i++)
        kill_child(children[i]);
    CHECK_OK(wcast_batcher_close(batcher));
}

/* Only one of the two pages is ever readable, so every write comes here in its middle. */
static void dawdle(int signal) {
    (void)signal;
    static bool is_in_second_half;
    is_in_second_half = !is_in_second_half;
    if (is_in_second_half)
        usleep(3 * WC_PATIENCE_NS / 2000);
    mprotect(trap - page_bytes, page_bytes, is_in_second_half ? PROT_NONE : PROT_READ);
    mprotect(trap, page_bytes, is_in_second_half ? PROT_READ : PROT_NONE);
}

CHILD(write_slowly) {
    game self;
    prepare_across_pages(&self, argument, dawdle);
    set_trap(0);
    CHECK_OK(game_play(&self));
    CHECK_OK(wcast_batcher_close(self.batcher));
}

TEST(a_writer_that_is_always_slow_is_served_in_the_end) {
    wcast_batcher *batcher = create_batcher(2, 3, WCAST_FOREVER);
    game partner;
    game_start(&partner, batcher, 1, 1);
    pid_t child = SPAWN(write_slowly, 100);
    answer(next_batch(batcher));
    CHECK_OK(game_join(&partner));
    join_child(child);
    CHECK_OK(wcast_batcher_close(batcher));
}

TEST(a_writer_that_is_stopped_a_second_time_still_holds_up_nobody) {
    wcast_batcher *batcher = create_batcher(2, 3, WCAST_FOREVER);
    pid_t child = SPAWN(stick_in_mid_row, 100);
    for (int write = 1; write <= 2; write++) {
        const wcast_batch *batch;
        while (flag_value(STUCK) < write)
            CHECK_EQ(wcast_batcher_next(batcher, MILLISECOND, &batch), WCAST_ERR_TIMEOUT);
        game others[2];
        for (int i = 0; i < 2; i++)
            game_start(&others[i], batcher, 1 + i, 1);
        answer(next_batch(batcher));
        for (int i = 0; i < 2; i++)
            CHECK_OK(game_join(&others[i]));
        if (write == 1) {
            flag_raise(RESUME);
            await_ready_rows(batcher, 1);
            CHECK_EQ(kill(child, SIGUSR1), 0);
            flag_await(TRAPS, 2);
        }
    }
    kill_child(child);
    CHECK_OK(wcast_batcher_close(batcher));
}

/* An attached handle stands in for the other server, which may be counting on those rows. */
TEST(rows_are_not_returned_from_a_buffer_that_another_server_holds) {
    wcast_batcher *batcher = create_batcher(2, 1, WCAST_FOREVER), *other = attach_batcher();
    wc_buffer *buffer = wc_buffer_of(other->storage.groups, 0);
    game games[2];
    game_start(&games[0], batcher, 1, 1);
    await_ready_rows(batcher, 1);
    game_prepare(&games[1], batcher, 8, 1);
    games[1].request.timeout_ns = 0; /* and so it leaves a hole */
    CHECK_FAILS(game_play(&games[1]), WCAST_ERR_TIMEOUT, "waiting");

    const wcast_batch *batch;
    CHECK_EQ(wc_robust_trylock(&other->storage.segment, &buffer->server), WC_ROBUST_TAKEN);
    CHECK_FAILS(wcast_batcher_next(batcher, 0, &batch), WCAST_ERR_TIMEOUT, "batch");
    CHECK_EQ(wc_word_state(buffer->rows[0].word), WC_READY);
    wc_robust_unlock(&other->storage.segment, &buffer->server);

    game_start(&games[1], batcher, 2, 1);
    batch = next_batch(batcher);
    CHECK(batch->rows == 2 && id_of(batch, 0) + id_of(batch, 1) == 3);
    answer(batch);
    for (int i = 0; i < 2; i++)
        CHECK_OK(game_join(&games[i]));
    CHECK_OK(wcast_batcher_close(other));
    CHECK_OK(wcast_batcher_close(batcher));
}

/* The handle's mutex stops the old server's thread after it has seen that it still serves. */
TEST(a_server_that_was_shut_down_takes_nothing_from_its_successor) {
    atomic_uchar served[2] = {0};
    wcast_batcher *old = create_batcher(1, 1, WCAST_FOREVER);
    server thread;
    pthread_mutex_lock(&old->mutex);
    server_start(&thread, old, served);
    usleep(50000); /* a thread that is later than this only makes the test easier */
    CHECK_OK(wcast_batcher_shutdown(old));
    wcast_batcher *successor = create_batcher(1, 1, WCAST_FOREVER);
    game self;
    game_start(&self, successor, 1, 1);
    await_ready_rows(successor, 1);
    pthread_mutex_unlock(&old->mutex);
    server_stop(&thread);
    CHECK_EQ(served[1], 0);
    answer(next_batch(successor));
    CHECK_OK(game_join(&self));
    CHECK_OK(wcast_batcher_close(old));
    CHECK_OK(wcast_batcher_close(successor));
}

CHILD(play_once) {
    CHECK_OK(play(attach_batcher(), argument, 1));
    FAIL("it should have been killed");
}

TEST(the_only_buffer_comes_back_from_a_client_killed_before_its_reply) {
    wcast_batcher *batcher = create_batcher(1, 1, 0);
    pid_t child = SPAWN(play_once, 1);
    const wcast_batch *batch = next_batch(batcher), *early;
    kill_child(child);
    game next;
    game_start(&next, batcher, 2, 1);
    CHECK_FAILS(wcast_batcher_next(batcher, 20 * MILLISECOND, &early), WCAST_ERR_TIMEOUT, "batch");
    CHECK_EQ(id_of(batch, 0), 1);
    answer(batch);
    answer(next_batch(batcher));
    CHECK_OK(game_join(&next));
    CHECK_OK(wcast_batcher_close(batcher));
}

CHILD(serve_half_a_batch) {
    wcast_batcher *batcher = create_batcher(1, 2, 0);
    flag_raise(SERVING);
    const wcast_batch *batch = next_batch(batcher);
    choose_moves(batch, batch->replies[0].data);
    flag_raise(STUCK);
    flag_await(RESUME, 1);
    CHECK_OK(wcast_batcher_close(batcher));
}

/* One client is being served, one waits for the server and one for room. */
static void lose_the_server(bool is_killed) {
    pid_t child = SPAWN(serve_half_a_batch, 0);
    flag_await(SERVING, 1);
    wcast_batcher *client = attach_batcher();
    game games[3];
    for (int i = 0; i < 3; i++)
        game_start(&games[i], client, i, 1);
    flag_await(STUCK, 1);
    await_ready_rows(client, 1);
    if (is_killed) {
        kill_child(child);
    } else {
        flag_raise(RESUME);
        join_child(child);
    }
    const char *reason = is_killed ? "died or given up" : "has finished";
    for (int i = 0; i < 3; i++) {
        CHECK_FAILS(game_join(&games[i]), WCAST_ERR_PEER_LOST, reason);
        CHECK_EQ(games[i].peer_finished, !is_killed);
    }
    game_prepare(&games[0], client, 5, 1);
    games[0].request.timeout_ns = 0;
    CHECK_FAILS(game_play(&games[0]), WCAST_ERR_PEER_LOST, reason);
    CHECK_EQ(wcast_peer_finished(), !is_killed);

    wcast_batcher *successor = create_batcher(1, 2, WCAST_FOREVER);
    game_start(&games[0], client, 6, 1);
    const wcast_batch *batch = next_batch(successor);
    CHECK_EQ(id_of(batch, 0), 6);
    answer(batch);
    CHECK_OK(game_join(&games[0]));
    CHECK_OK(wcast_batcher_close(successor));
    CHECK_OK(wcast_batcher_close(client));
}

TEST(clients_of_a_killed_server_get_an_error_and_then_its_successor) {
    lose_the_server(true);
}

TEST(clients_of_a_closed_server_get_an_error_and_then_its_successor) {
    lose_the_server(false);
}

TEST(a_request_with_retry_goes_from_server_to_server_until_one_finishes) {
    pid_t child = SPAWN(serve_half_a_batch, 0);
    flag_await(SERVING, 1);
    game self;
    game_prepare(&self, attach_batcher(), 1, 1);
    self.request.retry = true;
    game_start_prepared(&self);
    flag_await(STUCK, 1);
    kill_child(child);

    wcast_batcher *successor = create_batcher(1, 2, 0);
    next_batch(successor);
    CHECK_OK(wcast_batcher_abandon(successor));
    CHECK_OK(wcast_batcher_close(successor));

    successor = create_batcher(1, 2, 0);
    answer(next_batch(successor));
    CHECK_OK(game_join(&self));
    CHECK_OK(wcast_batcher_abandon(successor));
    CHECK_OK(wcast_batcher_close(successor));

    game_prepare(&self, self.batcher, 2, 1);
    self.request.retry = true;
    self.request.timeout_ns = MILLISECOND;
    CHECK_FAILS(game_play(&self), WCAST_ERR_TIMEOUT, "a new server");
    self.request.timeout_ns = WCAST_FOREVER;
    game_start_prepared(&self);
    CHECK_OK(wcast_batcher_close(create_batcher(1, 2, 0)));
    CHECK_FAILS(game_join(&self), WCAST_ERR_PEER_LOST, "has finished");
    CHECK_OK(wcast_batcher_close(self.batcher));
}

CHILD(play_and_close) {
    wcast_batcher *batcher = attach_batcher();
    CHECK_OK(play(batcher, argument, 1));
    CHECK_OK(wcast_batcher_close(batcher));
}

/* If its client withdrew it now and retried, the successor would serve it twice. */
TEST(a_request_that_a_successor_has_taken_is_not_given_up) {
    wcast_batcher *old = create_batcher(1, 2, 0);
    pid_t child = SPAWN(play_and_close, 1);
    await_ready_rows(old, 1);
    CHECK_EQ(kill(child, SIGSTOP), 0);
    CHECK_EQ(waitid(P_PID, child, &(siginfo_t){0}, WSTOPPED), 0);
    CHECK_OK(wcast_batcher_abandon(old));
    wcast_batcher *successor = create_batcher(1, 2, 0);
    const wcast_batch *batch = next_batch(successor);
    CHECK_EQ(kill(child, SIGCONT), 0);
    usleep(50000); /* a client that is later than this only makes the test easier */
    answer(batch);
    join_child(child);
    CHECK_OK(wcast_batcher_close(old));
    CHECK_OK(wcast_batcher_close(successor));
}

TEST(a_server_after_one_that_finished_can_still_be_lost) {
    wcast_batcher *old = create_batcher(1, 1, 0);
    CHECK_OK(wcast_batcher_shutdown(old));
    wcast_batcher *successor = create_batcher(1, 1, 0);
    CHECK_OK(wcast_batcher_close(old));
    CHECK_OK(wcast_batcher_abandon(successor));
    CHECK_FAILS(play(successor, 1, 1), WCAST_ERR_PEER_LOST, "died or given up");
    CHECK_OK(wcast_batcher_close(successor));
}
