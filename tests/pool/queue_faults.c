/* A producer and a consumer meet a fault at every step of a put and of a get. The others never wait
 * for them, and no set is lost, shared, got twice or got out of order. */
#include "faults/sweep.h"
#include "sets.h"

enum { SETS = 3, VICTIMS = 1, FIRST_OF_OTHERS = 2 };

typedef struct notes {
    bool has_begun, has_ended; /* the victim's put or get */
    int stamp;                 /* what its get gave */
} notes;

/* A failure that a close reports has been survived as well. */
static void close_pool(wcast_pool *pool) {
    victim_begins("close");
    CHECK(wcast_pool_close(pool) == WCAST_OK || fault_struck(FAULT_FAIL));
}

static void put_a_set(void) {
    notes *shared = sweep_notes();
    wcast_pool *pool;
    const wcast_buffer_set *set;
    SURVIVE(wcast_pool_attach(POOL, 0, &pool));
    SURVIVE(wcast_pool_acquire(pool, 0, &set));
    stamp_set(set, VICTIMS);
    shared->has_begun = true;
    SURVIVE(wcast_buffer_set_put(set));
    shared->has_ended = true;
    wcast_buffer_set_release(set);
    close_pool(pool);
}

/* Passes a set of its own through the queue, and gives how many of the victim's came before it. */
static int pass_a_set(wcast_pool *pool) {
    int victims = 0, stamp;
    put_stamped(pool, FIRST_OF_OTHERS);
    CHECK(free_sets(pool) >= SETS - 2);
    while ((stamp = get_stamp(pool)) == VICTIMS)
        victims++;
    CHECK_EQ(stamp, FIRST_OF_OTHERS);
    CHECK_EQ(get_stamp(pool), -1);
    return victims;
}

static void check_delivered(int times) {
    const notes *shared = sweep_notes();
    CHECK(times >= shared->has_ended && times <= shared->has_begun);
}

static void consumer_with_a_producer(void) {
    wcast_pool *pool = create_pool(SETS, WCAST_FOREVER);
    int times = 0;
    while (victim_run())
        check_delivered(times += pass_a_set(pool));
    check_delivered(times + pass_a_set(pool));
    CHECK_EQ(free_sets(pool), SETS);
    CHECK_OK(wcast_pool_close(pool));
}
SWEEPS(a_producer, consumer_with_a_producer, put_a_set)

static void put_unless_shut_down(void) {
    notes *shared = sweep_notes();
    wcast_pool *pool = attach_pool();
    const wcast_buffer_set *set = acquire(pool);
    stamp_set(set, VICTIMS);
    shared->has_begun = true;
    victim_begins("put");
    shared->has_ended = wcast_buffer_set_put(set) == WCAST_OK;
    shared->has_begun = false;
    wcast_buffer_set_release(set);
    close_pool(pool);
}

/* A put succeeds exactly if the consumer gets the set before it learns of the end. */
static void consumer_who_shuts_down(void) {
    const notes *shared = sweep_notes();
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set;
    bool is_shut_down = false, is_got = false;
    while (victim_run()) {
        if (!shared->has_begun)
            continue;
        CHECK_OK(wcast_pool_shutdown(pool));
        is_shut_down = true;
        for (; wcast_pool_get(pool, 0, &set) == WCAST_OK; is_got = true)
            wcast_buffer_set_release(set);
        CHECK(wcast_peer_finished());
    }
    if (is_shut_down) {
        CHECK_EQ(is_got, shared->has_ended);
        CHECK_FAILS(wcast_pool_get(pool, 0, &set), WCAST_ERR_PEER_LOST, "shut down");
    }
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_producer_is_stopped_across_a_shutdown) {
    sweep(FAULT_STOP, consumer_who_shuts_down, put_unless_shut_down);
}

static void get_a_set(void) {
    notes *shared = sweep_notes();
    wcast_pool *pool;
    const wcast_buffer_set *set;
    SURVIVE(wcast_pool_attach(POOL, 0, &pool));
    shared->has_begun = true;
    SURVIVE(wcast_pool_get(pool, 0, &set));
    shared->stamp = stamp_of(set);
    shared->has_ended = true;
    victim_yield();
    CHECK_EQ(stamp_of(set), shared->stamp);
    wcast_buffer_set_release(set);
    close_pool(pool);
}

/* Keeps two sets queued, in ever other places, and notes the one stamp that it does not get. */
static void rival_of_a_consumer(void) {
    const notes *shared = sweep_notes();
    wcast_pool *pool = create_pool(SETS + 1, WCAST_FOREVER);
    int puts = 1, next = 1, missing = 0;
    for (bool lives = true; lives; lives = victim_run()) {
        CHECK(free_sets(pool) >= SETS - 2);
        if (puts > 1) {
            int stamp = get_stamp(pool);
            if (stamp == next + 1 && missing == 0)
                missing = next++;
            CHECK_EQ(stamp, next++);
        }
        while (puts - next < 2)
            put_stamped(pool, puts++);
    }
    for (; next < puts; next++) {
        if (missing == 0 && free_sets(pool) + puts - next > SETS + 1)
            missing = next;
        else
            CHECK_EQ(get_stamp(pool), next);
    }
    CHECK_EQ(get_stamp(pool), -1);
    CHECK(shared->has_ended ? missing == shared->stamp : missing == 0 || shared->has_begun);
    CHECK_EQ(free_sets(pool), SETS + 1);
    CHECK_OK(wcast_pool_close(pool));
}
SWEEPS(a_consumer, rival_of_a_consumer, get_a_set)

static void get_the_first(void) {
    wcast_pool *pool = attach_pool();
    CHECK(get_stamp(pool) != 2);
    close_pool(pool);
}

/* The older set lands behind the victim's scan, and the newer one ahead of it. */
static void producer_who_overtakes_a_scan(void) {
    wcast_pool *pool = create_pool(2, WCAST_FOREVER);
    while (victim_run()) {
        put_stamped(pool, 1);
        put_stamped(pool, 2);
    }
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_consumer_is_stopped_while_two_sets_are_put) {
    sweep(FAULT_STOP, producer_who_overtakes_a_scan, get_the_first);
}

static void find_no_set_in_use(void) {
    const notes *shared = sweep_notes();
    wcast_pool *pool = attach_pool();
    const wcast_buffer_set *set;
    if (wcast_pool_acquire(pool, 0, &set) == WCAST_OK)
        CHECK(!shared->has_begun);
    wcast_buffer_set_release(set);
    close_pool(pool);
}

/* The only set goes into the queue behind the victim's scan, and perhaps out of it again. */
static void overtake_an_acquirer(bool gets) {
    notes *shared = sweep_notes();
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = NULL;
    while (victim_run()) {
        if (free_sets(pool) == 0)
            continue;
        put_stamped(pool, 1);
        set = gets ? get(pool) : NULL;
        shared->has_begun = true;
    }
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

static void producer_who_overtakes_an_acquirer(void) {
    overtake_an_acquirer(false);
}

static void consumer_who_overtakes_an_acquirer(void) {
    overtake_an_acquirer(true);
}

TEST(an_acquirer_is_stopped_while_a_set_is_put_and_got) {
    sweep(FAULT_STOP, producer_who_overtakes_an_acquirer, find_no_set_in_use);
    sweep(FAULT_STOP, consumer_who_overtakes_an_acquirer, find_no_set_in_use);
}
