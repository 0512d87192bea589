/* The progress line. It is drawn again only when its percentage changes. */
#include "cli/support/progress.h"

#include <unistd.h>

#include "base/status.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

#define ERASE_LINE "\r\033[K"

static struct {
    const char *verb; /* NULL while no line is shown */
    size_t done_bytes, total_bytes;
} line;

static size_t percent(void) {
    return line.done_bytes < line.total_bytes ? line.done_bytes * 100 / line.total_bytes : 100;
}

static void draw(void) {
    if (line.total_bytes == 0)
        fprintf(stderr, ERASE_LINE "%s", line.verb);
    else
        fprintf(stderr, ERASE_LINE "%s: %zu%% of %s", line.verb, percent(),
                cli_bytes((double)line.total_bytes).text);
}

void cli_progress_begin(const char *verb, size_t total_bytes) {
    if (!isatty(STDERR_FILENO))
        return;
    line.verb = verb;
    line.done_bytes = 0;
    line.total_bytes = total_bytes;
    draw();
}

wcast_status cli_progress_add(size_t size_bytes) {
    size_t before = percent();
    line.done_bytes += size_bytes;
    if (line.verb && percent() != before)
        draw();
    return cli_may_go_on() ? WCAST_OK : wc_fail(WCAST_ERR_INTERRUPTED, "%s", cli_error());
}

void cli_progress_end(void) {
    if (line.verb)
        fputs(ERASE_LINE, stderr);
    line.verb = NULL;
}
