/* What the queue promises about order, and about producers and consumers that die. */
#include "sets.h"

#include <pthread.h>
#include <unistd.h>

enum { READY, GOT };

TEST(sets_are_got_oldest_first_whatever_their_indices) {
    wcast_pool *pool = create_pool(3, WCAST_FOREVER), *producer = attach_pool();
    const wcast_buffer_set *sets[3] = {acquire(producer), acquire(pool), acquire(producer)};
    static const int order[] = {2, 0, 1};
    for (int i = 0; i < 3; i++) {
        stamp_set(sets[order[i]], i);
        CHECK_OK(wcast_buffer_set_put(sets[order[i]]));
        wcast_buffer_set_release(sets[order[i]]);
    }
    for (int stamp = 0; stamp < 20; stamp++) {
        CHECK_EQ(free_sets(pool), 0);
        CHECK_EQ(get_stamp(pool), stamp);
        put_stamped(producer, stamp + 3);
    }
    CHECK_OK(wcast_pool_close(producer));
    CHECK_OK(wcast_pool_close(pool));
}

TEST(the_largest_pool_queues_all_its_sets_and_none_expires) {
    wcast_pool *pool = create_pool(WCAST_MAX_SETS, 0);
    const wcast_buffer_set *set;
    for (int stamp = 0; stamp < WCAST_MAX_SETS; stamp++)
        put_stamped(pool, stamp);
    CHECK_FAILS(wcast_pool_acquire(pool, 0, &set), WCAST_ERR_TIMEOUT, "the queue holds 4096");
    for (int stamp = 0; stamp < WCAST_MAX_SETS; stamp++)
        CHECK_EQ(get_stamp(pool), stamp);
    CHECK_EQ(get_stamp(pool), -1);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_hold_puts_once_and_a_consumer_may_put_the_set_back) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    const wcast_buffer_set *first = acquire(pool);
    stamp_set(first, 1);
    CHECK_OK(wcast_buffer_set_put(first));
    put_stamped(pool, 2);
    const wcast_buffer_set *got = get(pool);
    CHECK_FAILS(wcast_buffer_set_put(first), WCAST_ERR_INVALID, "has been put already");
    wcast_buffer_set_release(first);
    CHECK_OK(wcast_buffer_set_put(got));
    CHECK_EQ(get_stamp(pool), 2);
    CHECK_EQ(get_stamp(pool), 1);
    CHECK_EQ(get_stamp(pool), -1);
    CHECK_EQ(free_sets(pool), 1);
    wcast_buffer_set_release(got);
    CHECK_EQ(free_sets(pool), 2);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_queued_set_may_have_tickets_too) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = acquire(pool);
    uint64_t tickets[WCAST_MAX_HOLDS - 1];
    stamp_set(set, 5);
    for (int i = 0; i < WCAST_MAX_HOLDS - 1; i++)
        CHECK_OK(wcast_buffer_set_send(set, &tickets[i]));
    CHECK_OK(wcast_buffer_set_put(set));
    wcast_buffer_set_release(set);
    const wcast_buffer_set *redeemed = redeem(pool, tickets[0]);
    CHECK_FAILS(wcast_buffer_set_put(redeemed), WCAST_ERR_INVALID, "in the queue already");
    set = get(pool);
    CHECK_FAILS(wcast_buffer_set_put(set), WCAST_ERR_LIMIT, "too many tickets");
    wcast_buffer_set_release(redeemed);
    for (int i = 1; i < WCAST_MAX_HOLDS - 1; i++)
        wcast_buffer_set_release(redeem(pool, tickets[i]));
    CHECK_EQ(free_sets(pool), 0);
    CHECK_EQ(stamp_of(set), 5);
    wcast_buffer_set_release(set);
    CHECK_EQ(free_sets(pool), 1);
    CHECK_OK(wcast_pool_close(pool));
}

CHILD(put_one_and_fill_another) {
    wcast_pool *pool = attach_pool();
    const wcast_buffer_set *set = acquire(pool);
    stamp_set(set, 1);
    CHECK_OK(wcast_buffer_set_put(set));
    stamp_set(acquire(pool), 2);
    flag_raise(READY);
    pause();
}

TEST(a_killed_producer_delivers_what_it_put_and_nothing_else) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    pid_t producer = SPAWN(put_one_and_fill_another, 0);
    flag_await(READY, 1);
    kill_child(producer);
    CHECK_EQ(free_sets(pool), 1);
    CHECK_EQ(get_stamp(pool), 1);
    CHECK_EQ(get_stamp(pool), -1);
    CHECK_EQ(free_sets(pool), 2);
    CHECK_OK(wcast_pool_close(pool));
}

