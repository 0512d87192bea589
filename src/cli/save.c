/* weightcast save: writes a channel's newest version to a file. */
#include "cli/arguments.h"
#include "cli/draft.h"
#include "cli/error.h"
#include "cli/safetensors.h"
#include "cli/summary.h"

static bool about_file(bool ok, const cli_summary *summary) {
    return ok || cli_fail("%s: %s", summary->path, cli_error());
}

/* Writes straight from the pinned slot, and lets go of it before the slow sync to the disk. */
static bool write_newest(int fd, const wcast_subscriber_options *options, cli_summary *summary) {
    wcast_subscriber *subscriber = NULL;
    const wcast_snapshot *snapshot = NULL;
    bool ok = cli_ok(wcast_subscriber_open(summary->channel, options, &subscriber)) &&
              cli_ok(wcast_subscriber_snapshot(subscriber, options->timeout_ns, &snapshot));
    if (ok) {
        summary->version = snapshot->version;
        cli_summary_count(summary, snapshot->tensors, snapshot->count);
        ok = about_file(
            cli_safetensors_write(fd, snapshot->tensors, snapshot->count, &snapshot->version),
            summary);
    }
    ok = cli_still_ok(ok, wcast_snapshot_release(snapshot, NULL));
    return cli_still_ok(ok, wcast_subscriber_close(subscriber));
}

static bool save(char **words) {
    cli_summary summary = {.verb = "saved"};
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    options.timeout_ns = 10 * WCAST_SECOND;
    bool as_json = false;
    CLI_PARSE(&cli_save_command, words,
              cli_text("NAME", NULL, &summary.channel, "the channel to read"),
              cli_text("FILE", NULL, &summary.path, "the .safetensors file to write or replace"),
              cli_text("--prefix", "TEXT", &options.prefix,
                       "save only the names that begin with this, without it"),
              cli_seconds("--timeout", &options.timeout_ns,
                          "to wait for the channel, and for a first version (10)"),
              cli_json_flag(&as_json));
    cli_draft draft;
    bool ok = about_file(cli_draft_open(&draft, summary.path), &summary) &&
              write_newest(draft.fd, &options, &summary) &&
              about_file(cli_draft_commit(&draft), &summary);
    cli_draft_close(&draft);
    return ok && cli_summary_print(&summary, as_json);
}

const cli_command cli_save_command = {"save", "Write a channel's newest version to a file", save};
