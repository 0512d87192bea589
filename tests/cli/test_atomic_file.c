/* A file replaces its file whole or leaves no trace, with and without unnamed files. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/support/atomic_file.h"
#include "cli/support/progress.h"
#include "cli/support/stop.h"
#include "files.h"

static bool lacks_unnamed_files; /* as NFS does */

int __real_openat(int folder, const char *path, int flags, mode_t mode);
int __wrap_openat(int folder, const char *path, int flags, mode_t mode);

int __wrap_openat(int folder, const char *path, int flags, mode_t mode) {
    if (!lacks_unnamed_files || (flags & O_TMPFILE) != O_TMPFILE)
        return __real_openat(folder, path, flags, mode);
    errno = EOPNOTSUPP;
    return -1;
}

static void begin(cli_atomic_file *file, const char *path) {
    write_file("file", "old", 3);
    CHECK_EQ(chmod("file", 0640), 0);
    CHECK_CLI(cli_atomic_file_open(file, path));
    CHECK_EQ(*file->temporary != '\0', lacks_unnamed_files);
    CHECK_EQ(write(file->fd, "newer", 5), 5);
    check_file_holds("file", "old");
}

static void end(cli_atomic_file *file, const char *text) {
    cli_atomic_file_close(file);
    check_file_holds("file", text);
    struct stat status;
    CHECK(stat("file", &status) == 0 && (status.st_mode & 0777) == 0640);
    CHECK_EQ(unlink("file"), 0);
}

TEST(a_commit_replaces_the_file_behind_a_link_and_keeps_its_mode) {
    enter_scratch();
    CHECK_EQ(symlink("file", "link"), 0);
    for (int i = 0; i < 2; i++, lacks_unnamed_files = true) {
        cli_atomic_file file;
        begin(&file, "link");
        CHECK_CLI(cli_atomic_file_commit(&file));
        end(&file, "newer");
    }
    CHECK_EQ(unlink("link"), 0);
}

TEST(a_signal_ends_the_writing_and_keeps_the_old_file) {
    enter_scratch();
    CHECK_CLI(cli_catch_stop(false));
    CHECK_EQ(raise(SIGTERM), 0);
    for (int i = 0; i < 2; i++, lacks_unnamed_files = true) {
        cli_atomic_file file;
        begin(&file, "file");
        CHECK_FAILS(
            wc_safetensors_write(file.fd, NULL, 0, &(wcast_version){0}, NULL, cli_progress_add),
            WCAST_ERR_INTERRUPTED, "interrupted");
        CHECK_CLI_FAILS(cli_atomic_file_commit(&file), "interrupted");
        end(&file, "old");
    }
}
