/* Where the file system allows, the file being written has no name until it is complete, so that
 * not even SIGKILL leaves part of a file behind. */
#include "checkpoint/atomic_file.h"

#include "base/clock.h"
#include "shm/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static wcast_status set_path(wc_atomic_file *file, const char *path, size_t length) {
    if (length >= sizeof file->path)
        return wc_fail(WCAST_ERR_LIMIT, "the path is too long");
    snprintf(file->path, sizeof file->path, "%.*s", (int)length, path);
    return WCAST_OK;
}

/* Opens the folder that holds file->path, and sets file->name to the path's last part. */
static wcast_status open_parent(wc_atomic_file *file) {
    char *slash = strrchr(file->path, '/');
    file->name = slash ? slash + 1 : file->path;
    char folder[PATH_MAX] = ".";
    if (slash)
        snprintf(folder, sizeof folder, "%.*s", (int)(file->name - file->path), file->path);
    file->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (file->folder < 0)
        return wc_fail_errno("cannot open its folder");
    return *file->name ? WCAST_OK : wc_fail(WCAST_ERR_INVALID, "name a file, not a folder");
}

/* Links the open file into the folder under a name of its own, or creates it there. */
static wcast_status give_name(wc_atomic_file *file) {
    char name[sizeof file->temporary], source[32];
    snprintf(name, sizeof name, ".weightcast-%x-%" PRIx64, getpid(), wc_now_ns());
    snprintf(source, sizeof source, "/proc/self/fd/%d", file->fd);
    if (file->fd < 0)
        file->fd = openat(file->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    else if (linkat(AT_FDCWD, source, file->folder, name, AT_SYMLINK_FOLLOW) != 0)
        return wc_fail_errno("cannot link the file into its folder");
    if (file->fd < 0)
        return wc_fail_errno("cannot create a file in its folder");
    memcpy(file->temporary, name, sizeof name);
    return WCAST_OK;
}

/* Creates the temporary file, with the permissions of the file that it will replace, if any. */
static wcast_status create(wc_atomic_file *file) {
    struct stat old;
    bool exists = !file->new_folder && fstatat(file->folder, file->name, &old, 0) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return wc_fail(WCAST_ERR_INVALID, "%s is %s, not a file", file->name,
                       S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
    if (access("/proc/self/fd", X_OK) == 0)
        file->fd = openat(file->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (file->fd < 0)
        WC_TRY(give_name(file));
    if (exists)
        fchmod(file->fd, old.st_mode & 0777); /* fails only where files have no modes */
    return WCAST_OK;
}

wcast_status wc_atomic_file_open(wc_atomic_file *file, const char *path) {
    *file = WC_ATOMIC_FILE_CLOSED;
    struct stat old;
    /* This comes first, because a pipe may have no real path. */
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode) && !S_ISDIR(old.st_mode))
        return wc_fail(WCAST_ERR_INVALID, "it is a pipe or a device; name a file");
    bool is_there = realpath(path, file->path) != NULL;
    if (!is_there && errno != ENOENT)
        return wc_fail_errno("cannot write there");
    if (!is_there)
        WC_TRY(set_path(file, path, strlen(path)));
    WC_TRY(open_parent(file));
    return create(file);
}

/* Until the commit, a file for a folder that does not exist yet is written in that folder's
 * parent. */
static wcast_status open_for_new_folder(wc_atomic_file *file, const char *folder) {
    size_t length = strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    WC_TRY(set_path(file, folder, length));
    WC_TRY(open_parent(file));
    file->new_folder = file->name;
    return WCAST_OK;
}

wcast_status wc_atomic_file_open_in(wc_atomic_file *file, const char *folder, const char *name) {
    *file = (wc_atomic_file){.fd = -1, .folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    if (file->folder < 0 && errno != ENOENT)
        return wc_fail_errno("cannot open it");
    if (file->folder < 0)
        WC_TRY(open_for_new_folder(file, folder));
    file->name = name;
    return create(file);
}

static wcast_status sync_folder(int folder) {
    /* EINVAL: this file system does not sync folders. */
    if (fsync(folder) != 0 && errno != EINVAL)
        return wc_fail_errno("written, but its folder cannot be synced");
    return WCAST_OK;
}

static wcast_status move_into(wc_atomic_file *file, int folder) {
    if (renameat(file->folder, file->temporary, folder, file->name) != 0)
        return wc_fail_errno("cannot put the file in its place");
    *file->temporary = '\0';
    return sync_folder(folder);
}

static wcast_status move_into_new_folder(wc_atomic_file *file) {
    int folder = openat(file->folder, file->new_folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    wcast_status status = folder >= 0 ? move_into(file, folder) : wc_fail_errno("cannot open it");
    if (status == WCAST_OK)
        status = sync_folder(file->folder);
    if (folder >= 0)
        close(folder);
    return status;
}

wcast_status wc_atomic_file_sync(wc_atomic_file *file) {
    if (fsync(file->fd) != 0)
        return wc_fail_errno("cannot write");
    return wc_check_interrupt();
}

wcast_status wc_atomic_file_place(wc_atomic_file *file) {
    if (!*file->temporary)
        WC_TRY(give_name(file));
    return file->new_folder ? move_into_new_folder(file) : move_into(file, file->folder);
}

wcast_status wc_atomic_file_commit(wc_atomic_file *file) {
    WC_TRY(wc_atomic_file_sync(file));
    return wc_atomic_file_place(file);
}

void wc_atomic_file_close(wc_atomic_file *file) {
    if (file->fd >= 0)
        close(file->fd);
    if (*file->temporary)
        unlinkat(file->folder, file->temporary, 0);
    if (file->folder >= 0)
        close(file->folder);
}
