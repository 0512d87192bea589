/* Takes an HTTP address apart, and builds URLs in which users' text stays text. */
#ifndef WC_REMOTE_STORE_URL_H
#define WC_REMOTE_STORE_URL_H

#include "base/status.h"

/* Where the parts of scheme://user:password@host:port/path?query lie in an address. Each part ends
 * where the next begins, and any but the host may be empty. */
typedef struct wc_url_parts {
    const char *user, *host, *port, *path;
    const char *path_end; /* before any slashes that end the path */
    const char *query;    /* with its question mark */
} wc_url_parts;

/* Its message calls the address `what`, and repeats none of it. */
wcast_status wc_url_split(const char *address, const char *what, wc_url_parts *parts);

/* One whose length is 0 is empty. What does not fit is counted in `length`, but dropped. */
typedef struct wc_url {
    size_t length;
    char text[16 << 10];
} wc_url;

static inline bool wc_url_fits(const wc_url *url) {
    return url->length < sizeof url->text;
}

/* Adds characters as they are. */
void wc_url_add(wc_url *url, const char *format, ...) WC_PRINTF(2);

/* Adds text. Only letters, digits, "-._~" and the characters of `kept` stay as they are, which is
 * also the form in which S3 signs a URL. */
void wc_url_add_text(wc_url *url, const char *text, const char *kept);

/* Adds a piece of a user's address. Its escapes stay, and what no URL may hold is escaped. */
void wc_url_add_piece(wc_url *url, const char *from, const char *end);

#endif
