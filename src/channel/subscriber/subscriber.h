/* The inside of a subscriber. subscriber.c keeps its route fresh, pull.c reads along that route,
 * and follow.c waits on it. */
#ifndef WC_CHANNEL_SUBSCRIBER_H
#define WC_CHANNEL_SUBSCRIBER_H

#include "channel/protocol/meta.h"
#include "channel/route/route.h"
#include "copy/copier.h"
#include "remote/fetcher.h"

struct wcast_subscriber {
    char name[WCAST_MAX_NAME + 1];
    wcast_subscriber_options options;
    wc_channel *home;       /* the channel itself, whatever the route */
    wcast_fetcher *fetcher; /* NULL unless it has a remote */
    wc_route route;
    wc_copier copier;
    wcast_version last;    /* the newest that it has read */
    wc_meta meta;          /* of the last pull that succeeded */
    wc_meta next_meta;     /* of the one under way */
    uint64_t failures;     /* of copies, reported so far */
    uint64_t failed_pulls; /* those of them that left the destination undefined */
    bool last_read_failed; /* one of those came after the last read that succeeded */
    uint64_t known_id;     /* the id under which a number without one is taken */

    uint64_t earlier_arrivals; /* the count of arrivals at the open, if no learner was there */
    int64_t lost_ns;           /* when a loop noticed the learner's present absence, or 0 */
    uint64_t lost_arrivals;    /* the count of arrivals then */
    bool has_checked_owner;    /* for being in this process, during a wait for a first version */
    uint64_t polled;           /* for wc_poll_for_coming */

    wc_layout layout; /* as first seen, for callers; a successor's may be in another order */
    WC_ARRAY(wcast_tensor) tensors;
    size_t tensor_count;
    WC_ARRAY(uint8_t) selection;
    char reason[WC_MESSAGE_SIZE]; /* of the last transport reported */
    char prefix[];
};

/* Puts the channel's name before the message of a failed status. */
static inline wcast_status wc_subscriber_report(const wcast_subscriber *subscriber,
                                                wcast_status status) {
    return subscriber ? wc_about(status, "channel", subscriber->name) : status;
}

/* Fails for NULL, and for a handle that came through fork. */
static inline wcast_status wc_subscriber_usable(const wcast_subscriber *subscriber) {
    if (!subscriber)
        return wc_fail(WCAST_ERR_INVALID, "the subscriber is NULL");
    return wc_segment_usable(&subscriber->home->segment);
}

/* A copy may fail after its pull has returned, and any later call may be the one to report it. So
 * every status from the copier passes through here. After a failure, no `since` from an earlier
 * pull counts any more. */
wcast_status wc_subscriber_note_status(wcast_subscriber *subscriber, wcast_status status);

/* The newest version that it has read, or all zeros if that read may have failed. */
static inline wcast_version wc_subscriber_last(const wcast_subscriber *subscriber) {
    return subscriber->last_read_failed ? (wcast_version){0} : subscriber->last;
}

/* Whether its route must be chosen again. It asks whether device memory has lost its owner only
 * with `probe`, or while a pull could turn out to have failed for that. */
bool wc_subscriber_is_stale(const wcast_subscriber *subscriber, bool probe);

/* Replaces a stale route, which follows take-overs and mirrors and reports a pull that failed. */
wcast_status wc_subscriber_refresh(wcast_subscriber *subscriber, bool probe, wc_wait *wait);

/* Whether the subscriber may take this version as the newest. */
bool wc_subscriber_accepts(const wcast_subscriber *subscriber, const wcast_version *version);

/* Call it between two looks for a version. It sleeps while a publisher lives. When none does it
 * first sets *gone and succeeds, so that the caller looks once more: the last publisher may have
 * published just before it went. The call after that fails. */
wcast_status wc_subscriber_await(wcast_subscriber *subscriber, wc_wait *wait, const char *what,
                                 bool *gone);

/* Whether `version` is later than `other`. Numbers compare only under one channel id, so any
 * version under a new id is later. An id of 0 in `other` matches any. */
static inline bool wc_version_is_after(const wcast_version *version, const wcast_version *other) {
    return version->number != 0 &&
           (version->number > other->number ||
            (other->channel_id != 0 && version->channel_id != other->channel_id));
}

#endif
