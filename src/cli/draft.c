/* Drafts. Where the file system allows, one has no name until it is complete, so that not even
 * SIGKILL leaves part of a file behind. */
#include "cli/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/error.h"
#include "cli/stop.h"

static bool open_folder(cli_draft *draft, const char *path) {
    draft->path = realpath(path, NULL);
    if (!draft->path && errno == ENOENT)
        draft->path = strdup(path);
    if (!draft->path)
        return cli_fail_errno("cannot write there");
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

bool cli_draft_open(cli_draft *draft, const char *path) {
    *draft = (cli_draft){.fd = -1, .folder = -1};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return cli_fail("it is %s; name a file",
                        S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
    if (!open_folder(draft, path))
        return false;
    if (access("/proc/self/fd", X_OK) == 0)
        draft->fd = openat(draft->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (draft->fd < 0 && !give_name(draft))
        return false;
    if (exists)
        fchmod(draft->fd, old.st_mode & 0777); /* fails only where files have no modes */
    return true;
}

bool cli_draft_commit(cli_draft *draft) {
    if (fsync(draft->fd) != 0)
        return cli_fail_errno("cannot write");
    if (!cli_may_go_on() || (!*draft->temporary && !give_name(draft)))
        return false;
    if (renameat(draft->folder, draft->temporary, draft->folder, draft->name) != 0)
        return cli_fail_errno("cannot put the file in its place");
    *draft->temporary = '\0';
    /* EINVAL: this file system does not sync folders. */
    return fsync(draft->folder) == 0 || errno == EINVAL ||
           cli_fail_errno("written, but its folder cannot be synced");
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
