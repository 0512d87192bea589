/* Listing the folder's objects, and removing the dead ones. */
#include "inspect/listing.h"
#include "shm/segment.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_own_segment(const wc_path *path) {
    struct stat file;
    return !strchr(wc_path_name(path), WC_DATA_FILE_MARK) && lstat(path->text, &file) == 0 &&
           file.st_uid == geteuid();
}

typedef struct visitor {
    wcast_visitor *visit;
    void *context;
} visitor;

static void visit_if_object(const wc_path *path, void *context) {
    const visitor *caller = context;
    if (is_own_segment(path))
        caller->visit(wc_path_name(path), caller->context);
}

void wc_objects_list(const wc_listing *files, wcast_visitor *visit, void *context) {
    wc_listing_each(files, "", visit_if_object, &(visitor){visit, context});
}

wcast_status wcast_objects_list(wcast_visitor *visit, void *context) {
    WC_REQUIRE(visit);
    wc_listing files = {0};
    wcast_status status = wc_listing_read_all(&files);
    if (status == WCAST_OK)
        wc_objects_list(&files, visit, context);
    wc_listing_free(&files);
    return status;
}

wcast_status wcast_objects_collect(wcast_visitor *visit, void *context) {
    wc_listing files = {0};
    wc_failure failure = {0};
    wc_failure_keep(&failure, wc_listing_read_all(&files));
    /* Backwards, so that a child segment is reported before it would go silently with its
     * object. */
    for (size_t i = files.count; i-- > 0;) {
        wc_path path;
        snprintf(path.text, sizeof path.text, "%s", files.paths.at[i]);
        wcast_status status = is_own_segment(&path) ? wc_segment_collect(&path) : WCAST_ERR_REFUSED;
        if (status == WCAST_OK && visit)
            visit(wc_path_name(&path), context);
        if (status != WCAST_ERR_EXISTS && status != WCAST_ERR_NOT_FOUND &&
            status != WCAST_ERR_REFUSED)
            wc_failure_keep(&failure, status);
    }
    wc_listing_free(&files);
    return wc_failure_take(&failure);
}
