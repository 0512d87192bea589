/* Reads JSON (RFC 8259) from a range of memory, one token at a time and without allocating. Text
 * that does not fit fails with WCAST_ERR_REFUSED, and the scanner then stands at the wrong byte. */
#ifndef WC_BASE_JSON_SCANNER_H
#define WC_BASE_JSON_SCANNER_H

#include "base/status.h"

#define WC_JSON_MAX_DEPTH 256

typedef struct wc_json_scanner {
    const char *start, *at, *end;
    const char *noun; /* what messages call the text */

    /* The grammar allows an escape such as \ud800 alone, and Python writes them. But no UTF-8 text
     * has that character, and safetensors' own reader refuses it. */
    bool allows_lone_surrogates;
} wc_json_scanner;

/* Some JSON as it is spelt, without a NUL after it. */
typedef struct wc_json_text {
    const char *start;
    size_t size;
} wc_json_text;

static inline wc_json_scanner wc_json_scanner_of(wc_json_text text, const char *noun) {
    return (wc_json_scanner){text.start, text.start, text.start + text.size, noun, false};
}

/* Takes `token` if it is next, white space aside. Sets no message. */
bool wc_json_scan_try(wc_json_scanner *scanner, char token);

wcast_status wc_json_scan_expect(wc_json_scanner *scanner, char token);

/* Reads an object or an array, by its opening bracket. It calls `read_item` where each item begins,
 * which in an object is at its key. */
typedef wcast_status wc_json_item_reader(wc_json_scanner *scanner, void *context);
wcast_status wc_json_scan_items(wc_json_scanner *scanner, char bracket,
                                wc_json_item_reader *read_item, void *context);

/* Reads a string. Stores as much as fits in `capacity` bytes with a NUL after it, and the whole
 * length in *length. */
wcast_status wc_json_scan_string(wc_json_scanner *scanner, char *text, size_t capacity,
                                 size_t *length);

/* Reads a whole number from 0 to INT64_MAX. */
wcast_status wc_json_scan_count(wc_json_scanner *scanner, int64_t *count);

/* Reads any value, and forgets it. */
wcast_status wc_json_scan_skip(wc_json_scanner *scanner);

/* Reads any value, and gives its text. */
wcast_status wc_json_scan_text(wc_json_scanner *scanner, wc_json_text *text);

/* Fails unless only white space is left. */
wcast_status wc_json_scan_end(wc_json_scanner *scanner);

/* Fails with WCAST_ERR_INVALID, and says where, unless `text` is one JSON value in UTF-8. */
wcast_status wc_json_check(const char *text);

#endif
