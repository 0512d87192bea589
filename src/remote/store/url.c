/* The syntax of URLs, as far as it takes to add to one and to show one without its secrets. */
#include "remote/store/url.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

static const char *after(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

wcast_status wc_url_split(const char *address, const char *what, wc_url_parts *parts) {
    bool is_secure = after(address, "https://") != NULL;
    parts->user = after(address, is_secure ? "https://" : "http://");
    if (!parts->user)
        return wc_fail(WCAST_ERR_INVALID, "%s must begin with https:// or http://", what);
    for (const char *at = address; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '#')
            return wc_fail(WCAST_ERR_INVALID,
                           "%s holds a control character or a #, which a URL writes as %%23", what);
    parts->path = parts->user + strcspn(parts->user, "/?");
    const char *mark = memrchr(parts->user, '@', (size_t)(parts->path - parts->user));
    parts->host = mark ? mark + 1 : parts->user;
    parts->port = parts->host + strcspn(parts->host, *parts->host == '[' ? "]/?" : ":/?");
    parts->port += *parts->port == ']';
    const char *end = parts->port + (*parts->port == ':' ? 1 + strspn(parts->port + 1, DIGITS) : 0);
    if (parts->port == parts->host || end != parts->path)
        return wc_fail(
            WCAST_ERR_INVALID,
            "%s has no valid host and port; in a password, write / as %%2F and ? as %%3F", what);
    parts->query = parts->path + strcspn(parts->path, "?");
    for (parts->path_end = parts->query; parts->path_end[-1] == '/';)
        parts->path_end--;
    return WCAST_OK;
}

void wc_url_add(wc_url *url, const char *format, ...) {
    if (!wc_url_fits(url))
        return;
    va_list arguments;
    va_start(arguments, format);
    url->length += (size_t)vsnprintf(url->text + url->length, sizeof url->text - url->length,
                                     format, arguments);
    va_end(arguments);
}

static void add_byte(wc_url *url, unsigned char byte, const char *kept) {
    bool is_letter = (byte | ' ') >= 'a' && (byte | ' ') <= 'z';
    bool stays = is_letter || strchr(DIGITS "-._~", byte) || strchr(kept, byte);
    wc_url_add(url, stays ? "%c" : "%%%02X", byte);
}

void wc_url_add_text(wc_url *url, const char *text, const char *kept) {
    for (; *text; text++)
        add_byte(url, (unsigned char)*text, kept);
}

void wc_url_add_piece(wc_url *url, const char *from, const char *end) {
    for (; from < end; from++) {
        bool is_escape = *from == '%' && strspn(from + 1, DIGITS "abcdefABCDEF") >= 2;
        add_byte(url, (unsigned char)*from, is_escape ? "%" : "!$&'()*+,/:;=?@[]");
    }
}
