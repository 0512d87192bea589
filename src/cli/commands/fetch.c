/* weightcast fetch: mirrors a remote's log on this host until its learner has finished. */
#include <weightcast/inspect.h>

#include "cli/support/arguments.h"
#include "cli/support/error.h"
#include "cli/support/progress.h"
#include "cli/support/stop.h"
#include "cli/support/transfer.h"

#define LOOK_PAUSE_NS (WCAST_SECOND / 20)

typedef struct mirror {
    const char *name;
    wcast_fetcher *fetcher;
    bool was_opened; /* by a subscriber */
} mirror;

/* A reader without a role is a relay or another mirror. */
static bool look_for_subscriber(mirror *own) {
    const wcast_stats *stats = NULL;
    if (!own->was_opened && wcast_stats_read(own->name, &stats) == WCAST_OK && stats->channel)
        for (const wcast_reader_stats *each = stats->channel->readers; each; each = each->next)
            own->was_opened |= *each->role != '\0';
    wcast_stats_free(stats);
    return own->was_opened;
}

static wcast_status wait_for_fetcher(void *context, int64_t timeout_ns, wcast_progress *progress) {
    mirror *own = context;
    look_for_subscriber(own);
    return wcast_fetcher_wait(own->fetcher, timeout_ns, progress);
}

/* A mirror goes with the last process that has it open, so an actor that starts a little after this
 * command would find nothing of a learner that has finished. */
static bool await_subscriber(mirror *own, int64_t timeout_ns) {
    int64_t started_ns = cli_now_ns();
    while (!look_for_subscriber(own) && (timeout_ns < 0 || cli_now_ns() - started_ns < timeout_ns))
        if (!cli_sleep(LOOK_PAUSE_NS))
            return false;
    return true;
}

static bool fetch(char **words) {
    mirror own = {0};
    const char *remote = NULL;
    int64_t timeout_ns = 10 * WCAST_SECOND;
    bool as_json = false;
    CLI_PARSE(
        &cli_fetch_command, words, cli_text("NAME", NULL, &own.name, "the channel to mirror"),
        cli_text("REMOTE", NULL, &remote, "a folder, s3://BUCKET/PREFIX or https://HOST/PATH"),
        cli_seconds("--timeout", &timeout_ns,
                    "to wait for a first subscriber once the learner has finished (10)"),
        cli_json_flag(&as_json));
    wcast_set_warning_handler(cli_progress_warn);
    cli_transfer transfer = {"fetching", "fetched", own.name, wait_for_fetcher, &own};
    bool ok = cli_ok(wcast_fetcher_open(own.name, remote, NULL, &own.fetcher)) &&
              cli_transfer_run(&transfer, as_json) && await_subscriber(&own, timeout_ns);
    wcast_fetcher_close(own.fetcher);
    return ok;
}

const cli_command cli_fetch_command = {"fetch", "Mirror a channel from a remote on this host",
                                       fetch};
