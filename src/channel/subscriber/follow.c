/* A subscriber's waits: for a newer version, and through the starts and ends of its learners. */
#include "channel/subscriber/subscriber.h"

#include "base/clock.h"

#include <inttypes.h>

/* A learner that never pauses leaves the head on a single slot for only an instant. A subscriber
 * that has missed one such instant catches the next as a pull would, with a pin. */
static wcast_status catch_newest(wcast_subscriber *subscriber, wc_wait *wait,
                                 wcast_version *version) {
    wc_arena *arena = &subscriber->route.source->arena;
    if (arena->info.slot_count != 1 || version->number != 0 ||
        wc_channel_version(arena->channel) <= wc_subscriber_last(subscriber).number)
        return WCAST_OK;
    uint32_t slot;
    WC_TRY(wc_arena_pin(arena, 0, wait, &slot));
    if (slot != WC_NO_SLOT) {
        *version = wc_arena_version_in(arena, slot);
        wc_channel_unpin(arena->channel, slot);
    }
    return WCAST_OK;
}

/* Finds the newest version on the route, or else the last one read. Asking whether the owner of
 * device memory lives costs a system call. A caller that `sleeps` between looks always asks, and
 * any other only when there is a new version. */
static wcast_status find_newest(wcast_subscriber *subscriber, bool sleeps, wc_wait *wait,
                                wcast_version *version) {
    const wc_route *route = &subscriber->route;
    for (bool probe = sleeps;; probe = true) {
        WC_TRY(wc_subscriber_refresh(subscriber, probe, wait));
        const wc_arena *arena = &route->source->arena;
        wcast_version last = wc_subscriber_last(subscriber);
        *version = route->kind == WCAST_ROUTE_NONE ? last : wc_arena_newest(arena);
        if (sleeps && route->kind != WCAST_ROUTE_NONE)
            WC_TRY(catch_newest(subscriber, wait, version));
        if (!wc_subscriber_accepts(subscriber, version))
            *version = last;
        if (wc_arena_is_current(arena) &&
            (probe || !arena->info.on_gpu || !wc_version_is_after(version, &last)))
            return WCAST_OK;
    }
}

wcast_status wcast_subscriber_version(wcast_subscriber *subscriber, wcast_version *version) {
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_usable(subscriber)));
    WC_REQUIRE(version);
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    return wc_subscriber_report(subscriber, find_newest(subscriber, false, &wait, version));
}

static wcast_status sleep_on_route(wcast_subscriber *subscriber, wc_wait *wait, const char *what) {
    return wc_wait_on(wait, &subscriber->route.source->arena.channel->control->published, what);
}

wcast_status wc_subscriber_await(wcast_subscriber *subscriber, wc_wait *wait, const char *what,
                                 bool *gone) {
    if (*gone)
        return wc_fail(WCAST_ERR_PEER_LOST,
                       "its last publisher has died or closed, while this "
                       "subscriber waited for %s",
                       what);
    *gone = wc_route_learner(&subscriber->route, subscriber->home) != WCAST_LEARNER_RUNNING;
    return *gone ? WCAST_OK : sleep_on_route(subscriber, wait, what);
}

static wcast_status wait_past(wcast_subscriber *subscriber, const wcast_version *given,
                              int64_t timeout_ns, wcast_version *version) {
    WC_TRY(wc_subscriber_usable(subscriber));
    wcast_version held = given ? *given : wc_subscriber_last(subscriber);
    held.channel_id = held.channel_id ? held.channel_id : subscriber->known_id;
    WC_RANGE("wait", subscriber->name, held.number + 1);
    bool gone = false;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        WC_TRY(find_newest(subscriber, true, &wait, version));
        if (wc_version_is_after(version, &held))
            break;
        WC_TRY(wc_subscriber_await(subscriber, &wait, "a newer version", &gone));
    }
    subscriber->known_id = version->channel_id;
    return WCAST_OK;
}

