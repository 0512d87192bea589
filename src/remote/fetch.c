/* The thread that follows a log. Each round reads the head, brings the mirror one version nearer to
 * it, and tells the mirror's readers how the learner is. */
#include "remote/fetcher.h"

#include "base/clock.h"

#include <inttypes.h>

enum { POLLS_PER_VERSION = 256 };

#define RETRY_NS (WCAST_SECOND / 4)

/* While bytes have arrived within this time, the remote counts as answering. */
#define HEARD_NS WCAST_SECOND

bool wc_fetch_should_stop(void *context) {
    wcast_fetcher *fetcher = context;
    if (atomic_load(&fetcher->has_mirror) &&
        wc_now_ns() - atomic_load_explicit(&fetcher->heard_ns, memory_order_relaxed) < HEARD_NS)
        wc_learner_renew(fetcher->channel);
    return wc_service_should_stop(&fetcher->fetching) ||
           wc_channel_has_intent(fetcher->channel, WC_INTENT_OWNS);
}

static void mark_avoided(wcast_fetcher *fetcher) {
    int64_t now_ns = wc_now_ns();
    wc_log_head *head = &fetcher->head;
    for (uint32_t i = 0; i < head->is.entry_count; i++)
        head->entries.at[i].flags &= ~(uint32_t)WC_ENTRY_AVOIDED;
    for (const wc_bad_entry *bad = fetcher->bad; bad < fetcher->bad + WC_MAX_BAD_ENTRIES; bad++)
        for (uint32_t i = 0; bad->retry_ns > now_ns && i < head->is.entry_count; i++)
            if (head->entries.at[i].id == bad->id)
                head->entries.at[i].flags |= WC_ENTRY_AVOIDED;
}

static uint64_t last_order(const wc_log_head *head) {
    const wc_log_entry *last = wc_head_last(head);
    return last ? last->order : 0;
}

static void note_new_version(wcast_fetcher *fetcher, int64_t now_ns) {
    fetcher->periods_ns[1] = fetcher->periods_ns[0];
    fetcher->periods_ns[0] = now_ns - fetcher->version_ns;
    fetcher->version_ns = now_ns;
}

/* The pause is a small share of the time that versions have lately been apart. One long gap, as for
 * an evaluation, slows the polls only while it lasts. */
static int64_t poll_pause_ns(const wcast_fetcher *fetcher) {
    const int64_t *periods_ns = fetcher->periods_ns;
    int64_t period_ns = periods_ns[0] < periods_ns[1] ? periods_ns[0] : periods_ns[1];
    int64_t idle_ns = wc_now_ns() - fetcher->version_ns;
    return wc_poll_pause_ns((idle_ns > period_ns ? idle_ns : period_ns) / POLLS_PER_VERSION,
                            fetcher->request_ns);
}

/* A head that is older than the one before, such as a backup, is passed over. */
static wcast_status read_head(wcast_fetcher *fetcher) {
    wc_log_head *next = &fetcher->next_head, known = fetcher->head;
    WC_TRY(
        wc_head_read(next, wc_parts_store(&fetcher->parts), &fetcher->head_bytes, &fetcher->tag));
    int64_t now_ns = wc_now_ns();
    atomic_store_explicit(&fetcher->heard_ns, now_ns, memory_order_relaxed);
    if (next->is.log_id != known.is.log_id)
        memset(fetcher->bad, 0, sizeof fetcher->bad);
    if (next->is.log_id != known.is.log_id || wc_head_is_later(next, &known)) {
        fetcher->beat_ns = now_ns;
        if (last_order(next) != last_order(&known))
            note_new_version(fetcher, now_ns);
        fetcher->head = *next;
        *next = known;
    }
    const wc_log_head *head = &fetcher->head;
    atomic_store(&fetcher->report_pause_ns, wc_head_silence_ns(head) / WC_BEATS_PER_SILENCE);
    if (!atomic_exchange(&fetcher->is_awaited, head->is.flags & WC_HEAD_AWAITS_READERS))
        wc_futex_wake(&fetcher->reporting.futex);
    mark_avoided(fetcher);
    return WCAST_OK;
}

static wcast_learner_state learner_of(const wcast_fetcher *fetcher) {
    wcast_learner_state learner = (wcast_learner_state)fetcher->head.is.learner;
    bool is_silent = fetcher->read_ns - fetcher->beat_ns > wc_head_silence_ns(&fetcher->head);
    return learner == WCAST_LEARNER_RUNNING && is_silent ? WCAST_LEARNER_UNREACHABLE : learner;
}

