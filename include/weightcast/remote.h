/* Reaches other hosts through a remote: a log of versions in storage that exists already. The
 * learner's host pushes each version once, and any number of hosts fetch at their own pace.
 *
 *     /some/folder         local or shared; file:///some/folder is the same
 *     s3://bucket/prefix   by the AWS_* variables
 *     https://host/path    a static server or cache in front of such a folder; only for reading
 *
 * Most programs need only the option `remote` of a publisher or a subscriber, which runs a pusher
 * or a fetcher for them. The calls here do the same for programs that name no remote, and read a
 * log with no job running.
 *
 * Caveats:
 * - A publish never waits for a pusher. Pushers and fetchers skip versions that come faster than
 *   they can move them, but never a kept one or the last. A learner with no slot to spare spoils
 *   the push of each version that it overwrites.
 * - A log has one writer. Another is refused with WCAST_ERR_EXISTS while the first one's head still
 *   changes, and takes over once it has been silent. The first then fails with that status.
 * - A learner that is created while its pusher is open numbers its versions after the log's.
 * - One fetcher of each host fills a mirror for all, and another takes over if it ends. None
 *   fetches while the learner is on its host, and a mirror gives way to a learner that starts.
 * - Threads retry whatever fails. Their warnings go to the handler during a later call.
 * - A wrong address, key or certificate is WCAST_ERR_INVALID, a server that does not answer is
 *   WCAST_ERR_TIMEOUT, and a damaged log is WCAST_ERR_REFUSED. HTTP and S3 need libcurl, which is
 *   opened at first use, and fail with WCAST_ERR_UNAVAILABLE without it. */
#ifndef WEIGHTCAST_REMOTE_H
#define WEIGHTCAST_REMOTE_H

#include "subscriber.h"

#define WCAST_MAX_HOSTS 1024 /* whose reports a pusher reads; any number may fetch */

struct wcast_remote_options {
    size_t size;
    int64_t timeout_ns; /* for a request that fails or stalls, with all its retries */

    /* For a pusher. It rewrites the head five times within `silence_ns`, and whoever sees no change
     * for that long takes it to be gone. With `keeps_all` the log never drops a version, under this
     * pusher or any later one. */
    int64_t silence_ns;
    bool keeps_all;
};
#define WCAST_REMOTE_OPTIONS_INIT                                                                  \
    { sizeof(wcast_remote_options), 30 * WCAST_SECOND, 5 * WCAST_SECOND, false }

/* How far a pusher or a fetcher is. */
typedef struct wcast_progress {
    wcast_version version;            /* the newest that it has stored or fetched, or all zeros */
    uint64_t done_bytes, total_bytes; /* of the transfer under way; both 0 if there is none */
} wcast_progress;

typedef struct wcast_pusher wcast_pusher;

/* Becomes the writer of the log REMOTE/NAME, and pushes the channel from threads of its own. The
 * channel need not exist yet. The pusher goes on through the learner's restarts. */
WCAST_API wcast_status wcast_pusher_open(const char *name, const char *remote,
                                         const wcast_remote_options *options,
                                         wcast_pusher **pusher);

/* Waits until the learner has finished and the log has its last version and says so. It also fails
 * if the pusher cannot go on, or if the learner has finished and a request has failed since. A
 * server that does not answer is then WCAST_ERR_PEER_LOST. Either way it then fills *progress,
 * unless that is NULL. */
WCAST_API wcast_status wcast_pusher_wait(wcast_pusher *pusher, int64_t timeout_ns,
                                         wcast_progress *progress);

/* Stops without waiting for versions, and leaves the log to the next writer. NULL is allowed. */
WCAST_API void wcast_pusher_close(wcast_pusher *pusher);

typedef struct wcast_fetcher wcast_fetcher;

/* Keeps a mirror of the log REMOTE/NAME on this host under the channel's own name, from threads of
 * its own. The log need not exist yet. Fails with WCAST_ERR_EXISTS if this host fetches that name
 * from another remote. */
WCAST_API wcast_status wcast_fetcher_open(const char *name, const char *remote,
                                          const wcast_remote_options *options,
                                          wcast_fetcher **fetcher);

/* Waits until the learner has finished and this host has its last version. It also fails if this
 * host has no version and cannot get one, or cannot get a finished learner's last, for a reason
 * other than a server that does not answer. Either way it then fills *progress, unless that is
 * NULL. */
WCAST_API wcast_status wcast_fetcher_wait(wcast_fetcher *fetcher, int64_t timeout_ns,
                                          wcast_progress *progress);

/* The mirror lasts while any process has it open. NULL is allowed. */
WCAST_API void wcast_fetcher_close(wcast_fetcher *fetcher);

typedef struct wcast_log wcast_log;

/* One version that a log has. The library allocates these, so they may grow. */
typedef struct wcast_log_entry {
    const struct wcast_log_entry *next;
    wcast_version version;
    bool is_kept;
    uint64_t keyframe_bytes, patch_bytes; /* as stored; 0 if it is not stored in that way */
} wcast_log_entry;

typedef struct wcast_log_contents {
    const wcast_log_entry *entries; /* a list, from the oldest */
    wcast_learner_state learner;    /* as its last writer left it, though that may have died */
    bool keeps_all;
} wcast_log_contents;

/* Reads the log's list of versions as it is now. Fails with WCAST_ERR_NOT_FOUND if there is no log.
 * It writes nothing to the remote or to shared memory. */
WCAST_API wcast_status wcast_log_open(const char *name, const char *remote,
                                      const wcast_remote_options *options, wcast_log **log);

/* Valid until close. */
WCAST_API const wcast_log_contents *wcast_log_list(const wcast_log *log);

/* Rebuilds a version in private memory, and checks it. A `channel_id` of 0 in *wanted means the
 * latest run that has the number, and NULL or a number of 0 means the newest version. The snapshot
 * is valid until the next read or the close, and must not be released. To read the versions from
 * the oldest costs one patch for each.
 *
 * Fails with WCAST_ERR_NOT_FOUND if the log lacks the version, or a live writer has pruned it since
 * the open. `on_progress`, unless it is NULL, is called on this thread now and then. */
WCAST_API wcast_status wcast_log_read(wcast_log *log, const wcast_version *wanted,
                                      void (*on_progress)(const wcast_progress *, void *context),
                                      void *context, const wcast_snapshot **snapshot);

/* NULL is allowed. */
WCAST_API void wcast_log_close(wcast_log *log);

#endif
