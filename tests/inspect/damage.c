/* The figures of a reducer, a pool and a batcher, read while their files are damaged. Each word of
 * the parts that say where things lie is replaced in turn, and each file is cut short. Reading must
 * then give figures that add up, or refuse with a message, and it must never write. */
#include "channel/protocol/control.h"
#include "support/check.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define NAME "damaged"

enum { PAGE_BYTES = 4096 };

static float value;
static const wcast_tensor tensor = {.name = "x", .data = &value, .dtype = WCAST_FLOAT32};

static void check_figures(const wcast_stats *stats) {
    const wcast_pool_stats *pool = stats->pool;
    if (pool)
        CHECK_EQ(pool->free + pool->held + pool->sent + pool->queued, pool->sets);
    for (const wcast_holder_stats *each = pool ? pool->holders : NULL; each; each = each->next)
        CHECK(each->sets > 0 && each->sets <= pool->sets);
    const wcast_label_stats *labels = stats->batcher ? stats->batcher->labels : NULL;
    for (const wcast_label_stats *each = labels; each; each = each->next) {
        CHECK(strlen(each->name) <= WCAST_MAX_LABEL_NAME && each->longest_wait_ns >= 0);
        CHECK(each->spare_buffers <= WCAST_MAX_SPARE_BUFFERS);
        CHECK(each == labels || strcmp(each->name, labels->name) != 0);
    }
    if (stats->reducer)
        CHECK(*stats->reducer->reduction && stats->reducer->pending <= stats->reducer->max_workers);
}

static bool is_refused(void) {
    const wcast_stats *stats;
    wcast_status status = wcast_stats_read(NAME, &stats);
    if (status == WCAST_OK)
        check_figures(stats);
    else
        CHECK_FAILS(status, WCAST_ERR_REFUSED, NAME);
    wcast_stats_free(stats);
    return status != WCAST_OK;
}

static int open_file(const char *suffix) {
    char path[256];
    snprintf(path, sizeof path, "%s/weightcast." NAME "%s", getenv("WEIGHTCAST_DIR"), suffix);
    int fd = open(path, O_RDWR);
    CHECK(fd >= 0);
    return fd;
}

/* Returns how many of the wounds were refused. */
static int wound_words(const char *suffix, off_t from, size_t size_bytes) {
    int fd = open_file(suffix), refusals = 0;
    for (off_t at = from; at < from + (off_t)size_bytes; at += 4) {
        uint32_t word;
        CHECK_EQ(pread(fd, &word, 4, at), 4);
        const uint32_t wounds[] = {0,        word + 1,   word ^ 0xf00, word ^ 0xf00000,
                                   1U << 31, UINT32_MAX, word};
        for (size_t i = 0; i < sizeof wounds / sizeof *wounds; i++) {
            CHECK_EQ(pwrite(fd, &wounds[i], 4, at), 4);
            refusals += wounds[i] != word && is_refused();
        }
    }
    close(fd);
    return refusals;
}

/* The readers need more of the file than `too_few_bytes`. */
static void cut_short(const char *suffix, off_t too_few_bytes) {
    static char before[1 << 20], after[sizeof before];
    int fd = open_file(suffix);
    ssize_t size_bytes = pread(fd, before, sizeof before, 0);
    CHECK(size_bytes > too_few_bytes && size_bytes < (ssize_t)sizeof before);
    for (off_t length = too_few_bytes; length > 0; length /= 2) {
        CHECK_EQ(ftruncate(fd, length), 0);
        CHECK(is_refused());
    }
    CHECK_EQ(pwrite(fd, before, (size_t)size_bytes, 0), size_bytes);
    CHECK(!is_refused());
    CHECK_EQ(pread(fd, after, sizeof after, 0), size_bytes);
    CHECK(memcmp(before, after, (size_t)size_bytes) == 0);
    close(fd);
}