/* Whether the log has a version from after the time when a pusher on this host took it over. That
 * holds however much a successor did before this fetcher first looked. */
static bool has_followed_own_pusher(const wcast_fetcher *fetcher) {
    const wc_control *control = fetcher->channel->control;
    return atomic_load(&control->was_pushed) &&
           fetcher->head.is.last_number > atomic_load(&control->remote_number);
}

/* Whether the log should replace what a learner on this host has left. That learner may have
 * versions that it never pushed, and may come back for them, so the log must be of another run. If
 * the learner was this host's actors' own, the log must also have changed since its end. `left` is
 * its newest version that can still be read. */
static bool has_gone_on(wcast_fetcher *fetcher, uint64_t left, bool resumes) {
    const wc_log_head *head = &fetcher->head;
    const wc_log_entry *newest = wc_head_newest(head);
    if (!fetcher->has_read_stale)
        fetcher->stale_order = last_order(head);
    fetcher->has_read_stale = true;
    if (resumes)
        return newest && newest->number > left;
    const wc_log_entry *last = wc_head_last(head);
    return last && last->run != atomic_load(&fetcher->channel->control->id) &&
           (!fetcher->has_stood_by || last_order(head) != fetcher->stale_order ||
            has_followed_own_pusher(fetcher));
}

/* Looks at what the name holds while this fetcher has no mirror. It takes over an earlier fetcher's
 * mirror at once if that is of the log's run, so that its version serves as a base. */
static wcast_status examine_channel(wcast_fetcher *fetcher, bool resumes, bool *is_free) {
    wc_channel *channel = fetcher->channel;
    *is_free = true;
    if (wc_mirror_is_open(&fetcher->mirror) || atomic_load(&channel->control->arena) == 0)
        return WCAST_OK;
    wc_arena arena;
    if (wc_arena_open(&arena, channel, false) != WCAST_OK)
        return WCAST_ERR_SYSTEM;
    wcast_version left = arena.info.on_gpu ? (wcast_version){0} : wc_arena_newest(&arena);
    const wc_log_entry *newest = wc_head_newest(&fetcher->head);
    wcast_status status = WCAST_OK;
    if (!wc_channel_is_mirror(channel))
        *is_free = has_gone_on(fetcher, left.number, resumes);
    else if (newest && newest->run == left.channel_id)
        status = wc_fetcher_fit_mirror(fetcher, left.channel_id, &arena.layout);
    wc_arena_close(&arena);
    return status;
}

/* The mirror's newest version if that is of the run that it has now, and else all zeros. */
static wcast_version held_by(const wcast_fetcher *fetcher) {
    if (!wc_mirror_is_open(&fetcher->mirror))
        return (wcast_version){0};
    return (wcast_version){.number = wc_mirror_newest(&fetcher->mirror),
                           .channel_id = atomic_load(&fetcher->channel->control->id)};
}

static bool is_newer(const wc_log_entry *entry, const wcast_version *held) {
    return entry->run != held->channel_id || entry->number > held->number;
}

static bool lacks_kept(const wcast_fetcher *fetcher, const wc_log_entry *entry, uint64_t run) {
    return entry->flags & WC_ENTRY_KEPT && entry->run == run &&
           (held_by(fetcher).channel_id != run || !wc_mirror_has(&fetcher->mirror, entry->number));
}

/* The mirror's latest version before the target, which is its newest or a kept one; or all zeros. A
 * mirror that a dead owner left in the middle of a take-over has none that may serve as a base. */
static wcast_version base_for(const wcast_fetcher *fetcher, const wc_log_entry *target) {
    wcast_version base = held_by(fetcher);
    if (base.number == 0 || base.channel_id != target->run ||
        atomic_load(&fetcher->channel->control->needs_full_version))
        return (wcast_version){0};
    uint64_t kept[WCAST_MAX_SLOTS];
    size_t count = wc_arena_kept(&fetcher->mirror.writer.arena, kept);
    while (base.number >= target->number && count > 0)
        base.number = kept[--count];
    return base.number < target->number ? base : (wcast_version){0};
}

