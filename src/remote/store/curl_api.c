/* Loading libcurl. The newest function that it needs, curl_multi_poll, came with 7.66. */
#include "remote/store/curl_api.h"

#include "base/library.h"

wc_curl_api wc_curl;

/* libcurl is never unloaded, so nothing undoes this. */
static wcast_status start(void) {
    unsigned result = wc_curl.global_init(WC_CURL_GLOBAL_DEFAULT);
    if (result != WC_CURLE_OK)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "cannot start libcurl: %s",
                       wc_curl.easy_strerror(result));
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
