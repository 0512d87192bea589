/* Runs a request through libcurl's multi interface, which comes back to us between its waits. Each
 * request has an easy handle of its own, and the multi handle keeps the connection. */
#include "remote/store/request.h"

#include "base/clock.h"
#include "remote/store/curl_api.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { POLL_MS = 50, MAX_REDIRECTS = 5, MAX_HEADER_BYTES = 256 << 10, BUFFER_BYTES = 256 << 10 };

/* A request under way. */
typedef struct exchange {
    wc_store *store;
    const wc_request *request;
    wc_reply *reply;
    void *easy;
    wc_curl_list headers[WC_MAX_HEADERS];
    int64_t moved_ns, sent_bytes;
    size_t header_bytes, body_bytes;
    wcast_status status; /* with which a callback has ended it */
    bool has_enough;     /* a callback has ended it, since the rest of the reply is of no use */
    char error[WC_CURL_ERROR_SIZE];
} exchange;

static bool fills_body(exchange *it) {
    wc_curl.easy_getinfo(it->easy, WC_CURLINFO_RESPONSE_CODE, &it->reply->code);
    return it->request->body && it->reply->code == 200;
}

static int64_t note_arrival(const exchange *it) {
    int64_t now_ns = wc_now_ns();
    if (it->store->config.heard_ns)
        atomic_store_explicit(it->store->config.heard_ns, now_ns, memory_order_relaxed);
    return now_ns;
}

/* If the line is the header `name`, copies its value, or nothing unless that is one plain word. */
static void read_header(const char *line, size_t size, const char *name, char *value, size_t room) {
    if (size < strlen(name) || strncasecmp(line, name, strlen(name)) != 0)
        return;
    const unsigned char *from = (const void *)(line + strlen(name));
    const unsigned char *end = (const void *)(line + size);
    while (from < end && *from <= ' ')
        from++;
    while (from < end && end[-1] <= ' ')
        end--;
    size_t length = 0;
    for (; from < end && length + 1 < room && *from > ' ' && *from < 0x7f; from++)
        value[length++] = (char)*from;
    value[from == end ? length : 0] = '\0';
}

/* Headers do not count as movement, so a server cannot hold a request by dripping them. */
static size_t on_header(char *line, size_t one, size_t size, void *context) {
    exchange *it = context;
    wc_reply *reply = it->reply;
    note_arrival(it);
    it->header_bytes += one * size;
    if (it->header_bytes > MAX_HEADER_BYTES) {
        it->status = wc_fail(WCAST_ERR_TIMEOUT, "the reply's headers do not end");
        return 0;
    }
    read_header(line, size, "etag:", reply->etag.text, sizeof reply->etag.text);
    read_header(line, size, "x-amz-bucket-region:", reply->region, sizeof reply->region);
    return size;
}

/* Makes room for all that the server has announced, so that the body is not moved as it grows. */
static wcast_status add_to_body(exchange *it, const char *data, size_t size) {
    const wc_request *request = it->request;
    int64_t announced = -1;
    wc_curl.easy_getinfo(it->easy, WC_CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &announced);
    size_t needed = it->body_bytes + size;
    if (announced > (int64_t)needed)
        needed = (size_t)announced;
    if (needed > request->limit_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "it is longer than %zu bytes", request->limit_bytes);
    WC_TRY(wc_reserve(request->body->buffer, needed));
    memcpy(request->body->buffer.at + it->body_bytes, data, size);
    it->body_bytes += size;
    return WCAST_OK;
}

static size_t on_body(char *data, size_t one, size_t count, void *context) {
    exchange *it = context;
    size_t size = one * count;
    int64_t now_ns = note_arrival(it);
    if (fills_body(it)) {
        it->moved_ns = now_ns;
        it->status = add_to_body(it, data, size);
        return it->status == WCAST_OK ? size : 0;
    }
    size_t room = sizeof it->reply->text - 1 - it->body_bytes;
    it->has_enough = size > room;
    size_t taken = it->has_enough ? room : size;
    memcpy(it->reply->text + it->body_bytes, data, taken);
    it->body_bytes += taken;
    return taken;
}

/* The kernel would take megabytes at once, and the time that a slow link needs to send them would
 * look like a stall. */
static int on_socket(void *context, int socket, unsigned purpose) {
    (void)context, (void)purpose;
    int unsent_bytes = BUFFER_BYTES;
    setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_bytes, sizeof unsent_bytes);
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return 0;
}

static wcast_status check_option(unsigned result, const char *option) {
    if (result == WC_CURLE_OK)
        return WCAST_OK;
    return wc_fail(result == WC_CURLE_OUT_OF_MEMORY ? WCAST_ERR_NO_MEMORY : WCAST_ERR_UNAVAILABLE,
                   "libcurl %s refuses %s: %s", wc_curl_loaded_release()->text, option,
                   wc_curl.easy_strerror(result));
}

