/* A store in S3, or in any server that speaks its protocol and has its conditional writes. A tag is
 * an ETag. No redirect is followed, since libcurl would send the session token along. */
#include "remote/store/signing.h"
#include "remote/store/xml.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A page has at most 1,000 keys, and an escape makes up to six bytes of one. */
enum { MAX_PAGE_BYTES = 8 << 20, MAX_PAGES = 10000, MAX_CONTINUATION = 4096 };

typedef struct s3_store {
    wc_client client;
    wc_bucket bucket;
    wc_signing signing;
    wc_url url;     /* of the request under way */
    wc_reply reply; /* to the last one */
    char error[64]; /* S3's own code in that reply, or nothing */
} s3_store;

static wcast_status open_store(wc_store *store) {
    s3_store *s3 = store->state = calloc(1, sizeof *s3);
    if (!s3)
        return wc_fail_memory();
    WC_TRY(wc_bucket_find(&s3->bucket, &store->config));
    wc_url_add(&s3->url, "%s/%s", store->config.remote, store->config.name);
    memcpy(store->shown, s3->url.text, sizeof store->shown - 1);
    WC_TRY(wc_client_open(&s3->client, "AWS_CA_BUNDLE"));
    return wc_signing_prepare(&s3->signing, &s3->bucket);
}

static void close_store(wc_store *store) {
    s3_store *s3 = store->state;
    wc_client_close(&s3->client);
    explicit_bzero(s3, sizeof *s3);
    free(s3);
}

static wcast_status send_request(wc_store *store, wc_request *request) {
    s3_store *s3 = store->state;
    request->url = &s3->url;
    wc_signing_apply(&s3->signing, &s3->bucket, request);
    WC_TRY(wc_request_send(store, &s3->client, request, &s3->reply));
    const char *text = s3->reply.text;
    wc_xml_first((wc_xml){text, text + strlen(text)}, "Code", s3->error, sizeof s3->error);
    return WCAST_OK;
}

static wcast_status send_for_key(wc_store *store, const char *key, wc_request *request) {
    s3_store *s3 = store->state;
    s3->url.length = 0;
    wc_url_add(&s3->url, "%s/", s3->bucket.url.text);
    wc_url_add_text(&s3->url, s3->bucket.prefix, "/");
    wc_url_add_text(&s3->url, key, "/");
    return send_request(store, request);
}

static bool lacks_key(const s3_store *s3) {
    return s3->reply.code == 404 && (!*s3->error || strcmp(s3->error, "NoSuchKey") == 0);
}

/* The codes that need advice, and those that may pass though their HTTP code does not say so. */
static const struct known_error {
    const char *code;
    const char *advice; /* NULL if another attempt is worth making */
} known_errors[] = {
    {"ConditionalRequestConflict", NULL},
    {"IncompleteBody", NULL},
    {"OperationAborted", NULL},
    {"RequestTimeout", NULL},
    {"SlowDown", NULL},
    {"AccessDenied", "; without s3:ListBucket, even a missing object is denied"},
    {"AuthorizationHeaderMalformed", "; check AWS_REGION"},
    {"ExpiredToken", "; AWS_SESSION_TOKEN has expired"},
    {"InvalidAccessKeyId", "; check AWS_ACCESS_KEY_ID"},
    {"NoSuchBucket", "; make the bucket first"},
    {"NotImplemented", "; a remote needs a server that has conditional writes"},
    {"PermanentRedirect", "; check AWS_REGION"},
    {"RequestTimeTooSkewed", "; set this host's clock"},
    {"SignatureDoesNotMatch", "; check AWS_SECRET_ACCESS_KEY"},
};

