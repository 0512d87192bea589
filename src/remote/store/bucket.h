/* Where a log lies in S3 and with which key it is reached, from its address and the AWS_*
 * variables. No file is read, and no metadata service is asked. */
#ifndef WC_REMOTE_STORE_BUCKET_H
#define WC_REMOTE_STORE_BUCKET_H

#include "remote/store/store.h"
#include "remote/store/url.h"

enum { WC_MAX_S3_KEY = 1024 }; /* in bytes, by S3's own rule */

/* No text in it has a control character. */
typedef struct wc_bucket {
    wc_url url;                     /* of the bucket, without a slash at its end */
    char prefix[WC_MAX_S3_KEY + 1]; /* of the log's keys, with a slash at its end */
    char region[64];
    char key_id[256], secret[256]; /* both empty if requests go unsigned */
    char token[8192];              /* empty unless the key is temporary */
} wc_bucket;

/* `bucket` must be zeroed. */
wcast_status wc_bucket_find(wc_bucket *bucket, const wc_store_config *config);

#endif
