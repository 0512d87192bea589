/* When a wait ends because the work has ended, and when it goes on for a successor. */
#include "sets.h"

enum { READY };

typedef wcast_status take_function(wcast_pool *, int64_t, const wcast_buffer_set **);

static void check_waits(take_function *take, wcast_pool *pool) {
    const wcast_buffer_set *set;
    CHECK_FAILS(take(pool, 0, &set), WCAST_ERR_TIMEOUT, "timed out");
}

static void check_ends(take_function *take, wcast_pool *pool, const char *reason) {
    const wcast_buffer_set *set;
    CHECK_FAILS(take(pool, 0, &set), WCAST_ERR_PEER_LOST, reason);
    CHECK(wcast_peer_finished());
}

CHILD(produce_until_the_end) {
    wcast_pool *pool = attach_pool();
    const wcast_buffer_set *set;
    flag_raise(READY);
    while (wcast_pool_acquire(pool, WCAST_FOREVER, &set) == WCAST_OK) {
        CHECK_OK(wcast_buffer_set_put(set));
        wcast_buffer_set_release(set);
    }
    CHECK(wcast_peer_finished());
    CHECK_OK(wcast_pool_close(pool));
}

TEST(producers_outlast_a_lost_owner_and_end_when_its_successor_finishes) {
    wcast_pool *owner = create_pool(2, WCAST_FOREVER), *supervisor = attach_pool();
    pid_t first = SPAWN(produce_until_the_end, 0), second = SPAWN(produce_until_the_end, 0);
    flag_await(READY, 2);
    CHECK_OK(wcast_pool_abandon(owner));
    owner = create_pool(2, WCAST_FOREVER);
    for (int i = 0; i < 10; i++) {
        const wcast_buffer_set *set;
        CHECK_OK(wcast_pool_get(owner, WCAST_FOREVER, &set));
        wcast_buffer_set_release(set);
    }
    CHECK_OK(wcast_pool_close(owner));
    join_child(first);
    join_child(second);
    CHECK_OK(wcast_pool_close(supervisor));
}

TEST(only_an_owner_that_closed_normally_has_finished) {
    wcast_pool *owner = create_pool(1, WCAST_FOREVER), *producer = attach_pool();
    put_stamped(producer, 1);
    CHECK_OK(wcast_pool_abandon(owner));
    check_waits(wcast_pool_acquire, producer);
    CHECK_OK(wcast_pool_close(create_pool(1, WCAST_FOREVER)));
    check_ends(wcast_pool_acquire, producer, "its owner has finished");
    owner = create_pool(1, WCAST_FOREVER);
    check_waits(wcast_pool_acquire, producer);
    CHECK_EQ(get_stamp(owner), 1);
    CHECK_OK(wcast_pool_close(owner));
    CHECK_OK(wcast_pool_close(producer));
}

TEST(tickets_work_without_the_owner_and_never_end) {
    wcast_pool *owner = create_pool(1, WCAST_FOREVER), *producer = attach_pool();
    CHECK_OK(wcast_pool_close(owner));
    uint64_t ticket = send_stamped(producer, 1);
    check_waits(wcast_pool_acquire, producer);
    wcast_pool *consumer = attach_pool();
    wcast_buffer_set_release(redeem(consumer, ticket));
    CHECK_OK(wcast_pool_close(consumer));
    send_stamped(producer, 2);
    check_waits(wcast_pool_acquire, producer);
    CHECK_OK(wcast_pool_close(producer));
}

TEST(without_the_owner_producers_end_after_the_last_consumer_has_finished) {
    wcast_pool *owner = create_pool(1, WCAST_FOREVER), *producer = attach_pool();
    wcast_pool *first = attach_pool(), *second = attach_pool();
    CHECK_EQ(get_stamp(first), -1);
    CHECK_EQ(get_stamp(second), -1);
    CHECK_OK(wcast_pool_close(owner));
    put_stamped(producer, 1);
    CHECK_OK(wcast_pool_close(first));
    check_waits(wcast_pool_acquire, producer);
    CHECK_EQ(get_stamp(second), 1);
    put_stamped(producer, 2);
    CHECK_OK(wcast_pool_abandon(second));
    check_waits(wcast_pool_acquire, producer);
    wcast_pool *successor = attach_pool();
    CHECK_EQ(get_stamp(successor), 2);
    put_stamped(producer, 3);
    CHECK_OK(wcast_pool_close(successor));
    check_ends(wcast_pool_acquire, producer, "no consumer is left");
    CHECK_OK(wcast_pool_close(producer));
}

