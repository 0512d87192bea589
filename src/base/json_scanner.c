/* The grammar of JSON, by recursive descent. */
#include "base/json_scanner.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

static wcast_status expected(const wc_json_scanner *scanner, const char *what) {
    return wc_fail(WCAST_ERR_REFUSED, "damaged %s: expected %s at byte %td of its JSON",
                   scanner->noun, what, scanner->at - scanner->start);
}

/* The next byte, or 0 at the end. */
static unsigned char peek(const wc_json_scanner *scanner) {
    return scanner->at < scanner->end ? (unsigned char)*scanner->at : 0;
}

static bool take(wc_json_scanner *scanner, char byte) {
    bool found = peek(scanner) == (unsigned char)byte;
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

static inline void skip_space(wc_json_scanner *scanner) {
    const char *at = scanner->at;
    while (at < scanner->end && (*at == ' ' || *at == '\n' || *at == '\t' || *at == '\r'))
        at++;
    scanner->at = at;
}

static bool is_digit(unsigned char byte) {
    return byte >= '0' && byte <= '9';
}

bool wc_json_scan_try(wc_json_scanner *scanner, char token) {
    skip_space(scanner);
    return take(scanner, token);
}

wcast_status wc_json_scan_expect(wc_json_scanner *scanner, char token) {
    if (wc_json_scan_try(scanner, token))
        return WCAST_OK;
    return expected(scanner, (const char[]){'\'', token, '\'', '\0'});
}

wcast_status wc_json_scan_end(wc_json_scanner *scanner) {
    skip_space(scanner);
    return scanner->at == scanner->end ? WCAST_OK : expected(scanner, "nothing more");
}

wcast_status wc_json_scan_items(wc_json_scanner *scanner, char bracket,
                                wc_json_item_reader *read_item, void *context) {
    char closing = bracket == '{' ? '}' : ']';
    WC_TRY(wc_json_scan_expect(scanner, bracket));
    if (wc_json_scan_try(scanner, closing))
        return WCAST_OK;
    do
        WC_TRY(read_item(scanner, context));
    while (wc_json_scan_try(scanner, ','));
    return wc_json_scan_expect(scanner, closing);
}

static wcast_status read_hex(wc_json_scanner *scanner, uint32_t *code) {
    *code = 0;
    for (int i = 0; i < 4; i++, scanner->at++) {
        int digit = tolower(peek(scanner));
        if (!isxdigit(digit))
            return expected(scanner, "a hexadecimal digit");
        *code = *code << 4 | (uint32_t)(isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    return WCAST_OK;
}

/* Reads what follows a backslash. Past U+FFFF, a character is a pair of UTF-16 surrogates. */
static wcast_status read_escape(wc_json_scanner *scanner, uint32_t *code) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (size_t i = 0; letters[i]; i++) {
        *code = (unsigned char)meanings[i];
        if (take(scanner, letters[i]))
            return WCAST_OK;
    }
    if (!take(scanner, 'u'))
        return expected(scanner, "an escape");
    WC_TRY(read_hex(scanner, code));
    if (*code < 0xd800 || *code >= 0xe000 || scanner->allows_lone_surrogates)
        return WCAST_OK;
    uint32_t low = 0;
    if (*code >= 0xdc00 || !take_word(scanner, "\\u") || read_hex(scanner, &low) != WCAST_OK ||
        low >> 10 != 0xdc00 >> 10)
        return expected(scanner, "a whole surrogate pair");
    *code = 0x10000 + ((*code & 0x3ff) << 10 | (low & 0x3ff));
    return WCAST_OK;
}

static wcast_status read_character(wc_json_scanner *scanner, uint32_t *code) {
    if (peek(scanner) < 0x20)
        return expected(scanner, "the end of a string");
    if (take(scanner, '\\'))
        return read_escape(scanner, code);
    size_t length = wc_utf8_decode(scanner->at, (size_t)(scanner->end - scanner->at), code);
    scanner->at += length;
    return length > 0 ? WCAST_OK : expected(scanner, "UTF-8");
}

wcast_status wc_json_scan_string(wc_json_scanner *scanner, char *text, size_t capacity,
                                 size_t *length) {
    if (!wc_json_scan_try(scanner, '"'))
        return expected(scanner, "a string");
    size_t stored = 0;
    for (*length = 0; !take(scanner, '"');) {
        uint32_t code = 0;
        char bytes[4];
        WC_TRY(read_character(scanner, &code));
        size_t size = wc_utf8_encode(code, bytes);
        *length += size;
        if (*length < capacity) {
            memcpy(text + stored, bytes, size);
            stored = *length;
        }
    }
    text[stored] = '\0';
    return WCAST_OK;
}

wcast_status wc_json_scan_count(wc_json_scanner *scanner, int64_t *count) {
    skip_space(scanner);
    if (!is_digit(peek(scanner)))
        return expected(scanner, "a whole number that is not negative");
    for (*count = 0; is_digit(peek(scanner)); scanner->at++)
        if (__builtin_mul_overflow(*count, 10, count) ||
            __builtin_add_overflow(*count, peek(scanner) - '0', count))
            return expected(scanner, "a number below 2^63");
    return WCAST_OK;
}

/* Every publish with a meta checks it, so plain ASCII is passed over without decoding. */
static void skip_plain_characters(wc_json_scanner *scanner) {
    const char *at = scanner->at;
    while (at < scanner->end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\')
        at++;
    scanner->at = at;
}

static wcast_status skip_string(wc_json_scanner *scanner) {
    if (!wc_json_scan_try(scanner, '"'))
        return expected(scanner, "a string");
    for (uint32_t code;;) {
        skip_plain_characters(scanner);
        if (take(scanner, '"'))
            return WCAST_OK;
        WC_TRY(read_character(scanner, &code));
    }
}

static wcast_status skip_digits(wc_json_scanner *scanner) {
    if (!is_digit(peek(scanner)))
        return expected(scanner, "a digit");
    while (is_digit(peek(scanner)))
        scanner->at++;
    return WCAST_OK;
}

static wcast_status skip_number(wc_json_scanner *scanner) {
    take(scanner, '-');
    if (!take(scanner, '0'))
        WC_TRY(skip_digits(scanner));
    if (take(scanner, '.'))
        WC_TRY(skip_digits(scanner));
    if (!take(scanner, 'e') && !take(scanner, 'E'))
        return WCAST_OK;
    if (!take(scanner, '+'))
        take(scanner, '-');
    return skip_digits(scanner);
}

/* `depth` points to the number of objects and arrays that are open around the value. */
static wcast_status skip_value(wc_json_scanner *scanner, void *depth);

static wcast_status skip_member(wc_json_scanner *scanner, void *depth) {
    WC_TRY(skip_string(scanner));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
    return skip_value(scanner, depth);
}

static wcast_status skip_value(wc_json_scanner *scanner, void *depth) {
    skip_space(scanner);
    char first = (char)peek(scanner);
    if (first == '{' || first == '[') {
        int inner = *(int *)depth + 1;
        if (inner > WC_JSON_MAX_DEPTH)
            return expected(scanner, "less nesting");
        return wc_json_scan_items(scanner, first, first == '{' ? skip_member : skip_value, &inner);
    }
    if (first == '"')
        return skip_string(scanner);
    if (first == '-' || is_digit(peek(scanner)))
        return skip_number(scanner);
    if (take_word(scanner, "null") || take_word(scanner, "true") || take_word(scanner, "false"))
        return WCAST_OK;
    return expected(scanner, "a value");
}

wcast_status wc_json_scan_skip(wc_json_scanner *scanner) {
    return skip_value(scanner, &(int){0});
}

wcast_status wc_json_scan_text(wc_json_scanner *scanner, wc_json_text *text) {
    skip_space(scanner);
    text->start = scanner->at;
    wcast_status status = wc_json_scan_skip(scanner);
    text->size = (size_t)(scanner->at - text->start);
    return status;
}

wcast_status wc_json_check(const char *text) {
    wc_json_scanner scanner = wc_json_scanner_of((wc_json_text){text, strlen(text)}, "text");
    scanner.allows_lone_surrogates = true;
    if (wc_json_scan_skip(&scanner) == WCAST_OK && wc_json_scan_end(&scanner) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID, "it is not JSON of at most %d levels, from byte %td on",
                   WC_JSON_MAX_DEPTH, scanner.at - text);
}
