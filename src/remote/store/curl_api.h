/* The part of libcurl that stores use, opened on first use. It is declared here so that a build
 * needs no curl.h; a test compares these declarations with the real ones. */
#ifndef WC_REMOTE_STORE_CURL_API_H
#define WC_REMOTE_STORE_CURL_API_H

#include "base/status.h"

/* Each of these becomes WC_ and its name in curl.h. */
#define WC_CURL_CONSTANTS(X)                                                                       \
    X(CURL_GLOBAL_DEFAULT, 3)                                                                      \
    X(CURL_ERROR_SIZE, 256)                                                                        \
    X(CURL_HTTP_VERSION_1_1, 2)                                                                    \
    X(CURLVERSION_FIRST, 0)                                                                        \
    X(CURLPROTO_HTTP, 1)                                                                           \
    X(CURLPROTO_HTTPS, 2)                                                                          \
    X(CURLE_OK, 0)                                                                                 \
    X(CURLE_UNSUPPORTED_PROTOCOL, 1)                                                               \
    X(CURLE_URL_MALFORMAT, 3)                                                                      \
    X(CURLE_OUT_OF_MEMORY, 27)                                                                     \
    X(CURLE_SSL_CONNECT_ERROR, 35)                                                                 \
    X(CURLE_TOO_MANY_REDIRECTS, 47)                                                                \
    X(CURLE_PEER_FAILED_VERIFICATION, 60)                                                          \
    X(CURLE_SSL_CACERT_BADFILE, 77)                                                                \
    X(CURLINFO_RESPONSE_CODE, 0x200002)                                                            \
    X(CURLINFO_HTTP_CONNECTCODE, 0x200016)                                                         \
    X(CURLINFO_SIZE_UPLOAD_T, 0x600007)                                                            \
    X(CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, 0x60000f)                                                \
    X(CURLOPT_FOLLOWLOCATION, 52)                                                                  \
    X(CURLOPT_MAXREDIRS, 68)                                                                       \
    X(CURLOPT_HTTP_VERSION, 84)                                                                    \
    X(CURLOPT_BUFFERSIZE, 98)                                                                      \
    X(CURLOPT_NOSIGNAL, 99)                                                                        \
    X(CURLOPT_CONNECTTIMEOUT_MS, 156)                                                              \
    X(CURLOPT_PROTOCOLS, 181)                                                                      \
    X(CURLOPT_REDIR_PROTOCOLS, 182)                                                                \
    X(CURLOPT_EXPECT_100_TIMEOUT_MS, 227)                                                          \
    X(CURLOPT_UPLOAD_BUFFERSIZE, 280)                                                              \
    X(CURLOPT_QUICK_EXIT, 322)                                                                     \
    X(CURLOPT_WRITEDATA, 10001)                                                                    \
    X(CURLOPT_URL, 10002)                                                                          \
    X(CURLOPT_ERRORBUFFER, 10010)                                                                  \
    X(CURLOPT_POSTFIELDS, 10015)                                                                   \
    X(CURLOPT_USERAGENT, 10018)                                                                    \
    X(CURLOPT_HTTPHEADER, 10023)                                                                   \
    X(CURLOPT_HEADERDATA, 10029)                                                                   \
    X(CURLOPT_CUSTOMREQUEST, 10036)                                                                \
    X(CURLOPT_CAINFO, 10065)                                                                       \
    X(CURLOPT_CAPATH, 10097)                                                                       \
    X(CURLOPT_USERNAME, 10173)                                                                     \
    X(CURLOPT_PASSWORD, 10174)                                                                     \
    X(CURLOPT_AWS_SIGV4, 10305)                                                                    \
    X(CURLOPT_WRITEFUNCTION, 20011)                                                                \
    X(CURLOPT_HEADERFUNCTION, 20079)                                                               \
    X(CURLOPT_SOCKOPTFUNCTION, 20148)                                                              \
    X(CURLOPT_POSTFIELDSIZE_LARGE, 30120)

#define WC_CURL_CONSTANT(name, value) WC_##name = (value),
enum { WC_CURL_CONSTANTS(WC_CURL_CONSTANT) };

/* It came with 8.20, so an older curl.h cannot confirm it. */
enum { WC_CURLMOPT_QUICK_EXIT = 21 };

/* struct curl_slist. libcurl only reads a list of headers, so its items may lie anywhere. */
typedef struct wc_curl_list {
    const char *text;
    struct wc_curl_list *next;
} wc_curl_list;

/* CURLMsg */
typedef struct wc_curl_message {
    unsigned kind;
    void *easy;
    union {
        void *unused;
        unsigned result;
    };
} wc_curl_message;

/* The beginning of curl_version_info_data. */
typedef struct wc_curl_release {
    unsigned age;
    const char *text;
    unsigned number; /* as 0xMMmmpp */
} wc_curl_release;

/* Each of these is the function whose name in curl.h has curl_ before it. */
#define WC_CURL_FUNCTIONS(X)                                                                       \
    X(unsigned, global_init, (long flags))                                                         \
    X(wc_curl_release *, version_info, (unsigned age))                                             \
    X(void *, easy_init, (void))                                                                   \
    X(unsigned, easy_setopt, (void *easy, unsigned option, ...))                                   \
    X(unsigned, easy_getinfo, (void *easy, unsigned what, ...))                                    \
    X(const char *, easy_strerror, (unsigned result))                                              \
    X(void, easy_cleanup, (void *easy))                                                            \
    X(void *, multi_init, (void))                                                                  \
    X(int, multi_setopt, (void *multi, unsigned option, ...))                                      \
    X(int, multi_add_handle, (void *multi, void *easy))                                            \
    X(int, multi_remove_handle, (void *multi, void *easy))                                         \
    X(int, multi_perform, (void *multi, int *running))                                             \
    X(int, multi_poll, (void *multi, void *more, unsigned count, int timeout_ms, int *ready))      \
    X(wc_curl_message *, multi_info_read, (void *multi, int *left))                                \
    X(const char *, multi_strerror, (int result))                                                  \
    X(int, multi_cleanup, (void *multi))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are the parts of a declaration */
#define WC_CURL_FIELD(result, name, parameters) result(*name) parameters;
typedef struct wc_curl_api {
    WC_CURL_FUNCTIONS(WC_CURL_FIELD)
} wc_curl_api;

/* Filled once wc_curl_load has succeeded. */
extern wc_curl_api wc_curl;

wcast_status wc_curl_load(void);

/* Every use of a handle lies between these two calls, unless the first returns false. It does that
 * once the process is exiting, since the TLS library's own exit handler then frees its state. */
bool wc_curl_enter(void);
void wc_curl_leave(void);

/* Whoever has entered must leave soon after this turns true. */
bool wc_curl_is_exiting(void);

static inline const wc_curl_release *wc_curl_loaded_release(void) {
    return wc_curl.version_info(WC_CURLVERSION_FIRST);
}

#endif
