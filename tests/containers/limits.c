/* Resource limits, and other users. */
#include "faults/payload.h"
#include "faults/usage.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { NOBODY = 65534 };

/* Returns the limit that it replaces. */
static rlim_t limit(int resource, rlim_t value) {
    struct rlimit before;
    CHECK_EQ(getrlimit(resource, &before), 0);
    CHECK_EQ(setrlimit(resource, &(struct rlimit){value, before.rlim_max}), 0);
    return before.rlim_cur;
}

/* Leaves room for that many more, and returns the old limit. */
static rlim_t allow_descriptors(int count) {
    int first_refused = 0;
    for (; count > 0 || fcntl(first_refused, F_GETFD) >= 0; first_refused++)
        count -= fcntl(first_refused, F_GETFD) < 0;
    return limit(RLIMIT_NOFILE, (rlim_t)first_refused);
}

TEST(a_handle_keeps_one_descriptor_and_needs_one_more_to_open) {
    payload weights = payload_create(WCAST_HOST);
    usage before = usage_now();
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    rlim_t usual = allow_descriptors(0);
    for (int room = 0; room < 2; room++) {
        allow_descriptors(room);
        CHECK_FAILS(payload_own(&weights, 0, &publisher), WCAST_ERR_SYSTEM, "Too many open files");
    }
    allow_descriptors(2);
    CHECK_OK(payload_own(&weights, 0, &publisher));
    for (int room = 0; room < 2; room++) {
        allow_descriptors(room);
        CHECK_FAILS(wcast_subscriber_open(CHANNEL, NULL, &subscriber), WCAST_ERR_SYSTEM,
                    "Too many open files");
    }
    allow_descriptors(2);
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));

    allow_descriptors(0);
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_EQ(payload_pull(&weights, subscriber), 1);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    limit(RLIMIT_NOFILE, usual);
    check_usage(before);
    payload_free(&weights);
}

TEST(a_file_size_limit_is_an_error_and_no_signal) {
    const int64_t length = 1 << 20;
    const wcast_tensor large = {.name = "w", .dtype = WCAST_UINT8, .rank = 1, .shape = &length};
    wcast_publisher *publisher;
    const rlim_t limits[] = {0, 4096, 200000}; /* the last is enough for all but a slot */
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        rlim_t usual = limit(RLIMIT_FSIZE, limits[i]);
        wcast_status status = wcast_publisher_create(CHANNEL, &large, 1, NULL, &publisher);
        limit(RLIMIT_FSIZE, usual);
        CHECK_FAILS(status, WCAST_ERR_NO_MEMORY, "ulimit -f");
        CHECK_EQ(shared_files(), 0);
    }
}

TEST(files_are_private_whatever_the_umask) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    struct stat segment, data_file;
    umask(0);
    CHECK_OK(payload_own(&weights, 0, &publisher));
    CHECK_EQ(stat(shared_path("weightcast.policy"), &segment), 0);
    CHECK_EQ(stat(shared_path("weightcast.policy#1"), &data_file), 0);
    CHECK_EQ((segment.st_mode | data_file.st_mode) & 07777, 0600);
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

static void check_refused_as_another_users(payload *weights) {
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_FAILS(payload_own(weights, 0, &publisher), WCAST_ERR_REFUSED, "another user");
    CHECK_FAILS(wcast_publisher_attach(CHANNEL, 0, &publisher), WCAST_ERR_REFUSED, "another user");
    CHECK_FAILS(wcast_subscriber_open(CHANNEL, NULL, &subscriber), WCAST_ERR_REFUSED,
                "another user");
}

/* Each way round: root could open the other's file, and the other cannot open root's. */
TEST(another_users_channel_is_refused_and_left_alone) {
    CHECK_EQ(chmod(shared_path(""), 01777), 0);
    if (geteuid() != 0 || seteuid(NOBODY) != 0)
        skip("only root can act as another user");
    payload weights = payload_create(WCAST_HOST);
    const uid_t users[] = {NOBODY, 0, NOBODY};
    for (int i = 0; i < 2; i++) {
        wcast_publisher *publisher;
        wcast_subscriber *subscriber;
        CHECK_OK(payload_own(&weights, 0, &publisher));
        CHECK_OK(payload_publish(&weights, publisher, 1));
        CHECK_EQ(seteuid(users[i + 1]), 0);
        check_refused_as_another_users(&weights);
        CHECK_EQ(seteuid(users[i]), 0);
        CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
        CHECK_EQ(payload_pull(&weights, subscriber), 1);
        CHECK_OK(wcast_subscriber_close(subscriber));
        CHECK_OK(wcast_publisher_close(publisher));
        CHECK_EQ(seteuid(0), 0);
    }
    payload_free(&weights);
}
