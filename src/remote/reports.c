/* The pusher's thread that copies the other hosts' reports to the table. It reads them all once in
 * each beat. While a publisher waits for readers, it also polls those of the hosts that lag.
 *
 * A host lives for as long as its report keeps changing, by this host's clock alone. */
#include "remote/pusher.h"

#include "base/clock.h"

#include <stdlib.h>

enum {
    SILENCES_UNTIL_DEAD = 2,
    SILENCES_UNTIL_REMOVED = 120,
    REPORTS_PER_CONNECTION = 4,
    POLLS_PER_WAIT = 32 /* a pause is this fraction of the time since the publish */
};

/* A publisher that waits looks at least ten times a second. */
#define AWAITED_NS (WCAST_SECOND / 8)

/* NULL if it is new and there is no room for it. */
static wc_known_host *find_or_add(wcast_pusher *pusher, uint64_t id) {
    wc_known_host *free_row = NULL;
    for (uint32_t i = 0; i < pusher->known_count; i++) {
        if (pusher->known.at[i].id == id)
            return &pusher->known.at[i];
        free_row = pusher->known.at[i].id == 0 ? &pusher->known.at[i] : free_row;
    }
    if (!free_row && pusher->known_count < WCAST_MAX_HOSTS &&
        wc_reserve(pusher->known, pusher->known_count + 1) == WCAST_OK)
        free_row = &pusher->known.at[pusher->known_count++];
    if (free_row)
        *free_row =
            (wc_known_host){.id = id, .changed_ns = wc_now_ns(), .is_dead = !pusher->has_listed};
    return free_row;
}

static void note_listed(const char *name, void *pusher) {
    uint64_t id = strtoull(name, NULL, 16);
    if (id != 0 && strcmp(name, wc_report_key(id).text + strlen(WC_REPORTS_FOLDER)) == 0)
        find_or_add(pusher, id);
}

/* A file that is not a report, or may not be read, is passed over, and is never removed. */
static wcast_status read_report(const wcast_pusher *pusher, wc_connection *connection,
                                wc_known_host *host) {
    wc_key key = wc_report_key(host->id);
    wc_host_report report = {0};
    int64_t asked_ns = wc_now_ns();
    wcast_status status = wc_store_get(&connection->store, key.text, sizeof report,
                                       &connection->bytes, &(wc_tag){""});
    if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND && status != WCAST_ERR_REFUSED &&
        status != WCAST_ERR_INVALID)
        return status;
    if (status == WCAST_OK && connection->bytes.size == sizeof report)
        memcpy(&report, connection->bytes.buffer.at, sizeof report);
    if (!wc_host_report_is_sound(&report) || report.host != host->id) {
        *host = (wc_known_host){0};
        return WCAST_OK;
    }
    if (report.beat != host->report.beat && host->report.host != 0) {
        host->changed_ns = wc_now_ns();
        host->is_dead = false;
    }
    host->report = report;
    int64_t silences = (asked_ns - host->changed_ns) / pusher->options.silence_ns;
    host->is_dead |= silences >= SILENCES_UNTIL_DEAD;
    if (silences >= SILENCES_UNTIL_REMOVED)
        wc_store_remove(&connection->store, key.text); /* or else it stays, as a dead host's */
    return WCAST_OK;
}

typedef struct job {
    wcast_pusher *pusher;
    _Atomic uint32_t next;
} job;

static wcast_status read_due(wc_connection *connection, void *context) {
    job *shared = context;
    wcast_pusher *pusher = shared->pusher;
    for (uint32_t i; (i = atomic_fetch_add(&shared->next, 1)) < pusher->known_count;) {
        wc_known_host *host = &pusher->known.at[i];
        if (!host->is_due)
            continue;
        WC_TRY(read_report(pusher, connection, host));
        if (!pusher->table)
            continue;
        wc_host_row *row = &pusher->table->rows[i];
        wc_host_row_write(row, &host->report);
        atomic_store(&row->changed_ns, host->changed_ns);
        atomic_store(&row->alive_until_ns,
                     host->is_dead
                         ? 0
                         : host->changed_ns + SILENCES_UNTIL_DEAD * pusher->options.silence_ns);
        wc_futex_wake(&pusher->channel->control->freed); /* where publishers wait for readers */
    }
    return WCAST_OK;
}

