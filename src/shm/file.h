/* The files behind shared objects: their names, and opening and mapping them safely.
 *
 *     FOLDER/weightcast.NAME          an object's segment
 *     FOLDER/weightcast.NAME#7        a data file, which a new owner may replace
 *     FOLDER/weightcast.NAME#7.2      a side file, such as a slot, which goes with its data file
 *     FOLDER/weightcast.NAME@host     a child segment: a segment of its own, such as a mirror */
#ifndef WC_SHM_FILE_H
#define WC_SHM_FILE_H

#include "base/status.h"

#define WC_FILE_PREFIX "weightcast."
#define WC_DATA_FILE_MARK '#'
#define WC_SIDE_FILE_MARK '.'
#define WC_CHILD_SEGMENT_MARK '@'

/* An absolute path. The folder's is kept short enough that any file name fits after it. */
typedef struct wc_path {
    char text[1024];
} wc_path;

/* WEIGHTCAST_DIR, or else /dev/shm. */
wcast_status wc_path_folder(wc_path *folder);

/* Fails unless an object may have that name. */
wcast_status wc_check_name(const char *name);

/* Validates an object's name and gives its segment's path. */
wcast_status wc_path_of(const char *name, wc_path *path);

wc_path wc_path_child_segment(const wc_path *segment, const char *suffix);
wc_path wc_path_data_file(const wc_path *segment, uint64_t serial);
wc_path wc_path_side_file(const wc_path *data_file, const char *suffix);
wc_path wc_path_data_files(const wc_path *segment); /* the prefix of all their paths */

/* The object's name within a segment's path. */
const char *wc_path_name(const wc_path *path);

/* Gives a number that is the same in two processes if an object's name leads both to the same file.
 * Host names would not do: two containers may have different ones and share a folder, or the
 * reverse. */
wcast_status wc_host_id(const wc_path *path, uint64_t *host_id);

/* Calls visit for each file whose path begins with `start`, a folder and the start of a name. */
wcast_status wc_path_each(const char *start, void (*visit)(const wc_path *, void *), void *context);

/* Opens a regular file of this user's, following no link. WCAST_ERR_NOT_FOUND if there is none. */
wcast_status wc_file_open(const wc_path *path, int flags, int *fd);

/* Whether the file that is open at `fd` is known to have been unlinked. */
bool wc_file_is_removed(int fd);

typedef struct wc_mapping {
    char *base;
    size_t size_bytes;
} wc_mapping;

/* Maps a whole file. A writable mapping is populated at once, to keep faults out of later work.
 * A read-only one can be made writable by mprotect, which some GPUs need before they pin it. */
wcast_status wc_file_map(const wc_path *path, bool writable, wc_mapping *mapping);

/* The same for a file that is open at `fd`, on which no lock may ever be taken. */
wcast_status wc_file_map_descriptor(int fd, const wc_path *path, bool writable,
                                    wc_mapping *mapping);

/* Harmless on a zeroed mapping, and leaves one. */
void wc_file_unmap(wc_mapping *mapping);

#endif
