/* A store that reads a folder through any static HTTP server or cache.
 *
 * It makes no conditional requests, since servers derive their dates and ETags from a file's time
 * in whole seconds. A cache may ignore what a request's headers ask for, as nginx does, so the URL
 * of an object that changes has a query that is never repeated. */
#include "remote/store/request.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct http_store {
    wc_client client;
    wc_url_parts parts; /* of the store's address */
    char address[WC_MAX_ADDRESS];
} http_store;

static wcast_status open_store(wc_store *store) {
    http_store *http = store->state = calloc(1, sizeof *http);
    if (!http)
        return wc_fail_memory();
    memcpy(http->address, store->config.remote, sizeof http->address);
    const wc_url_parts *parts = &http->parts;
    WC_TRY(wc_url_split(http->address, "the remote", &http->parts));
    wc_url shown = {0};
    wc_url_add(&shown, "%.*s%.*s/%s", (int)(parts->user - http->address), http->address,
               (int)(parts->path_end - parts->host), parts->host, store->config.name);
    memcpy(store->shown, shown.text, sizeof store->shown - 1);
    return wc_client_open(&http->client, NULL);
}

static void close_store(wc_store *store) {
    http_store *http = store->state;
    wc_client_close(&http->client);
    free(http);
}

static wcast_status locate(const wc_store *store, const char *key, bool is_fresh, wc_url *url) {
    const http_store *http = store->state;
    const wc_url_parts *parts = &http->parts;
    wc_url_add_piece(url, http->address, parts->host);
    wc_url_add(url, "%.*s", (int)(parts->path - parts->host), parts->host);
    wc_url_add_piece(url, parts->path, parts->path_end);
    wc_url_add(url, "/");
    wc_url_add_text(url, store->config.name, "");
    wc_url_add(url, "/");
    wc_url_add_text(url, key, "/");
    wc_url_add_piece(url, parts->query, parts->query + strlen(parts->query));
    if (!is_fresh)
        return WCAST_OK;
    uint64_t id;
    WC_TRY(wc_random_id(&id));
    wc_url_add(url, "%cfresh=%016" PRIx64, *parts->query ? '&' : '?', id);
    return WCAST_OK;
}

static wcast_status fail_reply(long code) {
    if (code == 404 || code == 410)
        return wc_fail(WCAST_ERR_NOT_FOUND, "the server has no such file (HTTP %ld)", code);
    if (code == 401 || code == 403)
        return wc_fail(WCAST_ERR_INVALID, "the server denies access (HTTP %ld)", code);
    return wc_fail(wc_is_passing_fault(code) ? WCAST_ERR_TIMEOUT : WCAST_ERR_INVALID,
                   "the server answered HTTP %ld", code);
}

static wcast_status get(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                        wc_tag *tag) {
    http_store *http = store->state;
    wc_url url = {0};
    WC_TRY(locate(store, key, tag != NULL, &url));
    wc_request request = {.method = "GET",
                          .url = &url,
                          .headers = {tag ? "Cache-Control: no-cache, no-store" : NULL},
                          .follows_redirects = true,
                          .body = bytes,
                          .limit_bytes = limit_bytes};
    wc_reply reply;
    WC_TRY(wc_request_send(store, &http->client, &request, &reply));
    if (reply.code != 200)
        return fail_reply(reply.code);
    if (tag)
        *tag = wc_tag_of(bytes->buffer.at, bytes->size);
    return WCAST_OK;
}

const wc_store_kind wc_http_store = {.open = open_store, .close = close_store, .get = get};
