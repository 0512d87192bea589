/* A subscriber's waits: for a newer version, and through the starts and ends of its learners. */
#include "channel/subscriber/subscriber.h"

#include "base/clock.h"
#include "channel/protocol/early_wake.h"

#include <inttypes.h>

/* After this long, a wait for the first version of a publisher in the same process looks like a
 * mistake, although another thread may yet publish. */
#define OWN_PUBLISHER_PATIENCE_NS (10 * WCAST_SECOND)

/* A learner that never pauses leaves the head on a single slot for only an instant. A subscriber
 * that has missed one such instant catches the next as a pull would, with a pin. */
static wcast_status catch_newest(wcast_subscriber *subscriber, wc_wait *wait,
                                 wcast_version *version) {
    wc_arena *arena = &subscriber->route.source->arena;
    wcast_version last = wc_subscriber_last(subscriber);
    wcast_version missed = {.number = wc_channel_version(arena->channel),
                            .channel_id = atomic_load(&arena->channel->control->id)};
    if (arena->info.slot_count != 1 || version->number != 0 || !wc_version_is_after(&missed, &last))
        return WCAST_OK;
    uint32_t slot;
    WC_TRY(wc_arena_pin(arena, 0, wait, &slot));
    if (slot != WC_NO_SLOT) {
        *version = wc_arena_version_in(arena, slot);
        wc_channel_unpin(arena->channel, slot);
    }
    return WCAST_OK;
}

/* Finds the newest version that can be read on the route, or gives all zeros. Asking whether the
 * owner of device memory lives costs a system call. A caller that `sleeps` between looks always
 * asks, and any other only when there is a new version. */
static wcast_status find_readable(wcast_subscriber *subscriber, bool sleeps, wc_wait *wait,
                                  wcast_version *version) {
    const wc_route *route = &subscriber->route;
    for (bool probe = sleeps;; probe = true) {
        WC_TRY(wc_subscriber_refresh(subscriber, probe, wait));
        const wc_arena *arena = &route->source->arena;
        wcast_version last = wc_subscriber_last(subscriber);
        *version = route->kind == WCAST_ROUTE_NONE ? (wcast_version){0} : wc_arena_newest(arena);
        if (sleeps && route->kind != WCAST_ROUTE_NONE)
            WC_TRY(catch_newest(subscriber, wait, version));
        if (!wc_subscriber_accepts(subscriber, version))
            *version = (wcast_version){0};
        if (wc_arena_is_current(arena) &&
            (probe || !arena->info.on_gpu || !wc_version_is_after(version, &last)))
            return WCAST_OK;
    }
}

/* The same, but failing that the last version read. */
static wcast_status find_newest(wcast_subscriber *subscriber, bool sleeps, wc_wait *wait,
                                wcast_version *version) {
    WC_TRY(find_readable(subscriber, sleeps, wait, version));
    if (version->number == 0)
        *version = wc_subscriber_last(subscriber);
    return WCAST_OK;
}

wcast_status wcast_subscriber_version(wcast_subscriber *subscriber, wcast_version *version) {
    WC_TRY(wc_subscriber_report(subscriber, wc_subscriber_usable(subscriber)));
    WC_REQUIRE(version);
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    return wc_subscriber_report(subscriber, find_newest(subscriber, false, &wait, version));
}

/* To replace a stale route would wait for a queued pull and take the report of its failure, which
 * is left to the caller's next read. The learner's state is read before the version. So if it has
 * finished, the version that is read afterwards is its last. */
static wcast_status read_status(wcast_subscriber *subscriber, wcast_channel_status *status) {
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_REQUIRE(status);
    status->learner = wc_route_learner(&subscriber->route, subscriber->home);
    const wc_copier *copier = &subscriber->copier;
    wc_wait wait = wc_wait_for(0);
    bool would_wait = (wc_copier_is_unconfirmed(copier) || wc_copier_has_failed(copier)) &&
                      wc_subscriber_is_stale(subscriber, true);
    wcast_status found =
        would_wait ? WCAST_ERR_TIMEOUT : find_newest(subscriber, true, &wait, &status->newest);
    if (found == WCAST_ERR_TIMEOUT) {
        status->newest = wc_subscriber_last(subscriber);
        if (status->learner == WCAST_LEARNER_FINISHED &&
            status->newest.number < wc_learner_newest(subscriber->home))
            status->learner = WCAST_LEARNER_RUNNING; /* its last version is still to come */
    } else {
        WC_TRY(found);
    }
    int64_t age_ns = wc_now_ns() - atomic_load(&subscriber->home->control->last_commit_ns);
    status->age_ns = status->newest.number == 0 ? -1 : age_ns > 0 ? age_ns : 0;
    return WCAST_OK;
}

