/* UTF-8, escapes for a terminal, and quantities. */
#include "cli/text.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <weightcast/tensor.h>

size_t cli_utf8_decode(const char *text, size_t size, uint32_t *code) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const void *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || length > size)
        return 0;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3fU);
    }
    bool is_surrogate = *code >= 0xd800 && *code < 0xe000;
    return *code < least[length] || *code > 0x10ffff || is_surrogate ? 0 : length;
}

bool cli_is_utf8(const char *text, size_t size) {
    uint32_t code = 0;
    for (size_t at = 0, length = 0; at < size; at += length) {
        length = cli_utf8_decode(text + at, size - at, &code);
        if (length == 0)
            return false;
    }
    return true;
}

bool cli_is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

static void put_escaped(FILE *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        uint32_t code = 0;
        size_t length = cli_utf8_decode(text + at, size - at, &code);
        if (length == 0)
            fprintf(out, "\\x%02x", (unsigned char)text[at++]);
        else if (cli_is_control(code))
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
static cli_label scaled(double value, const char *const *unit) {
    cli_label label;
    bool is_whole = value < 999.5;
    for (; value >= 999.5 && unit[1]; unit++)
        value /= 1000;
    int decimals = is_whole || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    snprintf(label.text, sizeof label.text, "%.*f %s", decimals, value, *unit);
    return label;
}

cli_label cli_bytes(double size_bytes) {
    return scaled(size_bytes, (const char *const[]){"B", "kB", "MB", "GB", "TB", NULL});
}

cli_label cli_duration(double time_ns) {
    return scaled(time_ns, (const char *const[]){"ns", "us", "ms", "s", NULL});
}

cli_label cli_device(int32_t device) {
    cli_label label = {"host"};
    if (device != WCAST_HOST)
        snprintf(label.text, sizeof label.text, "cuda:%d", WCAST_CUDA_ORDINAL(device));
    return label;
}

const char *cli_plural(size_t count) {
    return count == 1 ? "" : "s";
}
