/* Chooses a store's kind by its address, and retries its requests. */
#include "remote/store/store.h"

#include "base/clock.h"
#include "shm/wait.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* Both double with each retry. A new connection often gets through where an old one hangs, so the
 * first attempt does not get the whole timeout. */
#define FIRST_STALL_NS (4 * WCAST_SECOND)
#define FIRST_REPLACE_STALL_NS (2 * WCAST_SECOND) /* so that one stalled beat is no silence */
#define FIRST_PAUSE_NS (WCAST_SECOND / 50)
#define LONGEST_PAUSE_NS (2 * WCAST_SECOND)

static const struct scheme {
    const char *prefix;
    const wc_store_kind *kind;
} schemes[] = {{"http://", &wc_http_store}, {"https://", &wc_http_store}, {"s3://", &wc_s3_store}};

static const wc_store_kind *kind_of(const char *remote) {
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++)
        if (strncasecmp(remote, schemes[i].prefix, strlen(schemes[i].prefix)) == 0)
            return schemes[i].kind;
    return &wc_folder_store;
}

/* Finds the path in a folder's address, and what must go before it to make it absolute. The rest of
 * an address that is refused is not shown, since it may hold a password. */
static wcast_status locate_folder(const char **remote, char before[PATH_MAX + 1]) {
    if (strncasecmp(*remote, "file:///", strlen("file:///")) == 0)
        *remote += strlen("file://");
    const char *path = *remote;
    size_t first = strcspn(path, "/");
    if (first > 0 && path[first - 1] == ':')
        return wc_fail(WCAST_ERR_INVALID,
                       "a remote is a folder or begins with s3://, https:// or http://, and this "
                       "one begins with \"%.*s\"",
                       (int)strcspn(path, ":") + 1, path);
    size_t host = strcspn(path, ":/");
    if (host + 1 < first && host + 1 + strspn(path + host + 1, "0123456789") == first)
        return wc_fail(WCAST_ERR_INVALID, "the remote begins like a host and a port; put http:// "
                                          "or https:// before it, or ./ if it is a folder");
    if (*path == '~')
        return wc_fail(WCAST_ERR_INVALID,
                       "the remote begins with ~, which only a shell expands; give the whole path");
    if (*path == '/')
        return WCAST_OK;
    if (!getcwd(before, PATH_MAX))
        return wc_fail_errno("cannot find the working folder");
    memcpy(before + strlen(before), "/", 2);
    return WCAST_OK;
}

wcast_status wc_store_configure(wc_store_config *config, const char *remote, const char *name,
                                int64_t timeout_ns) {
    WC_REQUIRE(remote && name);
    if (!*remote)
        return wc_fail(WCAST_ERR_INVALID, "the remote is empty");
    if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return wc_fail(WCAST_ERR_INVALID, "a log cannot have that name, which means a folder");
    if (timeout_ns == 0)
        return wc_fail(WCAST_ERR_INVALID, "a timeout of 0 leaves the remote no time");
    *config = (wc_store_config){.kind = kind_of(remote), .timeout_ns = timeout_ns};
    char before[PATH_MAX + 1] = "";
    if (config->kind == &wc_folder_store)
        WC_TRY(locate_folder(&remote, before));
    size_t length = (size_t)snprintf(config->remote, WC_MAX_ADDRESS, "%s%s", before, remote);
    if (length >= WC_MAX_ADDRESS)
        return wc_fail(WCAST_ERR_LIMIT, "the remote's address is past the limit of %d bytes",
                       WC_MAX_ADDRESS - 1);
    bool ends_in_query = config->kind == &wc_http_store && strchr(remote, '?');
    while (!ends_in_query && length > 0 && config->remote[length - 1] == '/')
        config->remote[--length] = '\0';
    snprintf(config->name, sizeof config->name, "%s", name);
    return WCAST_OK;
}

wcast_status wc_store_open(wc_store *store, const wc_store_config *config) {
    *store = (wc_store){.config = *config};
    wcast_status status = config->kind->open(store);
    if (status != WCAST_OK)
        wc_store_close(store);
    return status;
}

void wc_store_close(wc_store *store) {
    if (store->state)
        store->config.kind->close(store);
    store->state = NULL;
}

wc_tag wc_tag_of(const void *data, size_t size_bytes) {
    uint64_t digest = size_bytes;
    for (size_t at = 0; at < size_bytes; at += sizeof digest) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at,
               size_bytes - at < sizeof word ? size_bytes - at : sizeof word);
        digest = wc_mix(digest, word);
    }
    wc_tag tag;
    snprintf(tag.text, sizeof tag.text, "%" PRIx64, digest);
    return tag;
}

