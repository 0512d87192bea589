/* The search for dead segments. wc_segment_collect makes their removal safe against everyone. */
#include "shm/reclaim.h"

#include "shm/segment.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SEGMENTS_PER_CREATE = 32 }; /* the most that a create examines, on average */

static atomic_long creates_to_skip;

typedef struct search {
    const wc_path *own;
    long survivors;
} search;

/* An empty file takes no memory, and is most likely one whose creator is about to lock it. */
static void collect_if_dead(const wc_path *path, void *context) {
    search *progress = context;
    struct stat file;
    if (strchr(wc_path_name(path), WC_DATA_FILE_MARK) ||
        strcmp(path->text, progress->own->text) == 0)
        return;
    if (lstat(path->text, &file) != 0 || !S_ISREG(file.st_mode) || file.st_uid != geteuid() ||
        file.st_size == 0 || wc_segment_collect(path) != WCAST_OK)
        progress->survivors++;
}

void wc_reclaim(const wc_path *own) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    wc_path start = *own; /* made into how every object's path begins */
    memcpy(strrchr(start.text, '/') + 1, WC_FILE_PREFIX, sizeof WC_FILE_PREFIX);
    search progress = {own, 0};
    wc_path_each(start.text, collect_if_dead, &progress);
    atomic_store(&creates_to_skip, progress.survivors / SEGMENTS_PER_CREATE);
    wc_failure_take(&earlier);
}

void wc_reclaim_if_due(const wc_path *own) {
    if (atomic_fetch_sub(&creates_to_skip, 1) <= 0)
        wc_reclaim(own);
}
