/* Processes that share only a folder, and folders as small as a container's. */
#include "faults/payload.h"
#include "faults/usage.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PUBLISHED, PINNED, LEARNER_DIES, ACTOR_DIES };

static bool map_to_itself(const char *path, unsigned id) {
    FILE *map = fopen(path, "w");
    return map && (fprintf(map, "%u %u 1", id, id) > 0) + (fclose(map) == 0) == 2;
}

/* As root, or else inside a user namespace. */
static void enter(int namespaces) {
    unsigned user = geteuid(), group = getegid();
    if (unshare(namespaces) == 0)
        return;
    if (unshare(CLONE_NEWUSER | namespaces) != 0)
        skip("the kernel forbids this process new namespaces");
    int fd = open("/proc/self/setgroups", O_WRONLY);
    if (fd < 0 || write(fd, "deny", 4) != 4 || close(fd) != 0 ||
        !map_to_itself("/proc/self/uid_map", user) || !map_to_itself("/proc/self/gid_map", group))
        skip("the kernel gives a user namespace no rights");
}

/* Mounts a private /dev/shm and makes it the folder in use, as it is by default. */
static void mount_shm(const char *options, unsigned long flags) {
    enter(CLONE_NEWNS);
    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("shm", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC | flags, options) != 0)
        skip("the kernel forbids this process to mount a tmpfs");
    setenv("WEIGHTCAST_DIR", "/dev/shm", 1);
}

/* Runs as pid 1 of namespaces of its own, and is killed from outside them when `flag` rises. */
static pid_t contain(void (*part)(void), int flag) {
    pid_t keeper = fork_bound();
    if (keeper != 0)
        return keeper;
    enter(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET);
    long before = flag_value(flag);
    pid_t inmate = fork_bound();
    if (inmate == 0) {
        CHECK_EQ(getpid(), 1);
        part();
        for (;;)
            pause();
    }
    flag_await(flag, before + 1);
    kill_child(inmate);
    _exit(0);
}

