/* The inside of a fetcher. Every subscriber that names a remote has one, but only the holder of the
 * channel's fetch lock reads the remote. The others stand by, and take the lock if it ends.
 *
 *     fetcher.c    opening, waiting for the one that fetches, and closing
 *     fetch.c      the thread that follows the head and decides what the mirror should get
 *     rebuild.c    makes one version in the mirror
 *     reporter.c   the thread that tells the learner's host what the readers here use */
#ifndef WC_REMOTE_FETCHER_H
#define WC_REMOTE_FETCHER_H

#include "channel/mirror/mirror.h"
#include "channel/protocol/learner.h"
#include "remote/log/parts.h"
#include "remote/service.h"

/* An entry that could not be used, and is tried again after ever longer pauses. */
typedef struct wc_bad_entry {
    uint64_t id;
    int64_t retry_ns, pause_ns;
} wc_bad_entry;

enum { WC_MAX_BAD_ENTRIES = 128 };

struct wcast_fetcher {
    wc_path path;
    wc_channel *channel;
    wc_warnings warnings;
    uint64_t request; /* that this handle has made of whoever fetches, or 0 */

    wc_service fetching;
    wc_parts parts;
    wc_log_head head, next_head;
    wc_bytes head_bytes;
    wc_tag tag;
    int64_t read_ns, request_ns; /* when the last read of the head began, and how long it took */
    int64_t beat_ns;             /* when the head was last seen to change */
    int64_t version_ns;          /* when its newest version was */
    int64_t periods_ns[2];       /* between the last three of those */
    bool has_stood_by;           /* it has seen a learner on this host */
    bool has_read_stale;         /* a head has been read since a learner on this host ended */
    uint64_t stale_order;        /* of the last entry in the first such head */
    _Atomic int64_t heard_ns;

    wc_mirror mirror;
    _Atomic bool has_mirror;
    bool has_spare_slot;
    WC_ARRAY(uint8_t) changed, all_changed;
    wc_meta meta;
    wc_bad_entry bad[WC_MAX_BAD_ENTRIES];
    wc_failure damage;   /* why the last of those failed */
    uint64_t failed_id;  /* of the entry that failed in the last round, or 0 */
    bool is_damage_sure; /* that entry has failed for long enough to rule out a slow cache */
    bool is_kept_next;   /* an older kept version goes before the newest */
    bool is_outrun;      /* the writer has pruned an entry while it was being fetched */

    /* For the reporter, which runs while there is a mirror. */
    wc_service reporting;
    wc_store report_store;
    _Atomic uint64_t number; /* of the mirror's newest version */
    _Atomic uint64_t damaged;
    _Atomic int64_t report_pause_ns;
    _Atomic bool is_awaited;
};

/* fetcher.c. The messages of these calls do not name the channel. */

wcast_status wc_fetcher_open(const wc_path *path, const char *remote,
                             const wcast_remote_options *options, wcast_fetcher **fetcher);

/* Waits until a subscriber can open the channel: its learner is on this host, or the mirror has the
 * log's tensors and the first version if there is one. */
wcast_status wc_fetcher_await_channel(wcast_fetcher *fetcher, wc_wait *wait);

/* Waits until this host has the last version of a learner that has ended, if there is any. Fails
 * with WCAST_ERR_EXISTS if the log's writer lives. */
wcast_status wc_fetcher_await_last(wcast_fetcher *fetcher, wc_wait *wait);

/* Whether the channel is known to be of the job that the remote names. NULL is allowed. */
bool wc_fetcher_knows_job(const wcast_fetcher *fetcher);

/* Passes on the warnings of whoever fetches. NULL is allowed. */
void wc_fetcher_warn(wcast_fetcher *fetcher);

/* fetch.c */

void *wc_fetch(void *fetcher);

/* The `should_stop` of the connections that fetch. It also tells the mirror's readers that the
 * remote still answers. */
bool wc_fetch_should_stop(void *fetcher);

/* rebuild.c */

/* Opens the mirror, or changes its run or its tensors. */
wcast_status wc_fetcher_fit_mirror(wcast_fetcher *fetcher, uint64_t run, const wc_layout *layout);

void wc_fetcher_close_mirror(wcast_fetcher *fetcher);

/* Commits the version at the end of the path. If that fails because of an entry, the entry is
 * avoided for a while, and the status is WCAST_ERR_REFUSED or WCAST_ERR_NOT_FOUND. */
wcast_status wc_fetcher_rebuild(wcast_fetcher *fetcher, const wc_log_path *path);

/* reporter.c */

void *wc_report_host(void *fetcher);

#endif
