/* S3 wants a header that repeats what the signature says of the body. libcurl's releases differ:
 *
 *     from 7.87    signs whatever that header says, so the body need not be hashed
 *     7.86         always signs the body's SHA-256, and tells nobody what it was
 *     from 7.80    the same, but signs no session token, and signs the host without its port
 *
 * Ubuntu 22.04 has 7.81, and there the header's hash comes from libcrypto. Releases before 7.80
 * hash a body only up to its first zero byte.
 *
 * Older releases also sign a URL just as it is. So a query must have its parameters in alphabetical
 * order, each with a value, and all text must be escaped by wc_url_add_text. */
#include "remote/store/signing.h"

#include "base/library.h"
#include "remote/store/curl_api.h"

#include <stdio.h>
#include <string.h>

enum { SIGNS = 0x075000, SIGNS_ALL_HEADERS = 0x075600, SIGNS_WITHOUT_HASH = 0x075700 };

/* These releases sign an escaped '+' in a query as a space. */
enum { FIRST_WITHOUT_PLUS = 0x080e00, FIRST_WITH_PLUS_AGAIN = 0x081300 };

static unsigned char *(*sha256)(const void *data, size_t size_bytes, unsigned char digest[32]);

static wc_library libcrypto = {
    .title = "libcrypto, which a libcurl before 7.87 needs for S3",
    .files = (const char *const[]){"libcrypto.so.3", "libcrypto.so.1.1", NULL},
    .symbols = (const wc_symbol[]){{"SHA256", 0}, {0}},
    .table = &sha256,
    .packages = "the package libssl3 on Debian or Ubuntu, or openssl-libs on Fedora"};

wcast_status wc_signing_prepare(wc_signing *signing, const wc_bucket *bucket) {
    if (!*bucket->key_id)
        return WCAST_OK;
    const wc_curl_release *release = wc_curl_loaded_release();
    if (release->number < (*bucket->token ? SIGNS_ALL_HEADERS : SIGNS))
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "S3 with %s or later, and this is %s; install a newer one, such as "
                       "conda-forge's, and add its folder to LD_LIBRARY_PATH",
                       *bucket->token ? "AWS_SESSION_TOKEN needs libcurl 7.86"
                                      : "a key needs libcurl 7.80",
                       release->text);
    if (strchr(bucket->prefix, '+') && release->number >= FIRST_WITHOUT_PLUS &&
        release->number < FIRST_WITH_PLUS_AGAIN)
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "libcurl %s cannot sign a '+' in the prefix or the name; leave it out, or "
                       "install libcurl 8.19 or later",
                       release->text);
    snprintf(signing->scope, sizeof signing->scope, "aws:amz:%s:s3", bucket->region);
    if (*bucket->token)
        snprintf(signing->token, sizeof signing->token, "x-amz-security-token: %s", bucket->token);
    wc_url_parts parts;
    WC_TRY(wc_url_split(bucket->url.text, "the endpoint", &parts));
    if (release->number < SIGNS_ALL_HEADERS && parts.port != parts.path)
        snprintf(signing->host, sizeof signing->host, "Host: %.*s", (int)(parts.port - parts.host),
                 parts.host);
    return release->number < SIGNS_WITHOUT_HASH ? wc_library_load(&libcrypto) : WCAST_OK;
}

static void describe_payload(wc_signing *signing, const wc_request *request) {
    char said[65] = "UNSIGNED-PAYLOAD";
    if (wc_curl_loaded_release()->number < SIGNS_WITHOUT_HASH) {
        unsigned char digest[32] = {0};
        sha256(request->data ? request->data : "", request->size_bytes, digest);
        for (size_t i = 0; i < sizeof digest; i++)
            snprintf(said + 2 * i, 3, "%02x", digest[i]);
    }
    snprintf(signing->payload, sizeof signing->payload, "x-amz-content-sha256: %s", said);
}

void wc_signing_apply(wc_signing *signing, const wc_bucket *bucket, wc_request *request) {
    if (!*bucket->key_id)
        return;
    describe_payload(signing, request);
    request->signing = signing->scope;
    request->key_id = bucket->key_id;
    request->secret = bucket->secret;
    const char **headers = request->headers + WC_MAX_HEADERS - 3;
    headers[0] = signing->payload;
    headers[1] = *signing->token ? signing->token : NULL;
    headers[2] = *signing->host ? signing->host : NULL;
}
