/* Reads the folder into a sorted list, and finds the paths that have a given start. */
#include "inspect/listing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct reading {
    wc_listing *listing;
    wcast_status status;
} reading;

static wcast_status append(wc_listing *listing, const char *path) {
    WC_TRY(wc_reserve(listing->paths, listing->count + 1));
    char *copy = strdup(path);
    if (!copy)
        return wc_fail_memory();
    listing->paths.at[listing->count++] = copy;
    return WCAST_OK;
}

static void note(const wc_path *path, void *context) {
    reading *progress = context;
    if (progress->status == WCAST_OK)
        progress->status = append(progress->listing, path->text);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

wcast_status wc_listing_read(wc_listing *listing, const char *start) {
    reading progress = {listing, WCAST_OK};
    WC_TRY(wc_path_each(start, note, &progress));
    if (listing->count > 0)
        qsort(listing->paths.at, listing->count, sizeof(char *), compare_paths);
    return progress.status;
}

wcast_status wc_listing_read_all(wc_listing *listing) {
    wc_path folder;
    char start[sizeof folder.text + sizeof WC_FILE_PREFIX];
    WC_TRY(wc_path_folder(&folder));
    snprintf(start, sizeof start, "%s/" WC_FILE_PREFIX, folder.text);
    return wc_listing_read(listing, start);
}

static size_t count_before(const wc_listing *listing, const char *start) {
    size_t low = 0;
    for (size_t high = listing->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(listing->paths.at[middle], start) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void wc_listing_each(const wc_listing *listing, const char *start,
                     void (*visit)(const wc_path *, void *), void *context) {
    char *const *paths = listing->paths.at;
    wc_path path = {""};
    for (size_t i = count_before(listing, start);
         i < listing->count && strncmp(paths[i], start, strlen(start)) == 0; i++) {
        if (strcmp(paths[i], path.text) == 0)
            continue;
        snprintf(path.text, sizeof path.text, "%s", paths[i]);
        visit(&path, context);
    }
}

void wc_listing_free(wc_listing *listing) {
    for (size_t i = 0; i < listing->count; i++)
        free(listing->paths.at[i]);
    free(listing->paths.at);
    *listing = (wc_listing){0};
}
