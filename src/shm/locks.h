/* Locks that the kernel drops when their holder dies. They are the library's only way to know who
 * is alive: it uses no pids and no heartbeats.
 *
 * They are open-file-description locks on single bytes of a segment's file; the bytes' contents
 * play no part. A forked child would keep them alive, so the descriptor is never mapped and a
 * fork handler closes it in the child. */
#ifndef WC_SHM_LOCKS_H
#define WC_SHM_LOCKS_H

#include "shm/file.h"

/* Which byte stands for what: segment.h explains the first, roster.h the next two and
 * device/memory.h the last two. The lifetime byte is the same in every layout version, so that no
 * release removes another's live segment. */
#define WC_BYTE_LIFETIME 0
#define WC_BYTE_PARTICIPANT_KIND(participant_kind) (1 + (uint64_t)(participant_kind))
#define WC_BYTE_PARTICIPANT_ID(serial) ((UINT64_C(1) << 56) + (serial))
#define WC_BYTE_LEASE(id) ((UINT64_C(1) << 57) + ((id) >> 8))
#define WC_BYTE_EXPORT(id) ((UINT64_C(1) << 58) + ((id) >> 8))

typedef enum wc_hold { WC_UNHELD, WC_SHARED, WC_EXCLUSIVE } wc_hold;

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_locks {
    bool open; /* false in a forked child */
    int fd;
    struct wc_locks *next, **link;
} wc_locks;

wcast_status wc_locks_open(wc_locks *locks, const wc_path *path, bool create);

/* Drops every lock. Harmless if it is not open. */
void wc_locks_close(wc_locks *locks);

/* Takes, changes or drops a lock without waiting. WCAST_ERR_EXISTS, with no message, if another
 * descriptor's lock is in the way. */
wcast_status wc_lock(const wc_locks *locks, uint64_t byte, wc_hold hold);

/* How other descriptors hold the byte. If the kernel will not say, the holder is taken to live. */
wc_hold wc_lock_probe(const wc_locks *locks, uint64_t byte);

/* Whether another descriptor of this process holds the byte exclusively. It is slow. */
bool wc_lock_is_here(const wc_locks *locks, uint64_t byte);

/* A process-wide mutex for short changes to global lists. No child inherits it locked. */
void wc_process_lock(void);
void wc_process_unlock(void);

#endif
