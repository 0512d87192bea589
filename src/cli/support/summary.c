/* Prints a summary, for people or as JSON. */
#include "cli/support/summary.h"

#include <inttypes.h>

#include "base/json_writer.h"
#include "cli/support/text.h"

static void print_json(const cli_summary *summary) {
    wc_json_writer json = {.out = stdout};
    wc_json_open(&json, NULL, '{');
    wc_json_put_text(&json, "channel", summary->channel);
    wc_json_put_text(&json, "file", summary->path);
    wc_json_put_uint(&json, "version", summary->version.number);
    wc_json_put_int(&json, "step", summary->version.step);
    wc_json_put_uint(&json, "tensors", summary->count);
    wc_json_put_uint(&json, "size_bytes", summary->size_bytes);
    wc_json_close(&json, '}');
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
