/* The inside of a pusher. Each of its jobs has a thread and connections of its own, so that none
 * holds another back:
 *
 *     push.c       stores each new version, and writes keyframes beside the patches
 *     reports.c    reads what the other hosts report
 *     pusher.c     rewrites the head while nothing is published, and runs the cleaner */
#ifndef WC_REMOTE_PUSHER_H
#define WC_REMOTE_PUSHER_H

#include "channel/route/relay_source.h"
#include "remote/hosts.h"
#include "remote/log/parts.h"
#include "remote/log/writer.h"
#include "remote/service.h"

/* One thread that stores versions. It has its own handle on the channel, and so its own pins and
 * mappings. It reads under revocable pins, which the learner takes back rather than wait. */
typedef struct wc_sender {
    wc_service service;
    wc_relay_source source; /* which also holds the base's slot */
    wcast_version base;     /* counts only while the source has that */
    wcast_version version;  /* that it is storing; its number is 0 unless `slot` is pinned */
    uint32_t slot;
    wc_meta meta;
    wc_parts parts;
} wc_sender;

/* What the pusher knows of one other host. Its index is that of its row in the table. */
typedef struct wc_known_host {
    uint64_t id; /* 0 if the row is free */
    wc_host_report report;
    int64_t changed_ns;
    bool is_due;
    bool is_dead; /* or was there before this pusher, and has not yet been seen to change */
} wc_known_host;

struct wcast_pusher {
    wc_path path;
    wcast_remote_options options;
    wc_channel *channel; /* the versions' source has a reference to it too */
    wc_segment hosts;    /* closed if another pusher of this channel has it */
    wc_host_table *table;
    wc_log_writer log;
    uint64_t earlier_arrivals; /* of publishers, before this pusher opened */

    wc_notice notice; /* of every thread's failures */
    wc_warnings warnings;

    /* Between the caller and the thread for versions, which answers once it has stored all that was
     * there when it was asked, or has failed to. */
    _Atomic uint64_t requests, answered;
    _Atomic uint64_t refused; /* the last request that a failure ended; see `refusal` */
    wc_notice refusal;
    uint64_t finish_request; /* made once the learner was seen to have finished; or 0 */
    _Atomic bool has_met_learner, has_finished;
    _Atomic uint64_t stored_number, stored_run; /* for progress */
    _Atomic int64_t stored_step;
    wc_futex progressed;

    wc_sender versions;
    WC_ARRAY(uint8_t) selection;
    unsigned spoiled;    /* pushes in a row that the learner has overwritten */
    uint64_t spoiled_at; /* the channel's version at the last of those */
    uint64_t repaired;   /* the last version that got a keyframe because of damage */
    wc_sender keyframes;
    uint64_t keyframe_order; /* of the version that it is writing */
    _Atomic bool keyframe_has_ended;
    _Atomic int64_t keyframe_retry_ns; /* after a failure, no other begins before this time */

    wc_service beats, cleaning, reading;
    wc_log_cleaner cleaner;
    wc_connections report_connections;
    WC_ARRAY(wc_known_host) known;
    uint32_t known_count;
    bool has_listed;
    _Atomic uint64_t damaged; /* the newest entry that a live host cannot use, or 0 */
};

/* pusher.c */

/* Takes the log over, and tells the channel from which number to count. It needs wc_pusher_start to
 * push anything. One that `is_for_owner` first checks that the channel's name can be had. The
 * messages of these calls do not name the channel. */
wcast_status wc_pusher_open(const wc_path *path, const char *remote,
                            const wcast_remote_options *options, bool is_for_owner,
                            wcast_pusher **pusher);
wcast_status wc_pusher_start(wcast_pusher *pusher);

/* Passes on the threads' warnings, and fails if another writer has taken the log. */
wcast_status wc_pusher_check(wcast_pusher *pusher);

/* For the channel's owner: waits until the log has the last version and the kept ones, says there
 * how the learner has ended, and frees the pusher even if that fails. */
wcast_status wc_pusher_finish(wcast_pusher *pusher, wcast_learner_state learner);

/* Commits the head. The caller holds the log's mutex. */
wcast_status wc_pusher_commit(wcast_pusher *pusher);

/* Posts a thread's failure as a warning, unless it was only told to stop. */
void wc_pusher_note(wcast_pusher *pusher, wcast_status status, const char *what);

static inline int64_t wc_pusher_beat_ns(const wcast_pusher *pusher) {
    return pusher->options.silence_ns / WC_BEATS_PER_SILENCE;
}

/* push.c and reports.c: the threads, whose argument is the pusher. */
void *wc_push_versions(void *argument);
void *wc_read_reports(void *argument);

#endif
