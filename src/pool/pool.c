/* A pool's handle, and the holds that this process has through it. */
#include "pool/acquire.h"
#include "pool/ends.h"
#include "pool/holds.h"
#include "pool/queue.h"
#include "pool/spill.h"
#include "pool/tickets.h"

#include <stdlib.h>

/* This process's side of one hold. Only the thread that took the hold in shared memory fills it in,
 * so it needs no lock. */
typedef struct held_set {
    wcast_buffer_set public;
    wcast_pool *pool;
    wc_hold_id id;
    atomic_uint uses; /* the caller's, and one for each upload in flight */
    atomic_bool is_put;
} held_set;

struct wcast_pool {
    wc_storage storage;
    atomic_size_t references; /* the handle, and each set not yet released */
    wcast_tensor *tensors;    /* of all sets */
    held_set (*held)[WC_HOLD_COUNT];
};

static size_t control_size(const wc_buffer_group *group) {
    if (group->shape.sets > WCAST_MAX_SETS || group->shape.rows != 0)
        return 0;
    return wc_pool_control_size(group->shape.sets);
}

const wc_storage_kind wc_pool_kind = {{"pool", sizeof(wc_storage_body)}, "layout", control_size};

static void drop_reference(wcast_pool *pool) {
    if (atomic_fetch_sub(&pool->references, 1) > 1)
        return;
    wc_storage_close(&pool->storage);
    free(pool->tensors);
    free(pool->held);
    free(pool);
}

static wcast_status describe_sets(wcast_pool *pool) {
    const wc_buffer_group *group = pool->storage.groups;
    size_t count = group->layout.count;
    pool->tensors = calloc(group->shape.sets * count + 1, sizeof *pool->tensors);
    pool->held = calloc(group->shape.sets, sizeof *pool->held);
    if (!pool->tensors || !pool->held)
        return wc_fail_memory();
    for (uint32_t set = 0; set < group->shape.sets; set++)
        wc_layout_describe(&group->layout, "", wc_storage_set(&pool->storage, group, set),
                           WCAST_HOST, pool->tensors + set * count);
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
        drop_reference(*pool);
        *pool = NULL;
    }
    return wc_about(status, "pool", name);
}

static wcast_status create(wc_storage *storage, const char *name, const wcast_tensor *tensors,
                           size_t count, const wcast_pool_options *given) {
    wcast_pool_options options = WCAST_POOL_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    if (options.sets == 0 || options.sets > WCAST_MAX_SETS)
        return wc_fail(options.sets ? WCAST_ERR_LIMIT : WCAST_ERR_INVALID,
                       "it can have 1 to %d sets, not %u", WCAST_MAX_SETS, options.sets);
    wc_buffer_group group = {.shape.sets = options.sets};
    if (count == 0)
        return wc_fail(WCAST_ERR_INVALID, "a set needs at least one tensor");
    WC_TRY(wc_layout_create_untied(&group.layout, tensors, count));
    wcast_status status =
        wc_storage_create(storage, &wc_pool_kind, name, &group, 1, options.timeout_ns);
    wc_layout_free(&group.layout);
    WC_TRY(status);
    atomic_store(&wc_pool_control_of(storage)->expiry_ns, options.expiry_ns);
    atomic_store(&wc_pool_control_of(storage)->spills, options.spills);
    wc_pool_take_role(storage, WC_POOL_OWNER);
    atomic_store(&wc_pool_control_of(storage)->is_shut_down, false);
    wc_tickets_detect_restart(storage, true);
    return wc_storage_announce(storage);
}

static wcast_status attach(wc_storage *storage, const char *name, int64_t timeout_ns) {
    WC_TRY(wc_storage_open(storage, &wc_pool_kind, name, timeout_ns));
    wc_tickets_detect_restart(storage, false);
    return WCAST_OK;
}

wcast_status wcast_pool_create(const char *name, const wcast_tensor *tensors, size_t count,
                               const wcast_pool_options *options, wcast_pool **pool) {
    WC_TRY(start_opening(pool));
    return finish_opening(name, create(&(*pool)->storage, name, tensors, count, options), pool);
}

