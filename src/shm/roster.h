/* Who has a segment open, and whether they still live.
 *
 * A participant draws a badge that is never drawn again, and locks that badge's byte before it
 * writes the badge anywhere. So a badge found in shared memory is alive exactly while its byte
 * is locked, and once dead stays dead. All accesses here are sequentially consistent. */
#ifndef WC_SHM_ROSTER_H
#define WC_SHM_ROSTER_H

#include "shm/segment.h"

/* Duties are each kind's own small numbers. This one has left but still holds something. */
#define WC_DUTY_NONE 0

/* For segment.c: takes a free or dead entry, and gives it back. */
wcast_status wc_roster_join(wc_segment *segment, uint32_t duty);
void wc_roster_leave(wc_segment *segment);

/* Gives up this handle's duty while it keeps its entry. */
void wc_roster_retire(const wc_segment *segment);

/* How many entries a scan must cover. */
static inline size_t wc_roster_size(const wc_segment *segment) {
    uint64_t used = atomic_load(&segment->header->entries_used);
    return used < WCAST_MAX_PARTICIPANTS ? used : WCAST_MAX_PARTICIPANTS;
}

/* One system call, unless the badge is 0 or this handle's. */
bool wc_roster_alive(const wc_segment *segment, uint64_t badge);

/* Whether another handle of this process has the badge. Pids cannot tell, across namespaces. */
bool wc_roster_is_here(const wc_segment *segment, uint64_t badge);

/* Whether another live handle has that duty. One system call. */
bool wc_roster_any(const wc_segment *segment, uint32_t duty);

/* Frees the entry and zeroes its words if its holder is dead, and says whether it did. */
bool wc_roster_reap(const wc_segment *segment, wc_entry *entry);

/* The pid that a badge's holder gave, for a message. */
int wc_roster_pid(const wc_segment *segment, uint64_t badge);

/* A baton is a shared word with its holder's badge, or 0: a lock that a death cannot leave shut.
 */
typedef enum wc_baton_result {
    WC_BATON_BUSY,
    WC_BATON_TAKEN,
    WC_BATON_RECOVERED /* taken from the dead, whose work may be half done */
} wc_baton_result;

wc_baton_result wc_baton_take(const wc_segment *segment, _Atomic uint64_t *baton);

/* Does nothing unless this handle holds it. */
void wc_baton_drop(const wc_segment *segment, _Atomic uint64_t *baton);

/* Whether `badge` owns the segment and lives. */
static inline bool wc_owned_by(const wc_segment *segment, uint64_t badge) {
    return atomic_load(&segment->header->owner) == badge && wc_roster_alive(segment, badge);
}

static inline bool wc_owner_alive(const wc_segment *segment) {
    return wc_roster_alive(segment, atomic_load(&segment->header->owner));
}

#endif
