/* weightcast serve: owns a channel that holds a checkpoint. */
#include <weightcast/publisher.h>

#include "cli/arguments.h"
#include "cli/error.h"
#include "cli/safetensors.h"
#include "cli/stop.h"
#include "cli/summary.h"

/* Once the version is visible the slot holds it, and the file is let go. */
static bool publish_file(cli_summary *summary, const wcast_publisher_options *options,
                         wcast_publisher **publisher) {
    cli_safetensors file;
    if (!cli_safetensors_open(&file, summary->path))
        return false;
    bool ok = (file.count > 0 || cli_fail("%s: it holds no tensors", summary->path)) &&
              cli_ok(wcast_publisher_create(summary->channel, file.tensors, file.count, options,
                                            publisher)) &&
              cli_ok(wcast_publisher_publish(*publisher, file.tensors, file.count, NULL,
                                             &summary->version.number)) &&
              cli_ok(wcast_publisher_flush(*publisher, WCAST_FOREVER));
    if (!ok) {
        wcast_publisher_abandon(
            *publisher); /* first: a publish in flight may still read the file */
        *publisher = NULL;
    }
    cli_safetensors_close(&file);
    return ok;
}

static bool announce(cli_summary *summary, wcast_publisher *publisher, bool as_json) {
    const wcast_tensor *stored = NULL;
    size_t count = 0;
    if (!cli_ok(wcast_publisher_tensors(publisher, &stored, &count)))
        return false;
    cli_summary_count(summary, stored, count);
    return cli_summary_print(summary, as_json);
}

static bool serve(char **words) {
    cli_summary summary = {.verb = "serving"};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    long slots = 2;
    bool as_json = false;
    CLI_PARSE(
        &cli_serve_command, words,
        cli_text("NAME", NULL, &summary.channel, "the channel to create"),
        cli_text("FILE", NULL, &summary.path, "a .safetensors checkpoint"),
        cli_place("--memory", &options.memory, "host (the default), cuda or cuda:N"),
        cli_float_dtype("--dtype", &options.dtype, "store floats in this type, such as bfloat16"),
        cli_number("--slots", &slots, 1, WCAST_MAX_SLOTS, "the channel's slots (2)"),
        cli_json_flag(&as_json));
    options.slots = (uint32_t)slots;
    wcast_publisher *publisher = NULL;
    bool ok =
        publish_file(&summary, &options, &publisher) && announce(&summary, publisher, as_json);
    while (ok && cli_sleep(WCAST_FOREVER))
        continue;
    return cli_still_ok(ok, wcast_publisher_close(publisher));
}

const cli_command cli_serve_command = {"serve", "Hold a checkpoint in a channel until stopped",
                                       serve};