static bool find_path(const wcast_fetcher *fetcher, const wc_log_entry *target, wc_log_path *path) {
    wcast_version base = base_for(fetcher, target);
    return wc_head_find_path(&fetcher->head, target, &base, path);
}

/* Finds the way to the newest version of the run that can be had and is later than the mirror's.
 * With `flags`, only an entry that has them will do. While a keyframe is overdue, a host that joins
 * begins with a version that is within the limits on patches. */
static bool plan_newest(const wcast_fetcher *fetcher, uint64_t run, uint32_t flags,
                        wc_log_path *path) {
    const wc_log_head *head = &fetcher->head;
    wcast_version held = held_by(fetcher);
    for (uint32_t i = head->is.entry_count; i-- > 0;) {
        const wc_log_entry *entry = &head->entries.at[i];
        if (entry->run == run && entry->number != 0 && (entry->flags & flags) == flags &&
            is_newer(entry, &held) && find_path(fetcher, entry, path) &&
            (held.number != 0 || !wc_path_is_past(path, 4)))
            return true;
    }
    return false;
}

/* Finds the way to the oldest kept version that the mirror lacks. With `is_ahead` it must be later
 * than the mirror's newest, and is then on the way to the log's. */
static bool plan_kept(const wcast_fetcher *fetcher, uint64_t run, bool is_ahead,
                      wc_log_path *path) {
    const wc_log_head *head = &fetcher->head;
    wcast_version held = held_by(fetcher);
    for (uint32_t i = 0; held.number != 0 && held.channel_id == run && i < head->is.entry_count;
         i++) {
        const wc_log_entry *entry = &head->entries.at[i];
        if (is_newer(entry, &held) == is_ahead && lacks_kept(fetcher, entry, run) &&
            find_path(fetcher, entry, path))
            return true;
    }
    return false;
}

/* A host that joins gets the newest version first. After that, older kept versions and newer
 * versions take turns. One that the writer has outrun goes for a keyframe that will last. */
static bool plan(wcast_fetcher *fetcher, uint64_t run, wc_log_path *path) {
    fetcher->is_kept_next = !fetcher->is_kept_next;
    return (fetcher->is_kept_next && plan_kept(fetcher, run, false, path)) ||
           plan_kept(fetcher, run, true, path) ||
           (fetcher->is_outrun && plan_newest(fetcher, run, WC_ENTRY_LASTING, path)) ||
           plan_newest(fetcher, run, 0, path) || plan_kept(fetcher, run, false, path);
}

/* Lets go of what the learner has released, and says whether any kept version is still to come. */
static wcast_status follow_kept(wcast_fetcher *fetcher, uint64_t run) {
    const wc_log_head *head = &fetcher->head;
    wcast_kept kept = {0};
    bool is_due = false;
    wc_log_path path;
    for (uint32_t i = 0; i < head->is.entry_count; i++) {
        const wc_log_entry *entry = &head->entries.at[i];
        is_due = is_due || (lacks_kept(fetcher, entry, run) && find_path(fetcher, entry, &path));
        if (entry->flags & WC_ENTRY_KEPT && entry->run == run && kept.count < WCAST_MAX_SLOTS &&
            !wc_kept_has(&kept, entry->number))
            kept.versions[kept.count++] = entry->number;
    }
    atomic_store(&fetcher->channel->control->fetch.is_kept_due, is_due);
    wc_wait wait = wc_wait_for(WC_WAIT_SLICE_NS);
    return held_by(fetcher).channel_id == run ? wc_mirror_keep_only(&fetcher->mirror, &kept, &wait)
                                              : WCAST_OK;
}

/* The first version did not wait for a second slot, and the second should not either. */
static void add_spare_slot(wcast_fetcher *fetcher) {
    wc_wait wait = wc_wait_for(0);
    wc_mirror *mirror = &fetcher->mirror;
    if (!fetcher->has_spare_slot && wc_mirror_is_open(mirror) &&
        wc_bit_count(wc_arena_slots(&mirror->writer.arena)) < WC_SLOTS_AT_REST &&
        learner_of(fetcher) == WCAST_LEARNER_RUNNING)
        wc_mirror_claim(mirror, WC_MAX_VERSION, &wait);
    wc_mirror_abandon(mirror);
    fetcher->has_spare_slot = held_by(fetcher).number != 0;
}

