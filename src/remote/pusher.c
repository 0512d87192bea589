/* A pusher's life: taking the log over, the beats and the cleaning, and the end. */
#include "remote/pusher.h"

#include "base/clock.h"
#include "remote/log/caller.h"

#include <stdlib.h>

/* Hosts go on reporting at once for this long after the learner's last wait for readers. */
#define AWAITING_NS (60 * WCAST_SECOND)

/* The most that a close spends on a remote when no version depends on it. */
#define FAREWELL_NS (2 * WCAST_SECOND)

void wc_pusher_note(wcast_pusher *pusher, wcast_status status, const char *what) {
    if (status == WCAST_OK || status == WCAST_ERR_INTERRUPTED)
        return;
    wc_set_message("%s, and is trying again: %s", what, wcast_last_error());
    wc_notice_post(&pusher->notice, status, true);
}

wcast_status wc_pusher_commit(wcast_pusher *pusher) {
    wc_log_head *head = &pusher->log.head;
    int64_t awaited_ns = pusher->table ? atomic_load(&pusher->table->awaited_ns) : 0;
    head->is.flags &= ~(uint32_t)WC_HEAD_AWAITS_READERS;
    if (awaited_ns != 0 && wc_now_ns() - awaited_ns < AWAITING_NS)
        head->is.flags |= WC_HEAD_AWAITS_READERS;
    WC_TRY(wc_log_writer_commit(&pusher->log));
    const wc_log_entry *newest = wc_head_newest(head);
    if (!newest)
        return WCAST_OK;
    atomic_store(&pusher->stored_run, newest->run);
    atomic_store(&pusher->stored_step, newest->step);
    atomic_store(&pusher->stored_number, newest->number);
    if (pusher->table) {
        atomic_store(&pusher->table->pushed_run, newest->run);
        atomic_store(&pusher->table->pushed_number, newest->number);
    }
    return WCAST_OK;
}

static void *beat(void *argument) {
    wcast_pusher *pusher = argument;
    wc_log_writer *log = &pusher->log;
    int64_t beat_ns = wc_pusher_beat_ns(pusher);
    for (int64_t pause_ns = beat_ns;
         !atomic_load(&log->is_replaced) && wc_service_sleep(&pusher->beats, pause_ns);) {
        pthread_mutex_lock(&log->mutex);
        pause_ns = log->committed_ns + beat_ns - wc_now_ns();
        wcast_status status = pause_ns > 0 ? WCAST_OK : wc_pusher_commit(pusher);
        pthread_mutex_unlock(&log->mutex);
        pause_ns = pause_ns > 0 ? pause_ns : beat_ns;
        if (status != WCAST_ERR_EXISTS)
            wc_pusher_note(pusher, status, "it cannot write to its remote");
    }
    return NULL;
}

static void *clean(void *argument) {
    wcast_pusher *pusher = argument;
    do
        wc_pusher_note(pusher, wc_log_clean(&pusher->cleaner, &pusher->log, false),
                       "it cannot back up or prune its remote");
    while (wc_service_sleep(&pusher->cleaning, wc_pusher_beat_ns(pusher)));
    return NULL;
}

static wc_store_config stopped_by(wc_store_config config, wc_service *service) {
    config.should_stop = wc_service_should_stop;
    config.context = service;
    return config;
}

static void stop_threads(wcast_pusher *pusher) {
    wc_service *services[] = {&pusher->versions.service, &pusher->beats, &pusher->cleaning,
                              &pusher->reading};
    enum { COUNT = sizeof services / sizeof(wc_service *) };
    for (int i = 0; i < COUNT; i++)
        wc_service_ask_stop(services[i]);
    if (pusher->channel)
        wc_futex_wake(&pusher->channel->control->published);
    if (pusher->table)
        wc_futex_wake(&pusher->table->awaited);
    for (int i = 0; i < COUNT; i++)
        wc_service_stop(services[i]);
}

