/* A memory limit, past which the kernel would kill the learner. The program is linked with a
 * wrapped fopen, so the library reads the files that a test has made and not the machine's. */
#include "faults/payload.h"
#include "faults/usage.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

typedef struct fake_file {
    const char *path, *text;
} fake_file;

/* The job's cgroup has no limit, and its parent has one of 1,000 MiB, of which 20 are free. */
static fake_file unified[] = {
    {"/proc/self/cgroup", "0::/pod/job\n"},
    {"/sys/fs/cgroup/pod/memory.stat", "anon 5\nshmem 900000000\n"},
    {"/sys/fs/cgroup/pod/memory.max", "1048576000\n"},
    {"/sys/fs/cgroup/pod/memory.current", "1027604480\n"},
    {"/sys/fs/cgroup/pod/job/memory.max", "max\n"},
    {"/sys/fs/cgroup/pod/job/memory.current", "1000\n"},
    {0},
};
static fake_file legacy[] = {
    {"/proc/self/cgroup", "5:devices:/\n4:memory:/pod/job\n0::/\n"},
    {"/sys/fs/cgroup/memory/pod/memory.stat", "active_file 900000000\ntotal_shmem 900000000\n"},
    {"/sys/fs/cgroup/memory/pod/memory.limit_in_bytes", "1048576000\n"},
    {"/sys/fs/cgroup/memory/pod/memory.usage_in_bytes", "1027604480\n"},
    {0},
};
static fake_file small_machine[] = {
    {"/proc/meminfo", "MemTotal:     9000000 kB\nMemAvailable:   20480 kB\n"},
    {0},
};
static fake_file unlimited[] = {{0}};
enum { STAT_FILE = 1 };

static fake_file *_Atomic files = unlimited;

FILE *__real_fopen(const char *path, const char *mode);
/* Under a sanitizer the linker wraps the simulator's calls too, and so needs this exported. */
__attribute__((visibility("default"))) FILE *__wrap_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode) {
    for (const fake_file *file = files; file->path; file++)
        if (strcmp(file->path, path) == 0)
            return fmemopen((void *)file->text, strlen(file->text), "r");
    bool is_bound = strstr(path, "cgroup") || strstr(path, "meminfo");
    return is_bound ? NULL : __real_fopen(path, mode);
}

static wcast_status create(int64_t size_bytes, wcast_device memory, wcast_publisher **publisher) {
    const wcast_tensor bytes = {.name = "w", .dtype = WCAST_UINT8, .rank = 1, .shape = &size_bytes};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    return wcast_publisher_create(CHANNEL, &bytes, 1, &options, publisher);
}

static void check_fits(int64_t size_bytes) {
    wcast_publisher *publisher;
    CHECK_OK(create(size_bytes, WCAST_HOST, &publisher));
    CHECK_OK(wcast_publisher_close(publisher));
}

static void check_refused(int64_t size_bytes, const char *why) {
    wcast_publisher *publisher;
    CHECK_FAILS(create(size_bytes, WCAST_HOST, &publisher), WCAST_ERR_NO_MEMORY, why);
    CHECK_EQ(shared_files(), 0);
}

TEST(the_first_slots_are_refused_past_a_limit_on_memory) {
    for (fake_file **each = (fake_file *[]){unified, legacy, NULL}; *each; each++) {
        files = *each;
        check_refused(11 * MIB, "23068672 bytes and 20971520 are free under the cgroup's limit");
        check_refused(10 * MIB, "must stay free");
        check_fits(9 * MIB);
    }
    files = small_machine;
    check_refused(11 * MIB, "20971520 are free on the machine");
    check_fits(9 * MIB);
}

TEST(file_cache_counts_as_free_whether_it_is_active_or_not) {
    unified[STAT_FILE].text = "inactive_file 1048576\nactive_file 9437184\n";
    legacy[STAT_FILE].text = "total_inactive_file 1048576\ntotal_active_file 9437184\n";
    for (fake_file **each = (fake_file *[]){unified, legacy, NULL}; *each; each++) {
        files = *each;
        check_refused(16 * MIB, "31457280 are free");
        check_fits(14 * MIB);
    }
}

