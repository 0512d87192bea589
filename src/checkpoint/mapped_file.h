/* A whole file, mapped to be read. */
#ifndef WC_CHECKPOINT_MAPPED_FILE_H
#define WC_CHECKPOINT_MAPPED_FILE_H

#include "base/status.h"

typedef struct wc_mapped_file {
    const char *bytes;
    size_t size;
} wc_mapped_file;

/* After a failure there is nothing to unmap. The messages do not name the file. */
wcast_status wc_mapped_file_map(wc_mapped_file *mapping, int fd);
wcast_status wc_mapped_file_open(wc_mapped_file *mapping, const char *path);

/* A zeroed mapping is allowed. */
void wc_mapped_file_close(wc_mapped_file *mapping);

/* Puts the path before the message of a failed status, and yields the status. */
wcast_status wc_about_path(wcast_status status, const char *path);

#endif