/* The attempts at one request. The timeout runs from the first failure, less the time for which
 * that attempt had stalled, since a large object on a slow link may rightly take longer. */
typedef struct attempts {
    wc_store *store;
    const char *key;
    wcast_status status;
    bool replaces;
    int64_t started_ns, deadline_ns, pause_ns;
} attempts;

wcast_status wc_store_pause(const wc_store *store, int64_t pause_ns) {
    wc_futex silent = 0;
    for (wc_wait wait = {.timeout_ns = pause_ns, .firm = true}; !wc_store_should_stop(store);)
        if (wc_wait_on(&wait, &silent, "the next attempt") != WCAST_OK)
            return WCAST_OK;
    return wc_fail(WCAST_ERR_INTERRUPTED, "interrupted");
}

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static bool prepare_retry(attempts *made) {
    wc_store *store = made->store;
    int64_t now_ns = wc_now_ns(), timeout_ns = store->config.timeout_ns;
    if (made->deadline_ns == 0)
        made->deadline_ns =
            timeout_ns < 0 || timeout_ns > INT64_MAX - now_ns
                ? INT64_MAX
                : now_ns + timeout_ns - least(now_ns - made->started_ns, store->stall_ns);
    made->pause_ns = least(made->pause_ns ? 2 * made->pause_ns : FIRST_PAUSE_NS, LONGEST_PAUSE_NS);
    int64_t left_ns = made->deadline_ns - now_ns - made->pause_ns;
    if (left_ns <= 0)
        return false;
    store->stall_ns = least(least(2 * store->stall_ns, 16 * FIRST_STALL_NS), left_ns);
    /* The clock's low digits keep hosts that failed together from retrying together. */
    made->status = wc_store_pause(store, made->pause_ns - now_ns % (made->pause_ns / 2));
    return made->status == WCAST_OK;
}

/* Whether to make an attempt, the first or a further one. */
static bool is_due(attempts *made) {
    wc_store *store = made->store;
    if (made->started_ns == 0) {
        int64_t timeout_ns = store->config.timeout_ns;
        made->started_ns = wc_now_ns();
        int64_t stall_ns = made->replaces ? FIRST_REPLACE_STALL_NS : FIRST_STALL_NS;
        store->stall_ns = timeout_ns < 0 ? stall_ns : least(stall_ns, timeout_ns);
        made->status = wc_store_pause(store, 0);
        if (made->status == WCAST_OK)
            return true;
    }
    if (made->status == WCAST_ERR_TIMEOUT && prepare_retry(made))
        return true;
    if (made->status != WCAST_OK)
        wc_set_message("%s/%s: %s", store->shown, made->key, wcast_last_error());
    return false;
}

wcast_status wc_store_get(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                          wc_tag *tag) {
    attempts made = {.store = store, .key = key};
    while (is_due(&made)) {
        made.status = store->config.kind->get(store, key, limit_bytes, bytes, tag);
        if (made.status != WCAST_OK && tag)
            *tag->text = '\0';
    }
    if (made.status != WCAST_OK && tag)
        *tag->text = '\0';
    return made.status;
}

wcast_status wc_store_put(wc_store *store, const char *key, const void *data, size_t size_bytes) {
    attempts made = {.store = store, .key = key};
    while (is_due(&made))
        made.status = store->config.kind->put(store, key, data, size_bytes);
    return made.status;
}

wcast_status wc_store_replace(wc_store *store, const char *key, const void *data, size_t size_bytes,
                              wc_tag *tag) {
    attempts made = {.store = store, .key = key, .replaces = true};
    while (is_due(&made))
        made.status = store->config.kind->replace(store, key, data, size_bytes, tag);
    return made.status;
}

wcast_status wc_store_remove(wc_store *store, const char *key) {
    attempts made = {.store = store, .key = key};
    while (is_due(&made))
        made.status = store->config.kind->remove(store, key);
    return made.status;
}

wcast_status wc_store_list(wc_store *store, const char *folder, wc_key_visitor *visit,
                           void *context) {
    attempts made = {.store = store, .key = folder};
    while (is_due(&made))
        made.status = store->config.kind->list(store, folder, visit, context);
    return made.status;
}

wcast_status wc_store_sync(wc_store *store, const char *key) {
    attempts made = {.store = store, .key = key};
    while (store->config.kind->sync && is_due(&made))
        made.status = store->config.kind->sync(store, key);
    return made.status;
}
