/* A file replaces its file whole or leaves no trace, with and without unnamed files. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>
#include <weightcast/checkpoint.h>
#include <weightcast/publisher.h>

#include "checkpoint/atomic_file.h"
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

static void begin(wc_atomic_file *file, const char *path) {
    write_file("file", "old", 3);
    CHECK_EQ(chmod("file", 0640), 0);
    CHECK_OK(wc_atomic_file_open(file, path));
    CHECK_EQ(*file->temporary != '\0', lacks_unnamed_files);
    CHECK_EQ(write(file->fd, "newer", 5), 5);
    check_file_holds("file", "old");
}

static void end(wc_atomic_file *file, const char *text) {
    wc_atomic_file_close(file);
    check_file_holds("file", text);
    struct stat status;
    CHECK(stat("file", &status) == 0 && (status.st_mode & 0777) == 0640);
    CHECK_EQ(unlink("file"), 0);
}

TEST(a_commit_replaces_the_file_behind_a_link_and_keeps_its_mode) {
    enter_scratch();
    CHECK_EQ(symlink("file", "link"), 0);
    for (int i = 0; i < 2; i++, lacks_unnamed_files = true) {
        wc_atomic_file file;
        begin(&file, "link");
        CHECK_OK(wc_atomic_file_commit(&file));
        end(&file, "newer");
    }
    CHECK_EQ(unlink("link"), 0);
}

TEST(a_signal_prevents_the_commit_and_keeps_the_old_file) {
    enter_scratch();
    CHECK_CLI(cli_catch_stop(false));
    CHECK_EQ(raise(SIGTERM), 0);
    for (int i = 0; i < 2; i++, lacks_unnamed_files = true) {
        wc_atomic_file file;
        begin(&file, "file");
        CHECK_FAILS(wc_atomic_file_commit(&file), WCAST_ERR_INTERRUPTED, "interrupted");
        end(&file, "old");
    }
}

typedef struct watcher {
    wcast_save_stage stage;
    wcast_progress progress;
} watcher;

static void watch(wcast_save_stage stage, const wcast_progress *progress, void *last) {
    *(watcher *)last = (watcher){stage, *progress};
}

static bool always(void *context __attribute__((unused))) {
    return true;
}

TEST(an_interrupt_ends_a_large_save_in_the_middle) {
    static char data[40 << 20];
    const wcast_tensor tensor = {"large", data, WCAST_UINT8, 1, .shape = (int64_t[]){sizeof data}};
    wcast_publisher_options one_slot = WCAST_PUBLISHER_OPTIONS_INIT;
    one_slot.slots = 1;
    wcast_publisher *publisher = NULL;
    enter_scratch();
    CHECK_OK(wcast_publisher_create("policy", &tensor, 1, &one_slot, &publisher));
    CHECK_OK(wcast_publisher_publish(publisher, &tensor, 1, NULL, NULL));
    watcher last = {0};
    wcast_save_options options = WCAST_SAVE_OPTIONS_INIT;
    options.on_progress = watch;
    options.context = &last;
    wcast_set_interrupt_check(always, NULL);
    CHECK_FAILS(wcast_save("policy", "file", &options, NULL), WCAST_ERR_INTERRUPTED, "interrupted");
    wcast_set_interrupt_check(NULL, NULL);
    CHECK(last.stage == WCAST_SAVE_WRITING && last.progress.total_bytes == sizeof data);
    CHECK(last.progress.done_bytes < sizeof data / 2);
    CHECK_EQ(access("file", F_OK), -1);
    CHECK_OK(wcast_publisher_close(publisher));
}