/* With every thread stopped: gives up the log, and leaves nothing in it that no head names. */
static wcast_status leave_log(wcast_pusher *pusher, wcast_learner_state learner,
                              int64_t timeout_ns) {
    wc_log_writer *log = &pusher->log;
    wc_caller caller;
    wc_caller_begin(&caller, timeout_ns);
    wc_caller_attach(&caller, &log->store.config);
    wc_caller_attach(&caller, &pusher->cleaner.connections.config);
    wc_log_writer_set_learner(log, learner);
    log->head.is.flags &= ~(uint32_t)WC_HEAD_HAS_WRITER;
    log->is_dirty = true;
    WC_TRY(wc_pusher_commit(pusher));
    if (wc_log_clean(&pusher->cleaner, log, true) != WCAST_OK && !atomic_load(&caller.has_stopped))
        wc_warn_about("channel", wc_path_name(&pusher->path));
    return WCAST_OK;
}

static void close_sender(wc_sender *sender) {
    wc_relay_source_close(&sender->source);
    wc_parts_close(&sender->parts);
    wc_meta_free(&sender->meta);
}

static void destroy(wcast_pusher *pusher) {
    close_sender(&pusher->versions);
    close_sender(&pusher->keyframes);
    wc_log_cleaner_close(&pusher->cleaner);
    wc_log_writer_close(&pusher->log);
    wc_connections_close(&pusher->report_connections);
    wc_segment_close(&pusher->hosts);
    wc_channel_release(pusher->channel);
    free(pusher->selection.at);
    free(pusher->known.at);
    free(pusher);
}

/* A learner that is still running cannot be reached any more. Keeps the thread's message. */
static void give_up(wcast_pusher *pusher) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    stop_threads(pusher);
    const wc_log_head *head =
        atomic_load(&pusher->has_met_learner) ? &pusher->log.head : &pusher->log.inherited;
    wcast_learner_state learner = (wcast_learner_state)head->is.learner;
    if (pusher->log.committed_ns != 0)
        leave_log(pusher, learner == WCAST_LEARNER_RUNNING ? WCAST_LEARNER_UNREACHABLE : learner,
                  atomic_load(&pusher->has_finished) ? WCAST_FOREVER : FAREWELL_NS);
    destroy(pusher);
    wc_failure_take(&earlier);
}

/* The table's owner is the only pusher that may have this host's id in a head. So whoever gets the
 * table knows that a writer with that id is gone. */
static wcast_status take_table(wcast_pusher *pusher, wc_wait *wait, uint64_t *host) {
    wc_path path = wc_hosts_path(pusher->channel);
    wcast_status status = wc_segment_create(&pusher->hosts, &path, &wc_hosts_kind, 1, wait);
    if (status != WCAST_OK)
        return status == WCAST_ERR_EXISTS ? WCAST_OK : status;
    pusher->table = pusher->hosts.body;
    atomic_store(&pusher->table->row_count, 0);
    atomic_store(&pusher->table->pushed_number, 0);
    atomic_store(&pusher->channel->control->was_pushed, 1);
    return wc_remote_host_id(&pusher->path, host);
}

static wcast_status take_log(wcast_pusher *pusher, wc_store_config config, wc_known_ends *known) {
    wc_caller caller;
    wc_caller_begin(&caller, WCAST_FOREVER);
    wc_caller_attach(&caller, &config);
    wcast_status status = wc_log_writer_open(&pusher->log, &config, &pusher->options, known);
    pusher->log.store.config = stopped_by(config, &pusher->beats);
    WC_TRY(status);
    atomic_store(&pusher->channel->control->remote_number, pusher->log.inherited.is.last_number);
    return WCAST_OK;
}