CHILD(own_and_get_one) {
    wcast_pool *pool = create_pool(3, WCAST_FOREVER);
    const wcast_buffer_set *set;
    flag_raise(READY);
    CHECK_OK(wcast_pool_get(pool, WCAST_FOREVER, &set));
    flag_raise(GOT);
    pause();
}

TEST(a_killed_consumer_frees_its_set_and_its_successor_gets_the_rest_at_once) {
    pid_t consumer = SPAWN(own_and_get_one, 0);
    flag_await(READY, 1);
    wcast_pool *producer = attach_pool();
    for (int stamp = 0; stamp < 3; stamp++)
        put_stamped(producer, stamp);
    flag_await(GOT, 1);
    CHECK_EQ(free_sets(producer), 0);
    kill_child(consumer);
    put_stamped(producer, 3);
    const wcast_buffer_set *set;
    CHECK_FAILS(wcast_pool_acquire(producer, 0, &set), WCAST_ERR_TIMEOUT, "its owner is lost");
    wcast_pool *successor = create_pool(3, WCAST_FOREVER);
    for (int stamp = 1; stamp < 4; stamp++)
        CHECK_EQ(get_stamp(successor), stamp);
    CHECK_EQ(free_sets(producer), 3);
    CHECK_OK(wcast_pool_close(successor));
    CHECK_OK(wcast_pool_close(producer));
}

static void check_state(wcast_pool *pool, wc_set_state expected, bool is_held) {
    const wc_storage *storage = storage_of(pool);
    uint64_t holder;
    CHECK_EQ(wc_set_state_of(&storage->segment, wc_pool_control_of(storage), 1, 0, &holder),
             expected);
    CHECK_EQ(holder, is_held ? storage->segment.participant_id : 0);
}

TEST(a_report_can_tell_each_state_of_a_set) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    check_state(pool, WC_SET_FREE, false);
    uint64_t ticket = send_stamped(pool, 1);
    check_state(pool, WC_SET_SENT, false);
    const wcast_buffer_set *set = redeem(pool, ticket);
    check_state(pool, WC_SET_HELD, true);
    CHECK_OK(wcast_buffer_set_put(set));
    check_state(pool, WC_SET_QUEUED, true);
    wcast_buffer_set_release(set);
    check_state(pool, WC_SET_QUEUED, false);
    CHECK_OK(wcast_pool_close(pool));
}

enum { THREADS = 3, PUTS = 2000 };

typedef struct shared_handle {
    wcast_pool *pool;
    atomic_int producers;
    atomic_int deliveries[THREADS * PUTS];
} shared_handle;

static void *produce(void *context) {
    shared_handle *shared = context;
    int first = atomic_fetch_add(&shared->producers, 1) * PUTS;
    for (int stamp = first; stamp < first + PUTS; stamp++) {
        const wcast_buffer_set *set;
        CHECK_OK(wcast_pool_acquire(shared->pool, WCAST_FOREVER, &set));
        stamp_set(set, stamp);
        CHECK_OK(wcast_buffer_set_put(set));
        wcast_buffer_set_release(set);
    }
    return NULL;
}

static void *consume(void *context) {
    shared_handle *shared = context;
    int next[THREADS] = {0};
    for (const wcast_buffer_set *set;
         wcast_pool_get(shared->pool, WCAST_FOREVER, &set) == WCAST_OK;) {
        int stamp = stamp_of(set);
        wcast_buffer_set_release(set);
        CHECK(stamp >= next[stamp / PUTS]);
        next[stamp / PUTS] = stamp + 1;
        atomic_fetch_add(&shared->deliveries[stamp], 1);
    }
    CHECK(wcast_peer_finished());
    return NULL;
}

TEST(threads_get_each_set_once_and_each_producers_sets_in_order) {
    static shared_handle shared;
    pthread_t producers[THREADS], consumers[THREADS];
    shared.pool = create_pool(5, WCAST_FOREVER);
    for (int i = 0; i < THREADS; i++) {
        CHECK_EQ(pthread_create(&producers[i], NULL, produce, &shared), 0);
        CHECK_EQ(pthread_create(&consumers[i], NULL, consume, &shared), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(producers[i], NULL);
    CHECK_OK(wcast_pool_shutdown(shared.pool));
    for (int i = 0; i < THREADS; i++)
        pthread_join(consumers[i], NULL);
    for (int stamp = 0; stamp < THREADS * PUTS; stamp++)
        CHECK_EQ(shared.deliveries[stamp], 1);
    CHECK_OK(wcast_pool_close(shared.pool));
}
