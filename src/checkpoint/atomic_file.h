/* A file that appears whole or not at all: it is written aside, and then renamed into place. */
#ifndef WC_CHECKPOINT_ATOMIC_FILE_H
#define WC_CHECKPOINT_ATOMIC_FILE_H

#include "base/status.h"

#include <limits.h>

typedef struct wc_atomic_file {
    int fd; /* write here */
    int folder;
    char path[PATH_MAX];    /* the destination, with links followed, or its folder */
    const char *name;       /* the destination's last part */
    const char *new_folder; /* NULL, or a folder to be made in that one, for the file */
    char temporary[40];     /* its name until the commit, if it has one */
} wc_atomic_file;

/* What can be closed without having been opened. */
#define WC_ATOMIC_FILE_CLOSED ((wc_atomic_file){.fd = -1, .folder = -1})

/* Close it even if this fails. The messages, here and below, do not name the file. */
wcast_status wc_atomic_file_open(wc_atomic_file *file, const char *path);

/* The same for the file `name` in a folder, which need not exist until the commit. A symbolic link
 * of that name is replaced and not followed: in the hub's cache, several models share its target.
 */
wcast_status wc_atomic_file_open_in(wc_atomic_file *file, const char *folder, const char *name);

/* Puts the bytes on the disk, and then the file in its place, unless the thread's interrupt check
 * objects in between. */
wcast_status wc_atomic_file_commit(wc_atomic_file *file);

/* The commit's two steps, for files that must all be on the disk before any is in its place. */
wcast_status wc_atomic_file_sync(wc_atomic_file *file);
wcast_status wc_atomic_file_place(wc_atomic_file *file);

/* Leaves nothing of a file that was not committed. */
void wc_atomic_file_close(wc_atomic_file *file);

#endif