static void require_namespaces(void) {
    pid_t child = fork_bound();
    if (child == 0) {
        enter(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET);
        _exit(0);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    if (status != 0)
        skip("no container can be made");
}

/* With two slots and one pinned, its third publish needs the pin gone. */
static void learn(void) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    CHECK_OK(payload_own(&weights, 2, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    flag_raise(PUBLISHED);
    flag_await(PINNED, 1);
    CHECK_OK(payload_publish(&weights, publisher, 2));
    if (flag_value(ACTOR_DIES) == 0)
        CHECK_FAILS(payload_publish(&weights, publisher, 3), WCAST_ERR_TIMEOUT, "pid 1 pins");
    flag_raise(PUBLISHED);
    flag_await(PINNED, 2);
    CHECK_OK(payload_publish(&weights, publisher, 3));
    flag_raise(PUBLISHED);
}

static void pin(void) {
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_EQ(payload_read(snapshot->tensors), snapshot->version.step);
    flag_raise(PINNED);
}

TEST(containers_in_which_everyone_is_pid_1_tell_the_living_from_the_dead) {
    require_namespaces();
    payload weights = payload_create(WCAST_HOST);
    wcast_subscriber *subscriber;
    wcast_publisher *rival;
    pid_t learner = contain(learn, LEARNER_DIES);
    flag_await(PUBLISHED, 1);
    pid_t actor = contain(pin, ACTOR_DIES);
    flag_await(PUBLISHED, 2);
    flag_raise(ACTOR_DIES);
    join_child(actor);
    flag_raise(PINNED);
    flag_await(PUBLISHED, 3);

    CHECK_FAILS(payload_own(&weights, 2, &rival), WCAST_ERR_EXISTS, "lives");
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_EQ(payload_pull(&weights, subscriber), 3);
    for (int life = 1; life <= 2; life++) {
        flag_raise(LEARNER_DIES);
        CHECK_FAILS(wcast_subscriber_wait(subscriber, NULL, WCAST_FOREVER, NULL),
                    WCAST_ERR_PEER_LOST, "died");
        join_child(learner);
        if (life == 1) {
            learner = contain(learn, LEARNER_DIES);
            flag_await(PUBLISHED, 6);
        }
        CHECK_EQ(payload_pull(&weights, subscriber), 6);
    }
    CHECK_OK(wcast_subscriber_close(subscriber));
    payload_free(&weights);
}

TEST(a_model_too_large_for_dev_shm_is_refused_with_the_sizes_and_the_remedy) {
    mount_shm("size=64m", 0);
    unsetenv("WEIGHTCAST_DIR");
    const int64_t length = 40 << 20;
    const wcast_tensor large = {.name = "w", .dtype = WCAST_UINT8, .rank = 1, .shape = &length};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    wcast_publisher *publisher;
    CHECK_FAILS(wcast_publisher_create(CHANNEL, &large, 1, NULL, &publisher), WCAST_ERR_NO_MEMORY,
                "/dev/shm/weightcast.policy needs 83886080 bytes and 6");
    CHECK(strstr(wcast_last_error(), "--shm-size") && strstr(wcast_last_error(), "fewer slots"));
    setenv("WEIGHTCAST_DIR", "/dev/shm", 1);
    CHECK_EQ(shared_files(), 0);
    options.slots = 1;
    CHECK_OK(wcast_publisher_create(CHANNEL, &large, 1, &options, &publisher));
    CHECK_OK(wcast_publisher_close(publisher));
}

TEST(meta_can_be_published_once_the_folder_is_full) {
    mount_shm("size=16m", 0);
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_OK(payload_own(&weights, 0, &publisher));
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    static char meta[WCAST_MAX_META + 1];
    int filler = open("/dev/shm/filler", O_WRONLY | O_CREAT, 0600);
    CHECK(filler >= 0);
    while (write(filler, meta, sizeof meta) > 0)
        continue;
    CHECK_EQ(errno, ENOSPC);
    for (int version = 1; version <= 3; version++) {
        wcast_publish_options options = payload_change(&weights, PAYLOAD_ALL, version);
        options.meta = memset(meta, '0' + version, WCAST_MAX_META);
        CHECK_OK(
            wcast_publisher_publish(publisher, weights.tensors, PAYLOAD_TENSORS, &options, NULL));
        CHECK_EQ(payload_pull(&weights, subscriber), version);
        CHECK(strcmp(wcast_subscriber_meta(subscriber), meta) == 0);
    }
    CHECK_EQ(close(filler), 0);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

static wcast_status create_pool(const char *name, int64_t size_bytes, wcast_pool **pool) {
    wcast_tensor bytes = {.name = "x", .dtype = WCAST_UINT8, .rank = 1, .shape = &size_bytes};
    return wcast_pool_create(name, &bytes, 1, NULL, pool);
}

/* Among this many live objects, a create that had room would not yet look for the dead again. */
TEST(a_create_that_lacks_room_takes_that_of_the_dead) {
    enum { LIVE = 64, SET_BYTES = 8 << 20 };
    mount_shm("size=64m", 0);
    wcast_pool *large, *live[LIVE];
    pid_t child = fork_bound();
    if (child == 0) {
        CHECK_OK(create_pool("earlier", SET_BYTES, &large));
        flag_raise(PUBLISHED);
        pause();
    }
    flag_await(PUBLISHED, 1);
    for (int i = 0; i < LIVE; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        CHECK_OK(create_pool(name, 1, &live[i]));
    }
    CHECK_FAILS(create_pool("later", SET_BYTES, &large), WCAST_ERR_NO_MEMORY, "are free");
    kill_child(child);
    CHECK_OK(create_pool("later", SET_BYTES, &large));
    CHECK_OK(wcast_pool_close(large));
    for (int i = 0; i < LIVE; i++)
        CHECK_OK(wcast_pool_close(live[i]));
}

static void fill_the_folder(void) {
    static const char page[4096];
    int fd = open("/dev/shm/ballast", O_WRONLY | O_CREAT, 0600);
    while (write(fd, page, sizeof page) > 0) {
    }
    CHECK_EQ(errno, ENOSPC);
    close(fd);
}

/* Both slots are pinned, and no third can be had while `shortage` lasts. */
static void check_waits_and_says_why(void (*shortage)(void), void (*relief)(void),
                                     const char *why) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    const wcast_snapshot *held;
    CHECK_OK(payload_own(&weights, 0, &publisher));
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &held));
    CHECK_OK(payload_publish(&weights, publisher, 2));
    shortage();
    CHECK_FAILS(payload_publish(&weights, publisher, 3), WCAST_ERR_TIMEOUT, why);
    CHECK_EQ(payload_pull(&weights, subscriber), 2);
    relief();
    CHECK_OK(payload_publish(&weights, publisher, 3));
    CHECK_EQ(payload_pull(&weights, subscriber), 3);
    CHECK_OK(wcast_snapshot_release(held, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

static void empty_the_folder(void) {
    CHECK_EQ(unlink("/dev/shm/ballast"), 0);
}

TEST(a_publish_without_room_for_another_slot_waits_and_loses_nothing) {
    mount_shm("size=2m", 0);
    check_waits_and_says_why(fill_the_folder, empty_the_folder,
                             "the 0 that are free in the folder");
}

/* Writes a file of each of the two cgroup interfaces. */
static void put_cgroup(const char *unified, const char *legacy, const char *text) {
    for (const char *const *path = (const char *[]){unified, legacy, NULL}; *path; path++) {
        FILE *file = fopen(*path, "w");
        CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
    }
}

static void near_the_limit(void) {
    put_cgroup("memory.max", "memory/memory.limit_in_bytes", "900000100\n");
    put_cgroup("memory.current", "memory/memory.usage_in_bytes", "900000000\n");
}

static void find_it_is_mostly_cache(void) {
    put_cgroup("memory.stat", "memory/memory.stat",
               "anon 5\ninactive_file 800000000\ntotal_inactive_file 800000000\n");
}

TEST(a_slot_is_not_added_near_the_cgroups_limit) {
    mount_shm("size=2m", 0);
    if (mount("cgroups", "/sys/fs/cgroup", "tmpfs", 0, NULL) != 0)
        skip("there is no /sys/fs/cgroup to mount over");
    CHECK(chdir("/sys/fs/cgroup") == 0 && mkdir("memory", 0700) == 0);
    check_waits_and_says_why(near_the_limit, find_it_is_mostly_cache,
                             "the 100 that are free under the cgroup's limit");
}

TEST(a_folder_that_fills_up_later_stops_neither_publishes_nor_a_restart) {
    mount_shm("size=2m", 0);
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_OK(payload_own(&weights, 3, &publisher));
    fill_the_folder();
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_FAILS(payload_own(&weights, 4, &publisher), WCAST_ERR_NO_MEMORY, "and 0 are free");
    CHECK_EQ(payload_pull(&weights, subscriber), 1);
    CHECK_OK(payload_own(&weights, 3, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 2));
    CHECK_EQ(payload_pull(&weights, subscriber), 2);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_EQ(shared_files(), 1);
    payload_free(&weights);
}

static void check_cannot_create(wcast_status status, const char *text, long files) {
    payload weights = payload_create(WCAST_HOST);
    wcast_publisher *publisher;
    CHECK_FAILS(payload_own(&weights, 0, &publisher), status, text);
    CHECK_EQ(shared_files(), files);
    payload_free(&weights);
}

TEST(a_folder_that_is_full_already_gets_the_same_advice) {
    mount_shm("size=64k", 0);
    check_cannot_create(WCAST_ERR_NO_MEMORY, "--shm-size", 0);
    fill_the_folder();
    check_cannot_create(WCAST_ERR_NO_MEMORY, "--shm-size", 1);
}

TEST(a_folder_without_room_for_more_files_is_an_error) {
    mount_shm("nr_inodes=2", 0);
    check_cannot_create(WCAST_ERR_NO_MEMORY, "No space left", 0);
}

TEST(a_read_only_folder_is_an_error) {
    mount_shm("", MS_RDONLY);
    check_cannot_create(WCAST_ERR_SYSTEM, "Read-only file system", 0);
}
