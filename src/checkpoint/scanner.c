/* The JSON reader. */
#include "checkpoint/scanner.h"

#include <ctype.h>
#include <string.h>

#include "base/json.h"
#include "cli/support/text.h"

static bool expected(const wc_json_scanner *scanner, const char *what) {
    return cli_fail("damaged %s: expected %s at byte %td of its JSON", scanner->noun, what,
                    scanner->at - scanner->start);
}

/* The next byte, or 0 at the end. */
static unsigned char peek(const wc_json_scanner *scanner) {
    return scanner->at < scanner->end ? (unsigned char)*scanner->at : 0;
}

/* Takes the next byte if it is one of `set`. */
static bool take_any(wc_json_scanner *scanner, const char *set) {
    bool found = peek(scanner) && strchr(set, peek(scanner));
    scanner->at += found;
    return found;
}

static bool take_word(wc_json_scanner *scanner, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(scanner->end - scanner->at) < length || memcmp(scanner->at, word, length) != 0)
        return false;
    scanner->at += length;
    return true;
}

static void skip_space(wc_json_scanner *scanner) {
    while (take_any(scanner, " \t\r\n"))
        continue;
}

bool wc_json_scan_try(wc_json_scanner *scanner, char token) {
    skip_space(scanner);
    return take_any(scanner, (const char[]){token, '\0'});
}

bool wc_json_scan_expect(wc_json_scanner *scanner, char token) {
    return wc_json_scan_try(scanner, token) ||
           expected(scanner, (const char[]){'\'', token, '\'', 0});
}

bool wc_json_scan_end(wc_json_scanner *scanner) {
    skip_space(scanner);
    return scanner->at == scanner->end || expected(scanner, "nothing more");
}

bool wc_json_scan_items(wc_json_scanner *scanner, char bracket,
                        bool (*item)(wc_json_scanner *, void *context), void *context) {
    char closing = bracket == '{' ? '}' : ']';
    if (!wc_json_scan_expect(scanner, bracket))
        return false;
    if (wc_json_scan_try(scanner, closing))
        return true;
    do {
        if (!item(scanner, context))
            return false;
    } while (wc_json_scan_try(scanner, ','));
    return wc_json_scan_expect(scanner, closing);
}

static bool read_hex(wc_json_scanner *scanner, uint32_t *code) {
    *code = 0;
    for (int i = 0; i < 4; i++, scanner->at++) {
        int digit = tolower(peek(scanner));
        if (!isxdigit(digit))
            return expected(scanner, "a hexadecimal digit");
        *code = *code << 4 | (uint32_t)(isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    return true;
}

/* Reads what follows a backslash. Past U+FFFF, a character is a pair of UTF-16 surrogates. */
static bool read_escape(wc_json_scanner *scanner, uint32_t *code) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (take_any(scanner, letters)) {
        *code = (unsigned char)meanings[strchr(letters, scanner->at[-1]) - letters];
        return true;
    }
    if (!take_word(scanner, "u"))
        return expected(scanner, "an escape");
    if (!read_hex(scanner, code))
        return false;
    if (*code < 0xd800 || *code >= 0xe000)
        return true;
    uint32_t low = 0;
    if (*code >= 0xdc00 || !take_word(scanner, "\\u") || !read_hex(scanner, &low) ||
        low >> 10 != 0xdc00 >> 10)
        return expected(scanner, "a whole surrogate pair");
    *code = 0x10000 + ((*code & 0x3ff) << 10 | (low & 0x3ff));
    return true;
}

static bool read_character(wc_json_scanner *scanner, uint32_t *code) {
    if (peek(scanner) < 0x20)
        return expected(scanner, "the end of a string");
    if (take_word(scanner, "\\"))
        return read_escape(scanner, code);
    size_t length = wc_utf8_decode(scanner->at, (size_t)(scanner->end - scanner->at), code);
    scanner->at += length;
    return length > 0 || expected(scanner, "UTF-8");
}

static size_t encode_utf8(uint32_t code, char bytes[4]) {
    static const uint32_t marks[] = {0, 0, 0xc0, 0xe0, 0xf0};
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        bytes[i] = (char)(0x80 | (code & 0x3f));
    bytes[0] = (char)(marks[length] | code);
    return length;
}

bool wc_json_scan_string(wc_json_scanner *scanner, char *text, size_t capacity, size_t *length) {
    if (!wc_json_scan_try(scanner, '"'))
        return expected(scanner, "a string");
    size_t stored = 0;
    for (*length = 0; !take_word(scanner, "\"");) {
        uint32_t code = 0;
        char bytes[4];
        if (!read_character(scanner, &code))
            return false;
        size_t size = encode_utf8(code, bytes);
        *length += size;
        if (*length < capacity) {
            memcpy(text + stored, bytes, size);
            stored = *length;
        }
    }
    text[stored] = '\0';
    return true;
}

bool wc_json_scan_count(wc_json_scanner *scanner, int64_t *count) {
    skip_space(scanner);
    if (!isdigit(peek(scanner)))
        return expected(scanner, "a whole number that is not negative");
    for (*count = 0; isdigit(peek(scanner)); scanner->at++)
        if (__builtin_mul_overflow(*count, 10, count) ||
            __builtin_add_overflow(*count, peek(scanner) - '0', count))
            return expected(scanner, "a number below 2^63");
    return true;
}

static bool skip_string(wc_json_scanner *scanner) {
    return wc_json_scan_string(scanner, (char[1]){0}, 1, &(size_t){0});
}

static bool skip_value(wc_json_scanner *scanner, void *depth);

static bool skip_member(wc_json_scanner *scanner, void *depth) {
    return skip_string(scanner) && wc_json_scan_expect(scanner, ':') && skip_value(scanner, depth);
}

static bool skip_value(wc_json_scanner *scanner, void *depth) {
    int inner = *(int *)depth + 1;
    skip_space(scanner);
    char first = (char)peek(scanner);
    if (inner > WC_JSON_MAX_DEPTH)
        return expected(scanner, "less nesting");
    if (first == '{' || first == '[')
        return wc_json_scan_items(scanner, first, first == '{' ? skip_member : skip_value, &inner);
    if (first == '"')
        return skip_string(scanner);
    if (take_word(scanner, "null") || take_word(scanner, "true") || take_word(scanner, "false"))
        return true;
    if (!take_any(scanner, "-0123456789"))
        return expected(scanner, "a value");
    while (take_any(scanner, "0123456789.eE+-"))
        continue;
    return true;
}

bool wc_json_scan_skip(wc_json_scanner *scanner) {
    return skip_value(scanner, &(int){0});
}

bool wc_json_scan_text(wc_json_scanner *scanner, wc_json_text *span) {
    skip_space(scanner);
    span->start = scanner->at;
    bool ok = wc_json_scan_skip(scanner);
    span->size = (size_t)(scanner->at - span->start);
    return ok;
}
