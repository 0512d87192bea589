/* weightcast gc: removes what killed jobs left. */
#include <weightcast/inspect.h>

#include "base/json_writer.h"
#include "cli/support/arguments.h"
#include "cli/support/text.h"

/* `json` is NULL for plain lines. */
static void show(const char *name, void *json) {
    if (json)
        wc_json_put_text(json, NULL, name);
    else
        cli_print(stdout, "removed %s\n", name);
}

static bool gc(char **words) {
    bool as_json = false;
    CLI_PARSE(&cli_gc_command, words, cli_json_flag(&as_json));
    wc_json_writer json = {.out = stdout};
    if (as_json)
        wc_json_open(&json, NULL, '[');
    bool ok = cli_ok(wcast_objects_collect(show, as_json ? &json : NULL));
    if (as_json)
        wc_json_close(&json, ']');
    return ok;
}

const cli_command cli_gc_command = {"gc", "Remove what killed jobs left in shared memory", gc};
