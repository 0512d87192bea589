/* The progress line. It is drawn again only when its text changes. */
#include "cli/support/progress.h"

#include <string.h>
#include <unistd.h>

#include "cli/support/text.h"

#define ERASE_LINE "\r\033[K"

static char shown[128]; /* empty while no line is shown */

void cli_progress_show(const char *verb, uint64_t done_bytes, uint64_t total_bytes) {
    char text[sizeof shown];
    if (total_bytes == 0)
        snprintf(text, sizeof text, "%s", verb);
    else
        snprintf(text, sizeof text, "%s: %d%% of %s", verb,
                 done_bytes < total_bytes ? (int)(done_bytes * 100 / total_bytes) : 100,
                 cli_bytes((double)total_bytes).text);
    if (strcmp(text, shown) == 0 || !isatty(STDERR_FILENO))
        return;
    memcpy(shown, text, sizeof shown);
    fprintf(stderr, ERASE_LINE "%s", shown);
}

void cli_progress_end(void) {
    if (*shown)
        fputs(ERASE_LINE, stderr);
    *shown = '\0';
}

void cli_progress_warn(const char *message) {
    cli_progress_end();
    cli_print(stderr, "weightcast: warning: %s\n", message);
}
