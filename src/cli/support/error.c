/* The message of the last failure. */
#include "cli/support/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static char message[CLI_ERROR_SIZE];

const char *cli_error(void) {
    return message;
}

/* Formats aside first, because an argument may be the message itself. */
static void store(const char *format, va_list arguments, const char *cause) {
    char text[CLI_ERROR_SIZE - 256];
    vsnprintf(text, sizeof text, format, arguments);
    snprintf(message, sizeof message, "%s%s%.200s", text, *cause ? ": " : "", cause);
}

void cli_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    store(format, arguments, "");
    va_end(arguments);
}

void cli_set_system_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    store(format, arguments, strerror(errno));
    va_end(arguments);
}