TEST(a_limit_above_the_levels_that_are_mounted_counts) {
    static fake_file container[] = {
        {"/proc/self/cgroup", "4:memory:/pod/job\n"},
        {"/sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 1038090240\n"},
        {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"},
        {"/sys/fs/cgroup/memory/memory.usage_in_bytes", "1027604480\n"},
        {0},
    };
    files = container;
    check_refused(6 * MIB, "10485760 are free under the cgroup's limit");
}

TEST(a_pool_is_refused_past_the_limit) {
    const int64_t length = 21 * MIB;
    const wcast_tensor bytes = {.name = "x", .dtype = WCAST_UINT8, .rank = 1, .shape = &length};
    wcast_pool *pool;
    files = unified;
    CHECK_FAILS(wcast_pool_create("pool", &bytes, 1, NULL, &pool), WCAST_ERR_NO_MEMORY, "cgroup");
}

static void publish_in_place(wcast_publisher *publisher) {
    const wcast_tensor *slot;
    size_t count;
    CHECK_OK(wcast_publisher_claim(publisher, NULL, &slot, &count));
    CHECK_OK(wcast_publisher_commit(publisher, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
}

static wcast_status subscribe(wcast_device device, int64_t timeout_ns, wcast_subscriber **out) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = device;
    options.timeout_ns = timeout_ns;
    return wcast_subscriber_open(CHANNEL, &options, out);
}

TEST(an_actor_whose_host_mirror_would_pass_the_limit_gets_the_error) {
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    require_gpus(1);
    files = unified;
    CHECK_OK(create(11 * MIB, test_device(), &publisher));
    publish_in_place(publisher);
    CHECK_FAILS(subscribe(WCAST_HOST, WCAST_FOREVER, &subscriber), WCAST_ERR_NO_MEMORY,
                "under the cgroup's limit");
    wcast_status status = subscribe(WCAST_HOST, 0, &subscriber); /* too soon for a new answer */
    CHECK(status != WCAST_OK && strstr(wcast_last_error(), "under the cgroup's limit"));
    publish_in_place(publisher);
    files = unlimited;
    while ((status = subscribe(WCAST_HOST, WCAST_FOREVER, &subscriber)) != WCAST_OK)
        CHECK_EQ(status, WCAST_ERR_NO_MEMORY); /* the answer to that last request */
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
}

TEST(a_close_that_cannot_move_the_last_version_to_the_host_says_so) {
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    require_gpus(1);
    files = unified;
    CHECK_OK(create(21 * MIB, test_device(), &publisher));
    CHECK_OK(subscribe(test_device(), 0, &subscriber));
    publish_in_place(publisher);
    CHECK_FAILS(wcast_publisher_close(publisher), WCAST_ERR_NO_MEMORY,
                "version 1, which a reader still needs, could not be moved to host memory");
    CHECK(strstr(wcast_last_error(), "under the cgroup's limit"));
    bool more;
    CHECK_FAILS(wcast_subscriber_follow(subscriber, &(wcast_version){0}, NULL, &more),
                WCAST_ERR_PEER_LOST, "can no longer be read");
    CHECK_OK(wcast_subscriber_close(subscriber));
}

TEST(a_close_has_nothing_to_report_if_the_host_mirror_has_the_last_version) {
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot;
    require_gpus(1);
    CHECK_OK(create(21 * MIB, test_device(), &publisher));
    CHECK_OK(subscribe(WCAST_HOST, WCAST_FOREVER, &subscriber));
    publish_in_place(publisher);
    files = unified;
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_EQ(snapshot->version.number, 1);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
}

static void check_read_faults_in_a_child(const wcast_tensor *tensor) {
    pid_t child = fork_bound();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        _exit(*(volatile char *)tensor->data);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

TEST(a_fork_with_no_room_for_a_copy_spares_the_parent_and_hides_the_version_from_the_child) {
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot;
    const wcast_window *window;
    CHECK_OK(create(21 * MIB, WCAST_HOST, &publisher));
    publish_in_place(publisher);
    CHECK_OK(subscribe(WCAST_HOST, 0, &subscriber));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_OK(wcast_window_open(subscriber, NULL, 0, &window));
    CHECK_OK(wcast_window_show(window, snapshot));
    files = unified;
    CHECK_FAILS(wcast_window_detach(window), WCAST_ERR_NO_MEMORY, "under the cgroup's limit");
    CHECK_FAILS(wcast_window_detach(NULL), WCAST_ERR_INVALID, "NULL");
    check_read_faults_in_a_child(snapshot->tensors);
    check_read_faults_in_a_child(window->tensors);
    CHECK(strstr(wcast_last_error(), "NULL")); /* a fork leaves the thread's message alone */
    CHECK(window->is_shared && *(char *)window->tensors[0].data == 0);

    pid_t child = fork_bound();
    if (child == 0) { /* its window is good again with a snapshot of its own */
        CHECK_FAILS(wcast_window_detach(window), WCAST_ERR_NO_MEMORY, "was forked");
        CHECK_OK(subscribe(WCAST_HOST, 0, &subscriber));
        CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
        CHECK_OK(wcast_window_show(window, snapshot));
        files = unlimited;
        CHECK_OK(wcast_window_detach(window));
        _exit(*(volatile char *)window->tensors[0].data);
    }
    join_child(child);
    wcast_window_close(window);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
}
