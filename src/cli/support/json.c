/* The JSON writer. */
#include "cli/support/json.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "cli/support/text.h"

/* Writes what comes before a value, and returns where to write that. */
static FILE *begin_value(cli_json *json, const char *key) {
    if (json->needs_comma)
        fputc(',', json->out);
    if (key) {
        wc_put_json_string(json->out, key);
        fputc(':', json->out);
    }
    json->needs_comma = true;
    return json->out;
}

void cli_json_open(cli_json *json, const char *key, char bracket) {
    fputc(bracket, begin_value(json, key));
    json->needs_comma = false;
    json->depth++;
}

void cli_json_close(cli_json *json, char bracket) {
    fputc(bracket, json->out);
    json->needs_comma = --json->depth > 0;
    if (json->depth == 0)
        fputc('\n', json->out);
}

void cli_json_text(cli_json *json, const char *key, const char *text) {
    if (text)
        wc_put_json_string(begin_value(json, key), text);
    else
        fputs("null", begin_value(json, key));
}

/* A control in JSON is either white space between tokens, or in a string and so can be escaped. */
void cli_json_value(cli_json *json, const char *key, const char *text) {
    FILE *out = begin_value(json, key);
    text = text ? text : "null";
    for (const char *end = text + strlen(text); text < end;) {
        uint32_t code = 0;
        size_t length = wc_utf8_decode(text, (size_t)(end - text), &code);
        if (code < ' ')
            fputc(' ', out);
        else if (wc_is_control(code))
            fprintf(out, "\\u%04x", code);
        else
            fwrite(text, 1, length, out);
        text += length ? length : 1;
    }
}

void cli_json_int(cli_json *json, const char *key, int64_t value) {
    fprintf(begin_value(json, key), "%" PRId64, value);
}

void cli_json_uint(cli_json *json, const char *key, uint64_t value) {
    fprintf(begin_value(json, key), "%" PRIu64, value);
}

void cli_json_bool(cli_json *json, const char *key, bool value) {
    fputs(value ? "true" : "false", begin_value(json, key));
}

void cli_json_real(cli_json *json, const char *key, double value) {
    if (isfinite(value))
        fprintf(begin_value(json, key), "%.6g", value);
    else
        cli_json_text(json, key, NULL);
}