static bool lags(const wcast_pusher *pusher, const wc_host_report *report) {
    uint64_t newest = wc_learner_newest(pusher->channel);
    bool is_current = newest != 0 && report->roles[0].count != 0 &&
                      report->run == atomic_load(&pusher->channel->control->id);
    for (int i = 0; i < WC_MAX_REPORTED_ROLES && report->roles[i].count != 0; i++)
        is_current &= report->roles[i].oldest >= newest;
    return !is_current;
}

static wcast_status read_reports(wcast_pusher *pusher, bool reads_all) {
    wc_connections *connections = &pusher->report_connections;
    if (reads_all)
        WC_TRY(wc_store_list(&connections->at[0].store, WC_REPORTS_FOLDER, note_listed, pusher));
    pusher->has_listed = true;
    uint32_t due = 0;
    for (uint32_t i = 0; i < pusher->known_count; i++) {
        wc_known_host *host = &pusher->known.at[i];
        host->is_due =
            host->id != 0 && (reads_all || (!host->is_dead && lags(pusher, &host->report)));
        due += host->is_due;
    }
    job shared = {.pusher = pusher};
    WC_TRY(wc_connections_run(connections, due / REPORTS_PER_CONNECTION, read_due, &shared));
    uint64_t damaged = 0;
    for (uint32_t i = 0; i < pusher->known_count; i++)
        if (!pusher->known.at[i].is_dead && pusher->known.at[i].report.damaged > damaged)
            damaged = pusher->known.at[i].report.damaged;
    atomic_store(&pusher->damaged, damaged);
    if (pusher->table)
        atomic_store(&pusher->table->row_count, pusher->known_count);
    wc_futex_wake(&pusher->channel->control->freed);
    return WCAST_OK;
}

static bool is_awaited(const wcast_pusher *pusher) {
    return pusher->table && wc_now_ns() - atomic_load(&pusher->table->awaited_ns) < AWAITED_NS;
}

/* Sleeps until that time, or until a publisher begins to wait. */
static void rest(wcast_pusher *pusher, int64_t until_ns) {
    wc_futex *futex = pusher->table ? &pusher->table->awaited : &pusher->reading.futex;
    wc_wait wait = {.timeout_ns = WCAST_FOREVER, .wake_ns = until_ns};
    while (wc_now_ns() < until_ns && !is_awaited(pusher) &&
           !wc_service_should_stop(&pusher->reading))
        wc_wait_on(&wait, futex, "a publisher");
}

void *wc_read_reports(void *argument) {
    wcast_pusher *pusher = argument;
    for (int64_t all_ns = 0; !wc_service_should_stop(&pusher->reading);) {
        int64_t started_ns = wc_now_ns();
        bool reads_all = started_ns >= all_ns;
        wcast_status status = read_reports(pusher, reads_all);
        int64_t now_ns = wc_now_ns();
        all_ns = reads_all ? now_ns + wc_pusher_beat_ns(pusher) : all_ns;
        if (status != WCAST_OK) {
            wc_pusher_note(pusher, status, "it cannot read the other hosts' reports");
            wc_service_sleep(&pusher->reading, wc_pusher_beat_ns(pusher));
        } else if (is_awaited(pusher)) {
            int64_t idle_ns = now_ns - atomic_load(&pusher->channel->control->last_commit_ns);
            int64_t pause_ns = wc_poll_pause_ns(idle_ns / POLLS_PER_WAIT, now_ns - started_ns);
            wc_service_sleep(&pusher->reading,
                             pause_ns < all_ns - now_ns ? pause_ns : all_ns - now_ns);
        } else {
            rest(pusher, all_ns);
        }
    }
    return NULL;
}
