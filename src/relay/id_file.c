/* Reading and writing an id file. */
#include "relay/id_file.h"

#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TITLE "weightcast nccl\n"

typedef struct contents {
    char title[sizeof TITLE];
    wcast_nccl_id id;
} contents;

/* An id is an address that NCCL will connect to, so only this user's file is believed. */
static wcast_status read_open(int fd, const char *path, wcast_nccl_id *id) {
    struct stat file;
    contents found;
    if (fstat(fd, &file) != 0)
        return wc_fail_errno("cannot examine %s", path);
    if (file.st_uid != geteuid())
        return wc_fail(WCAST_ERR_REFUSED, "%s belongs to another user; choose another path", path);
    if (S_ISREG(file.st_mode) && file.st_size == 0)
        return wc_fail(WCAST_ERR_NOT_FOUND, "%s is empty", path);
    if (!S_ISREG(file.st_mode) || file.st_size != sizeof found ||
        read(fd, &found, sizeof found) != sizeof found ||
        memcmp(found.title, TITLE, sizeof TITLE) != 0)
        return wc_fail(WCAST_ERR_REFUSED, "%s is not an id file; choose another path", path);
    *id = found.id;
    return WCAST_OK;
}

wcast_status wc_id_file_read(const char *path, wcast_nccl_id *id) {
    int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 && (errno == ENOENT || errno == ESTALE))
        return wc_fail(WCAST_ERR_NOT_FOUND, "%s does not exist", path);
    if (fd < 0)
        return wc_fail_errno("cannot open %s", path);
    wcast_status status = read_open(fd, path, id);
    close(fd);
    return status;
}

wcast_status wc_id_file_write(const char *path, const wcast_nccl_id *id) {
    wcast_status status = wc_id_file_read(path, &(wcast_nccl_id){0});
    if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND)
        return status;
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return wc_fail_errno("cannot write %s", path);
    contents fresh = {TITLE, *id};
    bool written = write(fd, &fresh, sizeof fresh) == sizeof fresh;
    if (close(fd) == 0 && written && rename(draft, path) == 0)
        return WCAST_OK;
    status = wc_fail_errno("cannot write %s", path);
    unlink(draft);
    return status;
}
