/* Moves an entry's parts between the log and the memory of one version. Each part is a few patches,
 * and a keyframe's patches have no base. So every piece is checked by the same code, and no more
 * than one part for each connection is in memory at a time. */
#ifndef WC_REMOTE_PARTS_H
#define WC_REMOTE_PARTS_H

#include "channel/protocol/meta.h"
#include "remote/log/connections.h"
#include "remote/log/head.h"

enum {
    WC_PART_BYTES = 8 << 20,     /* a writer ends a part once it has this many */
    WC_MAX_PART_BYTES = 32 << 20 /* without the table and the meta */
};

/* Must not move while open. A zeroed one may be closed. */
typedef struct wc_parts {
    wc_connections connections;
    WC_ARRAY(wc_piece) pieces;
    uint32_t piece_count;
    WC_ARRAY(_Atomic uint8_t) covered; /* for each piece, while an entry is read */
    wc_key held[WC_MAX_CONNECTIONS];   /* the part with its own index, if a connection has that
                                          already */

    /* For any thread that shows progress, in relaxed order. The caller sets the total. */
    _Atomic uint64_t done_bytes, total_bytes;
} wc_parts;

static inline wc_store *wc_parts_store(wc_parts *parts) {
    return &parts->connections.at[0].store;
}

static inline void wc_parts_expect(wc_parts *parts, uint64_t total_bytes) {
    atomic_store_explicit(&parts->done_bytes, 0, memory_order_relaxed);
    atomic_store_explicit(&parts->total_bytes, total_bytes, memory_order_relaxed);
}

/* parts.c */

/* Lists the pieces of the tensors that `selection` marks WC_COPY, or of all if that is NULL. */
wcast_status wc_parts_select(wc_parts *parts, const wc_layout *layout, const uint8_t *selection);

/* Fills in the bytes of *progress. */
void wc_parts_progress(const wc_parts *parts, wcast_progress *progress);

void wc_parts_close(wc_parts *parts);

/* upload.c */

typedef struct wc_upload {
    uint64_t log_id;
    const wc_layout *layout;
    const char *base, *result; /* the slots; a keyframe has no base, and a table alone neither */
    const char *meta;

    /* NULL, or says on any thread whether all that has been read from the slots is valid. */
    bool (*is_intact)(void *context);
    void *context;
} wc_upload;

/* About how many bytes a patch of the selected pieces would have. */
uint64_t wc_parts_estimate(const wc_parts *parts, const wc_upload *upload);

/* Stores the selected pieces as the parts of an entry, of which the caller has set the id, the
 * version and the base. It sets the rest. Fails with WCAST_ERR_MISMATCH if the slots are not
 * intact. After any failure, `part_count` tells which parts may have been stored. */
wcast_status wc_parts_upload(wc_parts *parts, const wc_upload *upload, wc_log_entry *entry);

/* download.c. These calls fail with WCAST_ERR_REFUSED if the entry is damaged, and with
 * WCAST_ERR_NOT_FOUND if a part is missing. */

/* Reads the tensors of a keyframe. The caller frees the layout. */
wcast_status wc_parts_read_layout(wc_parts *parts, uint64_t log_id, const wc_log_entry *keyframe,
                                  wc_layout *layout);

/* After wc_parts_read_layout: calls `prepare` on this thread, and meanwhile gets the keyframe's
 * next parts. To make the memory for a version takes as long as several parts do. */
wcast_status wc_parts_read_ahead(wc_parts *parts, uint64_t log_id, const wc_log_entry *keyframe,
                                 wcast_status (*prepare)(void *context), void *context);

typedef struct wc_download {
    uint64_t log_id;
    const wc_layout *layout;
    const char *base; /* for a patch; it may be `result` itself */
    char *result;
    uint8_t *changed; /* NULL, or gets WC_COPY for each tensor written and WC_SKIP for the others */
    wc_meta *meta;
} wc_download;

/* Writes the tensors that the entry covers, and no others. After a failure they hold no version. */
wcast_status wc_parts_download(wc_parts *parts, const wc_download *download,
                               const wc_log_entry *entry);

#endif
