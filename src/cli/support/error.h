/* How the command's functions fail: they leave a message and return false. */
#ifndef CLI_ERROR_H
#define CLI_ERROR_H

#include <weightcast/base.h>

#define CLI_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

enum { CLI_ERROR_SIZE = 8192 };

/* The last failure's message. Users' text in it is not yet escaped. */
const char *cli_error(void);

/* An argument may be cli_error() itself. */
void cli_set_error(const char *format, ...) CLI_PRINTF(1);

/* Appends the text of errno. */
void cli_set_system_error(const char *format, ...) CLI_PRINTF(1);

/* Macros, so that analysers see the false. */
#define cli_fail(...) (cli_set_error(__VA_ARGS__), false)
#define cli_fail_errno(...) (cli_set_system_error(__VA_ARGS__), false)
#define cli_fail_memory() cli_fail("out of memory")

/* Whether a library call succeeded. If not, its message becomes the command's. */
static inline bool cli_ok(wcast_status status) {
    return status == WCAST_OK || cli_fail("%s", wcast_last_error());
}

/* For clean-up, whose failure counts only if all went well before it. */
static inline bool cli_still_ok(bool ok, wcast_status status) {
    return ok && cli_ok(status);
}

#endif
