/* Paths and files in the shared-memory folder. */
#include "shm/file.h"

#include "base/util.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* While the kernel populates a mapping, the process's other threads can map and unmap nothing, and
 * so cannot allocate much. So it is asked for only this much at a time. */
#define POPULATE_STEP_BYTES ((size_t)2 << 20)

static wc_path extend(const wc_path *path, char mark, const char *suffix) {
    wc_path longer = *path;
    size_t used = strlen(longer.text);
    snprintf(longer.text + used, sizeof longer.text - used, "%c%s", mark, suffix);
    return longer;
}

wcast_status wc_path_folder(wc_path *folder) {
    const char *given = getenv("WEIGHTCAST_DIR");
    char resolved[PATH_MAX];
    if (!given || !*given)
        given = "/dev/shm";
    if (!realpath(given, resolved))
        return wc_fail_errno("cannot use \"%.300s\" for shared memory (see WEIGHTCAST_DIR)", given);
    size_t length = strlen(resolved), longest = sizeof folder->text - NAME_MAX - 2;
    if (length > longest)
        return wc_fail(WCAST_ERR_LIMIT, "WEIGHTCAST_DIR is longer than %zu bytes", longest);
    memcpy(folder->text, resolved, length + 1);
    return WCAST_OK;
}

wcast_status wc_check_name(const char *name) {
    if (!name || !*name)
        return wc_fail(WCAST_ERR_INVALID, "the name is empty");
    if (strnlen(name, WCAST_MAX_NAME + 1) > WCAST_MAX_NAME)
        return wc_fail(WCAST_ERR_LIMIT, "the name is longer than %d bytes", WCAST_MAX_NAME);
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < 0x20 || *at == 0x7f || *at == '/' || *at == WC_DATA_FILE_MARK ||
            *at == WC_CHILD_SEGMENT_MARK)
            return wc_fail(WCAST_ERR_INVALID, "a name may not contain '%c'", *at);
    return WCAST_OK;
}

wcast_status wc_path_of(const char *name, wc_path *path) {
    WC_TRY(wc_check_name(name));
    WC_TRY(wc_path_folder(path));
    char file[NAME_MAX + 1];
    snprintf(file, sizeof file, WC_FILE_PREFIX "%s", name);
    *path = extend(path, '/', file);
    return WCAST_OK;
}

wc_path wc_path_child_segment(const wc_path *segment, const char *suffix) {
    return extend(segment, WC_CHILD_SEGMENT_MARK, suffix);
}

wc_path wc_path_data_file(const wc_path *segment, uint64_t serial) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, serial);
    return extend(segment, WC_DATA_FILE_MARK, digits);
}

wc_path wc_path_side_file(const wc_path *data_file, const char *suffix) {
    return extend(data_file, WC_SIDE_FILE_MARK, suffix);
}

wc_path wc_path_data_files(const wc_path *segment) {
    return extend(segment, WC_DATA_FILE_MARK, "");
}

const char *wc_path_name(const wc_path *path) {
    return strrchr(path->text, '/') + 1 + strlen(WC_FILE_PREFIX);
}

wcast_status wc_path_each(const char *start, void (*visit)(const wc_path *, void *),
                          void *context) {
    const char *prefix = strrchr(start, '/') + 1;
    wc_path folder;
    snprintf(folder.text, sizeof folder.text, "%.*s", (int)(prefix - 1 - start), start);
    DIR *files = opendir(folder.text);
    if (!files)
        return wc_fail_errno("cannot list %s", folder.text);
    for (const struct dirent *file; (file = readdir(files));) {
        if (strncmp(file->d_name, prefix, strlen(prefix)) == 0) {
            wc_path path = extend(&folder, '/', file->d_name);
            visit(&path, context);
        }
    }
    closedir(files);
    return WCAST_OK;
}

