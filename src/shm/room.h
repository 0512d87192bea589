/* How much more memory this process could take, and taking it for a shared file.
 *
 * A full folder refuses an allocation, but a full cgroup or machine has the kernel kill a process.
 * So no shared file gets its size, and no version is copied for a fork, before all three are
 * checked. */
#ifndef WC_SHM_ROOM_H
#define WC_SHM_ROOM_H

#include "shm/file.h"

typedef struct wc_room {
    uint64_t free_bytes;
    const char *where; /* the tightest bound, for a message: "in the folder", ... */
} wc_room;

/* The least of what is free in the folder of the file at `path` and, if that folder is in memory,
 * on the machine and in each cgroup that the process is in. File cache counts as free. A bound that
 * cannot be read does not count. */
wc_room wc_room_for(const wc_path *path);

/* Fails unless the process could take that much private memory, for `what`. It takes no lock. */
wcast_status wc_room_check_private(const char *what, uint64_t size_bytes);

/* Fails unless the files beside `path` could grow by that much, if need be once those of dead jobs
 * are removed. `remedy`, which may be NULL, is what the caller could do to need less. */
wcast_status wc_room_check(const wc_path *path, uint64_t size_bytes, const char *remedy);

/* The same for one empty file, which must also stay within the process's limit on a file's size. */
wcast_status wc_room_check_file(const wc_path *path, uint64_t size_bytes, const char *remedy);

/* Gives a file that has passed that check its size and its pages, so that no later access can lack
 * them. Another process may still have taken the room since. It stops and fails if the file is
 * removed meanwhile, since whoever removed it may be taking the same room. */
wcast_status wc_room_allocate(int fd, const wc_path *path, uint64_t size_bytes, const char *remedy);

/* Checks and allocates. */
wcast_status wc_room_reserve(int fd, const wc_path *path, uint64_t size_bytes, const char *remedy);

#endif
