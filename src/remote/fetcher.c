/* A fetcher's life, and the waits of its callers. They learn everything through the channel's
 * control block, since the fetcher that does the work may be another process's. */
#include "remote/fetcher.h"

#include "remote/hosts.h"
#include "remote/log/caller.h"
#include "remote/log/writer.h"

#include <inttypes.h>
#include <stdlib.h>

static void destroy(wcast_fetcher *fetcher) {
    wc_service_ask_stop(&fetcher->fetching);
    if (fetcher->channel)
        wc_futex_wake(&fetcher->channel->control->fetch.asked);
    wc_service_stop(&fetcher->fetching);
    wc_parts_close(&fetcher->parts);
    wc_store_close(&fetcher->report_store);
    wc_channel_release(fetcher->channel);
    wc_head_free(&fetcher->head);
    wc_head_free(&fetcher->next_head);
    wc_meta_free(&fetcher->meta);
    free(fetcher->head_bytes.buffer.at);
    free(fetcher->changed.at);
    free(fetcher->all_changed.at);
    free(fetcher);
}

void wcast_fetcher_close(wcast_fetcher *fetcher) {
    if (fetcher && fetcher->channel->segment.locks.open)
        destroy(fetcher);
}

static wcast_status open_fetcher(wcast_fetcher *fetcher, const char *remote,
                                 const wcast_remote_options *given) {
    wcast_remote_options options = WCAST_REMOTE_OPTIONS_INIT;
    wc_store_config config;
    WC_TRY(wc_read_options(&options, given));
    WC_TRY(wc_store_configure(&config, remote, wc_path_name(&fetcher->path), options.timeout_ns));
    config.should_stop = wc_service_should_stop;
    config.context = &fetcher->reporting;
    WC_TRY(wc_store_open(&fetcher->report_store, &config));
    config.should_stop = wc_fetch_should_stop;
    config.context = fetcher;
    config.heard_ns = &fetcher->heard_ns;
    WC_TRY(wc_connections_open(&fetcher->parts.connections, &config));
    wc_wait wait = wc_wait_for(options.timeout_ns);
    WC_TRY(wc_channel_hold(&fetcher->path, WC_PARTICIPANT_FETCHER, &wait, &fetcher->channel));
    /* What is shown of an address leaves out the password, which may differ between processes. */
    if (!wc_channel_agree_on_remote(fetcher->channel, wc_mix_text(1, fetcher->report_store.shown)))
        return wc_fail(WCAST_ERR_EXISTS,
                       "this host fetches it from another remote than %s; give every process the "
                       "same address, or choose another name",
                       fetcher->report_store.shown);
    fetcher->warnings.count = atomic_load(&fetcher->channel->control->fetch.notice.count);
    return wc_service_start(&fetcher->fetching, "wcast-fetch", wc_fetch, fetcher);
}

wcast_status wc_fetcher_open(const wc_path *path, const char *remote,
                             const wcast_remote_options *options, wcast_fetcher **out) {
    wcast_fetcher *fetcher = calloc(1, sizeof *fetcher);
    if (!fetcher)
        return wc_fail_memory();
    fetcher->path = *path;
    wcast_status status = open_fetcher(fetcher, remote, options);
    if (status == WCAST_OK)
        *out = fetcher;
    else
        destroy(fetcher);
    return status;
}

static wcast_status open_named(const char *name, const char *remote,
                               const wcast_remote_options *options, wcast_fetcher **out) {
    WC_REQUIRE(out);
    *out = NULL;
    wc_path path;
    WC_TRY(wc_path_of(name, &path));
    return wc_fetcher_open(&path, remote, options, out);
}

wcast_status wcast_fetcher_open(const char *name, const char *remote,
                                const wcast_remote_options *options, wcast_fetcher **out) {
    return wc_about(open_named(name, remote, options, out), "channel", name);
}

void wc_fetcher_warn(wcast_fetcher *fetcher) {
    if (fetcher)
        wc_notice_warn(&fetcher->channel->control->fetch.notice, &fetcher->warnings,
                       wc_path_name(&fetcher->path));
}

