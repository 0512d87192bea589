/* A pool's user, and its creator, meet a fault at every step. No set is lost or shared. */
#include "faults/sweep.h"
#include "sets.h"

enum { SETS = 3, INBOUND = 11, OUTBOUND = 22 };

typedef struct notes {
    uint64_t inbound, outbound; /* tickets; the second is 0 until it is sent */
    bool is_redeemed;
} notes;

static void upload(const wcast_buffer_set *set, int stamp) {
    copy uploaded = copy_create(test_device());
    SURVIVE(wcast_buffer_set_upload(set, uploaded.tensors, 2, NULL));
    check_stamp(uploaded.tensors, stamp);
    copy_free(&uploaded);
}

/* A failure that a close reports has been survived as well. */
static void close_pool(wcast_pool *pool) {
    victim_begins("close");
    CHECK(wcast_pool_close(pool) == WCAST_OK || fault_struck(FAULT_FAIL));
}

static void use_the_pool(void) {
    notes *shared = sweep_notes();
    wcast_pool *pool;
    const wcast_buffer_set *got, *own;
    uint64_t ticket;
    SURVIVE(wcast_pool_attach(POOL, 0, &pool));
    SURVIVE(wcast_pool_redeem(pool, shared->inbound, &got));
    SURVIVE(wcast_pool_acquire(pool, 0, &own));
    stamp_set(own, OUTBOUND);
    SURVIVE(wcast_buffer_set_send(own, &ticket));
    shared->outbound = ticket;
    upload(got, INBOUND);
    wcast_buffer_set_release(got);
    victim_yield();
    check_stamp(own->tensors, OUTBOUND);
    wcast_buffer_set_release(own);
    close_pool(pool);
}

/* Takes the victim's ticket as soon as there is one, and scribbles on every set that is free. */
static void carry_on(wcast_pool *pool) {
    notes *shared = sweep_notes();
    CHECK(free_sets(pool) >= SETS - 2);
    if (!shared->outbound || shared->is_redeemed)
        return;
    const wcast_buffer_set *set = redeem(pool, shared->outbound);
    shared->is_redeemed = true;
    check_stamp(set->tensors, OUTBOUND);
    wcast_buffer_set_release(set);
    CHECK(free_sets(pool) >= SETS - 2);
}

static void owner_with_a_user(void) {
    notes *shared = sweep_notes();
    wcast_pool *pool = create_pool(SETS, WCAST_FOREVER);
    const wcast_buffer_set *set;
    shared->inbound = send_stamped(pool, INBOUND);
    while (victim_run())
        carry_on(pool);
    carry_on(pool);
    if (wcast_pool_redeem(pool, shared->inbound, &set) == WCAST_OK) {
        CHECK(fault_struck(FAULT_KILL));
        check_stamp(set->tensors, INBOUND);
        wcast_buffer_set_release(set);
    }
    CHECK_EQ(free_sets(pool), SETS);
    CHECK_OK(wcast_pool_close(pool));
}
SWEEPS(a_user, owner_with_a_user, use_the_pool)

static void look_for_a_free_set(void) {
    wcast_pool *pool = attach_pool();
    const wcast_buffer_set *set;
    victim_yield();
    victim_begins("acquire");
    CHECK_FAILS(wcast_pool_acquire(pool, 0, &set), WCAST_ERR_TIMEOUT, "a free set");
    close_pool(pool);
}

/* The only set moves from a later hold to an earlier one, behind the victim's scan. */
static void holder_who_passes_a_set_on(void) {
    wcast_pool *pool = create_pool(1, WCAST_FOREVER);
    const wcast_buffer_set *set = redeem(pool, send_stamped(pool, 1));
    for (int turn = 0; victim_run(); turn++) {
        if (turn > 0 || !victim_is_stopped()) {
            uint64_t ticket;
            CHECK_OK(wcast_buffer_set_send(set, &ticket));
            wcast_buffer_set_release(set);
            set = redeem(pool, ticket);
        }
    }
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

TEST(an_acquirer_is_stopped_while_a_set_changes_hands) {
    sweep(FAULT_STOP, holder_who_passes_a_set_on, look_for_a_free_set);
}

static void spill_a_set(void) {
    wcast_pool *pool;
    const wcast_buffer_set *set;
    SURVIVE(wcast_pool_attach(POOL, 0, &pool));
    victim_begins("acquire");
    if (wcast_pool_acquire(pool, 0, &set) == WCAST_OK)
        stamp_set(set, OUTBOUND);
    wcast_buffer_set_release(set);
    close_pool(pool);
}

/* The ticket brings its set's contents exactly once, from the set or from its file. */
static void present(wcast_pool *pool, uint64_t ticket, bool is_first) {
    const wcast_buffer_set *set;
    copy got = copy_create(WCAST_HOST);
    if (wcast_pool_redeem(pool, ticket, &set) == WCAST_OK) {
        CHECK(is_first);
        check_stamp(set->tensors, INBOUND);
        stamp_set(set, OUTBOUND);
        wcast_buffer_set_release(set);
    } else if (wcast_pool_recover(pool, ticket, got.tensors, 2, NULL) == WCAST_OK) {
        CHECK(is_first);
        check_stamp(got.tensors, INBOUND);
    } else {
        CHECK(!is_first);
    }
    copy_free(&got);
}

static void late_redeemer(void) {
    wcast_pool *pool = create_spilling_pool(1), *sender = attach_pool();
    uint64_t ticket = send_stamped(sender, INBOUND);
    CHECK_OK(wcast_pool_abandon(sender));
    bool is_presented = false;
    for (; victim_run(); is_presented = true)
        if (!is_presented)
            present(pool, ticket, true);
    CHECK_EQ(free_sets(pool), 1);
    present(pool, ticket, !is_presented);
    CHECK_OK(wcast_pool_close(pool));
}
SWEEPS(a_spiller, late_redeemer, spill_a_set)

static void create_the_pool(void) {
    wcast_pool *pool;
    const wcast_buffer_set *set;
    SURVIVE(try_create(SETS, WCAST_FOREVER, &pool));
    SURVIVE(wcast_pool_acquire(pool, 0, &set));
    victim_yield();
    close_pool(pool);
    wcast_buffer_set_release(set);
}

static void user_who_succeeds_the_creator(void) {
    wcast_pool *pool = NULL;
    while (victim_run()) {
        wcast_status status = pool ? WCAST_OK : wcast_pool_attach(POOL, 0, &pool);
        CHECK(status == WCAST_OK ? free_sets(pool) >= SETS - 1 : status == WCAST_ERR_TIMEOUT);
    }
    wcast_pool *successor = create_pool(SETS, WCAST_FOREVER);
    CHECK_EQ(free_sets(pool ? pool : successor), SETS);
    CHECK_OK(wcast_pool_close(pool));
    CHECK_OK(wcast_pool_close(successor));
}
SWEEPS(a_creator, user_who_succeeds_the_creator, create_the_pool)
