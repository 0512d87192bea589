/* A pool's handle, and the holds that this process has through it. */
#include "pool/holds.h"

#include <stdlib.h>

/* Its hold in shared memory makes it one thread's to set up, so it needs no lock. */
typedef struct held_set {
    wcast_buffer_set public;
    wcast_pool *pool;
    wc_hold_id id;
    atomic_uint uses; /* the caller's, and one for each upload in flight */
} held_set;

struct wcast_pool {
    wc_store store;
    atomic_size_t references; /* the handle, and each set not yet released */
    wcast_tensor *tensors;    /* of all sets */
    held_set (*held)[WCAST_MAX_HOLDS];
};

static size_t control_size(const wc_shelf *shelf) {
    if (shelf->shape.sets > WCAST_MAX_SETS || shelf->shape.rows != 0)
        return 0;
    return sizeof(wc_pool_control) + shelf->shape.sets * sizeof(wc_set_control);
}

static const wc_store_kind kind = {{"pool", sizeof(wc_store_body)}, "layout", control_size};

static void let_go(wcast_pool *pool) {
    if (atomic_fetch_sub(&pool->references, 1) > 1)
        return;
    wc_store_close(&pool->store);
    free(pool->tensors);
    free(pool->held);
    free(pool);
}

static wcast_status describe_sets(wcast_pool *pool) {
    const wc_shelf *shelf = pool->store.shelves;
    size_t count = shelf->layout.count;
    pool->tensors = calloc(shelf->shape.sets * count + 1, sizeof *pool->tensors);
    pool->held = calloc(shelf->shape.sets, sizeof *pool->held);
    if (!pool->tensors || !pool->held)
        return wc_fail_memory();
    for (uint32_t set = 0; set < shelf->shape.sets; set++)
        wc_layout_describe(&shelf->layout, "", wc_store_set(&pool->store, shelf, set), WCAST_HOST,
                           pool->tensors + set * count);
    return WCAST_OK;
}

static wcast_status start_opening(wcast_pool **pool) {
    WC_REQUIRE(pool);
    *pool = calloc(1, sizeof **pool);
    if (!*pool)
        return wc_fail_memory();
    atomic_init(&(*pool)->references, 1);
    return WCAST_OK;
}

/* Ends a create or attach whose outcome so far is `status`. */
static wcast_status finish_opening(const char *name, wcast_status status, wcast_pool **pool) {
    if (status == WCAST_OK)
        status = describe_sets(*pool);
    if (status != WCAST_OK) {
        let_go(*pool);
        *pool = NULL;
    }
    return wc_about(status, "pool", name);
}

static wcast_status own(wc_store *store, const char *name, const wcast_tensor *tensors,
                        size_t count, const wcast_pool_options *given) {
    wcast_pool_options options = WCAST_POOL_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    if (options.sets == 0 || options.sets > WCAST_MAX_SETS)
        return wc_fail(options.sets ? WCAST_ERR_LIMIT : WCAST_ERR_INVALID,
                       "it can have 1 to %d sets, not %u", WCAST_MAX_SETS, options.sets);
    wc_shelf shelf = {.shape.sets = options.sets};
    if (count == 0)
        return wc_fail(WCAST_ERR_INVALID, "a set needs at least one tensor");
    WC_TRY(wc_layout_create_untied(&shelf.layout, tensors, count));
    wcast_status status = wc_store_create(store, &kind, name, &shelf, 1, options.timeout_ns);
    wc_layout_free(&shelf.layout);
    WC_TRY(status);
    atomic_store(&wc_pool_control_of(store)->expiry_ns, options.expiry_ns);
    atomic_store(&wc_pool_control_of(store)->is_shut, false);
    wc_holds_note_arrival(store);
    return wc_store_announce(store);
}

static wcast_status attach(wc_store *store, const char *name, int64_t timeout_ns) {
    WC_TRY(wc_store_open(store, &kind, name, timeout_ns));
    wc_holds_note_arrival(store);
    return WCAST_OK;
}

wcast_status wcast_pool_create(const char *name, const wcast_tensor *tensors, size_t count,
                               const wcast_pool_options *options, wcast_pool **pool) {
    WC_TRY(start_opening(pool));
    return finish_opening(name, own(&(*pool)->store, name, tensors, count, options), pool);
}

wcast_status wcast_pool_attach(const char *name, int64_t timeout_ns, wcast_pool **pool) {
    WC_TRY(start_opening(pool));
    return finish_opening(name, attach(&(*pool)->store, name, timeout_ns), pool);
}

static wcast_status usable(const wcast_pool *pool) {
    WC_REQUIRE(pool);
    return wc_store_report(&pool->store, wc_segment_usable(&pool->store.segment));
}