wcast_status wcast_subscriber_status(wcast_subscriber *subscriber, wcast_channel_status *status) {
    return wc_subscriber_report(subscriber, read_status(subscriber, status));
}

/* A restarted learner that makes its publisher, and then pulls its old weights, waits for itself.
 */
static void warn_of_own_publisher(wcast_subscriber *subscriber, const wc_wait *wait) {
    const wc_channel *home = subscriber->home;
    if (subscriber->has_checked_owner || subscriber->last.number || wc_learner_newest(home) ||
        wc_channel_is_mirror(home))
        return;
    bool is_restart = wc_channel_version(home) != 0;
    if (!is_restart && wc_now_ns() - wait->started_ns < OWN_PUBLISHER_PATIENCE_NS)
        return;
    subscriber->has_checked_owner = true;
    if (!wc_roster_is_here(&home->segment, atomic_load(&home->segment.header->owner)))
        return;
    wc_set_message("this process is waiting for the first version of its own publisher; to get an "
                   "earlier learner's last version, create the publisher with resume=True");
    wc_warn_about("channel", subscriber->name);
}

static wcast_status sleep_on_route(wcast_subscriber *subscriber, wc_wait *wait, const char *what) {
    wc_control *control = subscriber->route.source->arena.channel->control;
    WC_TRY(wc_wait_on(wait, &control->published, what));
    WC_TRY(wc_poll_for_coming(control, &subscriber->polled, wait, what));
    warn_of_own_publisher(subscriber, wait);
    wc_fetcher_warn(subscriber->fetcher);
    return WCAST_OK;
}

/* A silent relay or remote may speak again, for as long as someone on this host listens. */
static bool may_get_more(const wcast_subscriber *subscriber, wcast_learner_state learner) {
    return learner == WCAST_LEARNER_RUNNING ||
           (learner == WCAST_LEARNER_UNREACHABLE && wc_mirror_is_served(subscriber->home));
}

wcast_status wc_subscriber_await(wcast_subscriber *subscriber, wc_wait *wait, const char *what,
                                 bool *gone) {
    wcast_learner_state learner = wc_route_learner(&subscriber->route, subscriber->home);
    if (*gone)
        return wc_fail_peer(learner == WCAST_LEARNER_FINISHED,
                            "its last publisher has died or closed, while this "
                            "subscriber waited for %s",
                            what);
    *gone = !may_get_more(subscriber, learner);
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

/* A number with a run was given out by a publish. So that version exists, and word of a finish can
 * only be older news that a relay has yet to replace. */
static wcast_status wait_for(wcast_subscriber *subscriber, const wcast_version *wanted,
                             int64_t timeout_ns, wcast_version *newest) {
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_REQUIRE(wanted);
    WC_RANGE("wait", subscriber->name, wanted->number);
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        bool has_met = has_met_learner(subscriber);
        wcast_learner_state learner = wc_route_learner(&subscriber->route, subscriber->home);
        WC_TRY(find_readable(subscriber, true, &wait, newest));
        bool is_of_run = wanted->channel_id == 0 || wanted->channel_id == newest->channel_id;
        if (is_of_run && newest->number >= wanted->number)
            return WCAST_OK;
        if (has_met && learner == WCAST_LEARNER_FINISHED && wanted->channel_id == 0)
            return wc_fail_peer(true,
                                "its learner has finished, and its newest version is %" PRIu64
                                ", so version %" PRIu64 " will not come",
                                newest->number, wanted->number);
        wcast_status status = sleep_on_route(subscriber, &wait, "version");
        if (status != WCAST_OK)
            return wc_fail(status,
                           "%s %" PRIu64 "; the newest is %" PRIu64 "%s, and the learner is %s",
                           wcast_last_error(), wanted->number, newest->number,
                           is_of_run || !newest->number ? "" : " of another run",
                           wcast_learner_state_name(learner));
    }
}