/* A running learner that has no version yet is known by its table. */
static const wc_log_entry *goal_of(const wcast_fetcher *fetcher, bool resumes) {
    const wc_log_head *head = &fetcher->head;
    const wc_log_entry *newest = wc_head_newest(head);
    bool may_be_table = !newest || (!resumes && head->is.learner == WCAST_LEARNER_RUNNING);
    return may_be_table ? wc_head_last(head) : newest;
}

/* Fetches one version, and then sets *has_moved. If it finds none to fetch though the mirror lacks
 * the goal, the log is damaged. */
static wcast_status advance(wcast_fetcher *fetcher, const wc_log_entry *goal, bool *has_moved) {
    wc_log_path path;
    wcast_version held = held_by(fetcher);
    WC_TRY(follow_kept(fetcher, goal->run));
    *has_moved = goal->number != 0 ? plan(fetcher, goal->run, &path)
                                   : is_newer(goal, &held) && find_path(fetcher, goal, &path);
    if (!*has_moved && is_newer(goal, &held))
        return wc_fail(WCAST_ERR_REFUSED, "version %" PRIu64 " cannot be had: %s", goal->number,
                       fetcher->damage.status ? fetcher->damage.message : "its base is missing");
    if (!*has_moved) {
        add_spare_slot(fetcher);
        return WCAST_OK;
    }
    wcast_status status = wc_fetcher_rebuild(fetcher, &path);
    fetcher->is_outrun &= status != WCAST_OK;
    return status == WCAST_ERR_REFUSED || status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
}

/* An entry that has failed is damaged if the next head still names it, and else was pruned. */
static void judge_failed_entry(wcast_fetcher *fetcher) {
    if (fetcher->failed_id == 0)
        return;
    if (wc_head_has_id(&fetcher->head, fetcher->failed_id)) {
        atomic_store(&fetcher->damaged, fetcher->failed_id);
        wc_set_message("%s", fetcher->damage.message);
        wc_notice_post(&fetcher->channel->control->fetch.notice, WCAST_ERR_REFUSED, true);
    } else {
        fetcher->is_outrun = true;
    }
    fetcher->failed_id = 0;
}

/* Whether a learner or a relay has the name or wants it. */
static bool is_taken(const wcast_fetcher *fetcher) {
    const wc_channel *channel = fetcher->channel;
    if (wc_channel_has_intent(channel, WC_INTENT_OWNS))
        return true;
    return !wc_mirror_is_open(&fetcher->mirror) &&
           (wc_owner_alive(&channel->segment) ||
            (!wc_channel_is_mirror(channel) && wc_channel_has_unfinished_publisher(channel)));
}

/* Waiting cannot help a host with no version, or one whose learner has ended. But a server may come
 * back, and a running learner will write another keyframe. */
static wc_fetch_outcome outcome_of(const wcast_fetcher *fetcher, wcast_status status,
                                   bool has_head) {
    bool may_pass = has_head && fetcher->damage.status != WCAST_OK && !fetcher->is_damage_sure;
    bool runs = has_head && learner_of(fetcher) == WCAST_LEARNER_RUNNING;
    if (status == WCAST_ERR_TIMEOUT || (status == WCAST_ERR_REFUSED && (runs || may_pass)))
        return WC_FETCH_RETRYING;
    return held_by(fetcher).number == 0 || (has_head && !runs) ? WC_FETCH_FAILED
                                                               : WC_FETCH_RETRYING;
}

/* One round. It leaves WC_FETCH_PENDING if another is due at once. */
static wc_fetch_outcome fetch_once(wcast_fetcher *fetcher) {
    wc_notice *notice = &fetcher->channel->control->fetch.notice;
    bool resumes = wc_channel_has_intent(fetcher->channel, WC_INTENT_RESUMES);
    bool is_free = false, has_moved = false;
    int64_t started_ns = wc_now_ns();
    wcast_status status = read_head(fetcher);
    fetcher->request_ns = wc_now_ns() - started_ns;
    bool has_head = status == WCAST_OK;
    if (has_head) {
        fetcher->read_ns = started_ns;
        judge_failed_entry(fetcher);
        status = examine_channel(fetcher, resumes, &is_free);
    }
    const wc_log_entry *goal = goal_of(fetcher, resumes);
    if (status == WCAST_OK && is_free && goal)
        status = advance(fetcher, goal, &has_moved);
    if (status == WCAST_ERR_INTERRUPTED || (status == WCAST_OK && has_moved))
        return WC_FETCH_PENDING;
    if (status == WCAST_OK && (goal || !is_free))
        return WC_FETCH_CURRENT;
    if (status == WCAST_OK || (status == WCAST_ERR_NOT_FOUND && !has_head)) {
        wc_set_message("no learner has pushed to %s yet", wc_parts_store(&fetcher->parts)->shown);
        wc_notice_post(notice, WCAST_ERR_NOT_FOUND, false);
        return WC_FETCH_NO_LOG;
    }
    wc_notice_post(notice, status, true);
    return outcome_of(fetcher, status, has_head);
}

