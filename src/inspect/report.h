/* The figures of one object while they are being read, and the reader for each kind of object.
 *
 * A reader has the segment and its files mapped read-only. Other processes change them meanwhile,
 * and may have damaged them. So it copies each size or index once, checks the copy, and never waits
 * for anything. */
#ifndef WC_INSPECT_REPORT_H
#define WC_INSPECT_REPORT_H

#include "channel/protocol/arena.h"
#include "inspect/listing.h"

#include <weightcast/inspect.h>

/* It owns everything that its `stats` point to. */
typedef struct wc_report {
    wcast_stats stats;
    const wc_listing *files; /* borrowed while it is being read */
    char kind[sizeof(wc_kind){0}.name + 1];
    wcast_channel_stats channel;
    wcast_reducer_stats reducer;
    wcast_pool_stats pool;
    wcast_batcher_stats batcher;
    WC_ARRAY(void *) blocks; /* for the lists and texts */
    size_t block_count;
    uint64_t live_ids[WCAST_MAX_PARTICIPANTS]; /* at each index of the roster; else 0 */
} wc_report;

/* The index of a participant's entry in the roster. */
static inline size_t wc_report_index(uint64_t id) {
    return id % WCAST_MAX_PARTICIPANTS;
}

/* Whether the participant was alive when the roster was read. It costs no system call. */
static inline bool wc_report_is_live(const wc_report *report, uint64_t id) {
    return id != 0 && report->live_ids[wc_report_index(id)] == id;
}

/* Copies the bytes into memory that lasts as long as the report. `copy` is the address of a
 * pointer, which is set to that memory. */
wcast_status wc_report_keep(wc_report *report, const void *bytes, size_t size_bytes, void *copy);

/* Each of these takes an observed segment of its kind. It fails with WCAST_ERR_NOT_FOUND if a file
 * is not there, because the object is being made or removed. */
wcast_status wc_report_channel(wc_report *report, wc_channel *channel);
wcast_status wc_report_pool(wc_report *report, const wc_segment *segment);
wcast_status wc_report_batcher(wc_report *report, const wc_segment *segment);

/* Adds what a pusher knows to a channel's figures. Does nothing unless one lives. */
wcast_status wc_report_hosts(wc_report *report, const wc_channel *channel);

/* Does nothing unless the arena is a reducer's. */
wcast_status wc_report_reducer(wc_report *report, const wc_arena *arena);

#endif
