/* Text for people. Names and paths are their users', so they are printed through cli_print. */
#ifndef CLI_TEXT_H
#define CLI_TEXT_H

#include <stdio.h>

#include "base/text.h"
#include "cli/support/error.h"

/* As fprintf, but controls and invalid UTF-8 come out as escapes such as \x1b. That holds for a
 * newline too, unless it ends the format. */
void cli_print(FILE *out, const char *format, ...) CLI_PRINTF(2);

/* Prints cli_error() to standard error. */
void cli_print_error(void);

/* Fails if anything printed to standard output could not be written. */
bool cli_flush(void);

/* A quantity with its unit. Returned by value, so that `.text` can stand in a call of printf. */
typedef struct cli_phrase {
    char text[32];
} cli_phrase;

cli_phrase cli_bytes(double size_bytes); /* "353 MB" */
cli_phrase cli_duration(double time_ns); /* "1.25 ms" */
cli_phrase cli_device(int32_t device);   /* "host" or "cuda:1" */

/* A run's id. JSON has it as text, because many parsers would round a number of 64 bits. */
cli_phrase cli_run(uint64_t run);

/* The ending of a regular plural: "s" unless the count is 1. */
const char *cli_plural(size_t count);

#endif
