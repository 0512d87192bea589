/* Compares the library's own declarations of libcurl with the real header's. */
#include "remote/store/curl_api.h"
#include "support/check.h"

#if __has_include(<curl/curl.h>)
#define CURL_DISABLE_DEPRECATION
#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#endif

#if defined(LIBCURL_VERSION_NUM) && LIBCURL_VERSION_NUM >= 0x075700

#define SAME_CONSTANT(name, value) CHECK_EQ(WC_##name, name);

#define SAME_FIELD(ours, own_field, theirs, their_field)                                           \
    CHECK_EQ(offsetof(ours, own_field), offsetof(theirs, their_field));                            \
    CHECK_EQ(sizeof(__typeof__(((ours *)0)->own_field)),                                           \
             sizeof(__typeof__(((theirs *)0)->their_field)))

#define HAS_TYPE(function, type) CHECK(__builtin_types_compatible_p(__typeof__(function), type))
#define SAME_FUNCTION(name) HAS_TYPE(curl_##name, __typeof__(*wc_curl.name))

TEST(libcurl_is_declared_as_its_header_has_it) {
    WC_CURL_CONSTANTS(SAME_CONSTANT)
    HAS_TYPE(curl_off_t, int64_t);
    HAS_TYPE(curl_write_callback, size_t(*)(char *, size_t, size_t, void *));
    HAS_TYPE(curl_sockopt_callback, int (*)(void *, int, unsigned));

    SAME_FIELD(wc_curl_list, text, struct curl_slist, data);
    SAME_FIELD(wc_curl_list, next, struct curl_slist, next);
    SAME_FIELD(wc_curl_message, result, CURLMsg, data.result);
    SAME_FIELD(wc_curl_release, text, curl_version_info_data, version);
    SAME_FIELD(wc_curl_release, number, curl_version_info_data, version_num);

    SAME_FUNCTION(global_init);
    SAME_FUNCTION(easy_init);
    SAME_FUNCTION(easy_setopt);
    SAME_FUNCTION(easy_getinfo);
    SAME_FUNCTION(easy_strerror);
    SAME_FUNCTION(easy_cleanup);
    SAME_FUNCTION(multi_init);
    SAME_FUNCTION(multi_setopt);
    SAME_FUNCTION(multi_add_handle);
    SAME_FUNCTION(multi_remove_handle);
    SAME_FUNCTION(multi_perform);
    SAME_FUNCTION(multi_strerror);
    SAME_FUNCTION(multi_cleanup);

    /* These differ from ours only in the names of their structs. */
    HAS_TYPE(curl_version_info, curl_version_info_data * (unsigned));
    HAS_TYPE(curl_multi_info_read, CURLMsg * (void *, int *));
    HAS_TYPE(curl_multi_poll, int(void *, struct curl_waitfd *, unsigned, int, int *));
}

#else

TEST(libcurl_is_declared_as_its_header_has_it) {
    skip("there is no curl.h of release 7.87 or later");
}

#endif