wcast_status wcast_subscriber_wait_for(wcast_subscriber *subscriber, const wcast_version *wanted,
                                       int64_t timeout_ns, wcast_version *version) {
    wcast_version found;
    WC_TRY(wc_subscriber_report(subscriber, wait_for(subscriber, wanted, timeout_ns, &found)));
    if (version)
        *version = found;
    return WCAST_OK;
}

/* For each look that finds no learner. It warns at the first, and fails once `timeout_ns` have
 * passed since then. That time is kept in the subscriber, since a loop makes many calls. */
static wcast_status bear_absence(wcast_subscriber *subscriber, wcast_learner_state learner,
                                 int64_t timeout_ns, uint64_t acts_on) {
    const char *cause = !has_met_learner(subscriber) ? "had gone before this subscriber opened"
                        : learner == WCAST_LEARNER_UNREACHABLE
                            ? "is unreachable, since the relay or remote is silent"
                            : "died or gave up without finishing";
    uint64_t arrivals = wc_learner_arrivals(subscriber->home);
    int64_t now_ns = wc_now_ns();
    if (subscriber->lost_ns == 0 || subscriber->lost_arrivals != arrivals) {
        subscriber->lost_ns = now_ns;
        subscriber->lost_arrivals = arrivals;
        if (acts_on)
            wc_set_message("its learner %s; going on with version %" PRIu64, cause, acts_on);
        else
            wc_set_message("its learner %s; waiting for a learner", cause);
        if (timeout_ns != 0)
            wc_warn_about("channel", subscriber->name);
    }
    if (timeout_ns < 0 || now_ns - subscriber->lost_ns < timeout_ns)
        return WCAST_OK;
    subscriber->lost_ns = 0;
    return wc_fail(WCAST_ERR_PEER_LOST, "its learner %s, and no other came within %.3g s", cause,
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
static wcast_status find_readable_after_loss(wcast_subscriber *subscriber, wc_wait *wait,
                                             wcast_version *newest) {
    uint64_t failed_pulls = subscriber->failed_pulls;
    wcast_status status = find_readable(subscriber, true, wait, newest);
    bool pull_failed = status == WCAST_ERR_PEER_LOST && subscriber->failed_pulls != failed_pulls;
    return pull_failed ? find_readable(subscriber, true, wait, newest) : status;
}

/* Whether the caller can act once more on the version that it holds. A pull has made a copy, but a
 * reader of snapshots needs a version that can still be read. */
static bool can_repeat(const wcast_version *held, const wcast_version *readable) {
    return held->number != 0 && (held->destination != 0 || readable->number != 0);
}

/* As in read_status, the learner's state is read before the version. */
static wcast_status follow(wcast_subscriber *subscriber, const wcast_version *held,
                           const wcast_follow_options *given, bool *more) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_TRY(wc_read_options(&options, given));
    WC_REQUIRE(held && more);
    wc_fetcher_warn(subscriber->fetcher);
    const wcast_version none = {0};
    wcast_version newest;
    for (wc_wait wait = wc_wait_for(options.patience_ns);;) {
        bool has_met = has_met_learner(subscriber);
        wcast_learner_state learner = wc_route_learner(&subscriber->route, subscriber->home);
        WC_TRY(find_readable_after_loss(subscriber, &wait, &newest));
        if (subscriber->last_read_failed)
            held = &none;
        if (learner == WCAST_LEARNER_RUNNING)
            subscriber->lost_ns = 0;
        *more = has_met && wc_version_is_after(&newest, held);
        if (*more)
            break;
        if (has_met && learner == WCAST_LEARNER_FINISHED)
            return check_last(subscriber, held);
        bool repeats =
            !options.wait && learner != WCAST_LEARNER_FINISHED && can_repeat(held, &newest);
        if (learner != WCAST_LEARNER_RUNNING)
            WC_TRY(
                bear_absence(subscriber, learner, options.timeout_ns, repeats ? held->number : 0));
        *more = repeats;
        if (*more)
            break;
        WC_TRY(sleep_on_route(subscriber, &wait, "a newer version"));
    }
    if (options.newest)
        *options.newest = newest.number ? newest : *held;
    return WCAST_OK;
}

wcast_status wcast_subscriber_follow(wcast_subscriber *subscriber, const wcast_version *held,
                                     const wcast_follow_options *options, bool *more) {
    return wc_subscriber_report(subscriber, follow(subscriber, held, options, more));
}
