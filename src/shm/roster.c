/* Badges, entries and batons. An entry is itself a baton, so reaping needs no other lock. */
#include "shm/roster.h"

#include <unistd.h>

/* A badge is a serial number and the index of its holder's entry. */
static uint64_t serial_of(uint64_t badge) {
    return badge / WCAST_MAX_PARTICIPANTS;
}

static wc_entry *entry_of(const wc_segment *segment, uint64_t badge) {
    return &segment->header->roster[badge % WCAST_MAX_PARTICIPANTS];
}

bool wc_roster_alive(const wc_segment *segment, uint64_t badge) {
    if (badge == 0 || badge == segment->badge)
        return badge != 0;
    return wc_lock_probe(&segment->locks, WC_BYTE_BADGE(serial_of(badge))) != WC_UNHELD;
}

bool wc_roster_is_here(const wc_segment *segment, uint64_t badge) {
    return wc_lock_is_here(&segment->locks, WC_BYTE_BADGE(serial_of(badge)));
}

bool wc_roster_any(const wc_segment *segment, uint32_t duty) {
    return wc_lock_probe(&segment->locks, WC_BYTE_DUTY(duty)) != WC_UNHELD;
}

int wc_roster_pid(const wc_segment *segment, uint64_t badge) {
    return atomic_load(&entry_of(segment, badge)->pid);
}

wc_baton_result wc_baton_take(const wc_segment *segment, _Atomic uint64_t *baton) {
    uint64_t holder = 0;
    while (!atomic_compare_exchange_strong(baton, &holder, segment->badge))
        if (wc_roster_alive(segment, holder))
            return WC_BATON_BUSY;
    return holder ? WC_BATON_RECOVERED : WC_BATON_TAKEN;
}

void wc_baton_drop(const wc_segment *segment, _Atomic uint64_t *baton) {
    uint64_t holder = segment->badge;
    atomic_compare_exchange_strong(baton, &holder, 0);
}

static void wipe(wc_entry *entry) {
    atomic_store(&entry->duty, WC_DUTY_NONE);
    for (int i = 0; i < WC_ENTRY_WORDS; i++)
        atomic_store(&entry->words[i], 0);
}

bool wc_roster_reap(const wc_segment *segment, wc_entry *entry) {
    uint64_t holder = atomic_load(&entry->badge);
    if (holder == 0 || wc_roster_alive(segment, holder) ||
        !atomic_compare_exchange_strong(&entry->badge, &holder, segment->badge))
        return false;
    wipe(entry);
    atomic_store(&entry->badge, 0);
    return true;
}

/* Free entries come first, since finding them costs no system call. The dead are reused before
 * the roster grows, since every publish scans all that was ever used. */
static wc_entry *take_entry(wc_segment *segment, uint64_t serial) {
    size_t used = wc_roster_size(segment);
    for (size_t step = 0; step < used + WCAST_MAX_PARTICIPANTS; step++) {
        size_t index = step < used ? step : step - used;
        wc_entry *entry = &segment->header->roster[index];
        if (step < used && atomic_load(&entry->badge) != 0)
            continue;
        segment->badge = serial * WCAST_MAX_PARTICIPANTS + index;
        if (wc_baton_take(segment, &entry->badge) != WC_BATON_BUSY)
            return entry;
    }
    return NULL;
}

wcast_status wc_roster_join(wc_segment *segment, uint32_t duty) {
    wc_segment_header *header = segment->header;
    uint64_t serial = atomic_fetch_add(&header->badges, 1) + 1;
    wcast_status status = serial == 0 || serial > serial_of(UINT64_MAX)
                              ? WCAST_ERR_EXISTS
                              : wc_lock(&segment->locks, WC_BYTE_BADGE(serial), WC_EXCLUSIVE);
    if (status == WCAST_OK)
        status = wc_lock(&segment->locks, WC_BYTE_DUTY(duty), WC_SHARED);
    if (status == WCAST_ERR_EXISTS)
        return wc_fail(WCAST_ERR_REFUSED, "the roster of %s is damaged", segment->path.text);
    WC_TRY(status);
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
    atomic_store(&entry->duty, duty);
    segment->entry = entry;
    return WCAST_OK;
}

void wc_roster_retire(const wc_segment *segment) {
    uint32_t duty = atomic_exchange(&segment->entry->duty, WC_DUTY_NONE);
    wc_lock(&segment->locks, WC_BYTE_DUTY(duty), WC_UNHELD); /* else it goes with the descriptor */
}

void wc_roster_leave(wc_segment *segment) {
    wipe(segment->entry);
    atomic_store(&segment->entry->badge, 0);
    segment->entry = NULL;
}
