/* weightcast serve: owns a channel that holds a checkpoint. */
#include <stdlib.h>
#include <weightcast/publisher.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/metadata.h"
#include "cli/support/arguments.h"
#include "cli/support/error.h"
#include "cli/support/progress.h"
#include "cli/support/stop.h"
#include "cli/support/summary.h"
#include "cli/support/text.h"

/* About a hundredth at a time, so that progress shows and a signal is answered. */
static bool write_tensors(wcast_publisher *publisher, const wc_checkpoint *checkpoint) {
    for (size_t first = 0, end = 0, done_bytes = 0; first < checkpoint->count; first = end) {
        size_t size_bytes = 0;
        while (end < checkpoint->count && size_bytes <= checkpoint->size_bytes / 100)
            size_bytes += wcast_tensor_size(&checkpoint->tensors[end++]);
        if (!cli_ok(wcast_publisher_write(publisher, &checkpoint->tensors[first], NULL, end - first,
                                          NULL)) ||
            !cli_may_go_on())
            return false;
        done_bytes += size_bytes;
        cli_progress_show("reading", done_bytes, checkpoint->size_bytes);
    }
    return true;
}

static void warn(const char *key, const char *reason) {
    cli_print(stderr, "weightcast: warning: leaving out the metadata %s: %s\n", key, reason);
}

static bool publish(wcast_publisher *publisher, const wc_checkpoint *checkpoint,
                    wcast_version *version) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    wc_metadata found;
    bool ok = cli_ok(wc_metadata_read(&found, checkpoint->files, checkpoint->file_count, warn)) &&
              cli_ok(wc_metadata_add_configs(&found, checkpoint, warn));
    options.step = version->step = found.step;
    options.meta = found.meta;
    cli_progress_show("reading", 0, checkpoint->size_bytes);
    ok = ok && cli_ok(wcast_publisher_begin(publisher, &options)) &&
         write_tensors(publisher, checkpoint) &&
         cli_ok(wcast_publisher_commit(publisher, &version->number)) &&
         cli_ok(wcast_publisher_flush(publisher, WCAST_FOREVER));
    cli_progress_end();
    free(found.meta);
    return ok;
}

/* Once the version is visible the slot holds it, and the files are let go. */
static bool publish_path(cli_summary *summary, const wcast_publisher_options *options,
                         wcast_publisher **publisher) {
    wc_checkpoint checkpoint;
    bool ok = cli_ok(wc_checkpoint_open(&checkpoint, summary->path)) &&
              cli_ok(wcast_publisher_create(summary->channel, checkpoint.tensors, checkpoint.count,
                                            options, publisher)) &&
              publish(*publisher, &checkpoint, &summary->version);
    if (!ok) { /* before the close: a publish in flight may still read the files */
        wcast_publisher_abandon(*publisher);
        *publisher = NULL;
    }
    wc_checkpoint_close(&checkpoint);
    return ok;
}

static bool announce(cli_summary *summary, wcast_publisher *publisher, bool as_json) {
    const wcast_tensor *stored = NULL;
    if (!cli_ok(wcast_publisher_tensors(publisher, &stored, &summary->count)))
        return false;
    for (size_t i = 0; i < summary->count; i++)
        summary->size_bytes += wcast_tensor_size(&stored[i]);
    return cli_summary_print(summary, as_json);
}

static bool serve(char **words) {
    cli_summary summary = {.verb = "serving"};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.no_spare = true;
    long slots = 0;
    bool as_json = false;
    CLI_PARSE(
        &cli_serve_command, words,
        cli_text("NAME", NULL, &summary.channel, "the channel to create"),
        cli_text("PATH", NULL, &summary.path, "a .safetensors file, or a model's folder"),
        cli_device_option("--memory", &options.memory, "host (the default), cuda or cuda:N"),
        cli_float_dtype("--dtype", &options.dtype, "store floats in this type, such as bfloat16"),
        cli_number("--slots", &slots, 1, WCAST_MAX_SLOTS,
                   "exactly this many slots (one, and more when needed)"),
        cli_json_flag(&as_json));
    options.slots = (uint32_t)slots;
    wcast_publisher *publisher = NULL;
    bool ok =
        publish_path(&summary, &options, &publisher) && announce(&summary, publisher, as_json);
    while (ok && cli_sleep(WCAST_FOREVER))
        continue;
    return cli_still_ok(ok, wcast_publisher_close(publisher));
}

const cli_command cli_serve_command = {"serve", "Hold a checkpoint in a channel until stopped",
                                       serve};
