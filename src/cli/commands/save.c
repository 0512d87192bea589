/* weightcast save: writes a channel's newest version to a file, or to a model's folder. */
#include "checkpoint/hub.h"
#include "checkpoint/safetensors.h"
#include "cli/support/arguments.h"
#include "cli/support/atomic_file.h"
#include "cli/support/error.h"
#include "cli/support/progress.h"
#include "cli/support/summary.h"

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
        cli_progress_begin("writing", summary->size_bytes);
        ok = about_file(
            cli_ok(wc_safetensors_write(fd, snapshot->tensors, snapshot->count, &snapshot->version,
                                        snapshot->meta, cli_progress_add)),
            summary);
    }
    ok = cli_still_ok(ok, wcast_snapshot_release(snapshot, NULL));
    return cli_still_ok(ok, wcast_subscriber_close(subscriber));
}

/* Closes the file in any case. `is_open` says whether opening it has succeeded. */
static bool write_and_commit(cli_atomic_file *file, bool is_open,
                             const wcast_subscriber_options *options, cli_summary *summary) {
    bool ok = about_file(is_open, summary) && write_newest(file->fd, options, summary);
    if (ok)
        cli_progress_begin("syncing", 0);
    ok = ok && about_file(cli_atomic_file_commit(file), summary);
    cli_progress_end();
    cli_atomic_file_close(file);
    return ok;
}

static bool save_file(const wcast_subscriber_options *options, cli_summary *summary) {
    cli_atomic_file file;
    return write_and_commit(&file, cli_atomic_file_open(&file, summary->path), options, summary);
}

/* One file, however large, so that a single rename replaces the folder's weights. */
static bool save_folder(const wcast_subscriber_options *options, cli_summary *summary) {
    const char *folder = summary->path;
    cli_atomic_file file;
    wc_index old;
    bool ok = cli_ok(wc_hub_open_index(&old, folder)) &&
              write_and_commit(&file, cli_atomic_file_open_in(&file, folder, WC_HUB_FILE), options,
                               summary) &&
              cli_ok(wc_hub_remove_shards(&old, folder));
    wc_index_close(&old);
    return ok;
}

static bool save(char **words) {
    cli_summary summary = {.verb = "saved"};
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    options.role = "save"; /* so that no learner takes it for an actor */
    options.timeout_ns = 10 * WCAST_SECOND;
    bool as_json = false;
    CLI_PARSE(&cli_save_command, words,
              cli_text("NAME", NULL, &summary.channel, "the channel to read"),
              cli_text("PATH", NULL, &summary.path,
                       "the .safetensors file to write or replace, or a model's folder, as DIR/"),
              cli_text("--prefix", "TEXT", &options.prefix,
                       "save only the names that begin with this, without it"),
              cli_seconds("--timeout", &options.timeout_ns,
                          "to wait for the channel, and for a first version (10)"),
              cli_json_flag(&as_json));
    bool ok = wc_hub_is_folder(summary.path) ? save_folder(&options, &summary)
                                             : save_file(&options, &summary);
    return ok && cli_summary_print(&summary, as_json);
}

const cli_command cli_save_command = {
    "save", "Write a channel's newest version to a file or a folder", save};
