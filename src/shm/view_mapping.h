/* A fixed stretch of addresses behind which one mapping after another is put. At no instant is it
 * unmapped, so other threads may read it throughout.
 *
 * Mapping a file anew costs a fault for every few pages, half as much as a copy. So each file that
 * has been shown gets a parked mapping, a mapping where its page tables wait for its next turn, and
 * a switch moves them: one entry for each 2 MiB. Linux can do that since 5.13. Elsewhere there are
 * no parked mappings. */
#ifndef WC_SHM_VIEW_MAPPING_H
#define WC_SHM_VIEW_MAPPING_H

#include "base/status.h"

enum { WC_MAX_PARKED = 64 };

typedef struct wc_parked_mapping {
    uint64_t id; /* of the file that it maps; 0 if it is closed */
    char *base;
} wc_parked_mapping;

/* A zeroed one is closed. */
typedef struct wc_view_mapping {
    char *base;
    size_t size_bytes;
    bool can_park;
    wc_parked_mapping parked[WC_MAX_PARKED];
    wc_parked_mapping *shown; /* whose page tables are here, if any's */
} wc_view_mapping;

/* It begins as private, read-only zeros. */
wcast_status wc_view_mapping_open(wc_view_mapping *view, size_t size_bytes);

/* Shows the file that is mapped at `file`, shared and from its start, with the same protection.
 * `id` is not 0 and stands for that file alone, and `parked` is the index under which to keep
 * it. */
wcast_status wc_view_mapping_show(wc_view_mapping *view, void *file, uint64_t id, uint32_t parked);

/* Shows private, read-only memory that `fill` has written, and closes the parked mappings. */
wcast_status wc_view_mapping_show_private(wc_view_mapping *view,
                                          void (*fill)(char *memory, void *context), void *context);

/* Sets PROT_READ and its like. */
wcast_status wc_view_mapping_protect(const wc_view_mapping *view, int protection);

void wc_view_mapping_drop_parked(wc_view_mapping *view, uint32_t parked);
void wc_view_mapping_close(wc_view_mapping *view);

#endif