#define SET(name, value)                                                                           \
    WC_TRY(check_option(wc_curl.easy_setopt(it->easy, WC_CURLOPT_##name, value), "CURLOPT"         \
                                                                                 "_" #name))

static wcast_status set_transport(exchange *it, const wc_client *client) {
    SET(ERRORBUFFER, it->error);
    SET(NOSIGNAL, 1L);
    /* libcurl tries a host's next address only after a share of this time. */
    SET(CONNECTTIMEOUT_MS, (long)(it->store->stall_ns / (WCAST_SECOND / 1000) + 1));
    SET(PROTOCOLS, (long)(WC_CURLPROTO_HTTP | WC_CURLPROTO_HTTPS));
    SET(HTTP_VERSION, (long)WC_CURL_HTTP_VERSION_1_1);
    SET(USERAGENT, "weightcast/" WCAST_VERSION_STRING);
    SET(BUFFERSIZE, (long)BUFFER_BYTES);
    SET(UPLOAD_BUFFERSIZE, (long)BUFFER_BYTES);
    SET(SOCKOPTFUNCTION, on_socket);
    SET(HEADERFUNCTION, on_header);
    SET(HEADERDATA, it);
    SET(WRITEFUNCTION, on_body);
    SET(WRITEDATA, it);
    if (client->ca_file)
        SET(CAINFO, client->ca_file);
    if (client->ca_folder)
        SET(CAPATH, client->ca_folder);
    /* This lets a look-up of a name be abandoned. Before 7.87 libcurl lacks it, and waits. */
    wc_curl.easy_setopt(it->easy, WC_CURLOPT_QUICK_EXIT, 1L);
    return WCAST_OK;
}

static wcast_status set_request(exchange *it) {
    const wc_request *request = it->request;
    SET(URL, request->url->text);
    SET(CUSTOMREQUEST, request->method);
    wc_curl_list *headers = NULL;
    for (size_t i = WC_MAX_HEADERS; i-- > 0;)
        if (request->headers[i]) {
            it->headers[i] = (wc_curl_list){request->headers[i], headers};
            headers = &it->headers[i];
        }
    SET(HTTPHEADER, headers);
    if (request->data) {
        SET(POSTFIELDS, request->data);
        SET(POSTFIELDSIZE_LARGE, (int64_t)request->size_bytes);
        /* The usual way not to wait is an empty "Expect:", which some releases sign but omit. */
        SET(EXPECT_100_TIMEOUT_MS, 0L);
    }
    if (request->follows_redirects) {
        bool is_secure = strncasecmp(request->url->text, "https", strlen("https")) == 0;
        SET(FOLLOWLOCATION, 1L);
        SET(MAXREDIRS, (long)MAX_REDIRECTS);
        SET(REDIR_PROTOCOLS, (long)(WC_CURLPROTO_HTTPS | (is_secure ? 0 : WC_CURLPROTO_HTTP)));
    }
    if (request->signing) {
        SET(AWS_SIGV4, request->signing);
        SET(USERNAME, request->key_id);
        SET(PASSWORD, request->secret);
    }
    return WCAST_OK;
}

static wcast_status judge(const exchange *it, const wc_client *client, unsigned result) {
    if (result == WC_CURLE_OK || it->has_enough || it->status != WCAST_OK)
        return it->status;
    /* libcurl quotes a proxy's address that it cannot use, with the password. */
    const char *reason =
        *it->error && !strchr(it->error, '@') ? it->error : wc_curl.easy_strerror(result);
    long proxy_code = 0;
    wc_curl.easy_getinfo(it->easy, WC_CURLINFO_HTTP_CONNECTCODE, &proxy_code);
    if (proxy_code == 403 || proxy_code == 407)
        return wc_fail(WCAST_ERR_INVALID, "the proxy denies access (HTTP %ld)", proxy_code);
    switch (result) {
    case WC_CURLE_SSL_CONNECT_ERROR: /* also a server that is restarting */
        return wc_fail(WCAST_ERR_TIMEOUT, "%s; check that the server speaks HTTPS on that port",
                       reason);
    case WC_CURLE_OUT_OF_MEMORY:
        return wc_fail_memory();
    case WC_CURLE_PEER_FAILED_VERIFICATION:
    case WC_CURLE_SSL_CACERT_BADFILE:
        return wc_fail(
            WCAST_ERR_INVALID,
            "cannot verify the server's certificate (%s); %s names the authorities to trust",
            reason, client->ca_variable);
    case WC_CURLE_UNSUPPORTED_PROTOCOL:
        if (it->reply->code / 100 == 3)
            return wc_fail(WCAST_ERR_INVALID,
                           "the server redirects to an address that is not HTTPS");
        return wc_fail(WCAST_ERR_INVALID, "%s", reason);
    case WC_CURLE_URL_MALFORMAT:
    case WC_CURLE_TOO_MANY_REDIRECTS:
        return wc_fail(WCAST_ERR_INVALID, "%s", reason);
    default:
        return wc_fail(WCAST_ERR_TIMEOUT, "%s", reason);
    }
}

static wcast_status check_multi(int result) {
    if (result == 0)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_SYSTEM, "libcurl failed: %s", wc_curl.multi_strerror(result));
}

static wcast_status check_movement(exchange *it) {
    int64_t sent_bytes = 0, now_ns = wc_now_ns();
    wc_curl.easy_getinfo(it->easy, WC_CURLINFO_SIZE_UPLOAD_T, &sent_bytes);
    if (sent_bytes != it->sent_bytes)
        it->moved_ns = now_ns;
    it->sent_bytes = sent_bytes;
    if (now_ns - it->moved_ns >= it->store->stall_ns)
        return wc_fail(WCAST_ERR_TIMEOUT, "the server %s",
                       it->header_bytes ? "stalled during its reply" : "did not answer");
    return WCAST_OK;
}

static wcast_status fail_exiting(void) {
    return wc_fail(WCAST_ERR_TIMEOUT, "the process is exiting; close it before main returns");
}

static wcast_status run(exchange *it, const wc_client *client) {
    void *multi = client->multi;
    for (it->moved_ns = wc_now_ns(); !wc_store_should_stop(it->store);) {
        if (wc_curl_is_exiting())
            return fail_exiting();
        int count;
        WC_TRY(check_multi(wc_curl.multi_perform(multi, &count)));
        const wc_curl_message *done = wc_curl.multi_info_read(multi, &count);
        if (done) {
            bool has_body = fills_body(it);
            WC_TRY(judge(it, client, done->result));
            if (!has_body)
                return WCAST_OK;
            it->request->body->size = it->body_bytes;
            return wc_reserve(it->request->body->buffer, it->body_bytes);
        }
        WC_TRY(check_movement(it));
        WC_TRY(check_multi(wc_curl.multi_poll(multi, NULL, 0, POLL_MS, NULL)));
    }
    return wc_fail(WCAST_ERR_INTERRUPTED, "interrupted");
}

/* Some TLS libraries write to a closed socket in a way that raises SIGPIPE. So the thread blocks
 * that signal while libcurl runs, and discards it afterwards. */
static sigset_t only_sigpipe(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

/* Returns whether the thread had not blocked it already. */
static bool block_sigpipe(void) {
    sigset_t set = only_sigpipe(), before;
    pthread_sigmask(SIG_BLOCK, &set, &before);
    return !sigismember(&before, SIGPIPE);
}

static void unblock_sigpipe(void) {
    sigset_t set = only_sigpipe();
    sigtimedwait(&set, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

static wcast_status add_and_run(exchange *it, const wc_client *client) {
    WC_TRY(set_transport(it, client));
    WC_TRY(set_request(it));
    WC_TRY(check_multi(wc_curl.multi_add_handle(client->multi, it->easy)));
    wcast_status status = run(it, client);
    wc_curl.multi_remove_handle(client->multi, it->easy);
    return status;
}

static wcast_status send_request(wc_store *store, wc_client *client, const wc_request *request,
                                 wc_reply *reply) {
    if (!client->multi || client->owner != getpid()) {
        client->multi = wc_curl.multi_init();
        client->owner = getpid();
        if (client->multi) /* from 8.20, look-ups of names belong to this handle */
            wc_curl.multi_setopt(client->multi, WC_CURLMOPT_QUICK_EXIT, 1L);
    }
    exchange it = {.store = store, .request = request, .reply = reply};
    it.easy = client->multi ? wc_curl.easy_init() : NULL;
    if (!it.easy)
        return wc_fail(WCAST_ERR_SYSTEM, "libcurl is out of memory or of descriptors");
    bool has_blocked = block_sigpipe();
    wcast_status status = add_and_run(&it, client);
    wc_curl.easy_cleanup(it.easy);
    if (has_blocked)
        unblock_sigpipe();
    return status;
}

wcast_status wc_request_send(wc_store *store, wc_client *client, const wc_request *request,
                             wc_reply *reply) {
    *reply = (wc_reply){0};
    if (!wc_url_fits(request->url))
        return wc_fail(WCAST_ERR_LIMIT, "its URL is too long");
    if (!wc_curl_enter())
        return fail_exiting();
    wcast_status status = send_request(store, client, request, reply);
    wc_curl_leave();
    return status;
}

/* Copies a variable, unless it is empty. */
static wcast_status copy_variable(const char *name, char **copy) {
    const char *value = name ? secure_getenv(name) : NULL;
    if (!value || !*value)
        return WCAST_OK;
    *copy = strdup(value);
    return *copy ? WCAST_OK : wc_fail_memory();
}

wcast_status wc_client_open(wc_client *client, const char *first_ca_variable) {
    WC_TRY(wc_curl_load());
    const char *const variables[] = {first_ca_variable, "CURL_CA_BUNDLE", "SSL_CERT_FILE"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables && !client->ca_file; i++) {
        client->ca_variable = variables[i];
        WC_TRY(copy_variable(variables[i], &client->ca_file));
    }
    return copy_variable("SSL_CERT_DIR", &client->ca_folder);
}

void wc_client_close(wc_client *client) {
    if (client->multi && client->owner == getpid() && wc_curl_enter()) {
        bool has_blocked = block_sigpipe();
        wc_curl.multi_cleanup(client->multi);
        if (has_blocked)
            unblock_sigpipe();
        wc_curl_leave();
    }
    free(client->ca_file);
    free(client->ca_folder);
    *client = (wc_client){0};
}
