/* The loop of push and fetch, and the line that ends it. */
#include "cli/support/transfer.h"

#include <inttypes.h>

#include "base/json_writer.h"
#include "cli/support/progress.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

#define POLL_NS (WCAST_SECOND / 10)
#define WARN_AFTER_NS (10 * WCAST_SECOND)

static bool await_end(const cli_transfer *transfer, wcast_progress *progress) {
    int64_t warn_ns = cli_now_ns() + WARN_AFTER_NS;
    while (cli_may_go_on()) {
        int64_t started_ns = cli_now_ns();
        wcast_status status = transfer->wait(transfer->object, POLL_NS, progress);
        if (status != WCAST_ERR_TIMEOUT)
            return cli_ok(status);
        if (progress->total_bytes > 0)
            cli_progress_show(transfer->verb, progress->done_bytes, progress->total_bytes);
        else
            cli_progress_end();
        /* A mistyped name or remote looks like a learner that has not started. */
        if (progress->version.number != 0 || progress->total_bytes > 0)
            warn_ns = INT64_MAX;
        if (started_ns >= warn_ns) {
            cli_print(stderr, "weightcast: warning: still waiting for a first version of \"%s\"\n",
                      transfer->channel);
            warn_ns = INT64_MAX;
        }
    }
    return false;
}

static void print_json(const char *channel, const wcast_version *version) {
    wc_json_writer json = {.out = stdout};
    wc_json_open(&json, NULL, '{');
    wc_json_put_text(&json, "channel", channel);
    wc_json_put_text(&json, "run", cli_run(version->channel_id).text);
    wc_json_put_uint(&json, "version", version->number);
    wc_json_put_int(&json, "step", version->step);
    wc_json_close(&json, '}');
}

bool cli_transfer_run(const cli_transfer *transfer, bool as_json) {
    wcast_progress progress = {0};
    bool ok = await_end(transfer, &progress);
    cli_progress_end();
    if (ok && as_json)
        print_json(transfer->channel, &progress.version);
    else if (ok)
        cli_print(
            stdout,
            "%s \"%s\" up to version %" PRIu64 ", step %" PRId64 "; the learner has finished\n",
            transfer->past, transfer->channel, progress.version.number, progress.version.step);
    return ok && cli_flush();
}