wcast_status wcast_subscriber_wait(wcast_subscriber *subscriber, const wcast_version *newer_than,
                                   int64_t timeout_ns, wcast_version *version) {
    wcast_version found;
    WC_TRY(wc_subscriber_report(subscriber, wait_past(subscriber, newer_than, timeout_ns, &found)));
    if (version)
        *version = found;
    return WCAST_OK;
}

static bool has_met_learner(const wcast_subscriber *subscriber) {
    return wc_learner_arrivals(subscriber->home) != subscriber->earlier_arrivals;
}

/* Sleeps, or fails if there has been no publisher for `timeout_ns`. The start of that span is kept
 * in the subscriber, so that an interrupted call and its repetition share one timeout. */
static wcast_status await_successor(wcast_subscriber *subscriber, int64_t timeout_ns,
                                    wc_wait *wait) {
    int64_t now_ns = wc_now_ns();
    if (subscriber->lost_ns == 0)
        subscriber->lost_ns = now_ns;
    if (timeout_ns < 0 || now_ns - subscriber->lost_ns < timeout_ns)
        return sleep_on_route(subscriber, wait, "a learner");
    subscriber->lost_ns = 0;
    return wc_fail(WCAST_ERR_PEER_LOST, "%s, and no other came within %.3g s",
                   has_met_learner(subscriber)
                       ? "its learner died or gave up without finishing"
                       : "its learner had gone before this subscriber opened",
                   (double)timeout_ns / WCAST_SECOND);
}

/* The learner has finished, and the route has nothing newer than `held`. */
static wcast_status check_last(const wcast_subscriber *subscriber, const wcast_version *held) {
    uint64_t last = wc_learner_newest(subscriber->home);
    if (last <= held->number)
        return WCAST_OK;
    return wc_fail(
        WCAST_ERR_PEER_LOST,
        "its learner has finished, but its last version, %" PRIu64 ", can no longer be read", last);
}

/* An actor's loop goes on through its learner's death, even if that death made a queued pull fail.
 * The first attempt reports and clears such a failure. */
static wcast_status find_newest_after_loss(wcast_subscriber *subscriber, wc_wait *wait,
                                           wcast_version *newest) {
    uint64_t failed_pulls = subscriber->failed_pulls;
    wcast_status status = find_newest(subscriber, true, wait, newest);
    bool pull_failed = status == WCAST_ERR_PEER_LOST && subscriber->failed_pulls != failed_pulls;
    return pull_failed ? find_newest(subscriber, true, wait, newest) : status;
}

/* The learner's state is read before the version. So if it has finished, the version that is read
 * afterwards is its last. */
static wcast_status follow(wcast_subscriber *subscriber, const wcast_version *held,
                           const wcast_follow_options *given, bool *more) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_TRY(wc_read_options(&options, given));
    WC_REQUIRE(held && more);
    const wcast_version none = {0};
    for (wc_wait wait = wc_wait_for(options.patience_ns);;) {
        bool has_met = has_met_learner(subscriber);
        wcast_learner_state learner = wc_route_learner(&subscriber->route, subscriber->home);
        bool runs = learner == WCAST_LEARNER_RUNNING;
        wcast_version newest;
        WC_TRY(find_newest_after_loss(subscriber, &wait, &newest));
        if (subscriber->last_read_failed)
            held = &none;
        if (runs)
            subscriber->lost_ns = 0;
        *more = has_met &&
                (wc_version_is_after(&newest, held) || (runs && !options.wait && held->number));
        if (*more)
            return WCAST_OK;
        if (has_met && learner == WCAST_LEARNER_FINISHED)
            return check_last(subscriber, held);
        WC_TRY(runs ? sleep_on_route(subscriber, &wait, "a newer version")
                    : await_successor(subscriber, options.timeout_ns, &wait));
    }
}

wcast_status wcast_subscriber_follow(wcast_subscriber *subscriber, const wcast_version *held,
                                     const wcast_follow_options *options, bool *more) {
    return wc_subscriber_report(subscriber, follow(subscriber, held, options, more));
}
