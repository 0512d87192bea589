/* The last failure of a thread that carries on regardless, for callers to pass on as a warning. It
 * has no lock and no pointer, so it may lie in shared memory. Two posts at once can mix their
 * texts, and nothing worse. */
#ifndef WC_BASE_NOTICE_H
#define WC_BASE_NOTICE_H

#include "base/status.h"

#include <stdatomic.h>

typedef struct wc_notice {
    _Atomic uint32_t count; /* of the posts that are worth a warning; raised last */
    _Atomic uint32_t status;
    _Atomic char message[504];
} wc_notice;

/* What one handle has warned of. A zeroed one has not yet warned. */
typedef struct wc_warnings {
    uint32_t count;
    int64_t warned_ns;
} wc_warnings;

/* Posts a failed status with this thread's message. */
void wc_notice_post(wc_notice *notice, wcast_status status, bool warns);

/* Makes the last post this thread's failure. WCAST_OK if there has been none. */
wcast_status wc_notice_read(const wc_notice *notice);

/* Warns of a new post, but at most once a minute. It may replace the thread's message. */
void wc_notice_warn(const wc_notice *notice, wc_warnings *warnings, const char *name);

#endif