static wcast_status open_connections(wcast_pusher *pusher, wc_store_config config) {
    config = stopped_by(config, &pusher->cleaning);
    WC_TRY(wc_connections_open(&pusher->cleaner.connections, &config));
    config = stopped_by(config, &pusher->reading);
    WC_TRY(wc_connections_open(&pusher->report_connections, &config));
    config = stopped_by(config, &pusher->keyframes.service);
    WC_TRY(wc_connections_open(&pusher->keyframes.parts.connections, &config));
    config = stopped_by(config, &pusher->versions.service);
    return wc_connections_open(&pusher->versions.parts.connections, &config);
}

static wcast_status open_pusher(wcast_pusher *pusher, const char *remote,
                                const wcast_remote_options *given, bool is_for_owner) {
    wc_store_config config;
    WC_TRY(wc_read_options(&pusher->options, given));
    WC_TRY(wc_store_configure(&config, remote, wc_path_name(&pusher->path),
                              pusher->options.timeout_ns));
    WC_TRY(open_connections(pusher, config));
    wc_wait wait = wc_wait_for(pusher->options.timeout_ns);
    WC_TRY(wc_channel_hold(&pusher->path, WC_PARTICIPANT_RELAY, &wait, &pusher->channel));
    pusher->earlier_arrivals = wc_learner_arrivals(pusher->channel);
    pusher->versions.source.home = wc_channel_retain(pusher->channel);
    if (is_for_owner)
        WC_TRY(wc_channel_check_free(pusher->channel));
    wc_known_ends known = {.silent = atomic_load(&pusher->channel->control->silent_head)};
    WC_TRY(take_table(pusher, &wait, &known.host));
    WC_TRY(take_log(pusher, config, &known));
    return wc_service_start(&pusher->beats, "wcast-beat", beat, pusher);
}

wcast_status wc_pusher_open(const wc_path *path, const char *remote,
                            const wcast_remote_options *options, bool is_for_owner,
                            wcast_pusher **out) {
    wcast_pusher *pusher = calloc(1, sizeof *pusher);
    if (!pusher)
        return wc_fail_memory();
    pusher->path = *path;
    pusher->options = (wcast_remote_options)WCAST_REMOTE_OPTIONS_INIT;
    wcast_status status = open_pusher(pusher, remote, options, is_for_owner);
    if (status == WCAST_OK)
        *out = pusher;
    else
        give_up(pusher);
    return status;
}

wcast_status wc_pusher_start(wcast_pusher *pusher) {
    WC_TRY(wc_service_start(&pusher->cleaning, "wcast-clean", clean, pusher));
    WC_TRY(wc_service_start(&pusher->reading, "wcast-hosts", wc_read_reports, pusher));
    return wc_service_start(&pusher->versions.service, "wcast-push", wc_push_versions, pusher);
}

wcast_status wc_pusher_check(wcast_pusher *pusher) {
    if (atomic_load(&pusher->log.is_replaced))
        return wc_log_writer_fail_replaced(&pusher->log);
    wc_notice_warn(&pusher->notice, &pusher->warnings, wc_path_name(&pusher->path));
    return WCAST_OK;
}

static wcast_status fail_last(wcast_status status) {
    return wc_fail(status, "its last version could not be stored: %s", wcast_last_error());
}

/* A failure counts only if its attempt began after the request. An attached publisher may never let
 * the thread catch up, so a later version than the owner's last will do as well. */
static wcast_status drain(wcast_pusher *pusher) {
    uint64_t request = atomic_fetch_add(&pusher->requests, 1) + 1;
    uint64_t last = wc_channel_version(pusher->channel);
    wc_futex_wake(&pusher->channel->control->published);
    for (wc_wait wait = wc_wait_for(WCAST_FOREVER); atomic_load(&pusher->answered) < request;) {
        if (atomic_load(&pusher->stored_number) > last &&
            atomic_load(&pusher->stored_run) == atomic_load(&pusher->channel->control->id))
            return WCAST_OK;
        if (atomic_load(&pusher->log.is_replaced))
            return wc_log_writer_fail_replaced(&pusher->log);
        if (atomic_load(&pusher->refused) >= request)
            return wc_notice_read(&pusher->refusal);
        WC_TRY(wc_wait_on(&wait, &pusher->progressed, "the remote"));
    }
    return WCAST_OK;
}

