/* Files and names that are not a channel's: each is refused with its cause, and left as it is. */
#include "faults/payload.h"
#include "faults/usage.h"

#include "channel/protocol/control.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define SEGMENT WC_FILE_PREFIX CHANNEL
#define ARENA SEGMENT "#1"

static const wcast_tensor scalar = {.name = "x", .dtype = WCAST_FLOAT32};

static void check_cannot_join(const char *name, wcast_status status, const char *cause) {
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_FAILS(wcast_subscriber_open(name, NULL, &subscriber), status, cause);
    CHECK_FAILS(wcast_publisher_attach(name, WCAST_FOREVER, &publisher), status, cause);
}

static void check_refused(const char *name, wcast_status status, const char *cause) {
    wcast_publisher *publisher;
    long files = shared_files();
    check_cannot_join(name, status, cause);
    CHECK_FAILS(wcast_publisher_create(name, &scalar, 1, NULL, &publisher), status, cause);
    CHECK_EQ(shared_files(), files);
}

static void write_at(const char *file, off_t offset, const void *bytes, size_t size) {
    int fd = open(shared_path(file), O_WRONLY | O_CREAT, 0600);
    CHECK_EQ(pwrite(fd, bytes, size, offset), size);
    close(fd);
}

static void check_size_and_remove(const char *file, off_t size) {
    struct stat found;
    CHECK_EQ(stat(shared_path(file), &found), 0);
    CHECK_EQ(found.st_size, size);
    CHECK_EQ(unlink(shared_path(file)), 0);
}

TEST(a_foreign_file_is_refused_and_kept) {
    static const char text[200000] = "someone's notes";
    for (size_t size = 2; size <= sizeof text; size *= 10) {
        write_at(SEGMENT, 0, text, size);
        check_refused(CHANNEL, WCAST_ERR_REFUSED, "is not a weightcast segment");
        check_size_and_remove(SEGMENT, (off_t)size);
    }
}

TEST(a_link_or_a_special_file_is_refused) {
    CHECK_EQ(chdir(shared_path("")), 0);
    write_at("precious", 0, "", 0);
    const char *const targets[] = {"precious", "missing"};
    for (int i = 0; i < 2; i++) {
        CHECK_EQ(symlink(targets[i], SEGMENT), 0);
        check_refused(CHANNEL, WCAST_ERR_REFUSED, "is a link");
        CHECK_EQ(unlink(SEGMENT), 0);
    }
    CHECK_EQ(link("precious", SEGMENT), 0);
    check_refused(CHANNEL, WCAST_ERR_REFUSED, "is a link");
    CHECK(unlink(SEGMENT) == 0 && mkfifo(SEGMENT, 0600) == 0);
    check_refused(CHANNEL, WCAST_ERR_REFUSED, "is not a regular file");
    CHECK(unlink(SEGMENT) == 0 && mkdir(SEGMENT, 0700) == 0);
    check_refused(CHANNEL, WCAST_ERR_REFUSED, "is not a regular file");
    CHECK_EQ(rmdir(SEGMENT), 0);

    wcast_publisher *publisher; /* in the arena's place, it is replaced and not followed */
    CHECK_EQ(symlink("precious", ARENA), 0);
    CHECK_OK(wcast_publisher_create(CHANNEL, &scalar, 1, NULL, &publisher));
    CHECK(unlink(ARENA) == 0 && symlink("precious", ARENA) == 0);
    check_cannot_join(CHANNEL, WCAST_ERR_REFUSED, "is a link");
    CHECK_OK(wcast_publisher_close(publisher));
    check_size_and_remove("precious", 0);
}

/* Leaves a channel's files, held by a lock alone so that they can be cut short. */
static void hold_channel(wc_locks *holder) {
    wc_path path;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(CHANNEL, &scalar, 1, NULL, &publisher));
    CHECK_OK(wc_path_of(CHANNEL, &path));
    CHECK_OK(wc_locks_open(holder, &path, false));
    CHECK_OK(wc_lock(holder, WC_BYTE_LIFETIME, WC_SHARED));
    CHECK_OK(wcast_publisher_close(publisher));
}

/* However damaged, what nobody holds is a leftover like any other. */
static void check_name_comes_free(wc_locks *holder) {
    wcast_publisher *publisher;
    wc_locks_close(holder);
    CHECK_OK(wcast_publisher_create(CHANNEL, &scalar, 1, NULL, &publisher));
    CHECK_OK(wcast_publisher_close(publisher));
}

