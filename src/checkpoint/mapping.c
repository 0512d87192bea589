/* Maps files, and says what is wrong with a path that is not one. */
#include "checkpoint/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/support/error.h"

bool cli_map(cli_mapping *mapping, int fd) {
    *mapping = (cli_mapping){"", 0};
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
    *mapping = (cli_mapping){bytes, (size_t)status.st_size};
    return true;
}

bool cli_map_path(cli_mapping *mapping, const char *path) {
    *mapping = (cli_mapping){"", 0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block the open */
    int error = errno;
    struct stat status;
    if (fd < 0 && error == ENOENT && lstat(path, &status) == 0)
        return cli_fail("it is a symbolic link to a file that is gone");
    if (fd < 0)
        return cli_fail("%s", strerror(error));
    bool ok = cli_map(mapping, fd);
    close(fd);
    return ok;
}

void cli_unmap(cli_mapping *mapping) {
    if (mapping->size > 0)
        munmap((void *)mapping->bytes, mapping->size);
    *mapping = (cli_mapping){0};
}
