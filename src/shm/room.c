/* Reads the bounds from statvfs, /proc/meminfo and the cgroup files. */
#include "shm/room.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

/* One of the two cgroup interfaces. Usage includes file cache that the kernel would drop first. */
typedef struct cgroup_files {
    const char *controller; /* as /proc/self/cgroup has it, between a line's colons */
    const char *root, *limit, *usage, *droppable;
} cgroup_files;

static const cgroup_files interfaces[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_inactive_file "},
};

/* Finds the first line of a file that has `key`, and keeps what follows the key. */
static bool find_line(const char *folder, const char *name, const char *key, wc_path *rest) {
    char text[2 * sizeof rest->text];
    snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return false;
    const char *found = NULL;
    while (!found && fgets(text, sizeof rest->text, file))
        found = strstr(text, key);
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
        uint64_t limit = 0, usage = 0, droppable = 0;
        if (!read_number(folder, files->limit, "", &limit) ||
            !read_number(folder, files->usage, "", &usage))
            continue;
        read_number(folder, "memory.stat", files->droppable, &droppable);
        usage -= droppable < usage ? droppable : usage;
        bound(room, limit > usage ? limit - usage : 0, "under the cgroup's limit");
    }
}

wc_room wc_room_for(const wc_path *path) {
    wc_room room = {UINT64_MAX, ""};
    struct statvfs space;
    uint64_t kibibytes = 0;
    if (statvfs(path->text, &space) == 0 && space.f_blocks != 0)
        bound(&room, space.f_bavail * space.f_frsize, "in the folder");
    if (read_number("/proc", "meminfo", "MemAvailable:", &kibibytes))
        bound(&room, kibibytes << 10, "on the machine");
    for (size_t i = 0; i < sizeof interfaces / sizeof *interfaces; i++)
        bound_by_cgroups(&room, &interfaces[i]);
    return room;
}