TEST(another_layout_version_or_kind_is_refused) {
    wc_locks holder;
    const uint64_t later = WC_LAYOUT_VERSION + 1;
    hold_channel(&holder);
    write_at(SEGMENT, offsetof(wc_segment_header, kind), "\033[2Jwithout an end", 16);
    check_refused(CHANNEL, WCAST_ERR_REFUSED, "[2Jwithout an e, not a channel");
    CHECK(!strchr(wcast_last_error(), '\033'));
    write_at(SEGMENT, offsetof(wc_segment_header, layout_version), &later, sizeof later);
    check_refused(CHANNEL, WCAST_ERR_REFUSED, "run the same release");
    check_name_comes_free(&holder);
}

TEST(a_truncated_segment_arena_or_slot_is_refused) {
    wc_locks holder;
    const off_t arena_sizes[] = {sizeof(wc_arena_header) + 16, 2000, 10, 0};
    const off_t segment_sizes[] = {sizeof(wc_segment_header) + sizeof(wc_control) - 1, 4096, 32, 0};
    hold_channel(&holder);
    CHECK_EQ(truncate(shared_path(ARENA ".0"), 4096), 0);
    check_cannot_join(CHANNEL, WCAST_ERR_REFUSED, "truncated");
    for (size_t i = 0; i < sizeof arena_sizes / sizeof *arena_sizes; i++) {
        CHECK_EQ(truncate(shared_path(ARENA), arena_sizes[i]), 0);
        check_cannot_join(CHANNEL, WCAST_ERR_REFUSED, "truncated");
    }
    for (size_t i = 0; i < sizeof segment_sizes / sizeof *segment_sizes; i++) {
        CHECK_EQ(truncate(shared_path(SEGMENT), segment_sizes[i]), 0);
        check_refused(CHANNEL, WCAST_ERR_REFUSED, "truncated");
    }
    check_name_comes_free(&holder);
}

TEST(claims_that_nobody_holds_do_not_stop_a_publisher) {
    payload weights = payload_create(WCAST_HOST);
    const uint64_t every_slot = UINT64_MAX;
    wcast_publisher *publisher;
    CHECK_OK(payload_own(&weights, 0, &publisher));
    write_at(SEGMENT, sizeof(wc_segment_header) + offsetof(wc_control, writing), &every_slot,
             sizeof every_slot);
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

TEST(a_name_never_becomes_a_path) {
    const char *const wrong[] = {"../x", "/x", "a/b", "policy#1", "policy@host", "a\nb", "\033[0m"};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        check_refused(wrong[i], WCAST_ERR_INVALID, "may not contain");
        CHECK(!strpbrk(wcast_last_error(), "\n\033"));
    }
    char longest[WCAST_MAX_NAME + 2] = "";
    check_refused(longest, WCAST_ERR_INVALID, "empty");
    check_refused(memset(longest, 'x', WCAST_MAX_NAME + 1), WCAST_ERR_LIMIT, "longer than");

    /* Each of these is a name of its own, though some begin as others do. */
    const char *const right[] = {".", "..", "a", "a.b", "a b", "%s%n", "*", "wéight", longest + 1};
    enum { COUNT = sizeof right / sizeof *right };
    wcast_publisher *publishers[COUNT];
    for (int i = 0; i < COUNT; i++)
        CHECK_OK(wcast_publisher_create(right[i], &scalar, 1, NULL, &publishers[i]));
    for (int i = 0; i < COUNT; i++) {
        /* Each has a segment, an arena, and two slots with their meta. */
        CHECK_EQ(shared_files(), 6 * (COUNT - i));
        CHECK_OK(wcast_publisher_close(publishers[i]));
    }
}

TEST(sizes_that_overflow_are_refused_before_anything_is_made) {
    const int64_t big = INT64_C(1) << 32;
    const int64_t shapes[][3] = {
        {big, big, 1}, {INT64_MAX, 2, 2}, {big, big, 0}, {big, 1 << 13, 1}};
    wcast_tensor huge[] = {{.name = "a", .dtype = WCAST_FLOAT32, .rank = 3},
                           {.name = "b", .dtype = WCAST_FLOAT32, .rank = 3}};
    wcast_publisher *publisher;
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        huge[0].shape = shapes[i];
        CHECK_FAILS(wcast_publisher_create(CHANNEL, huge, 1, NULL, &publisher), WCAST_ERR_LIMIT,
                    "64 TiB");
    }
    huge[0].shape = huge[1].shape = (const int64_t[]){big, 3 << 10, 1};
    CHECK_FAILS(wcast_publisher_create(CHANNEL, huge, 2, NULL, &publisher), WCAST_ERR_LIMIT,
                "together");
    CHECK_FAILS(wcast_publisher_create(CHANNEL, huge, SIZE_MAX, NULL, &publisher), WCAST_ERR_LIMIT,
                "tensors are past the limit");
}
