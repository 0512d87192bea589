/* Who has a segment open, and whether they still live.
 *
 * A participant draws a participant id that is never drawn again, and locks that participant id's
 * byte before it writes the participant id anywhere. So a participant id found in shared memory is
 * alive exactly while its byte is locked, and once dead stays dead. All accesses here are
 * sequentially consistent. */
#ifndef WC_SHM_ROSTER_H
#define WC_SHM_ROSTER_H

#include "shm/segment.h"

/* Participant kinds are each kind's own small numbers. This one has left but still holds
 * something. */
#define WC_PARTICIPANT_NONE 0

/* For segment.c: takes a free or dead entry, and gives it back. */
wcast_status wc_roster_join(wc_segment *segment, uint32_t participant_kind);
void wc_roster_leave(wc_segment *segment);

/* Gives up this handle's participant kind while it keeps its entry. */
void wc_roster_retire(const wc_segment *segment);

/* How many entries a scan must cover. */
static inline size_t wc_roster_size(const wc_segment *segment) {
    uint64_t used = atomic_load(&segment->header->entries_used);
    return used < WCAST_MAX_PARTICIPANTS ? used : WCAST_MAX_PARTICIPANTS;
}

/* One system call, unless the participant id is 0 or this handle's. */
bool wc_roster_alive(const wc_segment *segment, uint64_t participant_id);

/* Whether another handle of this process has the participant id. Pids cannot tell, across
 * namespaces. */
bool wc_roster_is_here(const wc_segment *segment, uint64_t participant_id);

/* Whether another live handle has that participant kind. One system call. */
bool wc_roster_any(const wc_segment *segment, uint32_t participant_kind);

/* How many participants live. One system call for each. */
uint32_t wc_roster_count_alive(const wc_segment *segment);

/* Frees the entry and zeroes its words if its holder is dead, and says whether it did. */
bool wc_roster_reap(const wc_segment *segment, wc_entry *entry);

/* The pid that a participant id's holder gave, for a message. */
int wc_roster_pid(const wc_segment *segment, uint64_t participant_id);

/* A robust lock is a shared word with its holder's participant id, or 0: a lock that a death cannot
 * leave shut. */
typedef enum wc_robust_result {
    WC_ROBUST_BUSY,
    WC_ROBUST_TAKEN,
    WC_ROBUST_RECOVERED /* taken from the dead, whose work may be half done */
} wc_robust_result;

wc_robust_result wc_robust_trylock(const wc_segment *segment, _Atomic uint64_t *lock);

/* Does nothing unless this handle holds it. */
void wc_robust_unlock(const wc_segment *segment, _Atomic uint64_t *lock);

/* Whether `participant_id` owns the segment and lives. */
static inline bool wc_owned_by(const wc_segment *segment, uint64_t participant_id) {
    return atomic_load(&segment->header->owner) == participant_id &&
           wc_roster_alive(segment, participant_id);
}

static inline bool wc_owner_alive(const wc_segment *segment) {
    return wc_roster_alive(segment, atomic_load(&segment->header->owner));
}

#endif
