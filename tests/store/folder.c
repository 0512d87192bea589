/* What only a folder can hold or suffer: links, FIFOs, a missing mount and a full disk. */
#include "store/kit.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

/* The working folder then has the log in "log", and a file "precious" in "outside". */
static wc_tag enter_scratch(void) {
    wc_tag tag = open_log("log");
    CHECK(chdir(scratch()) == 0 && mkdir("outside", 0700) == 0);
    int fd = open("outside/precious", O_WRONLY | O_CREAT, 0600);
    CHECK(write(fd, "12345678", 8) == 8 && close(fd) == 0);
    return tag;
}

static bool is_precious_whole(void) {
    struct stat file;
    return lstat("outside/precious", &file) == 0 && file.st_size == 8;
}

TEST(a_link_in_a_log_leads_no_request_out_of_it) {
    enter_scratch();
    const char *const links[] = {"log/read", "log/put", "log/replaced", "log/replaced.new"};
    for (size_t i = 0; i < sizeof links / sizeof *links; i++)
        CHECK_EQ(symlink("../outside/precious", links[i]), 0);
    CHECK(link("outside/precious", "log/hard") == 0 && symlink("../outside", "log/hosts") == 0);
    CHECK(strcmp(listed(""), "hard head ") == 0);

    CHECK_FAILS(wc_store_get(&reader, "read", 100, &got, NULL), WCAST_ERR_REFUSED, "read");
    CHECK_OK(wc_store_put(&writer, "put", "x", 1));
    CHECK_OK(wc_store_put(&writer, "hard", "x", 1));
    CHECK_OK(wc_store_replace(&writer, "replaced", "x", 1, NULL));
    CHECK_OK(wc_store_remove(&writer, "read"));
    CHECK(wc_store_get(&reader, "hosts/precious", 100, &got, NULL) != WCAST_OK);
    CHECK(wc_store_put(&writer, "hosts/precious", "x", 1) != WCAST_OK);
    CHECK(wc_store_remove(&writer, "hosts/precious") != WCAST_OK);
    CHECK(is_precious_whole());
}

TEST(a_fifo_or_a_folder_in_an_objects_place_is_refused_without_waiting) {
    enter_scratch();
    CHECK(mkfifo("log/fifo", 0600) == 0 && mkdir("log/folder", 0700) == 0);
    CHECK_FAILS(wc_store_get(&reader, "fifo", 100, &got, NULL), WCAST_ERR_REFUSED, "plain file");
    CHECK_FAILS(wc_store_get(&reader, "folder", 100, &got, NULL), WCAST_ERR_REFUSED, "plain file");
    CHECK_OK(wc_store_put(&writer, "fifo", "x", 1));
    CHECK(has_text("fifo", "x"));
}

TEST(a_replace_clears_what_a_killed_writer_left_and_nothing_else) {
    wc_tag tag = enter_scratch();
    CHECK_OK(wc_store_put(&writer, "pending/weightcast-0123456789abcdef", "x", 1));
    CHECK_OK(wc_store_put(&writer, "pending/notes.txt", "x", 1));
    CHECK_OK(wc_store_replace(&writer, "head", "x", 1, &tag));
    CHECK(strcmp(listed("pending/"), "notes.txt ") == 0);
}

TEST(only_a_new_head_makes_a_log_and_only_where_the_parent_exists) {
    open_stores("log");
    CHECK_FAILS(wc_store_put(&writer, "part", "x", 1), WCAST_ERR_NOT_FOUND, "log's folder");
    CHECK_FAILS(wc_store_replace(&writer, "hosts/1f", "x", 1, NULL), WCAST_ERR_NOT_FOUND, "");
    CHECK_EQ(chdir(scratch()), 0);
    wc_store_close(&writer);
    open_store(&writer, "unmounted/run", "log");
    CHECK_FAILS(wc_store_replace(&writer, "head", "x", 1, &(wc_tag){""}), WCAST_ERR_INVALID,
                "parent does not exist");
    CHECK(access("log", F_OK) != 0 && access("unmounted", F_OK) != 0);
}

TEST(a_full_disk_is_named_and_leaves_the_old_head_and_no_part) {
    static char data[1 << 20];
    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("none", scratch(), "tmpfs", 0, "size=256k") != 0)
        skip("the kernel forbids this process a file system of its own");
    wc_tag tag = open_log("log");
    CHECK_FAILS(wc_store_put(&writer, "part", data, sizeof data), WCAST_ERR_NO_MEMORY, "No space");
    CHECK_FAILS(wc_store_replace(&writer, "head", data, sizeof data, &tag), WCAST_ERR_NO_MEMORY,
                "No space");
    CHECK(has_text("head", "first"));
    CHECK(strcmp(listed(""), "head ") == 0 && !*listed("pending/"));
    CHECK_OK(wc_store_replace(&writer, "head", "x", 1, &tag));
    CHECK_EQ(umount(scratch()), 0);
}
