/* How much more shared memory this process could take. */
#ifndef WC_SHM_ROOM_H
#define WC_SHM_ROOM_H

#include "shm/file.h"

typedef struct wc_room {
    uint64_t free_bytes;
    const char *where; /* the tightest bound, for a message: "in the folder", ... */
} wc_room;

/* The least of what is free in the folder of `path`, on the machine, and in each cgroup that the
 * process is in. A bound that cannot be read does not count. */
wc_room wc_room_for(const wc_path *path);

#endif
