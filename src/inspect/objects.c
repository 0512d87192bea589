/* Listing the folder's objects, and removing the dead ones. */
#include "base/util.h"
#include "shm/segment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <weightcast/inspect.h>

typedef struct listing {
    WC_ARRAY(wc_path) paths;
    size_t count;
    wcast_status status;
} listing;

static void note(const wc_path *path, void *context) {
    listing *found = context;
    struct stat file;
    if (found->status != WCAST_OK || strchr(wc_path_name(path), WC_DATA_FILE_MARK) ||
        lstat(path->text, &file) != 0 || file.st_uid != geteuid())
        return;
    found->status = wc_reserve(found->paths, found->count + 1);
    if (found->status == WCAST_OK)
        found->paths.at[found->count++] = *path;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const wc_path *)a)->text, ((const wc_path *)b)->text);
}

/* The caller frees found->paths, also after a failure. */
static wcast_status list(listing *found) {
    wc_path folder;
    char start[sizeof folder.text + sizeof WC_FILE_PREFIX];
    WC_TRY(wc_path_folder(&folder));
    snprintf(start, sizeof start, "%s/" WC_FILE_PREFIX, folder.text);
    WC_TRY(wc_path_each(start, note, found));
    if (found->count > 0)
        qsort(found->paths.at, found->count, sizeof(wc_path), by_name);
    return found->status;
}

wcast_status wcast_objects_list(wcast_visitor *visit, void *context) {
    WC_REQUIRE(visit);
    listing found = {0};
    wcast_status status = list(&found);
    for (size_t i = 0; status == WCAST_OK && i < found.count; i++)
        visit(wc_path_name(&found.paths.at[i]), context);
    free(found.paths.at);
    return status;
}

wcast_status wcast_objects_collect(wcast_visitor *visit, void *context) {
    listing found = {0};
    wc_failure failure = {0};
    wc_failure_keep(&failure, list(&found));
    /* Backwards, so that a child segment is reported before it would go silently with its
     * object. */
    for (size_t i = found.count; i-- > 0;) {
        wcast_status status = wc_segment_collect(&found.paths.at[i]);
        if (status == WCAST_OK && visit)
            visit(wc_path_name(&found.paths.at[i]), context);
        if (status != WCAST_ERR_EXISTS && status != WCAST_ERR_NOT_FOUND &&
            status != WCAST_ERR_REFUSED)
            wc_failure_keep(&failure, status);
    }
    free(found.paths.at);
    return wc_failure_take(&failure);
}