TEST(consumers_end_after_the_owner_and_the_last_producer_have_finished) {
    wcast_pool *owner = create_pool(2, WCAST_FOREVER), *producer = attach_pool();
    wcast_pool *consumer = attach_pool(), *other = attach_pool();
    CHECK_EQ(get_stamp(other), -1);
    put_stamped(owner, 1);
    CHECK_OK(wcast_pool_close(owner));
    CHECK_EQ(get_stamp(consumer), 1);
    check_waits(wcast_pool_get, consumer); /* for the producer, which has not begun */
    put_stamped(producer, 2);
    CHECK_OK(wcast_pool_abandon(producer));
    CHECK_EQ(get_stamp(consumer), 2);
    check_waits(wcast_pool_get, consumer);
    producer = attach_pool();
    put_stamped(producer, 3);
    CHECK_OK(wcast_pool_close(producer));
    CHECK_EQ(get_stamp(consumer), 3);
    check_ends(wcast_pool_get, consumer, "its producers have finished");
    CHECK_OK(wcast_pool_close(consumer));
    CHECK_OK(wcast_pool_close(other));
}

TEST(a_consumer_lost_after_another_finish_is_waited_for) {
    wcast_pool *owner = create_pool(1, WCAST_FOREVER), *producer = attach_pool();
    wcast_pool *busy = attach_pool(), *other = attach_pool();
    CHECK_EQ(get_stamp(busy), -1);
    CHECK_EQ(get_stamp(other), -1);
    put_stamped(producer, 1);
    CHECK_OK(wcast_pool_close(owner));
    CHECK_OK(wcast_pool_close(other));
    CHECK_OK(wcast_pool_abandon(busy));
    check_waits(wcast_pool_acquire, producer);
    CHECK_OK(wcast_pool_close(producer));
}

TEST(a_producer_lost_after_another_finish_is_waited_for) {
    wcast_pool *owner = create_pool(2, WCAST_FOREVER), *consumer = attach_pool();
    wcast_pool *busy = attach_pool(), *other = attach_pool();
    wcast_buffer_set_release(acquire(busy));
    wcast_buffer_set_release(acquire(other));
    CHECK_OK(wcast_pool_close(owner));
    CHECK_OK(wcast_pool_close(other));
    CHECK_OK(wcast_pool_abandon(busy));
    check_waits(wcast_pool_get, consumer);
    CHECK_OK(wcast_pool_close(consumer));
}

TEST(a_finish_ends_the_wait_for_those_lost_before_it) {
    wcast_pool *owner = create_pool(1, WCAST_FOREVER), *producer = attach_pool();
    wcast_pool *lost = attach_pool();
    CHECK_EQ(get_stamp(lost), -1);
    put_stamped(producer, 1);
    CHECK_OK(wcast_pool_abandon(lost));
    CHECK_OK(wcast_pool_close(owner));
    check_ends(wcast_pool_acquire, producer, "no consumer is left");
    CHECK_OK(wcast_pool_close(producer));
}

TEST(a_shutdown_refuses_puts_and_lets_the_queue_drain) {
    wcast_pool *pool = create_pool(3, WCAST_FOREVER), *consumer = attach_pool();
    put_stamped(pool, 1);
    const wcast_buffer_set *late = acquire(pool);
    CHECK_OK(wcast_pool_shutdown(pool));
    check_ends(wcast_pool_acquire, pool, "shut down");
    CHECK_FAILS(wcast_buffer_set_put(late), WCAST_ERR_PEER_LOST, "shut down");
    CHECK(wcast_peer_finished());
    wcast_buffer_set_release(late);
    CHECK_EQ(get_stamp(consumer), 1);
    check_ends(wcast_pool_get, consumer, "shut down");
    CHECK_OK(wcast_pool_close(consumer));
    CHECK_OK(wcast_pool_close(pool));
}
