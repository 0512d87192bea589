/* Maps files, and says what is wrong with a path that is not one. */
#include "checkpoint/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/support/error.h"

bool wc_mapped_file_map(wc_mapped_file *mapping, int fd) {
    *mapping = (wc_mapped_file){"", 0};
    struct stat status;
    if (fstat(fd, &status) != 0)
        return cli_fail_errno("cannot examine it");
    if (S_ISDIR(status.st_mode))
        return cli_fail("it is a folder, not a file");
    if (!S_ISREG(status.st_mode))
        return cli_fail("it is a pipe or a device; save it as a file first");
    if (status.st_size == 0)
        return true;
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return cli_fail_errno("cannot map it");
    *mapping = (wc_mapped_file){bytes, (size_t)status.st_size};
    return true;
}

bool wc_mapped_file_open(wc_mapped_file *mapping, const char *path) {
    *mapping = (wc_mapped_file){"", 0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block the open */
    int error = errno;
    struct stat status;
    if (fd < 0 && error == ENOENT && lstat(path, &status) == 0)
        return cli_fail("it is a symbolic link to a file that is gone");
    if (fd < 0)
        return cli_fail("%s", strerror(error));
    bool ok = wc_mapped_file_map(mapping, fd);
    close(fd);
    return ok;
}

void wc_mapped_file_close(wc_mapped_file *mapping) {
    if (mapping->size > 0)
        munmap((void *)mapping->bytes, mapping->size);
    *mapping = (wc_mapped_file){0};
}
