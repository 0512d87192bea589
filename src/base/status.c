/* Messages, and the reading of option structs. */
#include "base/status.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[WC_MESSAGE_SIZE];
static _Thread_local bool peer_finished;

const char *wcast_last_error(void) {
    return message;
}

bool wcast_peer_finished(void) {
    return peer_finished;
}

void wc_set_peer_finished(bool finished) {
    peer_finished = finished;
}

const char *wcast_release(void) {
    return WCAST_VERSION_STRING;
}

/* Escapes control characters and invalid UTF-8. Even a valid name may have been cut short in the
 * middle of a character. */
static void store_escaped(const char *text) {
    enum { LONGEST = sizeof "\\u2028" };
    char *at = message;
    for (size_t left = strlen(text); left > 0 && at + LONGEST < message + sizeof message;) {
        uint32_t code = 0;
        size_t length = wc_utf8_decode(text, left, &code);
        if (length == 0)
            at += snprintf(at, LONGEST, "\\x%02x", (unsigned char)text[length++]);
        else if (wc_is_control(code))
            at += snprintf(at, LONGEST, code < 0x80 ? "\\x%02x" : "\\u%04x", (uint16_t)code);
        else
            at = mempcpy(at, text, length);
        text += length;
        left -= length;
    }
    *at = '\0';
}

void wc_set_message(const char *format, ...) {
    char text[WC_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    store_escaped(text);
    peer_finished = false;
}

void wc_name_in_message(const char *kind, const char *name) {
    bool finished = peer_finished;
    wc_set_message("%s \"%.200s\": %s", kind, name ? name : "", message);
    peer_finished = finished;
}

static void (*_Atomic warning_handler)(const char *);

void wcast_set_warning_handler(void (*handler)(const char *message)) {
    atomic_store(&warning_handler, handler);
}

void wc_warn_about(const char *kind, const char *name) {
    void (*handler)(const char *) = atomic_load(&warning_handler);
    wc_name_in_message(kind, name);
    if (handler)
        handler(message);
}

bool wc_set_errno_message(const char *format, ...) {
    int error = errno;
    char text[WC_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    wc_set_message("%s: %s%s", text, strerror(error),
                   error == EMFILE ? "; raise the descriptor limit (ulimit -n)" : "");
    return error == ENOMEM || error == ENOSPC;
}

void wc_failure_keep(wc_failure *failure, wcast_status status) {
    if (status == WCAST_OK || failure->status != WCAST_OK)
        return;
    failure->status = status;
    failure->peer_finished = peer_finished;
    memcpy(failure->message, message, sizeof message);
}

wcast_status wc_failure_take(wc_failure *failure) {
    wcast_status status = failure->status;
    if (status != WCAST_OK) {
        memcpy(message, failure->message, sizeof message);
        peer_finished = failure->peer_finished;
    }
    failure->status = WCAST_OK;
    return status;
}

wcast_status wc_read_options(void *defaults, const void *given) {
    if (!given)
        return WCAST_OK;
    size_t known = *(const size_t *)defaults;
    size_t size = *(const size_t *)given;
    if (size <= sizeof size || size % sizeof size != 0 || size > known)
        return wc_fail(WCAST_ERR_INVALID,
                       "the options give their size as %zu bytes, and release %s knows %zu: start "
                       "from the _INIT macro of this release or an older one",
                       size, WCAST_VERSION_STRING, known);
    memcpy(defaults, given, size);
    return WCAST_OK;
}
