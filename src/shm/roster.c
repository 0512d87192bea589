/* Participant ids, entries and robust locks. An entry is itself a robust lock, so reaping needs no
 * other lock. */
#include "shm/roster.h"

#include <unistd.h>

/* A participant id is a serial number and the index of its holder's entry. */
static uint64_t serial_of(uint64_t id) {
    return id / WCAST_MAX_PARTICIPANTS;
}

static wc_entry *entry_of(const wc_segment *segment, uint64_t id) {
    return &segment->header->roster[id % WCAST_MAX_PARTICIPANTS];
}

bool wc_roster_alive(const wc_segment *segment, uint64_t id) {
    if (id == 0 || id == segment->participant_id)
        return id != 0;
    return wc_lock_probe(&segment->locks, WC_BYTE_PARTICIPANT_ID(serial_of(id))) != WC_UNHELD;
}

bool wc_roster_is_here(const wc_segment *segment, uint64_t id) {
    return wc_lock_is_here(&segment->locks, WC_BYTE_PARTICIPANT_ID(serial_of(id)));
}

bool wc_roster_any(const wc_segment *segment, uint32_t kind) {
    if (kind != WC_PARTICIPANT_COMMONEST)
        return wc_lock_probe(&segment->locks, WC_BYTE_PARTICIPANT_KIND(kind)) != WC_UNHELD;
    for (size_t i = 0; i < wc_roster_size(segment); i++) {
        const wc_entry *entry = &segment->header->roster[i];
        uint64_t id = atomic_load(&entry->participant_id);
        if (entry != segment->entry && atomic_load(&entry->participant_kind) == kind &&
            wc_roster_alive(segment, id))
            return true;
    }
    return false;
}

int wc_roster_pid(const wc_segment *segment, uint64_t id) {
    return atomic_load(&entry_of(segment, id)->pid);
}

wc_robust_result wc_robust_trylock(const wc_segment *segment, _Atomic uint64_t *lock) {
    uint64_t holder = 0;
    while (!atomic_compare_exchange_strong(lock, &holder, segment->participant_id))
        if (wc_roster_alive(segment, holder))
            return WC_ROBUST_BUSY;
    return holder ? WC_ROBUST_RECOVERED : WC_ROBUST_TAKEN;
}

void wc_robust_unlock(const wc_segment *segment, _Atomic uint64_t *lock) {
    uint64_t holder = segment->participant_id;
    atomic_compare_exchange_strong(lock, &holder, 0);
}

static void wipe(wc_entry *entry) {
    atomic_store(&entry->participant_kind, WC_PARTICIPANT_NONE);
    for (int i = 0; i < WC_ENTRY_WORDS; i++)
        atomic_store(&entry->words[i], 0);
}

bool wc_roster_reap(const wc_segment *segment, wc_entry *entry) {
    uint64_t holder = atomic_load(&entry->participant_id);
    if (holder == 0 || wc_roster_alive(segment, holder) ||
        !atomic_compare_exchange_strong(&entry->participant_id, &holder, segment->participant_id))
        return false;
    wipe(entry);
    atomic_store(&entry->participant_id, 0);
    return true;
}

static wc_entry *take_free_entry(wc_segment *segment, uint64_t serial, size_t count) {
    for (size_t index = 0; index < count; index++) {
        wc_entry *entry = &segment->header->roster[index];
        uint64_t nobody = 0;
        segment->participant_id = serial * WCAST_MAX_PARTICIPANTS + index;
        if (atomic_load(&entry->participant_id) == 0 &&
            atomic_compare_exchange_strong(&entry->participant_id, &nobody,
                                           segment->participant_id))
            return entry;
    }
    return NULL;
}

/* Every publish scans all entries that were ever used, so the roster should not fill up with the
 * dead. But to find them takes a probe for each entry, and each probe searches all the file's
 * locks. So the dead are reaped only when the roster is about to outgrow a power of two, or is
 * full. */
static wc_entry *take_entry(wc_segment *segment, uint64_t serial) {
    size_t used = wc_roster_size(segment);
    size_t limit = used != 0 && (used & (used - 1)) == 0 ? used : WCAST_MAX_PARTICIPANTS;
    wc_entry *entry = take_free_entry(segment, serial, limit);
    if (entry)
        return entry;
    for (size_t i = 0; i < limit; i++)
        wc_roster_reap(segment, &segment->header->roster[i]);
    return take_free_entry(segment, serial, WCAST_MAX_PARTICIPANTS);
}

/* Nobody holds a byte against a participant, unless the file was tampered with. */
static wcast_status check_lock(const wc_segment *segment, wcast_status status) {
    if (status == WCAST_ERR_EXISTS)
        return wc_fail(WCAST_ERR_REFUSED, "the roster of %s is damaged", segment->path.text);
    return status;
}

static wcast_status lock_kind(const wc_segment *segment, uint32_t kind) {
    if (kind == WC_PARTICIPANT_COMMONEST)
        return WCAST_OK;
    return check_lock(segment, wc_lock(&segment->locks, WC_BYTE_PARTICIPANT_KIND(kind), WC_SHARED));
}

wcast_status wc_roster_join(wc_segment *segment, uint32_t kind) {
    wc_segment_header *header = segment->header;
    uint64_t serial = atomic_fetch_add(&header->ids_issued, 1) + 1;
    wcast_status status =
        serial == 0 || serial > serial_of(UINT64_MAX)
            ? WCAST_ERR_EXISTS
            : wc_lock(&segment->locks, WC_BYTE_PARTICIPANT_ID(serial), WC_EXCLUSIVE);
    WC_TRY(check_lock(segment, status));
    WC_TRY(lock_kind(segment, kind));
    wc_entry *entry = take_entry(segment, serial);
    if (!entry)
        return wc_fail(WCAST_ERR_LIMIT, "it already has the limit of %d participants",
                       WCAST_MAX_PARTICIPANTS);
    wipe(entry);
    uint64_t needed = (uint64_t)(entry - header->roster) + 1;
    uint64_t used = atomic_load(&header->entries_used);
    while (used < needed && !atomic_compare_exchange_weak(&header->entries_used, &used, needed)) {
    }
    atomic_store(&entry->pid, getpid());
    atomic_store(&entry->participant_kind, kind);
    segment->entry = entry;
    return WCAST_OK;
}

void wc_roster_retire(const wc_segment *segment) {
    uint32_t kind = atomic_exchange(&segment->entry->participant_kind, WC_PARTICIPANT_NONE);
    if (kind > WC_PARTICIPANT_COMMONEST) /* if this fails, the lock goes with the descriptor */
        wc_lock(&segment->locks, WC_BYTE_PARTICIPANT_KIND(kind), WC_UNHELD);
}

wcast_status wc_roster_become(const wc_segment *segment, uint32_t kind) {
    WC_TRY(lock_kind(segment, kind));
    wc_roster_retire(segment);
    atomic_store(&segment->entry->participant_kind, kind);
    return WCAST_OK;
}

void wc_roster_leave(wc_segment *segment) {
    wipe(segment->entry);
    atomic_store(&segment->entry->participant_id, 0);
    segment->entry = NULL;
}
