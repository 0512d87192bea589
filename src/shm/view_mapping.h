/* A fixed range of addresses that shows one file after another. It is never unmapped in between, so
 * other threads may read it throughout.
 *
 * Mapping a file anew costs a page fault for every few pages, about half as much as a copy. So each
 * file that has been shown gets a second, parked mapping, which keeps the file's page tables while
 * another file is shown. A switch then only moves page tables, one entry for each 2 MiB. Linux can
 * do that since 5.13, and on older kernels every switch maps the file anew. */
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
    wc_parked_mapping *shown; /* the one whose page tables are now at `base`, or NULL */
} wc_view_mapping;

/* It begins as private, read-only zeros. */
wcast_status wc_view_mapping_open(wc_view_mapping *view, size_t size_bytes);

/* Shows the file that is mapped at `file`, shared and from its start, with the same protection.
 * `id` is not 0 and stands for that file alone, and `index` says which parked mapping it gets. */
wcast_status wc_view_mapping_show(wc_view_mapping *view, void *file, uint64_t id, uint32_t index);

/* Sets PROT_READ and its like. */
wcast_status wc_view_mapping_protect(const wc_view_mapping *view, int protection);

void wc_view_mapping_drop_parked(wc_view_mapping *view, uint32_t index);

/* Must follow if the caller itself maps something else at `base`. */
void wc_view_mapping_drop_all_parked(wc_view_mapping *view);

void wc_view_mapping_close(wc_view_mapping *view);

#endif
