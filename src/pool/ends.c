/* A role is unfinished from when a handle uses it until a handle with that role, or the owner,
 * closes normally and leaves no open handle with it. So the role of a process that was killed stays
 * unfinished, and the others wait for its successor. The roster says which of the open handles have
 * which roles. */
#include "pool/ends.h"

static void wake_all(const wc_storage *storage) {
    wc_futex_wake(&storage->body->futex);
    wc_futex_wake(&wc_pool_control_of(storage)->queue_futex);
}

/* A needless write would take the cache line from every other process. */
static void set_bit(_Atomic uint64_t *word, uint64_t bit) {
    if (!(atomic_load(word) & bit))
        atomic_fetch_or(word, bit);
}

void wc_pool_take_role(const wc_storage *storage, uint64_t role) {
    set_bit(&storage->segment.entry->words[WC_POOL_ROLES_WORD], role);
    set_bit(&wc_pool_control_of(storage)->unfinished, role);
}

/* Which of these roles the open handles have. */
static uint64_t roles_in_use(const wc_segment *segment, uint64_t among) {
    uint64_t found = 0;
    for (size_t i = 0; i < wc_roster_size(segment); i++) {
        const wc_entry *entry = &segment->header->roster[i];
        uint64_t roles = atomic_load(&entry->words[WC_POOL_ROLES_WORD]) & among & ~found;
        if (roles && atomic_load(&entry->participant_kind) != WC_PARTICIPANT_NONE &&
            wc_roster_alive(segment, atomic_load(&entry->participant_id)))
            found |= roles;
    }
    return found;
}

/* If two handles finish together, each retires before it looks for others, so at least one of them
 * finds none. */
uint64_t wc_pool_leave_roles(const wc_storage *storage, bool finished) {
    uint64_t roles = atomic_load(&storage->segment.entry->words[WC_POOL_ROLES_WORD]);
    wc_roster_retire(&storage->segment);
    if (finished) {
        uint64_t ended = roles & WC_POOL_OWNER ? UINT64_MAX : roles;
        atomic_fetch_and(&wc_pool_control_of(storage)->unfinished,
                         ~ended | roles_in_use(&storage->segment, ended));
    }
    wake_all(storage);
    return roles;
}

/* A handle that has done nothing yet may be a producer that is still starting. It does not count as
 * a consumer, or a supervisor that only keeps the pool open would keep the producers from ending.
 */
static bool may_have_role(const wc_entry *entry, uint64_t role) {
    uint64_t roles = atomic_load(&entry->words[WC_POOL_ROLES_WORD]);
    return atomic_load(&entry->participant_kind) != WC_PARTICIPANT_NONE &&
           (roles & role || (role == WC_POOL_PRODUCER && !(roles & WC_POOL_CONSUMER)));
}

static bool is_finished(const wc_storage *storage, uint64_t role) {
    return !(atomic_load(&wc_pool_control_of(storage)->unfinished) & (WC_POOL_OWNER | role));
}

bool wc_pool_role_has_ended(const wc_storage *storage, uint64_t role) {
    const wc_segment *segment = &storage->segment;
    if (!is_finished(storage, role))
        return false;
    for (size_t i = 0; i < wc_roster_size(segment); i++) {
        const wc_entry *entry = &segment->header->roster[i];
        if (may_have_role(entry, role) &&
            wc_roster_alive(segment, atomic_load(&entry->participant_id)))
            return false;
    }
    return is_finished(storage, role); /* a handle may have come and died during the scan */
}

void wc_pool_shut_down(const wc_storage *storage) {
    atomic_store(&wc_pool_control_of(storage)->is_shut_down, true);
    wake_all(storage);
}

wcast_status wc_pool_check_running(const wc_storage *storage) {
    if (atomic_load(&wc_pool_control_of(storage)->is_shut_down))
        return wc_fail_peer(true, "it has been shut down");
    return WCAST_OK;
}