TEST(a_damaged_reducer_is_read_or_refused) {
    wcast_reducer *reducer;
    CHECK_OK(wcast_reducer_create(NAME, &tensor, 1, NULL, &reducer));
    CHECK_OK(wcast_reducer_contribute(reducer, &tensor, 1, NULL));
    CHECK(wound_words("#1", offsetof(wc_arena_info, purpose), sizeof(uint64_t)) > 0);
    wound_words("#1.contributions", 0, 256);
    cut_short("#1.contributions", PAGE_BYTES);
    CHECK_OK(wcast_reducer_close(reducer));
}

TEST(a_damaged_pool_is_read_or_refused) {
    wcast_pool_options options = WCAST_POOL_OPTIONS_INIT;
    options.sets = 64;
    wcast_pool *pool;
    const wcast_buffer_set *set;
    CHECK_OK(wcast_pool_create(NAME, &tensor, 1, &options, &pool));
    CHECK_OK(wcast_pool_acquire(pool, 0, &set));
    CHECK(wound_words("#1", 0, 768) > 0);
    cut_short("#1", PAGE_BYTES);
    cut_short("", sizeof(wc_segment_header));
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
}

static bool has_waiting_request(void) {
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(NAME, &stats));
    bool has_one = stats->batcher->labels->longest_wait_ns > 0;
    wcast_stats_free(stats);
    return has_one;
}

CHILD(client) {
    wcast_batcher *handle;
    CHECK_OK(wcast_batcher_attach(NAME, WCAST_FOREVER, &handle));
    wcast_request request = WCAST_REQUEST_INIT;
    request.label = "a";
    request.inputs = &tensor;
    request.input_count = 1;
    CHECK_OK(wcast_batcher_submit(handle, &request));
}

TEST(a_damaged_batcher_is_read_or_refused) {
    const wcast_label labels[] = {{"a", &tensor, 1, NULL, 0, 4, 2, WCAST_FOREVER},
                                  {"b", &tensor, 1, NULL, 0, 4, 2, WCAST_FOREVER}};
    wcast_batcher *server;
    CHECK_OK(wcast_batcher_create(NAME, labels, 2, NULL, &server));
    pid_t child = SPAWN(client, 0);
    while (!has_waiting_request())
        check_children();
    /* The client stays alive, and must not touch the damage. */
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, NULL, WUNTRACED) == child);
    CHECK(wound_words("#1", 0, 1536) > 0);
    cut_short("#1", PAGE_BYTES);
    kill_child(child);
    CHECK_OK(wcast_batcher_close(server));
}

static wcast_pool *doomed_pool;
static int maps_until_doom;
static wc_path successors_file;

wcast_status __real_wc_file_map(const wc_path *path, bool writable, wc_mapping *mapping);
wcast_status __wrap_wc_file_map(const wc_path *path, bool writable, wc_mapping *mapping);

/* Removes the pool just before one of its files is mapped, and begins that file again as a new
 * object of the same name would. */
wcast_status __wrap_wc_file_map(const wc_path *path, bool writable, wc_mapping *mapping) {
    if (maps_until_doom > 0 && --maps_until_doom == 0) {
        successors_file = *path;
        CHECK_OK(wcast_pool_close(doomed_pool));
        CHECK_EQ(close(creat(path->text, 0600)), 0);
    }
    return __real_wc_file_map(path, writable, mapping);
}

TEST(an_object_that_is_replaced_while_it_is_read_is_gone_and_not_damaged) {
    for (int file = 1; file <= 2; file++) { /* the segment, and then the data file */
        const wcast_stats *stats;
        CHECK_OK(wcast_pool_create(NAME, &tensor, 1, NULL, &doomed_pool));
        maps_until_doom = file;
        CHECK_FAILS(wcast_stats_read(NAME, &stats), WCAST_ERR_NOT_FOUND, "is gone");
        CHECK_EQ(unlink(successors_file.text), 0);
    }
}
