/* Loading libcurl. The newest function that it needs, curl_multi_poll, came with 7.66. */
#include "remote/store/curl_api.h"

#include "base/library.h"
#include "shm/wait.h"

#include <pthread.h>
#include <stdlib.h>

wc_curl_api wc_curl;

static _Atomic bool is_exiting;
static _Atomic unsigned users;

bool wc_curl_enter(void) {
    atomic_fetch_add(&users, 1);
    if (!atomic_load(&is_exiting))
        return true;
    wc_curl_leave();
    return false;
}

void wc_curl_leave(void) {
    atomic_fetch_sub(&users, 1);
}

bool wc_curl_is_exiting(void) {
    return atomic_load(&is_exiting);
}

static void await_users(void) {
    atomic_store(&is_exiting, true);
    wc_wait wait = {.timeout_ns = WCAST_SECOND, .firm = true};
    while (atomic_load(&users) != 0 && wc_wait_poll(&wait, "requests to end") == WCAST_OK) {
    }
}

static void forget_users(void) {
    atomic_store(&users, 0);
}

/* libcurl is never unloaded, so nothing undoes this. The exit handler is added after the TLS
 * library's, and so runs before it. */
static wcast_status start(void) {
    unsigned result = wc_curl.global_init(WC_CURL_GLOBAL_DEFAULT);
    if (result != WC_CURLE_OK)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "cannot start libcurl: %s",
                       wc_curl.easy_strerror(result));
    if (atexit(await_users) != 0 || pthread_atfork(NULL, NULL, forget_users) != 0)
        return wc_fail_memory();
    return WCAST_OK;
}

#define SYMBOL(result, name, parameters) {"curl_" #name, offsetof(wc_curl_api, name)},

static const wc_symbol symbols[] = {WC_CURL_FUNCTIONS(SYMBOL){0}};

static const char *const files[] = {"libcurl.so.4", "libcurl-gnutls.so.4", NULL};

static wc_library library = {
    .title = "libcurl",
    .files = files,
    .symbols = symbols,
    .table = &wc_curl,
    .check = start,
    .packages = "the package libcurl4 on Debian or Ubuntu, or libcurl on Fedora. A remote that is "
                "a folder works without it"};

wcast_status wc_curl_load(void) {
    return wc_library_load(&library);
}
