/* weightcast push: stores a channel's versions in a remote until its learner has finished. */
#include <string.h>

#include "cli/support/arguments.h"
#include "cli/support/error.h"
#include "cli/support/progress.h"
#include "cli/support/transfer.h"

static bool parse_history(const cli_argument *argument, const char *text) {
    *(bool *)argument->target = true;
    return strcmp(text, "all") == 0 || cli_fail("all");
}

static wcast_status wait_for_pusher(void *pusher, int64_t timeout_ns, wcast_progress *progress) {
    return wcast_pusher_wait(pusher, timeout_ns, progress);
}

static bool push(char **words) {
    const char *name = NULL, *remote = NULL;
    wcast_remote_options options = WCAST_REMOTE_OPTIONS_INIT;
    bool as_json = false;
    CLI_PARSE(&cli_push_command, words, cli_text("NAME", NULL, &name, "the channel to read"),
              cli_text("REMOTE", NULL, &remote, "a folder, or s3://BUCKET/PREFIX"),
              (cli_argument){"--history", "all", "keep every version in the log", parse_history,
                             &options.keeps_all, 0, 0},
              cli_json_flag(&as_json));
    wcast_set_warning_handler(cli_progress_warn);
    wcast_pusher *pusher = NULL;
    bool ok = cli_ok(wcast_pusher_open(name, remote, &options, &pusher)) &&
              cli_transfer_run(&(cli_transfer){"pushing", "pushed", name, wait_for_pusher, pusher},
                               as_json);
    wcast_pusher_close(pusher);
    return ok;
}

const cli_command cli_push_command = {"push", "Store a channel's versions in a remote", push};