wcast_status wc_pusher_finish(wcast_pusher *pusher, wcast_learner_state learner) {
    if (!pusher->versions.service.is_started) {
        give_up(pusher);
        return WCAST_OK;
    }
    wc_failure failure = {0};
    wcast_status status = drain(pusher);
    if (status != WCAST_OK)
        wc_failure_keep(&failure, fail_last(status));
    stop_threads(pusher);
    wc_failure_keep(&failure, leave_log(pusher, status == WCAST_OK ? learner : WCAST_LEARNER_LOST,
                                        status == WCAST_OK ? WCAST_FOREVER : FAREWELL_NS));
    destroy(pusher);
    return wc_failure_take(&failure);
}

static wcast_status open_named(const char *name, const char *remote,
                               const wcast_remote_options *options, wcast_pusher **out) {
    WC_REQUIRE(out);
    *out = NULL;
    wc_path path;
    wcast_pusher *pusher;
    WC_TRY(wc_path_of(name, &path));
    WC_TRY(wc_pusher_open(&path, remote, options, false, &pusher));
    wcast_status status = wc_pusher_start(pusher);
    if (status == WCAST_OK)
        *out = pusher;
    else
        give_up(pusher);
    return status;
}

wcast_status wcast_pusher_open(const char *name, const char *remote,
                               const wcast_remote_options *options, wcast_pusher **out) {
    return wc_about(open_named(name, remote, options, out), "channel", name);
}

/* WCAST_ERR_TIMEOUT would tell the caller to wait again. */
static wcast_status apart_from_timeout(wcast_status status) {
    return status == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : status;
}

/* The request is made only once the learner has finished, so that earlier failures are retried. */
static wcast_status await_finish(wcast_pusher *pusher, int64_t timeout_ns) {
    for (wc_wait wait = wc_wait_for(timeout_ns); !atomic_load(&pusher->has_finished);) {
        WC_TRY(wc_pusher_check(pusher));
        if (!atomic_load(&pusher->has_met_learner) ||
            wc_learner_state_of(pusher->channel) != WCAST_LEARNER_FINISHED)
            pusher->finish_request = 0;
        else if (pusher->finish_request == 0)
            pusher->finish_request = atomic_fetch_add(&pusher->requests, 1) + 1;
        else if (atomic_load(&pusher->refused) >= pusher->finish_request) {
            pusher->finish_request = 0; /* so that the next wait judges a new attempt */
            return fail_last(apart_from_timeout(wc_notice_read(&pusher->refusal)));
        }
        WC_TRY(wc_wait_on(&wait, &pusher->progressed, "its learner to finish"));
    }
    return WCAST_OK;
}

wcast_status wcast_pusher_wait(wcast_pusher *pusher, int64_t timeout_ns, wcast_progress *progress) {
    WC_REQUIRE(pusher);
    WC_TRY(wc_segment_usable(&pusher->channel->segment));
    wcast_status status = await_finish(pusher, timeout_ns);
    if (progress) {
        *progress = (wcast_progress){.version = {.number = atomic_load(&pusher->stored_number),
                                                 .step = atomic_load(&pusher->stored_step),
                                                 .channel_id = atomic_load(&pusher->stored_run)}};
        wc_parts_progress(&pusher->keyframes.parts, progress);
        if (progress->total_bytes == 0)
            wc_parts_progress(&pusher->versions.parts, progress);
    }
    return wc_about(status, "channel", wc_path_name(&pusher->path));
}

void wcast_pusher_close(wcast_pusher *pusher) {
    if (pusher && pusher->channel->segment.locks.open)
        give_up(pusher);
}
