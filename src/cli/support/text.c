/* Escapes for a terminal, and quantities. */
#include "cli/support/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <weightcast/tensor.h>

static void put_escaped(FILE *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        uint32_t code = 0;
        size_t length = wc_utf8_decode(text + at, size - at, &code);
        if (length == 0)
            fprintf(out, "\\x%02x", (unsigned char)text[at++]);
        else if (wc_is_control(code))
            fprintf(out, code < 0x80 ? "\\x%02x" : "\\u%04x", code);
        else
            fwrite(text + at, 1, length, out);
        at += length;
    }
}

void cli_print(FILE *out, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (size < 0) {
        fputs("(out of memory)\n", out);
        return;
    }
    bool ends_line = *format && format[strlen(format) - 1] == '\n';
    put_escaped(out, text, (size_t)size - ends_line);
    if (ends_line)
        fputc('\n', out);
    free(text);
}

void cli_print_error(void) {
    fflush(stdout);
    cli_print(stderr, "weightcast: %s\n", cli_error());
}

bool cli_flush(void) {
    if (fflush(stdout) != 0)
        return cli_fail_errno("cannot write to standard output");
    return !ferror(stdout) || cli_fail("cannot write to standard output");
}

/* Three digits of the value, in the largest unit that it fills. Each is 1,000 of the one before. */
static cli_phrase scaled(double value, const char *const *unit) {
    cli_phrase phrase;
    bool is_whole = value < 999.5;
    for (; value >= 999.5 && unit[1]; unit++)
        value /= 1000;
    int decimals = is_whole || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    snprintf(phrase.text, sizeof phrase.text, "%.*f %s", decimals, value, *unit);
    return phrase;
}

cli_phrase cli_bytes(double size_bytes) {
    return scaled(size_bytes, (const char *const[]){"B", "kB", "MB", "GB", "TB", NULL});
}

cli_phrase cli_duration(double time_ns) {
    return scaled(time_ns, (const char *const[]){"ns", "us", "ms", "s", NULL});
}

cli_phrase cli_device(int32_t device) {
    cli_phrase phrase = {"host"};
    if (device != WCAST_HOST)
        snprintf(phrase.text, sizeof phrase.text, "cuda:%d", WCAST_CUDA_ORDINAL(device));
    return phrase;
}

cli_phrase cli_run(uint64_t run) {
    cli_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%" PRIu64, run);
    return phrase;
}

const char *cli_plural(size_t count) {
    return count == 1 ? "" : "s";
}
