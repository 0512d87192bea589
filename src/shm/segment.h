/* The named, fixed-size shared memory at the root of every object, and its lifetime.
 *
 * A segment lives while any process holds its lifetime byte shared. Making and removing one need
 * that byte exclusively. A file that nobody holds is what a killed job left, and counts as absent.
 * Whatever depends on the owner's tensors lies in data files, so that a successor can replace those
 * while the segment and its roster stay. */
#ifndef WC_SHM_SEGMENT_H
#define WC_SHM_SEGMENT_H

#include "shm/locks.h"
#include "shm/wait.h"

#include <assert.h>
#include <weightcast/publisher.h>

#define WC_SEGMENT_MAGIC UINT64_C(0x7473616374686777) /* "wghtcast" */
#define WC_LAYOUT_VERSION 7 /* of everything in shared memory; matched exactly */
#define WC_ENTRY_WORDS 6

/* What sort of object a segment is. Objects of all kinds share one space of names. */
typedef struct wc_kind {
    char name[16];
    size_t body_size_bytes;
} wc_kind;

/* One participant's entry in the roster; see roster.h. */
typedef struct wc_entry {
    _Alignas(64) _Atomic uint64_t participant_id; /* 0 if the entry is free */
    _Atomic uint32_t participant_kind;
    _Atomic int32_t pid;                    /* only for messages; maybe another namespace's */
    _Atomic uint64_t words[WC_ENTRY_WORDS]; /* the object's own; 0 on joining */
} wc_entry;
static_assert(sizeof(wc_entry) == 64, "one cache line per participant");

/* The kind's own body follows this header, and starts as zeros. */
typedef struct wc_segment_header {
    uint64_t magic;
    uint64_t layout_version;
    char kind[16];
    _Atomic uint64_t owner;        /* a robust lock; see roster.h */
    _Atomic uint64_t ids_issued;   /* how many were ever given out */
    _Atomic uint64_t entries_used; /* no entry from here on has been taken */
    wc_entry roster[WCAST_MAX_PARTICIPANTS];
} wc_segment_header;
static_assert(sizeof(wc_segment_header) == 64 + 64 * WCAST_MAX_PARTICIPANTS, "shared layout");

/* One handle's hold on a segment. Must not move while open. A zeroed one is closed. */
typedef struct wc_segment {
    wc_segment_header *header;
    void *body;
    wc_entry *entry; /* this handle's own */
    uint64_t participant_id;
    bool observes;
    wc_locks locks;
    wc_mapping mapping;
    wc_path path;
} wc_segment;

/* Makes the segment, or joins a live one whose owner is gone, and becomes its owner.
 * WCAST_ERR_EXISTS if the owner lives. It first removes other dead objects; see reclaim.h. */
wcast_status wc_segment_create(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                               uint32_t participant_kind, wc_wait *wait);

/* The same without becoming its owner. */
wcast_status wc_segment_hold(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                             uint32_t participant_kind, wc_wait *wait);

/* Fails with WCAST_ERR_EXISTS, and names the owner. */
wcast_status wc_segment_fail_owned(const wc_segment *segment);

/* Joins a live segment, waiting for there to be one; with no wait, WCAST_ERR_NOT_FOUND. */
wcast_status wc_segment_open(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                             uint32_t participant_kind, wc_wait *wait);

/* Maps a segment read-only, live or not, and takes no lock and no entry. */
wcast_status wc_segment_observe(wc_segment *segment, const wc_path *path);

/* Fails with WCAST_ERR_NOT_FOUND if an observed segment has been removed. Its name, and those of
 * its data files, may then be another object's. So an observer asks this after it has read them. */
wcast_status wc_segment_check_linked(const wc_segment *segment);

/* Whether a segment is of that kind, and large enough for its body. */
wcast_status wc_segment_check_kind(const wc_segment *segment, const wc_kind *kind);

/* Leaves, and removes the files if no other handle has the segment open. Keeps the thread's
 * message. */
void wc_segment_close(wc_segment *segment);

/* Fails for a handle that came through fork. */
static inline wcast_status wc_segment_usable(const wc_segment *segment) {
    if (segment->locks.open)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_FORKED, "the handle was opened before a fork; open a new one");
}

/* Removes the segment at `path` with its data files and dead child segments if nobody holds it.
 * WCAST_ERR_EXISTS, with no message, if somebody does. */
wcast_status wc_segment_collect(const wc_path *path);

/* Makes a data file or a side file, zeroed, reserved and mapped for writing. Only one process at a
 * time may make a given one. */
wcast_status wc_file_create(const wc_path *path, size_t size_bytes, const char *remedy,
                            wc_mapping *mapping);

/* Its two halves. The second is the slow one, and uses the path only for messages. */
wcast_status wc_file_create_empty(const wc_path *path, int *fd);
wcast_status wc_file_allocate(int fd, const wc_path *path, size_t size_bytes, const char *remedy,
                              wc_mapping *mapping);

/* Unlinks every data file but `serial`, with their side files. Mappings of them stay good. For the
 * owner alone. */
void wc_segment_keep_data_file(const wc_segment *segment, uint64_t serial);

#endif
