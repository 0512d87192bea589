/* Reads JSON from a range of memory, one token at a time, without allocating. */
#ifndef CLI_SCANNER_H
#define CLI_SCANNER_H

#include "cli/support/error.h"

typedef struct wc_json_scanner {
    const char *start, *at, *end;
    const char *noun; /* what messages call the text */
} wc_json_scanner;

/* A part of a text. */
typedef struct wc_json_text {
    const char *start;
    size_t size;
} wc_json_text;

static inline wc_json_scanner wc_json_scanner_of(wc_json_text text, const char *noun) {
    return (wc_json_scanner){text.start, text.start, text.start + text.size, noun};
}

/* Takes `token` if it is next, white space aside. Sets no message. */
bool wc_json_scan_try(wc_json_scanner *scanner, char token);

bool wc_json_scan_expect(wc_json_scanner *scanner, char token);

/* Reads an object or an array, by its opening bracket, and calls `item` where each item begins:
 * in an object, at its key. */
bool wc_json_scan_items(wc_json_scanner *scanner, char bracket,
                        bool (*item)(wc_json_scanner *, void *context), void *context);

/* Reads a string. Stores as much as fits in `capacity` bytes with a NUL after it, and the whole
 * length in *length. */
bool wc_json_scan_string(wc_json_scanner *scanner, char *text, size_t capacity, size_t *length);

/* Reads a whole number from 0 to INT64_MAX. */
bool wc_json_scan_count(wc_json_scanner *scanner, int64_t *count);

/* Reads any value, and forgets it. */
bool wc_json_scan_skip(wc_json_scanner *scanner);

/* Reads any value, and gives its text as it is spelt. */
bool wc_json_scan_text(wc_json_scanner *scanner, wc_json_text *span);

/* Fails unless only white space is left. */
bool wc_json_scan_end(wc_json_scanner *scanner);

#endif
