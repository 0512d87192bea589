/* The grammar of RFC 8259. Each function moves past what it names, or stops at the first byte that
 * does not fit and returns false. */
#include "base/json.h"

#include "base/text.h"

#include <string.h>

static bool take(const char **at, const char *word) {
    bool matches = strncmp(*at, word, strlen(word)) == 0;
    *at += matches ? strlen(word) : 0;
    return matches;
}

static bool take_one_of(const char **at, const char *set) {
    bool matches = **at && strchr(set, **at);
    *at += matches;
    return matches;
}

static void skip_space(const char **at) {
    *at += strspn(*at, " \t\r\n");
}

static bool take_digits(const char **at) {
    size_t count = strspn(*at, "0123456789");
    *at += count;
    return count > 0;
}

static bool take_number(const char **at) {
    take(at, "-");
    if (!(take(at, "0") || take_digits(at)) || (take(at, ".") && !take_digits(at)))
        return false;
    if (!take_one_of(at, "eE"))
        return true;
    take_one_of(at, "+-");
    return take_digits(at);
}

static bool take_escape(const char **at) {
    if (!take(at, "u"))
        return take_one_of(at, "\"\\/bfnrt");
    for (int digit = 0; digit < 4; digit++)
        if (!take_one_of(at, "0123456789abcdefABCDEF"))
            return false;
    return true;
}

static bool take_string(const char **at) {
    if (!take(at, "\""))
        return false;
    while (!take(at, "\"")) {
        uint32_t code;
        size_t length = **at ? wc_utf8_decode(*at, strnlen(*at, 4), &code) : 0;
        if (length == 0 || code < 0x20)
            return false;
        *at += length;
        if (code == '\\' && !take_escape(at))
            return false;
    }
    return true;
}

static bool take_key(const char **at) {
    skip_space(at);
    if (!take_string(at))
        return false;
    skip_space(at);
    return take(at, ":");
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by the depth */
static bool take_value(const char **at, int depth) {
    skip_space(at);
    bool is_object = **at == '{', ok;
    if (depth < WC_JSON_MAX_DEPTH && take_one_of(at, "{[")) {
        const char *end = is_object ? "}" : "]";
        skip_space(at);
        ok = true;
        if (**at != *end)
            do
                ok = (!is_object || take_key(at)) && take_value(at, depth + 1);
            while (ok && take(at, ","));
        ok = ok && take(at, end);
    } else if (**at == '"') {
        ok = take_string(at);
    } else {
        ok = take(at, "true") || take(at, "false") || take(at, "null") || take_number(at);
    }
    if (ok)
        skip_space(at);
    return ok;
}

wcast_status wc_json_check(const char *text) {
    const char *at = text;
    if (take_value(&at, 0) && !*at)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID, "it is not JSON of at most %d levels, from byte %td on",
                   WC_JSON_MAX_DEPTH, at - text);
}
