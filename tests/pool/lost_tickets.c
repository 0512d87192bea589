/* What becomes of a set whose ticket may never arrive. */
#include "sets.h"

/* Makes it seem that everything so far happened that much earlier. */
static void let_time_pass(wcast_pool *pool, int seconds) {
    const wc_storage *storage = storage_of(pool);
    wc_pool_control *control = wc_pool_control_of(storage);
    control->first_restart_ns -= seconds * WCAST_SECOND;
    control->last_restart_ns -= seconds * WCAST_SECOND;
    for (uint32_t i = 0; i < wc_set_count(storage) * WCAST_MAX_HOLDS; i++)
        control->sets[i / WCAST_MAX_HOLDS].sent_ns[i % WCAST_MAX_HOLDS] -= seconds * WCAST_SECOND;
}

static bool interrupt_at_once(void *unused) {
    (void)unused;
    return true;
}

/* Whether an acquire with no timeout gets a set before it has slept for long. */
static bool acquires_without_timeout(wcast_pool *pool) {
    const wcast_buffer_set *set;
    wcast_set_interrupt_check(interrupt_at_once, NULL);
    wcast_status status = wcast_pool_acquire(pool, WCAST_FOREVER, &set);
    wcast_set_interrupt_check(NULL, NULL);
    CHECK(status == WCAST_OK || status == WCAST_ERR_INTERRUPTED);
    wcast_buffer_set_release(set);
    return status == WCAST_OK;
}

TEST(tickets_lost_in_a_restart_come_back_within_30_s_whatever_the_timeouts) {
    const int64_t expiry_ns = 86400 * WCAST_SECOND;
    wcast_pool *consumer = create_pool(2, expiry_ns), *worker = attach_pool();
    uint64_t lost = send_stamped(worker, 1), kept = send_stamped(worker, 2);
    CHECK_OK(wcast_pool_abandon(consumer));
    let_time_pass(worker, 100);
    CHECK(!acquires_without_timeout(worker));

    consumer = create_pool(2, expiry_ns);
    CHECK(!acquires_without_timeout(worker));
    let_time_pass(worker, 15);
    CHECK_OK(wcast_pool_close(attach_pool())); /* does not begin the period again */
    wcast_buffer_set_release(redeem(consumer, kept));
    uint64_t fresh = send_stamped(worker, 3);
    let_time_pass(worker, 14);
    CHECK(acquires_without_timeout(worker));
    const wcast_buffer_set *set;
    CHECK_FAILS(wcast_pool_redeem(consumer, lost, &set), WCAST_ERR_INVALID, "expired");

    send_stamped(worker, 4);
    let_time_pass(worker, 100);
    CHECK(!acquires_without_timeout(worker));
    wcast_buffer_set_release(redeem(consumer, fresh));
    CHECK_OK(wcast_pool_close(consumer));
    CHECK_OK(wcast_pool_close(worker));
}

TEST(a_creator_that_only_starts_the_job_is_no_restart) {
    wcast_pool *creator = create_pool(1, 600 * WCAST_SECOND), *worker = attach_pool();
    uint64_t ticket = send_stamped(worker, 1);
    CHECK_OK(wcast_pool_close(creator));
    wcast_pool *consumer = attach_pool();
    let_time_pass(worker, 100);
    CHECK_EQ(free_sets(worker), 0);
    wcast_buffer_set_release(redeem(consumer, ticket));
    CHECK_OK(wcast_pool_close(consumer));
    CHECK_OK(wcast_pool_close(worker));
}

TEST(tickets_fit_an_int64_however_many_are_issued) {
    enum { SETS = 3 };
    static const uint64_t ids[] = {1, INT64_MAX, UINT64_MAX};
    static const uint64_t generations[] = {0, INT64_MAX / SETS - 2, UINT64_C(1) << 63};
    wcast_pool *pool = create_pool(SETS, WCAST_FOREVER);
    const wcast_buffer_set *others[2] = {acquire(pool), acquire(pool)}, *set;
    for (int i = 0; i < 9; i++) {
        storage_of(pool)->body->id = ids[i / 3];
        wc_set_at(storage_of(pool), SETS - 1)->generations = generations[i % 3];
        for (int stamp = 0; stamp < 4; stamp++) {
            uint64_t ticket = send_stamped(pool, stamp);
            CHECK(ticket <= INT64_MAX);
            CHECK_FAILS(wcast_pool_redeem(pool, ticket | UINT64_C(1) << 63, &set),
                        WCAST_ERR_INVALID, "not one of this pool's");
            set = redeem(pool, ticket);
            CHECK_EQ(stamp_of(set), stamp);
            wcast_buffer_set_release(set);
        }
    }
    wcast_buffer_set_release(others[0]);
    wcast_buffer_set_release(others[1]);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(a_gone_senders_set_is_spilled_and_can_be_recovered_once) {
    wcast_pool *pool = create_spilling_pool(2), *sender = attach_pool();
    uint64_t late = send_stamped(sender, 1), lost = send_stamped(sender, 2);
    copy recovered = copy_create(WCAST_HOST);
    const wcast_buffer_set *set;
    CHECK_EQ(free_sets(pool), 0);
    CHECK_FAILS(wcast_pool_recover(pool, lost, recovered.tensors, 2, NULL), WCAST_ERR_NOT_FOUND,
                "not spilled");
    CHECK_OK(wcast_pool_close(sender));
    CHECK_EQ(free_sets(pool), 2);
    CHECK_FAILS(wcast_pool_redeem(pool, late, &set), WCAST_ERR_INVALID, "stale");
    CHECK_OK(wcast_pool_recover(pool, late, recovered.tensors, 2, NULL));
    check_stamp(recovered.tensors, 1);
    CHECK_FAILS(wcast_pool_recover(pool, late, recovered.tensors, 2, NULL), WCAST_ERR_NOT_FOUND,
                "recovered already");
    copy_free(&recovered);
    CHECK_OK(wcast_pool_close(pool));
}
