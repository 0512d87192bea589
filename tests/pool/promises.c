/* What a pool promises about sets, tickets and the processes that hold them. */
#include "sets.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { READY, GO };

TEST(a_set_is_free_once_its_sender_and_its_redeemer_let_go) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER), *other = attach_pool();
    const wcast_buffer_set *sent = acquire(pool);
    uint64_t ticket;
    stamp_set(sent, 7);
    CHECK_OK(wcast_buffer_set_send(sent, &ticket));
    const wcast_buffer_set *got = redeem(other, ticket);
    check_stamp(got->tensors, 7);
    wcast_buffer_set_release(got);
    CHECK_EQ(free_sets(other), 0);
    wcast_buffer_set_release(sent);
    CHECK_EQ(free_sets(other), 1);
    CHECK_OK(wcast_pool_close(pool));
    CHECK_OK(wcast_pool_close(other));
}

TEST(a_repeated_stale_or_foreign_ticket_is_an_error) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    uint64_t old = send_stamped(pool, 1);
    const wcast_buffer_set *set = redeem(pool, old), *twin;
    CHECK_FAILS(wcast_pool_redeem(pool, old, &twin), WCAST_ERR_INVALID, "stale");
    wcast_buffer_set_release(set);
    uint64_t fresh = send_stamped(pool, 2);
    CHECK_FAILS(wcast_pool_redeem(pool, old, &twin), WCAST_ERR_INVALID, "stale");
    wcast_buffer_set_release(redeem(pool, fresh));
    CHECK_OK(wcast_pool_close(pool));
    pool = create_pool(1, WCAST_FOREVER);
    send_stamped(pool, 3);
    CHECK_FAILS(wcast_pool_redeem(pool, old, &twin), WCAST_ERR_INVALID, "not one of this pool's");
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_set_can_go_to_several_and_be_passed_on) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = redeem(pool, send_stamped(pool, 4));
    uint64_t tickets[WCAST_MAX_HOLDS - 2], one_more;
    for (int i = 0; i < WCAST_MAX_HOLDS - 2; i++)
        CHECK_OK(wcast_buffer_set_send(set, &tickets[i]));
    CHECK_FAILS(wcast_buffer_set_send(set, &one_more), WCAST_ERR_LIMIT, "limit of 6");
    for (int i = 0; i < WCAST_MAX_HOLDS - 2; i++) {
        wcast_buffer_set_release(set);
        CHECK_EQ(free_sets(pool), 0);
        set = redeem(pool, tickets[i]);
        check_stamp(set->tensors, 4);
    }
    wcast_buffer_set_release(set);
    CHECK_EQ(free_sets(pool), 1);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_ticket_expires_only_when_it_is_old_and_the_pool_is_exhausted) {
    wcast_pool *pool = create_pool(2, 0);
    const wcast_buffer_set *set;
    uint64_t ticket = send_stamped(pool, 1);
    wcast_buffer_set_release(acquire(pool));
    wcast_buffer_set_release(redeem(pool, ticket));
    ticket = send_stamped(pool, 2);
    CHECK_EQ(free_sets(pool), 2);
    CHECK_FAILS(wcast_pool_redeem(pool, ticket, &set), WCAST_ERR_INVALID, "expired");
    CHECK_OK(wcast_pool_close(pool));

    pool = create_pool(1, 3600 * WCAST_SECOND);
    send_stamped(pool, 3);
    CHECK_FAILS(wcast_pool_acquire(pool, 0, &set), WCAST_ERR_TIMEOUT, "unredeemed tickets hold 1");
    CHECK_OK(wcast_pool_close(pool));

    pool = create_pool(1, WCAST_SECOND / 50);
    send_stamped(pool, 4);
    CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

static wcast_pool *open_consumer(bool owns) {
    return owns ? create_pool(2, WCAST_SECOND * 10) : attach_pool();
}

CHILD(consume_one) {
    wcast_pool *pool = open_consumer(argument);
    if (!argument)
        wcast_buffer_set_release(redeem(pool, send_stamped(pool, 0)));
    flag_raise(READY);
    pause();
}

/* The timeout is far below the expiry, and just past a twentieth of it. */
static void restart_the_consumer(bool owns) {
    const int64_t timeout_ns = WCAST_SECOND * 6 / 10;
    const wcast_buffer_set *set;
    wcast_pool *worker = owns ? NULL : open_consumer(true);
    pid_t child = SPAWN(consume_one, owns);
    flag_await(READY, 1);
    worker = owns ? attach_pool() : worker;
    uint64_t lost = send_stamped(worker, 1), kept = send_stamped(worker, 2);
    kill_child(child);
    CHECK_FAILS(wcast_pool_acquire(worker, timeout_ns, &set), WCAST_ERR_TIMEOUT, "tickets hold 2");

    wcast_pool *successor = open_consumer(owns);
    wcast_buffer_set_release(redeem(successor, kept));
    uint64_t fresh = send_stamped(worker, 3);
    CHECK_OK(wcast_pool_acquire(worker, timeout_ns, &set));
    wcast_buffer_set_release(set);
    CHECK_FAILS(wcast_pool_redeem(successor, lost, &set), WCAST_ERR_INVALID, "expired");
    wcast_buffer_set_release(redeem(successor, fresh));
    CHECK_OK(wcast_pool_close(successor));
    CHECK_OK(wcast_pool_close(worker));
}

TEST(tickets_lost_in_the_owners_restart_come_back_before_an_acquire_times_out) {
    restart_the_consumer(true);
}

TEST(tickets_lost_in_an_attached_consumers_restart_do_too) {
    restart_the_consumer(false);
}

CHILD(hoard) {
    wcast_pool *pool = attach_pool();
    acquire(pool);
    redeem(pool, send_stamped(pool, 1));
    send_stamped(pool, 9);
    flag_raise(READY);
    pause();
}

TEST(a_killed_holder_gives_back_its_sets_but_not_its_tickets) {
    wcast_pool *pool = create_pool(3, WCAST_FOREVER);
    const wcast_buffer_set *set;
    pid_t child = SPAWN(hoard, 0);
    flag_await(READY, 1);
    char holder[64];
    snprintf(holder, sizeof holder, "pid %d holds 2", child);
    CHECK_FAILS(wcast_pool_acquire(pool, WCAST_SECOND / 100, &set), WCAST_ERR_TIMEOUT, holder);
    kill_child(child);
    CHECK_EQ(free_sets(pool), 2);
    wcast_pool_info info;
    CHECK_OK(wcast_pool_describe(pool, &info));
    set = redeem(pool, info.id + 2);
    check_stamp(set->tensors, 9);
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

CHILD(wait_for_a_set) {
    wcast_pool *pool = attach_pool();
    const wcast_buffer_set *set;
    flag_raise(READY);
    CHECK_EQ(wcast_pool_acquire(pool, WCAST_FOREVER, &set), argument);
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_waiter_gets_a_set_or_the_shutdown_whoever_was_killed_waiting) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = acquire(pool);
    pid_t killed = SPAWN(wait_for_a_set, -1), served = SPAWN(wait_for_a_set, WCAST_OK);
    flag_await(READY, 2);
    kill_child(killed);
    wcast_buffer_set_release(set);
    join_child(served);
    uint64_t ticket = send_stamped(pool, 1);
    pid_t refused = SPAWN(wait_for_a_set, WCAST_ERR_PEER_LOST);
    flag_await(READY, 3);
    CHECK_OK(wcast_pool_shutdown(pool));
    join_child(refused);
    wcast_buffer_set_release(redeem(pool, ticket));
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_set_outlives_its_handle_and_a_successor_keeps_holds_and_tickets) {
    wcast_pool *pool = create_pool(3, WCAST_FOREVER), *next;
    const wcast_buffer_set *kept = acquire(pool);
    stamp_set(kept, 5);
    uint64_t ticket = send_stamped(pool, 6);
    CHECK_FAILS(try_create(3, 0, &next), WCAST_ERR_EXISTS, "already owns");
    CHECK_OK(wcast_pool_shutdown(pool));
    CHECK_OK(wcast_pool_close(pool));
    CHECK_FAILS(try_create(4, 0, &next), WCAST_ERR_MISMATCH, "number or size");
    CHECK_FAILS(wcast_pool_create(POOL, set_tensors, 1, NULL, &next), WCAST_ERR_MISMATCH, "label");
    next = create_pool(3, WCAST_FOREVER);
    CHECK_EQ(free_sets(next), 1);
    wcast_buffer_set_release(redeem(next, ticket));
    CHECK_OK(wcast_pool_close(next));
    check_stamp(kept->tensors, 5);
    wcast_buffer_set_release(kept);
}

TEST(a_forked_child_can_neither_use_nor_release_what_its_parent_holds) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = acquire(pool), *other;
    pid_t child = fork();
    if (child == 0) {
        uint64_t ticket;
        CHECK_FAILS(wcast_pool_acquire(pool, 0, &other), WCAST_ERR_FORKED, "fork");
        CHECK_FAILS(wcast_buffer_set_send(set, &ticket), WCAST_ERR_FORKED, "fork");
        wcast_buffer_set_release(set);
        _exit(wcast_pool_close(pool));
    }
    join_child(child);
    CHECK_EQ(free_sets(pool), 0);
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

CHILD(exit_without_closing) {
    static const wcast_buffer_set *held[2];
    held[0] = acquire(argument ? create_pool(2, WCAST_FOREVER) : attach_pool());
    held[1] = acquire(attach_pool());
    exit(held[0] == held[1]);
}

TEST(an_exit_without_a_close_removes_the_files_only_as_the_last_one_out) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    join_child(SPAWN(exit_without_closing, false));
    wcast_pool *other = attach_pool();
    CHECK_EQ(free_sets(other), 2);
    CHECK_OK(wcast_pool_close(other));
    CHECK_OK(wcast_pool_close(pool));
    join_child(SPAWN(exit_without_closing, true));
}

