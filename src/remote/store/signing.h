/* Tells libcurl how to sign a request to S3, in the way that its release needs. */
#ifndef WC_REMOTE_STORE_SIGNING_H
#define WC_REMOTE_STORE_SIGNING_H

#include "remote/store/bucket.h"
#include "remote/store/request.h"

/* The text that a signed request points to. */
typedef struct wc_signing {
    char scope[128], payload[128], host[512];
    char token[sizeof "x-amz-security-token: " + sizeof((wc_bucket *)0)->token];
} wc_signing;

/* `signing` must be zeroed. Fails with WCAST_ERR_UNAVAILABLE if the loaded libcurl is too old for
 * the bucket's key. */
wcast_status wc_signing_prepare(wc_signing *signing, const wc_bucket *bucket);

/* Does nothing if the bucket has no key. It takes the last three of the request's headers. */
void wc_signing_apply(wc_signing *signing, const wc_bucket *bucket, wc_request *request);

#endif
