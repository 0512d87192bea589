/* Reads JSON from a range of memory, one token at a time, without allocating. */
#ifndef CLI_SCANNER_H
#define CLI_SCANNER_H

#include "cli/support/error.h"

typedef struct cli_scanner {
    const char *start, *at, *end;
    const char *noun; /* what messages call the text */
} cli_scanner;

/* A part of a text. */
typedef struct cli_span {
    const char *start;
    size_t size;
} cli_span;

static inline cli_scanner cli_scanner_of(cli_span text, const char *noun) {
    return (cli_scanner){text.start, text.start, text.start + text.size, noun};
}

/* Takes `token` if it is next, white space aside. Sets no message. */
bool cli_scan_try(cli_scanner *scanner, char token);

bool cli_scan_expect(cli_scanner *scanner, char token);

/* Reads an object or an array, by its opening bracket, and calls `item` where each item begins:
 * in an object, at its key. */
bool cli_scan_items(cli_scanner *scanner, char bracket, bool (*item)(cli_scanner *, void *context),
                    void *context);

/* Reads a string. Stores as much as fits in `capacity` bytes with a NUL after it, and the whole
 * length in *length. */
bool cli_scan_string(cli_scanner *scanner, char *text, size_t capacity, size_t *length);

/* Reads a whole number from 0 to INT64_MAX. */
bool cli_scan_count(cli_scanner *scanner, int64_t *count);

/* Reads any value, and forgets it. */
bool cli_scan_skip(cli_scanner *scanner);

/* Reads any value, and gives its text as it is spelt. */
bool cli_scan_span(cli_scanner *scanner, cli_span *span);

/* Fails unless only white space is left. */
bool cli_scan_end(cli_scanner *scanner);

#endif
