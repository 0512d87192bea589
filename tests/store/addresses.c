/* How addresses, variables and S3's XML are read. Nothing here sends a request. */
#include "remote/store/bucket.h"
#include "remote/store/xml.h"
#include "store/kit.h"

#include <stdlib.h>

static wc_bucket bucket;

static wcast_status find(const char *remote) {
    wc_store_config config;
    WC_TRY(wc_store_configure(&config, remote, "policy", WCAST_SECOND));
    memset(&bucket, 0, sizeof bucket);
    return wc_bucket_find(&bucket, &config);
}

static bool lies_at(const char *remote, const char *url, const char *prefix) {
    CHECK_OK(find(remote));
    return strcmp(bucket.url.text, url) == 0 && strcmp(bucket.prefix, prefix) == 0;
}

TEST(a_bucket_lies_where_aws_own_tools_would_look) {
    clearenv();
    CHECK(lies_at("s3://b-1/run/7/", "https://b-1.s3.us-east-1.amazonaws.com", "run/7/policy/"));
    setenv("AWS_DEFAULT_REGION", "cn-north-1", 1);
    CHECK(lies_at("S3://b", "https://b.s3.cn-north-1.amazonaws.com.cn", "policy/"));
    setenv("AWS_REGION", "eu-west-2", 1);
    CHECK(lies_at("s3://b.c/a b%", "https://s3.eu-west-2.amazonaws.com/b.c", "a b%/policy/"));
    setenv("AWS_ENDPOINT_URL", "http://[::1]:9000/", 1);
    setenv("AWS_ENDPOINT_URL_S3", "", 1);
    CHECK(lies_at("s3://b/", "http://[::1]:9000/b", "policy/"));
    setenv("AWS_ENDPOINT_URL_S3", "https://s3.invalid/api", 1);
    CHECK(lies_at("s3://b", "https://s3.invalid/api/b", "policy/"));
}

#define CHECK_REFUSED(call, text)                                                                  \
    (CHECK_FAILS(call, WCAST_ERR_INVALID, text), CHECK(!strstr(wcast_last_error(), "hunter2")))

TEST(a_wrong_address_in_s3_is_refused_without_repeating_it) {
    clearenv();
    const char *const buckets[] = {"s3://", "s3:///hunter2", "s3://id:hunter2@b/p", "s3://../p"};
    for (size_t i = 0; i < sizeof buckets / sizeof *buckets; i++)
        CHECK_REFUSED(find(buckets[i]), "s3://BUCKET/PREFIX");
    const char *const prefixes[] = {"s3://b/a//c", "s3://b/..", "s3://b/./a", "s3://b/a\r\nb"};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        CHECK_REFUSED(find(prefixes[i]), "a prefix in S3");
    char longest[WC_MAX_ADDRESS] = "s3://b/";
    memset(longest + strlen(longest), 'a', WC_MAX_S3_KEY);
    CHECK_FAILS(find(longest), WCAST_ERR_LIMIT, "prefix");
}

TEST(variables_are_trimmed_and_can_add_no_header) {
    const char *const wrong[][2] = {{"AWS_ACCESS_KEY_ID", "hunter2\r\nX: y"},
                                    {"AWS_SECRET_ACCESS_KEY", " "},
                                    {"AWS_SESSION_TOKEN", "hunter2\nX: y"},
                                    {"AWS_REGION", "hunter2.invalid/"},
                                    {"AWS_ENDPOINT_URL", "s3.invalid:9000"},
                                    {"AWS_ENDPOINT_URL_S3", "http://id:hunter2@s3.invalid"},
                                    {"AWS_ENDPOINT_URL", "http://s3.invalid/?hunter2"}};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        clearenv();
        setenv("AWS_ACCESS_KEY_ID", " id\r\n", 1);
        setenv("AWS_SECRET_ACCESS_KEY", "hunter2\n", 1);
        CHECK_OK(find("s3://b"));
        CHECK(strcmp(bucket.key_id, "id") == 0 && strcmp(bucket.secret, "hunter2") == 0);
        setenv(wrong[i][0], wrong[i][1], 1);
        CHECK_REFUSED(find("s3://b"), wrong[i][0]);
    }
}

static wcast_status open_address(const char *remote) {
    wc_store_config config;
    WC_TRY(wc_store_configure(&config, remote, "policy", WCAST_SECOND));
    return wc_store_open(&reader, &config);
}

TEST(a_wrong_http_address_is_refused_without_repeating_it) {
    CHECK_REFUSED(open_address("ftp://me:hunter2@web.invalid"), "\"ftp:\"");
    CHECK_REFUSED(open_address("web.invalid:8000/run"), "a host and a port");
    CHECK_REFUSED(open_address("https://"), "must begin with");
    CHECK_REFUSED(open_address("https://me:hunter2@/run"), "host and port");
    CHECK_REFUSED(open_address("https://me:hunter2/3@web.invalid"), "host and port");
    CHECK_REFUSED(open_address("https://me:hunter2#3@web.invalid"), "%23");
    CHECK_REFUSED(open_address("https://web.invalid/hunter2\r\nX: y"), "control character");
}

static bool reads_as(const char *xml, const char *expected) {
    char text[8];
    CHECK(wc_xml_first((wc_xml){xml, xml + strlen(xml)}, "Key", text, sizeof text));
    return strcmp(text, expected) == 0;
}

TEST(a_key_in_a_listing_is_whole_or_empty) {
    CHECK(reads_as("<KeyCount>1</KeyCount><Key>&lt;&amp;lt;&#34;&#x41;</Key>", "<&lt;\"A"));
    CHECK(reads_as("<Key>&#x1F642;&quot;&apos;&gt;</Key>", "🙂\"'>"));
    const char *const unusable[] = {"<Key>head&#0;x</Key>", "<Key>head&;</Key>",
                                    "<Key>head&amp</Key>",  "<Key>a&#x110000;</Key>",
                                    "<Key>a&#65x;</Key>",   "<Key>12345678</Key>"};
    for (size_t i = 0; i < sizeof unusable / sizeof *unusable; i++)
        CHECK(reads_as(unusable[i], ""));
    char text[8];
    const char cut[] = "<Key>head</Key>";
    CHECK(!wc_xml_first((wc_xml){cut, cut + strlen("<Key>head")}, "Key", text, sizeof text));
}