/* Gives the outcome of a look at the remote that began after this handle first asked for one. */
static wc_fetch_outcome ask(wcast_fetcher *fetcher) {
    wc_fetch_state *state = &fetcher->channel->control->fetch;
    if (fetcher->request == 0) {
        fetcher->request = atomic_fetch_add(&state->requests, 1) + 1;
        wc_futex_wake(&state->asked);
    }
    if (atomic_load(&state->answered) < fetcher->request)
        return WC_FETCH_PENDING;
    return (wc_fetch_outcome)atomic_load(&state->outcome);
}

static wcast_status fail_as_noted(const wcast_fetcher *fetcher) {
    wcast_status status = wc_notice_read(&fetcher->channel->control->fetch.notice);
    return status == WCAST_OK ? wc_fail(WCAST_ERR_REFUSED, "its remote cannot be read") : status;
}

/* A timeout's message says what the last look found. */
static wcast_status await_look(wcast_fetcher *fetcher, wc_fetch_outcome outcome, wc_wait *wait,
                               const char *what) {
    wc_fetcher_warn(fetcher);
    wcast_status status = wc_wait_on(wait, &fetcher->channel->control->published, what);
    if (status == WCAST_ERR_TIMEOUT && outcome == WC_FETCH_PENDING)
        return wc_fail(status, "%s; requests to %s are still under way", wcast_last_error(),
                       fetcher->report_store.shown);
    if (status != WCAST_ERR_TIMEOUT || (outcome != WC_FETCH_RETRYING && outcome != WC_FETCH_NO_LOG))
        return status;
    wc_failure timeout = {0};
    wc_failure_keep(&timeout, status);
    fail_as_noted(fetcher);
    return wc_fail(status, "%s; %s", timeout.message, wcast_last_error());
}

/* Whether its live owner is a learner or a relay, or a fetcher that has brought a version. A mirror
 * that nobody has matched with the log yet may be an earlier job's. */
static bool is_served(const wc_channel *channel) {
    wc_owner_kind owner = wc_channel_owner(channel);
    return owner == WC_OWNER_FIRM ||
           (owner == WC_OWNER_YIELDS && atomic_load(&channel->control->fetch.has_version));
}

bool wc_fetcher_knows_job(const wcast_fetcher *fetcher) {
    return fetcher && (wc_channel_is_mirror(fetcher->channel) ||
                       atomic_load(&fetcher->channel->control->fetch.outcome) == WC_FETCH_CURRENT);
}

wcast_status wc_fetcher_await_channel(wcast_fetcher *fetcher, wc_wait *wait) {
    const wc_channel *channel = fetcher->channel;
    for (;;) {
        wc_fetch_outcome outcome = ask(fetcher);
        bool has_own_learner = !wc_channel_is_mirror(channel) && outcome != WC_FETCH_PENDING;
        if (atomic_load(&channel->control->arena) != 0 &&
            (is_served(channel) || outcome == WC_FETCH_CURRENT ||
             (has_own_learner && outcome != WC_FETCH_FAILED)))
            return WCAST_OK;
        if (outcome == WC_FETCH_FAILED)
            return fail_as_noted(fetcher);
        WC_TRY(await_look(fetcher, outcome, wait, "it to be created"));
    }
}

/* Gives the log's last number, or 0 if it has no version. No live pusher of this host can have its
 * id in a head unless it owns the table. */
static wcast_status await_writers_end(wcast_fetcher *fetcher, wc_store *store, uint64_t *last) {
    wc_control *control = fetcher->channel->control;
    wc_known_ends known = {.silent = atomic_load(&control->silent_head)};
    wc_path path = wc_hosts_path(fetcher->channel);
    wc_segment hosts;
    wcast_status status = wc_segment_observe(&hosts, &path);
    bool has_no_pusher =
        status == WCAST_OK ? !wc_owner_alive(&hosts) : status == WCAST_ERR_NOT_FOUND;
    wc_segment_close(&hosts);
    if (has_no_pusher)
        WC_TRY(wc_remote_host_id(&fetcher->path, &known.host));
    wc_log_head head = {0};
    wc_bytes bytes = {0};
    status = wc_log_await_end(store, &head, &bytes, &(wc_tag){""}, &known);
    atomic_store(&control->silent_head, known.silent);
    *last = status == WCAST_OK && wc_head_newest(&head) ? wc_head_newest(&head)->number : 0;
    wc_head_free(&head);
    free(bytes.buffer.at);
    return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
}

