/* Prints a summary, for people or as JSON. */
#include "cli/support/summary.h"

#include <inttypes.h>

#include "cli/support/json.h"
#include "cli/support/text.h"

void cli_summary_count(cli_summary *summary, const wcast_tensor *tensors, size_t count) {
    summary->count = count;
    for (size_t i = 0; i < count; i++)
        summary->size_bytes += wcast_tensor_size(&tensors[i]);
}

static void print_json(const cli_summary *summary) {
    cli_json json = {.out = stdout};
    cli_json_open(&json, NULL, '{');
    cli_json_text(&json, "channel", summary->channel);
    cli_json_text(&json, "file", summary->path);
    cli_json_uint(&json, "version", summary->version.number);
    cli_json_int(&json, "step", summary->version.step);
    cli_json_uint(&json, "tensors", summary->count);
    cli_json_uint(&json, "size_bytes", summary->size_bytes);
    cli_json_close(&json, '}');
}

bool cli_summary_print(const cli_summary *summary, bool as_json) {
    if (as_json)
        print_json(summary);
    else
        cli_print(stdout, "%s %s: \"%s\" version %" PRIu64 ", step %" PRId64 ", %zu tensor%s, %s\n",
                  summary->verb, summary->path, summary->channel, summary->version.number,
                  summary->version.step, summary->count, cli_plural(summary->count),
                  cli_bytes((double)summary->size_bytes).text);
    return cli_flush();
}