static wcast_status check_file(const wc_path *path, const struct stat *file) {
    const char *fault = NULL;
    if (S_ISLNK(file->st_mode) || (S_ISREG(file->st_mode) && file->st_nlink > 1))
        fault = "is a link";
    else if (!S_ISREG(file->st_mode))
        fault = "is not a regular file";
    else if (file->st_uid != geteuid())
        fault = "belongs to another user";
    if (!fault)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_REFUSED, "%s %s; choose another name, or set WEIGHTCAST_DIR",
                   path->text, fault);
}

wcast_status wc_file_open(const wc_path *path, int flags, int *fd) {
    struct stat file;
    *fd = open(path->text, flags | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK, 0600);
    if (*fd < 0) {
        int error = errno;
        if (error == ENOENT && !(flags & O_CREAT))
            return wc_fail(WCAST_ERR_NOT_FOUND, "%s does not exist", path->text);
        if (lstat(path->text, &file) == 0)
            WC_TRY(check_file(path, &file));
        errno = error;
        return wc_fail_errno("cannot open %s", path->text);
    }
    wcast_status status = fstat(*fd, &file) == 0 ? check_file(path, &file)
                                                 : wc_fail_errno("cannot examine %s", path->text);
    if (status != WCAST_OK) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

bool wc_file_is_removed(int fd) {
    struct stat file;
    return fstat(fd, &file) == 0 && file.st_nlink == 0;
}

/* Makes the mapping writable. If the file is removed meanwhile, the rest is left unpopulated. */
static bool populate(int fd, const wc_mapping *mapping) {
    for (size_t done = 0; done < mapping->size_bytes; done += POPULATE_STEP_BYTES) {
        size_t left = mapping->size_bytes - done;
        int flags = done > 0 && wc_file_is_removed(fd) ? 0 : MAP_POPULATE;
        if (mmap(mapping->base + done, left < POPULATE_STEP_BYTES ? left : POPULATE_STEP_BYTES,
                 PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | flags, fd,
                 (off_t)done) == MAP_FAILED)
            return false;
    }
    return true;
}

wcast_status wc_file_map_descriptor(int fd, const wc_path *path, bool writable,
                                    wc_mapping *mapping) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return wc_fail_errno("cannot examine %s", path->text);
    if (file.st_size == 0)
        return wc_fail(WCAST_ERR_REFUSED, "%s is truncated", path->text);
    void *base = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return wc_fail_errno("cannot map %s", path->text);
    *mapping = (wc_mapping){base, (size_t)file.st_size};
    if (!writable || populate(fd, mapping))
        return WCAST_OK;
    wcast_status status = wc_fail_errno("cannot map %s", path->text);
    wc_file_unmap(mapping);
    return status;
}

/* The mapping is made through a descriptor of its own. A mapping keeps the locks of its descriptor
 * alive, in forked children too, and would make a dead process look alive. */
wcast_status wc_file_map(const wc_path *path, bool writable, wc_mapping *mapping) {
    int fd;
    WC_TRY(wc_file_open(path, O_RDWR, &fd));
    wcast_status status = wc_file_map_descriptor(fd, path, writable, mapping);
    close(fd);
    return status;
}

void wc_file_unmap(wc_mapping *mapping) {
    if (mapping->base)
        munmap(mapping->base, mapping->size_bytes);
    *mapping = (wc_mapping){0};
}

wcast_status wc_host_id(const wc_path *path, uint64_t *host_id) {
    static const char boot_file[] = "/proc/sys/kernel/random/boot_id";
    const char *name = wc_path_name(path);
    wc_path folder = *path;
    struct stat file;
    strrchr(folder.text, '/')[1] = '\0';
    if (stat(folder.text, &file) != 0)
        return wc_fail_errno("cannot examine %s", folder.text);
    char boot[64] = "";
    int fd = open(boot_file, O_RDONLY | O_CLOEXEC);
    wcast_status status = fd >= 0 && read(fd, boot, sizeof boot - 1) > 0
                              ? WCAST_OK
                              : wc_fail_errno("cannot read %s", boot_file);
    if (fd >= 0)
        close(fd);
    *host_id = wc_mix_text(wc_mix(wc_mix(wc_mix_text(1, boot), file.st_dev), file.st_ino), name);
    return status;
}