wcast_status wcast_pool_attach(const char *name, int64_t timeout_ns, wcast_pool **pool) {
    WC_TRY(start_opening(pool));
    return finish_opening(name, attach(&(*pool)->storage, name, timeout_ns), pool);
}

static wcast_status usable(const wcast_pool *pool) {
    WC_REQUIRE(pool);
    return wc_storage_report(&pool->storage, wc_segment_usable(&pool->storage.segment));
}

wcast_status wcast_pool_describe(wcast_pool *pool, wcast_pool_info *info) {
    WC_TRY(usable(pool));
    WC_REQUIRE(info);
    const wc_buffer_group *group = pool->storage.groups;
    *info = (wcast_pool_info){wc_ticket_of(&pool->storage, 0, 0), group->shape.sets,
                              group->layout.count, group->layout.tensors};
    return WCAST_OK;
}

wcast_status wcast_pool_pin(wcast_pool *pool, wcast_device device) {
    WC_TRY(usable(pool));
    return wc_storage_report(&pool->storage, wc_storage_pin(&pool->storage, device));
}

static wcast_status check_call(const wcast_pool *pool, const wcast_buffer_set **set) {
    WC_REQUIRE(set);
    *set = NULL;
    return usable(pool);
}

static const wcast_buffer_set *new_held_set(wcast_pool *pool, wc_hold_id id) {
    size_t count = pool->storage.groups->layout.count;
    held_set *held = &pool->held[id.set][id.hold];
    *held = (held_set){{id.set, count, pool->tensors + id.set * count}, pool, id, 1, false};
    atomic_fetch_add(&pool->references, 1);
    return &held->public;
}

wcast_status wcast_pool_acquire(wcast_pool *pool, int64_t timeout_ns,
                                const wcast_buffer_set **set) {
    wc_hold_id id;
    WC_TRY(check_call(pool, set));
    WC_TRY(wc_storage_report(&pool->storage, wc_acquire(&pool->storage, timeout_ns, &id)));
    *set = new_held_set(pool, id);
    return WCAST_OK;
}

wcast_status wcast_pool_get(wcast_pool *pool, int64_t timeout_ns, const wcast_buffer_set **set) {
    wc_hold_id id;
    WC_TRY(check_call(pool, set));
    WC_TRY(wc_storage_report(&pool->storage, wc_queue_get(&pool->storage, timeout_ns, &id)));
    *set = new_held_set(pool, id);
    return WCAST_OK;
}

wcast_status wcast_pool_redeem(wcast_pool *pool, uint64_t ticket, const wcast_buffer_set **set) {
    wc_hold_id id;
    WC_TRY(check_call(pool, set));
    WC_TRY(wc_storage_report(&pool->storage, wc_ticket_redeem(&pool->storage, ticket, &id)));
    *set = new_held_set(pool, id);
    return WCAST_OK;
}

wcast_status wcast_pool_recover(wcast_pool *pool, uint64_t ticket, const wcast_tensor *tensors,
                                size_t count, void *stream) {
    WC_TRY(usable(pool));
    return wc_storage_report(&pool->storage,
                             wc_spill_recover(&pool->storage, ticket, tensors, count, stream));
}

wcast_status wcast_pool_shutdown(wcast_pool *pool) {
    WC_TRY(usable(pool));
    wc_pool_shut_down(&pool->storage);
    return WCAST_OK;
}

static wcast_status leave(wcast_pool *pool, bool finished) {
    if (!pool || !pool->storage.segment.locks.open)
        return WCAST_OK;
    wc_segment *segment = &pool->storage.segment;
    wcast_status status =
        wc_storage_report(&pool->storage, wc_storage_drain(&pool->storage, WCAST_FOREVER));
    uint64_t roles = wc_pool_leave_roles(&pool->storage, finished);
    if (finished && !(roles & WC_POOL_REDEEMER))
        wc_tickets_excuse(&pool->storage);
    wc_robust_unlock(segment, &segment->header->owner);
    drop_reference(pool);
    return status;
}

