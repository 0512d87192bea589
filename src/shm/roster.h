/* The roster says who has a segment open, and whether they still live. Each open handle is one
 * participant.
 *
 * A participant draws an id that is never drawn again, and locks the byte for that id (see locks.h)
 * before it writes the id anywhere. So the holder of an id found in shared memory is alive exactly
 * while that byte is locked, and once dead stays dead. All accesses are sequentially consistent. */
#ifndef WC_SHM_ROSTER_H
#define WC_SHM_ROSTER_H

#include "shm/segment.h"

/* Each type of object numbers its own kinds of participant, such as publisher and reader, from 1. A
 * participant of no kind has been closed, but still holds something, such as a snapshot's pin. */
#define WC_PARTICIPANT_NONE 0

/* A participant also locks a byte for its kind, unless it is of this one. It is meant for the kind
 * that may come in thousands, since every lock on a file slows all calls on the others. */
#define WC_PARTICIPANT_COMMONEST 1

/* For segment.c: takes a free or dead entry, and gives it back. */
wcast_status wc_roster_join(wc_segment *segment, uint32_t kind);
void wc_roster_leave(wc_segment *segment);

/* Stops this handle from counting as one of its kind. It keeps its entry, and so what it holds. */
void wc_roster_retire(const wc_segment *segment);

/* Makes this handle count as one of another kind. */
wcast_status wc_roster_become(const wc_segment *segment, uint32_t kind);

/* How many entries a scan must cover. */
static inline size_t wc_roster_size(const wc_segment *segment) {
    uint64_t used = atomic_load(&segment->header->entries_used);
    return used < WCAST_MAX_PARTICIPANTS ? used : WCAST_MAX_PARTICIPANTS;
}

/* Whether the holder of an id lives. One system call, unless the id is 0 or this handle's. */
bool wc_roster_alive(const wc_segment *segment, uint64_t id);

/* Whether another handle of this process has the id. Pids cannot tell that, since two PID
 * namespaces may use the same one. */
bool wc_roster_is_here(const wc_segment *segment, uint64_t id);

/* Whether another live handle is of that kind. One system call, and for the commonest kind a scan
 * and another call for each dead one that it meets. */
bool wc_roster_any(const wc_segment *segment, uint32_t kind);

/* Frees the entry and zeroes its words if its holder is dead, and says whether it did. */
bool wc_roster_reap(const wc_segment *segment, wc_entry *entry);

/* The pid that an id's holder gave, for a message. */
int wc_roster_pid(const wc_segment *segment, uint64_t id);

/* A robust lock is a shared word with its holder's participant id, or 0. Anyone may take it from a
 * dead holder, so a death cannot leave it locked. */
typedef enum wc_robust_result {
    WC_ROBUST_BUSY,
    WC_ROBUST_TAKEN,
    WC_ROBUST_RECOVERED /* taken from the dead, whose work may be half done */
} wc_robust_result;

wc_robust_result wc_robust_trylock(const wc_segment *segment, _Atomic uint64_t *lock);

/* Does nothing unless this handle holds it. */
void wc_robust_unlock(const wc_segment *segment, _Atomic uint64_t *lock);

/* Whether `id` owns the segment and lives. */
static inline bool wc_owned_by(const wc_segment *segment, uint64_t id) {
    return atomic_load(&segment->header->owner) == id && wc_roster_alive(segment, id);
}

static inline bool wc_owner_alive(const wc_segment *segment) {
    return wc_roster_alive(segment, atomic_load(&segment->header->owner));
}

#endif
