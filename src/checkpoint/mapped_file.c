/* Maps files, and says what is wrong with a path that is not one. */
#include "checkpoint/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

wcast_status wc_mapped_file_map(wc_mapped_file *mapping, int fd) {
    *mapping = (wc_mapped_file){"", 0};
    struct stat file;
    if (fstat(fd, &file) != 0)
        return wc_fail_errno("cannot examine it");
    if (S_ISDIR(file.st_mode))
        return wc_fail(WCAST_ERR_REFUSED, "it is a folder, not a file");
    if (!S_ISREG(file.st_mode))
        return wc_fail(WCAST_ERR_REFUSED, "it is a pipe or a device; save it as a file first");
    if (file.st_size == 0)
        return WCAST_OK;
    void *bytes = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return wc_fail_errno("cannot map it");
    *mapping = (wc_mapped_file){bytes, (size_t)file.st_size};
    return WCAST_OK;
}

wcast_status wc_mapped_file_open(wc_mapped_file *mapping, const char *path) {
    *mapping = (wc_mapped_file){"", 0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block the open */
    int error = errno;
    struct stat file;
    if (fd < 0 && error == ENOENT && lstat(path, &file) == 0)
        return wc_fail(WCAST_ERR_NOT_FOUND, "it is a symbolic link to a file that is gone");
    if (fd < 0)
        return wc_fail(error == ENOENT ? WCAST_ERR_NOT_FOUND : WCAST_ERR_SYSTEM, "%s",
                       strerror(error));
    wcast_status status = wc_mapped_file_map(mapping, fd);
    close(fd);
    return status;
}

void wc_mapped_file_close(wc_mapped_file *mapping) {
    if (mapping->size > 0)
        munmap((void *)mapping->bytes, mapping->size);
    *mapping = (wc_mapped_file){0};
}

/* A message has a limited size, so of a long path only the end is shown. */
wcast_status wc_about_path(wcast_status status, const char *path) {
    enum { SHOWN_BYTES = 300 };
    size_t length = strlen(path), skipped = length > SHOWN_BYTES ? length - SHOWN_BYTES : 0;
    if (status != WCAST_OK)
        wc_set_message("%s%s: %s", skipped ? "..." : "", path + skipped, wcast_last_error());
    return status;
}