TEST(tensors_that_share_memory_get_a_buffer_each) {
    float shared[PIXELS];
    wcast_tensor twins[2] = {set_tensors[0], set_tensors[0]};
    twins[0].data = twins[1].data = shared;
    twins[1].name = "target";
    wcast_pool *pool;
    CHECK_OK(wcast_pool_create(POOL, twins, 2, NULL, &pool));
    const wcast_buffer_set *set = acquire(pool);
    CHECK(set->tensors[0].data != set->tensors[1].data);
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(bad_arguments_are_named) {
    wcast_pool *pool;
    const wcast_buffer_set *set;
    wcast_tensor huge = set_tensors[1];
    huge.shape = (int64_t[]){INT64_C(1) << 42};
    CHECK_FAILS(try_create(0, 0, &pool), WCAST_ERR_INVALID, "1 to 4096 sets");
    CHECK_FAILS(try_create(WCAST_MAX_SETS + 1, 0, &pool), WCAST_ERR_LIMIT, "1 to 4096 sets");
    CHECK_FAILS(wcast_pool_create(POOL, NULL, 0, NULL, &pool), WCAST_ERR_INVALID, "one tensor");
    CHECK_FAILS(wcast_pool_create(POOL, &huge, 1, NULL, &pool), WCAST_ERR_LIMIT, "64 TiB");
    huge.shape = (int64_t[]){INT64_C(1) << 39};
    CHECK_FAILS(wcast_pool_create(POOL, &huge, 1, NULL, &pool), WCAST_ERR_NO_MEMORY, "fewer");
    CHECK_FAILS(wcast_pool_create("a/b", set_tensors, 2, NULL, &pool), WCAST_ERR_INVALID, "'/'");
    CHECK_FAILS(wcast_pool_attach(POOL, 0, &pool), WCAST_ERR_TIMEOUT, "pool \"frames\"");
    CHECK_FAILS(wcast_pool_acquire(NULL, 0, &set), WCAST_ERR_INVALID, "NULL");
}

TEST(a_damaged_catalogue_is_refused) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER), *other;
    char path[1100];
    snprintf(path, sizeof path, "%s/weightcast." POOL "#1", getenv("WEIGHTCAST_DIR"));
    FILE *data_file = fopen(path, "r+");
    CHECK(data_file);
    /* The count of groups; a group's sets, rows and table size; and the table's count. */
    static const long fields[] = {0, 136, 140, 144, 152};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        uint32_t sound, damaged = 4000;
        CHECK_EQ(pread(fileno(data_file), &sound, sizeof sound, fields[i]), sizeof sound);
        damaged <<= fields[i] == 144 ? 16 : 0;
        CHECK_EQ(pwrite(fileno(data_file), &damaged, sizeof sound, fields[i]), sizeof sound);
        CHECK_FAILS(wcast_pool_attach(POOL, 0, &other), WCAST_ERR_REFUSED, "damaged");
        CHECK_EQ(pwrite(fileno(data_file), &sound, sizeof sound, fields[i]), sizeof sound);
    }
    fclose(data_file);
    CHECK_OK(wcast_pool_close(pool));
}

/* Passes each set from hold to hold, which a scan for free sets must never miss. */
static void *churn(void *pool) {
    int stamp = gettid() % 4096 * 4096;
    for (int round = 0; round < 3000; round++, stamp++) {
        const wcast_buffer_set *set;
        CHECK_OK(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
        stamp_set(set, stamp / 2);
        for (int hop = 0; hop < 4; hop++) {
            uint64_t ticket;
            CHECK_OK(wcast_buffer_set_send(set, &ticket));
            wcast_buffer_set_release(set);
            set = redeem(pool, ticket);
        }
        check_stamp(set->tensors, stamp / 2);
        wcast_buffer_set_release(set);
    }
    return NULL;
}

CHILD(churn_on_threads) {
    wcast_pool *pool = attach_pool();
    pthread_t threads[3];
    flag_raise(GO);
    flag_await(GO, 2);
    for (int i = 0; i < 3; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, churn, pool), 0);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(threads_and_processes_never_share_a_set) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    pid_t first = SPAWN(churn_on_threads, 0), second = SPAWN(churn_on_threads, 0);
    join_child(first);
    join_child(second);
    CHECK_EQ(free_sets(pool), 2);
    CHECK_OK(wcast_pool_close(pool));
}
