/* Counts what /proc and the simulator say. */
#include "usage.h"

#include "support/check.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

/* Absent unless the program is linked with the simulator. */
__attribute__((weak)) uint64_t gpusim_counter(const char *name, int index);

static const char *shared_folder(void) {
    const char *folder = getenv("WEIGHTCAST_DIR");
    CHECK(folder);
    return folder;
}

static long count_files(const char *path) {
    DIR *folder = opendir(path);
    CHECK(folder);
    long count = -2; /* itself and its parent */
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static long count_mappings(const char *folder) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    long count = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);)
        count += strstr(line, folder) != NULL;
    fclose(maps);
    return count;
}

usage usage_now(void) {
    return (usage){count_files("/proc/self/fd"), count_mappings(shared_folder()),
                   gpusim_counter ? (long)gpusim_counter("live", 0) : 0};
}

void check_usage(usage then) {
    usage now = usage_now();
    CHECK_EQ(now.descriptors, then.descriptors);
    CHECK_EQ(now.shared_mappings, then.shared_mappings);
    CHECK_EQ(now.device_resources, then.device_resources);
}

long shared_files(void) {
    return count_files(shared_folder());
}

const char *shared_path(const char *file) {
    static char path[1024];
    snprintf(path, sizeof path, "%s/%s", shared_folder(), file);
    return path;
}
