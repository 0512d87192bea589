/* Reads an s3:// address and the variables that AWS's own tools read. No message repeats a
 * variable, or an address that was refused, since either may hold a secret. */
#include "remote/store/bucket.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HOST_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
#define NAME_LETTERS HOST_LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ._"
#define BLANKS " \t\r\n"

static bool has_control(const char *text) {
    while ((unsigned char)*text >= ' ' && *text != 0x7f)
        text++;
    return *text != '\0';
}

/* Does nothing if `value` has been filled already. It drops blanks at either end, such as the
 * newline that comes along from a file of secrets. */
static wcast_status read_variable(const char *name, char *value, size_t room) {
    const char *text = secure_getenv(name);
    if (*value || !text)
        return WCAST_OK;
    text += strspn(text, BLANKS);
    size_t length = strlen(text);
    while (length > 0 && strchr(BLANKS, text[length - 1]))
        length--;
    if (length >= room)
        return wc_fail(WCAST_ERR_INVALID, "%s is longer than %zu bytes", name, room - 1);
    *(char *)mempcpy(value, text, length) = '\0';
    if (has_control(value))
        return wc_fail(WCAST_ERR_INVALID, "%s holds a line break or another control character",
                       name);
    return WCAST_OK;
}

#define READ(name, array) WC_TRY(read_variable(name, array, sizeof(array)))

static wcast_status find_key(wc_bucket *bucket) {
    READ("AWS_ACCESS_KEY_ID", bucket->key_id);
    READ("AWS_SECRET_ACCESS_KEY", bucket->secret);
    if (!*bucket->key_id != !*bucket->secret)
        return wc_fail(WCAST_ERR_INVALID,
                       "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
    if (*bucket->key_id)
        READ("AWS_SESSION_TOKEN", bucket->token);
    return WCAST_OK;
}

static wcast_status find_region(wc_bucket *bucket) {
    READ("AWS_REGION", bucket->region);
    READ("AWS_DEFAULT_REGION", bucket->region);
    if (!*bucket->region)
        memcpy(bucket->region, "us-east-1", sizeof "us-east-1");
    if (bucket->region[strspn(bucket->region, NAME_LETTERS)] != '\0')
        return wc_fail(WCAST_ERR_INVALID,
                       "AWS_REGION or AWS_DEFAULT_REGION is not the name of a region");
    return WCAST_OK;
}

/* AWS wants the bucket in the host's name, unless it has a dot, which its certificate would not
 * cover. Other servers all take it in the path. */
static wcast_status find_url(wc_bucket *bucket, const char *name, int length) {
    char endpoint[WC_MAX_ADDRESS] = "";
    READ("AWS_ENDPOINT_URL_S3", endpoint);
    const char *variable = *endpoint ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL";
    READ("AWS_ENDPOINT_URL", endpoint);
    const char *region = bucket->region;
    const char *domain = strncmp(region, "cn-", 3) == 0 ? "amazonaws.com.cn" : "amazonaws.com";
    if (*endpoint) {
        wc_url_parts parts;
        WC_TRY(wc_url_split(endpoint, variable, &parts));
        if (parts.user != parts.host || *parts.query)
            return wc_fail(WCAST_ERR_INVALID, "%s may have neither a user nor a query", variable);
        wc_url_add(&bucket->url, "%.*s/%.*s", (int)(parts.path_end - endpoint), endpoint, length,
                   name);
    } else if (strspn(name, HOST_LETTERS) == (size_t)length) {
        wc_url_add(&bucket->url, "https://%.*s.s3.%s.%s", length, name, region, domain);
    } else {
        wc_url_add(&bucket->url, "https://s3.%s.%s/%.*s", region, domain, length, name);
    }
    return WCAST_OK;
}

/* libcurl and servers tidy "//", "/./" and "/../" out of a URL, which would name another key. */
static wcast_status find_prefix(wc_bucket *bucket, const char *path, const char *name) {
    char whole[WC_MAX_ADDRESS + WCAST_MAX_NAME + 2];
    size_t length = (size_t)snprintf(whole, sizeof whole, "%s/%s/", path, name);
    if (length > WC_MAX_S3_KEY - WC_MAX_KEY)
        return wc_fail(WCAST_ERR_LIMIT, "the prefix and the name are past the limit of %d bytes",
                       WC_MAX_S3_KEY - WC_MAX_KEY);
    if (has_control(whole) || strstr(whole, "//") || strstr(whole, "/./") || strstr(whole, "/../"))
        return wc_fail(WCAST_ERR_INVALID, "a prefix in S3 may hold no control character, and no "
                                          "folder that is empty, \".\" or \"..\"");
    memcpy(bucket->prefix, whole + 1, length);
    return WCAST_OK;
}

wcast_status wc_bucket_find(wc_bucket *bucket, const wc_store_config *config) {
    const char *name = config->remote + strlen("s3:");
    name += *name ? strlen("//") : 0;
    size_t length = strspn(name, NAME_LETTERS);
    if (length == 0 || *name == '.' || (name[length] != '/' && name[length] != '\0'))
        return wc_fail(WCAST_ERR_INVALID,
                       "an address in S3 is s3://BUCKET/PREFIX, where the bucket's name has only "
                       "letters, digits, '-', '.' and '_'. The key comes from the AWS_* variables");
    WC_TRY(find_prefix(bucket, name + length, config->name));
    WC_TRY(find_key(bucket));
    WC_TRY(find_region(bucket));
    return find_url(bucket, name, (int)length);
}
