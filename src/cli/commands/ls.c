/* weightcast ls: one line for each object. */
#include <inttypes.h>

#include "cli/support/arguments.h"
#include "cli/support/report.h"
#include "cli/support/text.h"

#define ROW "%-10s%-11s%8s%10s%10s%10s  %s\n"

static void print_row(const char *name, const wcast_stats *stats) {
    char handles[16], version[24] = "-";
    snprintf(handles, sizeof handles, "%u", stats->participants);
    if (stats->channel)
        snprintf(version, sizeof version, "%" PRIu64, stats->channel->version);
    cli_print(stdout, ROW, stats->kind, cli_report_state(stats), handles, version,
              cli_bytes((double)stats->host_bytes).text,
              cli_bytes((double)stats->device_bytes).text, name);
}

typedef struct listing {
    bool as_json;
    wc_json_writer json;
    size_t unreadable;
} listing;

/* One unreadable file does not hide the other objects. */
static void show(const char *name, void *context) {
    listing *out = context;
    const wcast_stats *stats;
    wcast_status status = wcast_stats_read(name, &stats);
    if (status == WCAST_OK && out->as_json) {
        cli_report_json(&out->json, name, stats);
    } else if (status == WCAST_OK) {
        print_row(name, stats);
    } else if (status != WCAST_ERR_NOT_FOUND) {
        cli_print(stderr, "weightcast: %s\n", wcast_last_error());
        out->unreadable++;
    }
    wcast_stats_free(stats);
}

static bool ls(char **words) {
    listing out = {.json.out = stdout};
    CLI_PARSE(&cli_ls_command, words, cli_json_flag(&out.as_json));
    if (out.as_json)
        wc_json_open(&out.json, NULL, '[');
    else
        printf(ROW, "kind", "state", "handles", "version", "host", "device", "name");
    bool ok = cli_ok(wcast_objects_list(show, &out));
    if (out.as_json)
        wc_json_close(&out.json, ']');
    return ok && (!out.unreadable || cli_fail("%zu file%s could not be read", out.unreadable,
                                              cli_plural(out.unreadable)));
}

const cli_command cli_ls_command = {"ls", "List this user's channels and other objects", ls};