wcast_status wcast_pool_describe(wcast_pool *pool, wcast_pool_info *info) {
    WC_TRY(usable(pool));
    WC_REQUIRE(info);
    const wc_shelf *shelf = pool->store.shelves;
    *info = (wcast_pool_info){atomic_load(&pool->store.body->id), shelf->shape.sets,
                              shelf->layout.count, shelf->layout.tensors};
    return WCAST_OK;
}

wcast_status wcast_pool_pin(wcast_pool *pool, wcast_device device) {
    WC_TRY(usable(pool));
    return wc_store_report(&pool->store, wc_store_pin(&pool->store, device));
}

static wcast_status prepare_holding(const wcast_pool *pool, const wcast_buffer_set **set) {
    WC_REQUIRE(set);
    *set = NULL;
    return usable(pool);
}

static const wcast_buffer_set *hand_out(wcast_pool *pool, wc_hold_id id) {
    size_t count = pool->store.shelves->layout.count;
    held_set *held = &pool->held[id.set][id.hold];
    *held = (held_set){{id.set, count, pool->tensors + id.set * count}, pool, id, 1};
    atomic_fetch_add(&pool->references, 1);
    return &held->public;
}

wcast_status wcast_pool_acquire(wcast_pool *pool, int64_t timeout_ns,
                                const wcast_buffer_set **set) {
    wc_hold_id id;
    WC_TRY(prepare_holding(pool, set));
    WC_TRY(wc_store_report(&pool->store, wc_hold_acquire(&pool->store, timeout_ns, &id)));
    *set = hand_out(pool, id);
    return WCAST_OK;
}

wcast_status wcast_pool_redeem(wcast_pool *pool, uint64_t ticket, const wcast_buffer_set **set) {
    wc_hold_id id;
    WC_TRY(prepare_holding(pool, set));
    WC_TRY(wc_store_report(&pool->store, wc_hold_redeem(&pool->store, ticket, &id)));
    *set = hand_out(pool, id);
    return WCAST_OK;
}

wcast_status wcast_pool_shutdown(wcast_pool *pool) {
    WC_TRY(usable(pool));
    atomic_store(&wc_pool_control_of(&pool->store)->is_shut, true);
    wc_bell_ring(&pool->store.body->bell);
    return WCAST_OK;
}

wcast_status wcast_pool_close(wcast_pool *pool) {
    if (!pool || !pool->store.segment.locks.open)
        return WCAST_OK;
    wc_segment *segment = &pool->store.segment;
    wcast_status status =
        wc_store_report(&pool->store, wc_store_drain(&pool->store, WCAST_FOREVER));
    wc_baton_drop(segment, &segment->header->owner);
    wc_roster_retire(segment);
    let_go(pool);
    return status;
}

wcast_status wcast_buffer_set_send(const wcast_buffer_set *set, uint64_t *ticket) {
    WC_REQUIRE(set && ticket);
    const wcast_pool *pool = ((const held_set *)set)->pool;
    WC_TRY(usable(pool));
    return wc_store_report(&pool->store, wc_hold_send(&pool->store, set->index, ticket));
}

/* Also an upload's completion, which the store's close waits for. */
static void end_use(void *context, bool ok) {
    (void)ok;
    held_set *held = context;
    if (atomic_fetch_sub(&held->uses, 1) == 1)
        wc_hold_drop(&held->pool->store, held->id);
}

wcast_status wcast_buffer_set_upload(const wcast_buffer_set *set, const wcast_tensor *tensors,
                                     size_t count, void *stream) {
    WC_REQUIRE(set);
    held_set *held = (held_set *)set;
    wc_store *store = &held->pool->store;
    WC_TRY(usable(held->pool));
    wc_set_copy copy = {.shelf = store->shelves,
                        .set = set->index,
                        .direction = WC_OUT_OF_SLOT,
                        .tensors = tensors,
                        .count = count,
                        .stream = stream,
                        .completion = {end_use, held}};
    atomic_fetch_add(&held->uses, 1);
    wcast_status status = wc_store_copy(store, &copy);
    if (status != WCAST_OK)
        end_use(held, false);
    return wc_store_report(store, status);
}

wcast_status wcast_buffer_set_flush(const wcast_buffer_set *set, int64_t timeout_ns) {
    WC_REQUIRE(set);
    wcast_pool *pool = ((const held_set *)set)->pool;
    WC_TRY(usable(pool));
    return wc_store_report(&pool->store, wc_store_drain(&pool->store, timeout_ns));
}

void wcast_buffer_set_release(const wcast_buffer_set *set) {
    held_set *held = (held_set *)set;
    if (!held || !held->pool->store.segment.locks.open)
        return;
    wcast_pool *pool = held->pool;
    end_use(held, true);
    let_go(pool);
}
