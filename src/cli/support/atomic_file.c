/* Where the file system allows, the file being written has no name until it is complete, so that
 * not even SIGKILL leaves part of a file behind. */
#include "cli/support/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/support/error.h"
#include "cli/support/stop.h"

/* Opens the folder that holds file->path, and sets file->name to the path's last part. */
static bool open_parent(cli_atomic_file *file) {
    char *slash = strrchr(file->path, '/');
    file->name = slash ? slash + 1 : file->path;
    char *folder = slash ? strndup(file->path, (size_t)(file->name - file->path)) : strdup(".");
    if (!folder)
        return cli_fail_memory();
    file->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = file->folder >= 0 || cli_fail_errno("cannot open its folder");
    free(folder);
    return ok && (*file->name || cli_fail("name a file, not a folder"));
}

/* Links the open file into the folder under a name of its own, or creates it there. */
static bool give_name(cli_atomic_file *file) {
    char name[sizeof file->temporary], source[32];
    snprintf(name, sizeof name, ".weightcast-%x-%" PRIx64, getpid(), cli_now_ns());
    snprintf(source, sizeof source, "/proc/self/fd/%d", file->fd);
    if (file->fd < 0)
        file->fd = openat(file->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    else if (linkat(AT_FDCWD, source, file->folder, name, AT_SYMLINK_FOLLOW) != 0)
        return cli_fail_errno("cannot link the file into its folder");
    if (file->fd < 0)
        return cli_fail_errno("cannot create a file in its folder");
    memcpy(file->temporary, name, sizeof name);
    return true;
}

/* Creates the temporary file, with the permissions of the file that it will replace, if any. */
static bool create(cli_atomic_file *file) {
    struct stat old;
    bool exists = !file->new_folder && fstatat(file->folder, file->name, &old, 0) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return cli_fail("%s is %s, not a file", file->name,
                        S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
    if (access("/proc/self/fd", X_OK) == 0)
        file->fd = openat(file->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (file->fd < 0 && !give_name(file))
        return false;
    if (exists)
        fchmod(file->fd, old.st_mode & 0777); /* fails only where files have no modes */
    return true;
}

bool cli_atomic_file_open(cli_atomic_file *file, const char *path) {
    *file = (cli_atomic_file){.fd = -1, .folder = -1};
    struct stat old;
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode) && !S_ISDIR(old.st_mode))
        return cli_fail("it is a pipe or a device; name a file"); /* which may have no real path */
    file->path = realpath(path, NULL);
    if (!file->path && errno == ENOENT)
        file->path = strdup(path);
    if (!file->path)
        return cli_fail_errno("cannot write there");
    return open_parent(file) && create(file);
}

/* Until the commit, a file for a folder that does not exist yet is written in that folder's
 * parent. */
static bool open_for_new_folder(cli_atomic_file *file, const char *folder) {
    size_t length = strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    file->path = strndup(folder, length);
    if (!(file->path ? open_parent(file) : cli_fail_memory()))
        return false;
    file->new_folder = file->name;
    return true;
}

bool cli_atomic_file_open_in(cli_atomic_file *file, const char *folder, const char *name) {
    *file = (cli_atomic_file){.fd = -1, .folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    if (file->folder < 0 && errno != ENOENT)
        return cli_fail_errno("cannot open it");
    if (file->folder < 0 && !open_for_new_folder(file, folder))
        return false;
    file->name = name;
    return create(file);
}

static bool sync_folder(int folder) {
    /* EINVAL: this file system does not sync folders. */
    return fsync(folder) == 0 || errno == EINVAL ||
           cli_fail_errno("written, but its folder cannot be synced");
}

static bool move_into(cli_atomic_file *file, int folder) {
    if (renameat(file->folder, file->temporary, folder, file->name) != 0)
        return cli_fail_errno("cannot put the file in its place");
    *file->temporary = '\0';
    return sync_folder(folder);
}

static bool move_into_new_folder(cli_atomic_file *file) {
    bool is_made = mkdirat(file->folder, file->new_folder, 0777) == 0;
    if (!is_made && errno != EEXIST)
        return cli_fail_errno("cannot make the folder");
    int folder = openat(file->folder, file->new_folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    bool ok = (folder >= 0 || cli_fail_errno("cannot open it")) && move_into(file, folder) &&
              sync_folder(file->folder);
    if (folder >= 0)
        close(folder);
    if (!ok && is_made)
        unlinkat(file->folder, file->new_folder, AT_REMOVEDIR); /* only if it is empty */
    return ok;
}

bool cli_atomic_file_commit(cli_atomic_file *file) {
    if (fsync(file->fd) != 0)
        return cli_fail_errno("cannot write");
    if (!cli_may_go_on() || (!*file->temporary && !give_name(file)))
        return false;
    return file->new_folder ? move_into_new_folder(file) : move_into(file, file->folder);
}

void cli_atomic_file_close(cli_atomic_file *file) {
    if (file->fd >= 0)
        close(file->fd);
    if (*file->temporary)
        unlinkat(file->folder, file->temporary, 0);
    if (file->folder >= 0)
        close(file->folder);
    free(file->path);
}
