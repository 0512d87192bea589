/* One HTTP request through libcurl, under a store's limits on time and size. */
#ifndef WC_REMOTE_STORE_REQUEST_H
#define WC_REMOTE_STORE_REQUEST_H

#include "remote/store/store.h"
#include "remote/store/url.h"

#include <sys/types.h>

/* Keeps a connection from one request to the next. A zeroed one is closed. */
typedef struct wc_client {
    void *multi;
    pid_t owner;               /* of `multi`, whose sockets a forked child must leave alone */
    char *ca_file, *ca_folder; /* NULL for the system's own */
    const char *ca_variable;   /* that has named `ca_file`, or could */
} wc_client;

/* Loads libcurl, and reads the variables that name certificates. `first_ca_variable` may be NULL,
 * and comes before the usual ones. Close the client also after a failure. */
wcast_status wc_client_open(wc_client *client, const char *first_ca_variable);
void wc_client_close(wc_client *client);

enum { WC_MAX_HEADERS = 6 };

typedef struct wc_request {
    const char *method;
    const wc_url *url;
    const char *headers[WC_MAX_HEADERS]; /* whole lines without their ends; any may be NULL */
    const void *data;                    /* NULL if it has no body */
    size_t size_bytes;
    bool follows_redirects;
    const char *signing, *key_id, *secret; /* as for CURLOPT_AWS_SIGV4; NULL if it is not signed */

    /* NULL, or gets the body of a reply with the code 200. Any other reply leaves it alone. */
    wc_bytes *body;
    size_t limit_bytes;
} wc_request;

typedef struct wc_reply {
    long code;
    wc_tag etag;     /* empty if there is none, or it could not be sent back as it is */
    char region[64]; /* the same for S3's x-amz-bucket-region */
    char text[4096]; /* the beginning of a body that did not go to the request's `body` */
} wc_reply;

/* Makes one attempt, and succeeds if there was a reply, whatever its code. It fails as the
 * functions of a wc_store_kind do. */
wcast_status wc_request_send(wc_store *store, wc_client *client, const wc_request *request,
                             wc_reply *reply);

/* Whether a reply's code means a fault that may pass. 501 and 505 say what a server lacks. */
static inline bool wc_is_passing_fault(long code) {
    return code == 408 || code == 429 || (code >= 500 && code != 501 && code != 505);
}

#endif