/* The reply's own message is left out, since some servers quote the request's key in it. */
static wcast_status fail_reply(const s3_store *s3) {
    const wc_reply *reply = &s3->reply;
    bool may_pass = wc_is_passing_fault(reply->code);
    const char *advice = "", *region = "";
    for (size_t i = 0; i < sizeof known_errors / sizeof *known_errors; i++)
        if (strcmp(s3->error, known_errors[i].code) == 0) {
            may_pass = !known_errors[i].advice;
            advice = may_pass ? "" : known_errors[i].advice;
        }
    if (!may_pass && *reply->region && strcmp(reply->region, s3->bucket.region) != 0) {
        advice = "; set AWS_REGION to ";
        region = reply->region;
    } else if (reply->code == 403 && !*s3->bucket.key_id) {
        advice = "; AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are not set, or a public bucket "
                 "does not allow s3:ListBucket";
    }
    return wc_fail(may_pass ? WCAST_ERR_TIMEOUT : WCAST_ERR_INVALID, "S3 answered HTTP %ld%s%s%s%s",
                   reply->code, *s3->error ? " " : "", s3->error, advice, region);
}

static wcast_status take_tag(const s3_store *s3, wc_tag *tag) {
    if (!tag)
        return WCAST_OK;
    if (!*s3->reply.etag.text)
        return wc_fail(WCAST_ERR_INVALID, "the reply has no usable ETag; check the endpoint");
    *tag = s3->reply.etag;
    return WCAST_OK;
}

enum { CONDITION_SIZE = sizeof "If-None-Match: " + sizeof(wc_tag) };

static wcast_status get(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                        wc_tag *tag) {
    const s3_store *s3 = store->state;
    wc_request request = {.method = "GET", .body = bytes, .limit_bytes = limit_bytes};
    char condition[CONDITION_SIZE];
    bool is_held = tag && *tag->text;
    if (is_held) {
        snprintf(condition, sizeof condition, "If-None-Match: %s", tag->text);
        request.headers[0] = condition;
    }
    request.headers[1] = tag ? "Cache-Control: no-cache" : NULL;
    WC_TRY(send_for_key(store, key, &request));
    if (is_held && s3->reply.code == 304)
        return WCAST_OK;
    if (lacks_key(s3))
        return wc_fail(WCAST_ERR_NOT_FOUND, "there is no such object");
    return s3->reply.code == 200 ? take_tag(s3, tag) : fail_reply(s3);
}

/* S3 answers If-Match with 404 if the object is gone, and with 409 if another write is under way.
 */
static wcast_status replace(wc_store *store, const char *key, const void *data, size_t size_bytes,
                            wc_tag *tag) {
    const s3_store *s3 = store->state;
    bool expects_object = tag && *tag->text;
    char condition[CONDITION_SIZE] = "If-None-Match: *";
    if (expects_object)
        snprintf(condition, sizeof condition, "If-Match: %s", tag->text);
    wc_request request = {
        .method = "PUT",
        .headers = {"Content-Type: application/octet-stream", tag ? condition : NULL},
        .data = data ? data : "",
        .size_bytes = size_bytes};
    WC_TRY(send_for_key(store, key, &request));
    if ((tag && s3->reply.code == 412) || (expects_object && lacks_key(s3)))
        return wc_fail(WCAST_ERR_EXISTS, "another writer has replaced it");
    return s3->reply.code == 200 ? take_tag(s3, tag) : fail_reply(s3);
}

static wcast_status put(wc_store *store, const char *key, const void *data, size_t size_bytes) {
    return replace(store, key, data, size_bytes, NULL);
}

static wcast_status remove_object(wc_store *store, const char *key) {
    const s3_store *s3 = store->state;
    WC_TRY(send_for_key(store, key, &(wc_request){.method = "DELETE"}));
    return s3->reply.code / 100 == 2 || lacks_key(s3) ? WCAST_OK : fail_reply(s3);
}

/* A listing under way. It does not ask for encoding-type=url, since servers disagree on what a '+'
 * means in it, and XML's own escapes can carry every key that matters. Some releases of libcurl
 * sign a '+' wrongly, so if the token for the next page has one, a key of this page takes its
 * place. */
