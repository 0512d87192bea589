/* One reading of the shared-memory folder. An object's figures depend on which files it has, and to
 * read the folder again for each object would take a time that grows with the square of their
 * number. */
#ifndef WC_INSPECT_LISTING_H
#define WC_INSPECT_LISTING_H

#include "base/util.h"
#include "shm/file.h"

#include <weightcast/inspect.h>

/* A zeroed one is empty. */
typedef struct wc_listing {
    WC_ARRAY(char *) paths; /* sorted; one may repeat if its file was made again meanwhile */
    size_t count;
} wc_listing;

/* These fill an empty listing, which must be freed even if they fail: with the files whose paths
 * begin with `start`, or with those of all objects. */
wcast_status wc_listing_read(wc_listing *listing, const char *start);
wcast_status wc_listing_read_all(wc_listing *listing);

/* Calls visit for each listed path that begins with `start`, once and in order. */
void wc_listing_each(const wc_listing *listing, const char *start,
                     void (*visit)(const wc_path *, void *), void *context);

void wc_listing_free(wc_listing *listing);

/* As wcast_objects_list and wcast_stats_read, with the files of the listing. */
void wc_objects_list(const wc_listing *files, wcast_visitor *visit, void *context);
wcast_status wc_stats_read(const wc_listing *files, const char *name, const wcast_stats **stats);

#endif
