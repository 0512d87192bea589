/* Reads the bounds from statfs, /proc/meminfo and the cgroup files, and reserves within them. */
#include "shm/room.h"

#include "shm/reclaim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/vfs.h>

/* tmpfs undoes a reservation that a signal interrupts, so progress is made in steps. */
#define RESERVE_STEP_BYTES ((uint64_t)4 << 20)

/* One part in this many of the free memory is never taken: the pages need page tables, and the
 * process must be able to go on afterwards. */
enum { HEADROOM_DIVISOR = 16 };

static const char in_folder[] = "in the folder";
static const wc_room unbounded = {UINT64_MAX, ""};

/* One of the two cgroup interfaces. Usage includes caches that the kernel would drop before it
 * killed anyone. Shared memory is not among those. */
typedef struct cgroup_files {
    const char *controller; /* as /proc/self/cgroup has it, between a line's colons */
    const char *root, *limit, *usage;
    const char *caches[4]; /* keys of memory.stat, up to a NULL */
} cgroup_files;

static const cgroup_files interfaces[] = {
    {"::",
     "/sys/fs/cgroup",
     "memory.max",
     "memory.current",
     {"inactive_file ", "active_file ", "slab_reclaimable "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_inactive_file ", "total_active_file "}},
};

/* Finds the first line of a file that begins with `key`, after a number if it has one, and keeps
 * what follows the key. */
static bool find_line(const char *folder, const char *name, const char *key, wc_path *rest) {
    char text[2 * sizeof rest->text];
    snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return false;
    const char *found = NULL;
    while (!found && fgets(text, sizeof rest->text, file)) {
        const char *start = text + (*key ? strspn(text, "0123456789") : 0);
        found = strncmp(start, key, strlen(key)) == 0 ? start : NULL;
    }
    fclose(file);
    if (found)
        snprintf(rest->text, sizeof rest->text, "%s", found + strlen(key));
    return found;
}

/* False for a missing file, and for a word such as "max". */
static bool read_number(const char *folder, const char *name, const char *key, uint64_t *number) {
    wc_path rest;
    char *end = rest.text;
    if (find_line(folder, name, key, &rest))
        *number = strtoull(rest.text, &end, 10);
    return end != rest.text;
}

static void bound(wc_room *room, uint64_t free_bytes, const char *where) {
    if (free_bytes < room->free_bytes)
        *room = (wc_room){free_bytes, where};
}

/* Goes up to the root, which in a container is often the only level that is mounted. */
static void bound_by_cgroups(wc_room *room, const cgroup_files *files) {
    wc_path group;
    if (!find_line("/proc/self", "cgroup", files->controller, &group))
        return;
    char folder[sizeof group.text + 32];
    snprintf(folder, sizeof folder, "%s%.*s", files->root, (int)strcspn(group.text, "\n"),
             group.text);
    for (; strlen(folder) >= strlen(files->root); *strrchr(folder, '/') = '\0') {
        uint64_t limit = 0, usage = 0, inherited = 0, cached = 0;
        if (!read_number(folder, files->limit, "", &limit) ||
            !read_number(folder, files->usage, "", &usage))
            continue;
        /* The older interface also tells of limits on levels that are not mounted. */
        if (strcmp(folder, files->root) == 0 &&
            read_number(folder, "memory.stat", "hierarchical_memory_limit ", &inherited) &&
            inherited < limit)
            limit = inherited;
        if (limit > usage && limit - usage >= room->free_bytes) /* memory.stat is slow to read */
            continue;
        for (const char *const *key = files->caches; *key; key++)
            if (read_number(folder, "memory.stat", *key, &cached))
                usage -= cached < usage ? cached : usage;
        bound(room, limit > usage ? limit - usage : 0, "under the cgroup's limit");
    }
}

static wc_room room_in_memory(void) {
    wc_room room = unbounded;
    uint64_t kibibytes = 0;
    if (read_number("/proc", "meminfo", "MemAvailable:", &kibibytes))
        bound(&room, kibibytes << 10, "on the machine");
    for (size_t i = 0; i < sizeof interfaces / sizeof *interfaces; i++)
        bound_by_cgroups(&room, &interfaces[i]);
    return room;
}

typedef struct bounds {
    wc_room folder, memory;
} bounds;

/* Memory does not bound a folder on a disk: its pages are file cache, which the kernel can always
 * write out. */
static bounds read_bounds(const wc_path *path) {
    wc_room folder = {UINT64_MAX, in_folder};
    struct statfs space;
    if (statfs(path->text, &space) == 0) {
        if (space.f_blocks != 0)
            folder.free_bytes = space.f_bavail * space.f_frsize;
        if (space.f_type != TMPFS_MAGIC && space.f_type != RAMFS_MAGIC)
            return (bounds){folder, unbounded};
    }
    return (bounds){folder, room_in_memory()};
}

wc_room wc_room_for(const wc_path *path) {
    bounds found = read_bounds(path);
    return found.folder.free_bytes <= found.memory.free_bytes ? found.folder : found.memory;
}

static wcast_status fail_full(const char *what, uint64_t size_bytes, wc_room room,
                              const char *remedy) {
    return wc_fail(WCAST_ERR_NO_MEMORY,
                   "%s needs %" PRIu64 " bytes and %" PRIu64 " are free %s%s%s%s", what, size_bytes,
                   room.free_bytes, room.where,
                   room.where == in_folder
                       ? "; enlarge that (in Docker, --shm-size) or set WEIGHTCAST_DIR"
                       : ", of which a sixteenth must stay free; give the process more memory",
                   remedy ? ", or " : "", remedy ? remedy : "");
}

static wcast_status check_memory(const char *what, uint64_t size_bytes, wc_room memory,
                                 const char *remedy) {
    if (size_bytes > memory.free_bytes - memory.free_bytes / HEADROOM_DIVISOR)
        return fail_full(what, size_bytes, memory, remedy);
    return WCAST_OK;
}

wcast_status wc_room_check_private(const char *what, uint64_t size_bytes) {
    return check_memory(what, size_bytes, room_in_memory(), NULL);
}

static wcast_status check_bounds(const wc_path *path, uint64_t size_bytes, const char *remedy) {
    bounds found = read_bounds(path);
    if (size_bytes > found.folder.free_bytes)
        return fail_full(path->text, size_bytes, found.folder, remedy);
    return check_memory(path->text, size_bytes, found.memory, remedy);
}

wcast_status wc_room_check(const wc_path *path, uint64_t size_bytes, const char *remedy) {
    if (check_bounds(path, size_bytes, remedy) == WCAST_OK)
        return WCAST_OK;
    wc_reclaim(path);
    return check_bounds(path, size_bytes, remedy);
}

wcast_status wc_room_check_file(const wc_path *path, uint64_t size_bytes, const char *remedy) {
    struct rlimit limit; /* past which the kernel would send a fatal signal */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_bytes > limit.rlim_cur)
        return wc_fail(WCAST_ERR_NO_MEMORY,
                       "%s needs %" PRIu64 " bytes; raise the file size limit (ulimit -f)",
                       path->text, size_bytes);
    return wc_room_check(path, size_bytes, remedy);
}

static int allocate(int fd, uint64_t size_bytes) {
    for (uint64_t done = 0; done < size_bytes;) {
        if (done > 0 && wc_file_is_removed(fd))
            return ENOENT;
        uint64_t step =
            size_bytes - done < RESERVE_STEP_BYTES ? size_bytes - done : RESERVE_STEP_BYTES;
        int error = posix_fallocate(fd, (off_t)done, (off_t)step);
        if (error == 0)
            done += step;
        else if (error != EINTR)
            return error;
    }
    return 0;
}

wcast_status wc_room_allocate(int fd, const wc_path *path, uint64_t size_bytes,
                              const char *remedy) {
    errno = allocate(fd, size_bytes);
    if (errno == ENOSPC) /* another process took the room meanwhile */
        return fail_full(path->text, size_bytes, (wc_room){0, in_folder}, remedy);
    return errno ? wc_fail_errno("cannot reserve %" PRIu64 " bytes for %s", size_bytes, path->text)
                 : WCAST_OK;
}

wcast_status wc_room_reserve(int fd, const wc_path *path, uint64_t size_bytes, const char *remedy) {
    WC_TRY(wc_room_check_file(path, size_bytes, remedy));
    return wc_room_allocate(fd, path, size_bytes, remedy);
}
