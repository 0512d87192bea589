/* The JSON that travels with a version. Each slot has a small file for it in host memory, wherever
 * the slot is. That file is made and removed with the slot, so a publish needs no further room for
 * its meta. The slot's header has the meta's length, and a claim or pin of the slot covers it. */
#ifndef WC_CHANNEL_META_H
#define WC_CHANNEL_META_H

#include "channel/protocol/arena.h"

/* A private copy of a version's meta. A zeroed one is empty. */
typedef struct wc_meta {
    WC_ARRAY(char) buffer;
    const char *text; /* in the buffer, or NULL if the version has no meta */
} wc_meta;

/* Fails unless `text` is NULL, or JSON within the limit. */
wcast_status wc_meta_check(const char *text);

/* Gives a claimed slot its meta. Without this call, or with NULL, it has none. */
wcast_status wc_meta_write(wc_arena *arena, uint32_t slot, const char *text);

/* Copies the meta of a pinned slot. */
wcast_status wc_meta_read(wc_arena *arena, uint32_t slot, wc_meta *meta);

void wc_meta_free(wc_meta *meta);

#endif
