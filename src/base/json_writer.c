/* Writes JSON's punctuation, numbers and literals to a stream. */
#include "base/json_writer.h"

#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Writes what comes before a value, and returns where to write that. */
static FILE *begin_value(wc_json_writer *json, const char *key) {
    if (json->needs_comma)
        fputc(',', json->out);
    if (key) {
        wc_put_json_string(json->out, key);
        fputc(':', json->out);
    }
    json->needs_comma = true;
    return json->out;
}

void wc_json_open(wc_json_writer *json, const char *key, char bracket) {
    fputc(bracket, begin_value(json, key));
    json->needs_comma = false;
    json->depth++;
}

void wc_json_close(wc_json_writer *json, char bracket) {
    fputc(bracket, json->out);
    json->needs_comma = --json->depth > 0;
    if (json->depth == 0)
        fputc('\n', json->out);
}

void wc_json_put_text(wc_json_writer *json, const char *key, const char *text) {
    if (text)
        wc_put_json_string(begin_value(json, key), text);
    else
        fputs("null", begin_value(json, key));
}

/* The output may go to a terminal. A control character in valid JSON is either white space between
 * tokens, which becomes a space, or inside a string, where it can be escaped. */
void wc_json_put_value(wc_json_writer *json, const char *key, const char *text) {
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

void wc_json_put_int(wc_json_writer *json, const char *key, int64_t value) {
    fprintf(begin_value(json, key), "%" PRId64, value);
}

void wc_json_put_uint(wc_json_writer *json, const char *key, uint64_t value) {
    fprintf(begin_value(json, key), "%" PRIu64, value);
}

void wc_json_put_bool(wc_json_writer *json, const char *key, bool value) {
    fputs(value ? "true" : "false", begin_value(json, key));
}

void wc_json_put_real(wc_json_writer *json, const char *key, double value) {
    if (isfinite(value))
        fprintf(begin_value(json, key), "%.6g", value);
    else
        wc_json_put_text(json, key, NULL);
}
