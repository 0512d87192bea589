/* weightcast save: writes a version of a channel or a remote to a file, or to a model's folder. */
#include <limits.h>
#include <weightcast/checkpoint.h>

#include "cli/support/arguments.h"
#include "cli/support/error.h"
#include "cli/support/progress.h"
#include "cli/support/summary.h"

static void show_progress(wcast_save_stage stage, const wcast_progress *progress,
                          void *context __attribute__((unused))) {
    static const char *const verbs[] = {[WCAST_SAVE_FETCHING] = "fetching",
                                        [WCAST_SAVE_WRITING] = "writing",
                                        [WCAST_SAVE_SYNCING] = "syncing"};
    cli_progress_show(verbs[stage], progress->done_bytes, progress->total_bytes);
}

static bool save(char **words) {
    const char *name = NULL, *path = NULL;
    wcast_save_options options = WCAST_SAVE_OPTIONS_INIT;
    long version = 0;
    bool as_json = false;
    CLI_PARSE(&cli_save_command, words, cli_text("NAME", NULL, &name, "the channel to read"),
              cli_text("PATH", NULL, &path,
                       "the .safetensors file to write or replace, or a model's folder, as DIR/"),
              cli_text("--remote", "REMOTE", &options.remote,
                       "read the channel's log there, which needs no job"),
              cli_number("--version", &version, 1, LONG_MAX,
                         "a kept version, or any that the log has (the newest)"),
              cli_text("--prefix", "TEXT", &options.prefix,
                       "save only the names that begin with this, without it"),
              cli_seconds("--timeout", &options.timeout_ns,
                          "to wait for the channel, a first version or the remote (10)"),
              cli_json_flag(&as_json));
    options.version = (uint64_t)version;
    options.on_progress = show_progress;
    wcast_saved saved = {0};
    bool ok = cli_ok(wcast_save(name, path, &options, &saved));
    cli_progress_end();
    cli_summary summary = {"saved", name, path, saved.version, saved.count, saved.size_bytes};
    return ok && cli_summary_print(&summary, as_json);
}

const cli_command cli_save_command = {"save", "Write a version to a file or a folder", save};