wcast_status wcast_pool_close(wcast_pool *pool) {
    return leave(pool, true);
}

wcast_status wcast_pool_abandon(wcast_pool *pool) {
    return leave(pool, false);
}

static wcast_status put_once(held_set *held) {
    if (atomic_exchange(&held->is_put, true))
        return wc_fail(WCAST_ERR_INVALID, "set %u has been put already", held->id.set);
    wcast_status status = wc_queue_put(&held->pool->storage, held->id);
    if (status != WCAST_OK)
        atomic_store(&held->is_put, false);
    return status;
}

wcast_status wcast_buffer_set_put(const wcast_buffer_set *set) {
    WC_REQUIRE(set);
    held_set *held = (held_set *)set;
    WC_TRY(usable(held->pool));
    return wc_storage_report(&held->pool->storage, put_once(held));
}

wcast_status wcast_buffer_set_send(const wcast_buffer_set *set, uint64_t *ticket) {
    WC_REQUIRE(set && ticket);
    const wcast_pool *pool = ((const held_set *)set)->pool;
    WC_TRY(usable(pool));
    return wc_storage_report(&pool->storage, wc_ticket_send(&pool->storage, set->index, ticket));
}

/* Drops the hold after its last use. This is also the completion of an upload. */
static void end_use(void *context, bool ok) {
    (void)ok;
    held_set *held = context;
    if (atomic_fetch_sub(&held->uses, 1) == 1)
        wc_hold_drop(&held->pool->storage, held->id);
}

wcast_status wcast_buffer_set_upload(const wcast_buffer_set *set, const wcast_tensor *tensors,
                                     size_t count, void *stream) {
    WC_REQUIRE(set);
    held_set *held = (held_set *)set;
    wc_storage *storage = &held->pool->storage;
    WC_TRY(usable(held->pool));
    wc_set_copy copy = {.group = storage->groups,
                        .set = set->index,
                        .direction = WC_OUT_OF_SLOT,
                        .tensors = tensors,
                        .count = count,
                        .stream = stream,
                        .completion = {end_use, held}};
    atomic_fetch_add(&held->uses, 1);
    wcast_status status = wc_storage_copy(storage, &copy);
    if (status != WCAST_OK)
        end_use(held, false);
    return wc_storage_report(storage, status);
}

wcast_status wcast_buffer_set_write(const wcast_buffer_set *set, const wcast_tensor *tensors,
                                    size_t count, void *stream) {
    WC_REQUIRE(set);
    wcast_pool *pool = ((const held_set *)set)->pool;
    wc_storage *storage = &pool->storage;
    WC_TRY(usable(pool));
    wc_set_copy copy = {.group = storage->groups,
                        .set = set->index,
                        .direction = WC_INTO_SLOT,
                        .tensors = tensors,
                        .count = count,
                        .stream = stream};
    WC_TRY(wc_storage_report(storage, wc_storage_copy(storage, &copy)));
    for (size_t i = 0; i < count; i++)
        if (tensors[i].device != WCAST_HOST)
            return wc_storage_report(storage, wc_storage_drain(storage, WCAST_FOREVER));
    return WCAST_OK;
}

wcast_status wcast_buffer_set_flush(const wcast_buffer_set *set, int64_t timeout_ns) {
    WC_REQUIRE(set);
    wcast_pool *pool = ((const held_set *)set)->pool;
    WC_TRY(usable(pool));
    return wc_storage_report(&pool->storage, wc_storage_drain(&pool->storage, timeout_ns));
}

void wcast_buffer_set_release(const wcast_buffer_set *set) {
    held_set *held = (held_set *)set;
    if (!held || !held->pool->storage.segment.locks.open)
        return;
    wcast_pool *pool = held->pool;
    end_use(held, true);
    drop_reference(pool);
}