static wcast_status find_last(wcast_fetcher *fetcher, uint64_t *last) {
    wc_caller caller;
    wc_store_config config = fetcher->parts.connections.config;
    wc_store store;
    config.heard_ns = NULL;
    wc_caller_begin(&caller, WCAST_FOREVER);
    wc_caller_attach(&caller, &config);
    WC_TRY(wc_store_open(&store, &config));
    wcast_status status = await_writers_end(fetcher, &store, last);
    wc_store_close(&store);
    return status;
}

/* If the last version is damaged, an earlier one is better than none. */
wcast_status wc_fetcher_await_last(wcast_fetcher *fetcher, wc_wait *wait) {
    wc_channel *channel = fetcher->channel;
    uint64_t last;
    if (wc_channel_owner(channel) == WC_OWNER_FIRM)
        return WCAST_OK; /* the subscriber refuses that itself */
    WC_TRY(find_last(fetcher, &last));
    if (last == 0)
        return WCAST_OK;
    wc_channel_set_intent(channel, WC_INTENT_RESUMES);
    wc_fetch_outcome outcome;
    while ((outcome = ask(fetcher)) == WC_FETCH_PENDING ||
           (outcome == WC_FETCH_RETRYING && fail_as_noted(fetcher) == WCAST_ERR_REFUSED))
        WC_TRY(await_look(fetcher, outcome, wait, "its last version"));
    if (outcome == WC_FETCH_CURRENT || outcome == WC_FETCH_NO_LOG)
        return WCAST_OK;
    wcast_status status = fail_as_noted(fetcher);
    if (status != WCAST_ERR_REFUSED || !atomic_load(&channel->control->fetch.has_version))
        return status;
    wc_set_message("it resumes from version %" PRIu64 " and not from %" PRIu64 ": %s",
                   wc_channel_version(channel), last, wcast_last_error());
    wc_warn_about("channel", wc_path_name(&fetcher->path));
    return WCAST_OK;
}

static wcast_status await_finish(wcast_fetcher *fetcher, int64_t timeout_ns) {
    const wc_channel *channel = fetcher->channel;
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        wc_fetch_outcome outcome = ask(fetcher);
        if (outcome == WC_FETCH_FAILED)
            return fail_as_noted(fetcher);
        if (outcome == WC_FETCH_CURRENT && wc_learner_state_of(channel) == WCAST_LEARNER_FINISHED)
            return WCAST_OK;
        WC_TRY(await_look(fetcher, outcome, &wait, "its learner to finish"));
    }
}

static wcast_version newest_of(wc_channel *channel) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    wc_arena arena;
    wcast_version newest = {0};
    if (atomic_load(&channel->control->arena) != 0 &&
        wc_arena_open(&arena, channel, false) == WCAST_OK) {
        newest = wc_arena_newest(&arena);
        wc_arena_close(&arena);
    }
    wc_failure_take(&earlier);
    return newest;
}

wcast_status wcast_fetcher_wait(wcast_fetcher *fetcher, int64_t timeout_ns,
                                wcast_progress *progress) {
    WC_REQUIRE(fetcher);
    WC_TRY(wc_segment_usable(&fetcher->channel->segment));
    wcast_status status = await_finish(fetcher, timeout_ns);
    if (progress) {
        *progress = (wcast_progress){.version = newest_of(fetcher->channel)};
        wc_parts_progress(&fetcher->parts, progress);
    }
    return wc_about(status, "channel", wc_path_name(&fetcher->path));
}