typedef struct listing {
    char prefix[WC_MAX_S3_KEY + WC_MAX_KEY];
    char continuation[MAX_CONTINUATION]; /* empty before the first page and after the last */
    bool continues_after_key;
    wc_bytes page;
    wc_key_visitor *visit;
    void *context;
} listing;

static wcast_status get_page(wc_store *store, listing *it) {
    s3_store *s3 = store->state;
    wc_url_parts parts;
    WC_TRY(wc_url_split(s3->bucket.url.text, "the endpoint", &parts));
    s3->url.length = 0;
    wc_url_add(&s3->url, "%s%s?", s3->bucket.url.text, *parts.path ? "" : "/");
    if (*it->continuation && !it->continues_after_key) {
        wc_url_add(&s3->url, "continuation-token=");
        wc_url_add_text(&s3->url, it->continuation, "");
        wc_url_add(&s3->url, "&");
    }
    wc_url_add(&s3->url, "delimiter=%%2F&list-type=2&prefix=");
    wc_url_add_text(&s3->url, it->prefix, "");
    if (it->continues_after_key) {
        wc_url_add(&s3->url, "&start-after=");
        wc_url_add_text(&s3->url, it->continuation, "");
    }
    wc_request request = {.method = "GET", .body = &it->page, .limit_bytes = MAX_PAGE_BYTES};
    WC_TRY(send_request(store, &request));
    return s3->reply.code == 200 ? WCAST_OK : fail_reply(s3);
}

static wcast_status read_page(listing *it) {
    const char *start = (const char *)it->page.buffer.at, last[] = "</ListBucketResult>";
    if (!memmem(start, it->page.size, last, strlen(last)))
        return wc_fail(WCAST_ERR_TIMEOUT, "the reply is not a whole listing");
    wc_xml page = {start, start + it->page.size};
    char text[MAX_CONTINUATION], plain_key[MAX_CONTINUATION] = "";
    size_t length = strlen(it->prefix);
    for (wc_xml rest = page; wc_xml_next(&rest, "Key", text, sizeof text);) {
        if (strncmp(text, it->prefix, length) != 0 || !text[length] || strchr(text + length, '/'))
            continue;
        it->visit(text + length, it->context);
        if (!strchr(text, '+'))
            memcpy(plain_key, text, strlen(text) + 1);
    }
    wc_xml_first(page, "IsTruncated", text, sizeof text);
    if (strcmp(text, "true") != 0) {
        *it->continuation = '\0';
        return WCAST_OK;
    }
    wc_xml_first(page, "NextContinuationToken", text, sizeof text);
    it->continues_after_key = strchr(text, '+') && *plain_key;
    const char *next = it->continues_after_key ? plain_key : text;
    if (!*next || strcmp(next, it->continuation) == 0)
        return wc_fail(WCAST_ERR_REFUSED, "the listing does not say where its next page begins");
    memcpy(it->continuation, next, strlen(next) + 1);
    return WCAST_OK;
}

static wcast_status read_pages(wc_store *store, listing *it) {
    for (int count = 0; count < MAX_PAGES; count++) {
        WC_TRY(get_page(store, it));
        WC_TRY(read_page(it));
        if (!*it->continuation)
            return WCAST_OK;
    }
    return wc_fail(WCAST_ERR_REFUSED, "the listing has more than %d pages", MAX_PAGES);
}

static wcast_status list(wc_store *store, const char *folder, wc_key_visitor *visit,
                         void *context) {
    const s3_store *s3 = store->state;
    listing it = {.visit = visit, .context = context};
    snprintf(it.prefix, sizeof it.prefix, "%s%s", s3->bucket.prefix, folder);
    wcast_status status = read_pages(store, &it);
    free(it.page.buffer.at);
    return status;
}

const wc_store_kind wc_s3_store = {open_store, close_store,   get,  put,
                                   replace,    remove_object, list, NULL};
