/* Writes JSON on one line. Start from {.out = stream}. A key is NULL outside an object. */
#ifndef WC_BASE_JSON_WRITER_H
#define WC_BASE_JSON_WRITER_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct wc_json_writer {
    FILE *out;
    int depth;
    bool needs_comma;
} wc_json_writer;

/* `bracket` is '{' or '[' to open, and '}' or ']' to close. The last close ends the line. */
void wc_json_open(wc_json_writer *json, const char *key, char bracket);
void wc_json_close(wc_json_writer *json, char bracket);

/* NULL is null. JSON cannot hold a byte that is not UTF-8, so each becomes U+FFFD. */
void wc_json_put_text(wc_json_writer *json, const char *key, const char *text);

/* `text` is JSON already, or NULL for null. */
void wc_json_put_value(wc_json_writer *json, const char *key, const char *text);

void wc_json_put_int(wc_json_writer *json, const char *key, int64_t value);
void wc_json_put_uint(wc_json_writer *json, const char *key, uint64_t value);
void wc_json_put_bool(wc_json_writer *json, const char *key, bool value);

/* An infinity or a NaN is null. */
void wc_json_put_real(wc_json_writer *json, const char *key, double value);

#endif
