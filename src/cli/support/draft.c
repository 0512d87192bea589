/* Drafts. Where the file system allows, one has no name until it is complete, so that not even
 * SIGKILL leaves part of a file behind. */
#include "cli/support/draft.h"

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

/* Opens the folder that holds draft->path, and sets draft->name to the path's last part. */
static bool open_parent(cli_draft *draft) {
    char *slash = strrchr(draft->path, '/');
    draft->name = slash ? slash + 1 : draft->path;
    char *folder = slash ? strndup(draft->path, (size_t)(draft->name - draft->path)) : strdup(".");
    if (!folder)
        return cli_fail_memory();
    draft->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = draft->folder >= 0 || cli_fail_errno("cannot open its folder");
    free(folder);
    return ok && (*draft->name || cli_fail("name a file, not a folder"));
}

/* Links the open draft into the folder under a name of its own, or creates it there. */
static bool give_name(cli_draft *draft) {
    char name[sizeof draft->temporary], source[32];
    snprintf(name, sizeof name, ".weightcast-%x-%" PRIx64, getpid(), cli_now_ns());
    snprintf(source, sizeof source, "/proc/self/fd/%d", draft->fd);
    if (draft->fd < 0)
        draft->fd = openat(draft->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    else if (linkat(AT_FDCWD, source, draft->folder, name, AT_SYMLINK_FOLLOW) != 0)
        return cli_fail_errno("cannot link the file into its folder");
    if (draft->fd < 0)
        return cli_fail_errno("cannot create a file in its folder");
    memcpy(draft->temporary, name, sizeof name);
    return true;
}

/* Creates the draft in its folder, with the permissions of the file at draft->name, if any. */
static bool create(cli_draft *draft) {
    struct stat old;
    bool exists = !draft->new_folder && fstatat(draft->folder, draft->name, &old, 0) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return cli_fail("%s is %s, not a file", draft->name,
                        S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
    if (access("/proc/self/fd", X_OK) == 0)
        draft->fd = openat(draft->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (draft->fd < 0 && !give_name(draft))
        return false;
    if (exists)
        fchmod(draft->fd, old.st_mode & 0777); /* fails only where files have no modes */
    return true;
}

bool cli_draft_open(cli_draft *draft, const char *path) {
    *draft = (cli_draft){.fd = -1, .folder = -1};
    struct stat old;
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode) && !S_ISDIR(old.st_mode))
        return cli_fail("it is a pipe or a device; name a file"); /* which may have no real path */
    draft->path = realpath(path, NULL);
    if (!draft->path && errno == ENOENT)
        draft->path = strdup(path);
    if (!draft->path)
        return cli_fail_errno("cannot write there");
    return open_parent(draft) && create(draft);
}

/* Until the commit, the draft of a file in a new folder lies where that folder will. */
static bool plan_new_folder(cli_draft *draft, const char *folder) {
    size_t length = strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    draft->path = strndup(folder, length);
    if (!(draft->path ? open_parent(draft) : cli_fail_memory()))
        return false;
    draft->new_folder = draft->name;
    return true;
}

bool cli_draft_open_in(cli_draft *draft, const char *folder, const char *name) {
    *draft = (cli_draft){.fd = -1, .folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    if (draft->folder < 0 && errno != ENOENT)
        return cli_fail_errno("cannot open it");
    if (draft->folder < 0 && !plan_new_folder(draft, folder))
        return false;
    draft->name = name;
    return create(draft);
}

static bool sync_folder(int folder) {
    /* EINVAL: this file system does not sync folders. */
    return fsync(folder) == 0 || errno == EINVAL ||
           cli_fail_errno("written, but its folder cannot be synced");
}

static bool move_into(cli_draft *draft, int folder) {
    if (renameat(draft->folder, draft->temporary, folder, draft->name) != 0)
        return cli_fail_errno("cannot put the file in its place");
    *draft->temporary = '\0';
    return sync_folder(folder);
}

static bool move_into_new_folder(cli_draft *draft) {
    bool is_made = mkdirat(draft->folder, draft->new_folder, 0777) == 0;
    if (!is_made && errno != EEXIST)
        return cli_fail_errno("cannot make the folder");
    int folder = openat(draft->folder, draft->new_folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    bool ok = (folder >= 0 || cli_fail_errno("cannot open it")) && move_into(draft, folder) &&
              sync_folder(draft->folder);
    if (folder >= 0)
        close(folder);
    if (!ok && is_made)
        unlinkat(draft->folder, draft->new_folder, AT_REMOVEDIR); /* only if it is empty */
    return ok;
}

bool cli_draft_commit(cli_draft *draft) {
    if (fsync(draft->fd) != 0)
        return cli_fail_errno("cannot write");
    if (!cli_may_go_on() || (!*draft->temporary && !give_name(draft)))
        return false;
    return draft->new_folder ? move_into_new_folder(draft) : move_into(draft, draft->folder);
}

void cli_draft_close(cli_draft *draft) {
    if (draft->fd >= 0)
        close(draft->fd);
    if (*draft->temporary)
        unlinkat(draft->folder, draft->temporary, 0);
    if (draft->folder >= 0)
        close(draft->folder);
    free(draft->path);
}