/* The learner's end is told only once the mirror has all that it left. A learner that had ended
 * before the remote fell silent has still ended. */
static void tell_readers(wcast_fetcher *fetcher, wc_fetch_outcome outcome) {
    wc_channel *channel = fetcher->channel;
    if (!wc_mirror_is_open(&fetcher->mirror))
        return;
    atomic_store(&fetcher->number, held_by(fetcher).number);
    atomic_store(&channel->control->fetch.has_version, held_by(fetcher).number != 0);
    wcast_learner_state before = wc_learner_state_of(channel);
    if (outcome == WC_FETCH_CURRENT)
        wc_learner_report(channel, learner_of(fetcher));
    else if (outcome == WC_FETCH_FAILED)
        wc_learner_report(channel, WCAST_LEARNER_LOST);
    else if (outcome != WC_FETCH_PENDING && before == WCAST_LEARNER_RUNNING)
        wc_learner_report(channel, WCAST_LEARNER_UNREACHABLE);
}

static void answer(wcast_fetcher *fetcher, uint64_t request, wc_fetch_outcome outcome) {
    wc_control *control = fetcher->channel->control;
    bool is_news = atomic_exchange(&control->fetch.outcome, outcome) != outcome;
    if (atomic_exchange(&control->fetch.answered, request) != request || is_news)
        wc_futex_wake(&control->published);
}

/* Sleeps for that long, unless somebody asks for a look or for the name. */
static void rest(wcast_fetcher *fetcher, uint64_t request, int64_t time_ns) {
    wc_fetch_state *state = &fetcher->channel->control->fetch;
    wc_wait wait = wc_wait_for(time_ns);
    while (atomic_load(&state->requests) == request &&
           !wc_service_should_stop(&fetcher->fetching) &&
           !(atomic_load(&fetcher->has_mirror) && wc_fetch_should_stop(fetcher)) &&
           wc_wait_on(&wait, &state->asked, "the next look") == WCAST_OK) {
    }
}

static void serve(wcast_fetcher *fetcher) {
    wc_fetch_state *state = &fetcher->channel->control->fetch;
    uint64_t request = atomic_load(&state->requests);
    if (is_taken(fetcher)) {
        wc_fetcher_close_mirror(fetcher);
        fetcher->has_stood_by = true;
        fetcher->has_read_stale = false;
        atomic_store(&state->is_kept_due, 0);
        answer(fetcher, request, WC_FETCH_CURRENT);
        rest(fetcher, request, WC_WAIT_SLICE_NS);
        return;
    }
    wc_fetch_outcome outcome = fetch_once(fetcher);
    tell_readers(fetcher, outcome);
    if (outcome == WC_FETCH_PENDING) {
        wc_futex_wake(&fetcher->channel->control->published); /* for those who wait to open */
        return;
    }
    answer(fetcher, request, outcome);
    bool has_failed = outcome == WC_FETCH_RETRYING || outcome == WC_FETCH_FAILED;
    rest(fetcher, request, has_failed ? RETRY_NS : poll_pause_ns(fetcher));
}

void *wc_fetch(void *argument) {
    wcast_fetcher *fetcher = argument;
    wc_segment *segment = &fetcher->channel->segment;
    wc_fetch_state *state = &fetcher->channel->control->fetch;
    while (wc_robust_trylock(segment, &state->lock) == WC_ROBUST_BUSY)
        if (!wc_service_sleep(&fetcher->fetching, WC_WAIT_SLICE_NS))
            return NULL;
    fetcher->version_ns = wc_now_ns();
    while (!wc_service_should_stop(&fetcher->fetching))
        serve(fetcher);
    wc_fetcher_close_mirror(fetcher);
    wc_robust_unlock(segment, &state->lock);
    return NULL;
}
