/* The fetcher's thread that writes this host's report: once in each beat, and at once when a reader
 * has used a version while the learner waits for that. A host that may not write to the remote
 * fetches all the same, so no failure here is passed on. */
#include "remote/fetcher.h"

#include "base/clock.h"
#include "remote/hosts.h"
#include "remote/log/caller.h"

#include <stdio.h>
#include <sys/utsname.h>

enum { BEATS_AFTER_A_REFUSAL = 60 };

/* The most that a close spends on removing the report. */
#define FAREWELL_NS (WCAST_SECOND / 2)

static bool is_news(const wc_host_report *report, const wc_host_report *written) {
    return report->run != written->run || report->damaged != written->damaged ||
           memcmp(report->roles, written->roles, sizeof report->roles) != 0;
}

static void withdraw(wcast_fetcher *fetcher, const wc_key *key) {
    wc_store *store = &fetcher->report_store;
    wc_store_config config = store->config;
    wc_caller caller;
    wc_caller_begin(&caller, FAREWELL_NS);
    wc_caller_attach(&caller, &store->config);
    wc_store_remove(store, key->text);
    store->config = config;
}

void *wc_report_host(void *argument) {
    wcast_fetcher *fetcher = argument;
    wc_host_report report = {0}, written = {0};
    struct utsname machine = {0};
    if (wc_remote_host_id(&fetcher->path, &report.host) != WCAST_OK ||
        wc_random_id(&report.beat) != WCAST_OK)
        return NULL;
    uname(&machine);
    snprintf(report.name, sizeof report.name, "%.63s", machine.nodename);
    wc_key key = wc_report_key(report.host);
    wc_wait wait = wc_wait_firmly();
    wcast_status status = WCAST_OK;
    while (!wc_service_should_stop(&fetcher->reporting)) {
        bool is_due = wc_now_ns() >= wait.wake_ns;
        bool is_eager = status == WCAST_OK && atomic_load(&fetcher->is_awaited);
        if (is_due || is_eager) {
            wc_host_report_readers(&report, fetcher->channel);
            report.number = atomic_load(&fetcher->number);
            report.damaged = atomic_load(&fetcher->damaged);
        }
        if (!is_due && !(is_eager && is_news(&report, &written))) {
            wc_wait_on(&wait,
                       is_eager ? &fetcher->channel->control->freed : &fetcher->reporting.futex,
                       "a reader");
            continue;
        }
        report.beat++;
        wc_host_report_seal(&report);
        status = wc_store_replace(&fetcher->report_store, key.text, &report, sizeof report, NULL);
        written = status == WCAST_ERR_INVALID ? written : report;
        wait.wake_ns = wc_now_ns() + atomic_load(&fetcher->report_pause_ns) *
                                         (status == WCAST_ERR_INVALID ? BEATS_AFTER_A_REFUSAL : 1);
    }
    if (written.host != 0)
        withdraw(fetcher, &key);
    return NULL;
}
