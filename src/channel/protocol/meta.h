/* The JSON that travels with a version. Each slot has a small file for it in host memory, wherever
 * the slot is, which is made when first needed and lasts as long as the arena. The slot's header
 * has its length, and the slot's claim or pin covers it. */
#ifndef WC_CHANNEL_META_H
#define WC_CHANNEL_META_H

#include "channel/protocol/arena.h"

/* A private copy. A zeroed one has none. */
typedef struct wc_meta {
    WC_ARRAY(char) buffer;
    const char *text; /* in the buffer, or NULL if the version has no meta */
} wc_meta;

/* Fails unless `text` is NULL, or JSON within the limit. */
wcast_status wc_meta_check(const char *text);

/* For a claimed slot, which has none until this is called. NULL is allowed. */
wcast_status wc_meta_write(wc_arena *arena, uint32_t slot, const char *text);

/* For a pinned slot. wc_arena_pin maps its meta, so that a take-over cannot remove the file between
 * the pin and the read. */
wcast_status wc_meta_map(wc_arena *arena, uint32_t slot);
wcast_status wc_meta_read(wc_arena *arena, uint32_t slot, wc_meta *meta);

void wc_meta_free(wc_meta *meta);

#endif
