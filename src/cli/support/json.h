/* Writes JSON on one line. Start from {.out = stream}. A key is NULL outside an object. */
#ifndef CLI_JSON_H
#define CLI_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct cli_json {
    FILE *out;
    int depth;
    bool needs_comma;
} cli_json;

/* `bracket` is '{' or '[' to open, and '}' or ']' to close. The last close ends the line. */
void cli_json_open(cli_json *json, const char *key, char bracket);
void cli_json_close(cli_json *json, char bracket);

/* NULL is null. JSON cannot hold a byte that is not UTF-8, so each becomes U+FFFD. */
void cli_json_text(cli_json *json, const char *key, const char *text);

/* `text` is JSON already, or NULL for null. */
void cli_json_value(cli_json *json, const char *key, const char *text);

void cli_json_int(cli_json *json, const char *key, int64_t value);
void cli_json_uint(cli_json *json, const char *key, uint64_t value);
void cli_json_bool(cli_json *json, const char *key, bool value);

/* An infinity or a NaN is null. */
void cli_json_real(cli_json *json, const char *key, double value);

#endif
