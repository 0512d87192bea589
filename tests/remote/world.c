/* Makes and removes a test's folders, and records the versions that its processes have seen. */
#include "world.h"

#include "base/clock.h"
#include "base/util.h"
#include "faults/usage.h"

#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

wcast_remote_options remote_options = {sizeof remote_options, 30 * WCAST_SECOND, 50 * MILLISECOND,
                                       false};

static char root[64];
static file_path remote;

/* It is changed in place, since setenv would race with any getenv of the library's threads. */
static char host_variable[128];

static file_path host_folder(int host) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/host%d", root, host);
    return path;
}

static void make_folder(file_path path) {
    CHECK(mkdir(path.text, 0700) == 0 || errno == EEXIST);
}

static file_path below_root(const char *name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", root, name);
    return path;
}

/* A spawned child joins its parent's. */
static void enter_world(void) {
    if (*root)
        return;
    const char *inherited = getenv("TEST_WORLD"), *own = getenv("WEIGHTCAST_DIR");
    CHECK(own);
    snprintf(root, sizeof root, "%s", inherited ? inherited : own);
    snprintf(host_variable, sizeof host_variable, "WEIGHTCAST_DIR=%s", own);
    putenv(host_variable);
    remote = below_root("remote");
    if (inherited)
        return;
    setenv("TEST_WORLD", root, 1);
    for (int host = 0; host < HOSTS; host++)
        make_folder(host_folder(host));
    make_folder(remote);
    make_folder(below_root("outside"));
    make_folder(below_root("seen"));
    atexit(world_remove);
}

void go_to_host(int host) {
    enter_world();
    CHECK(host < HOSTS);
    snprintf(host_variable, sizeof host_variable, "WEIGHTCAST_DIR=%s/host%d", root, host);
}

void reclaim_host(int host) {
    go_to_host(host);
    CHECK_OK(wcast_objects_collect(NULL, NULL));
}

const char *remote_folder(void) {
    enter_world();
    return remote.text;
}

file_path log_file(const char *key) {
    file_path path;
    enter_world();
    snprintf(path.text, sizeof path.text, "%s/remote/" NAME "/%s", root, key);
    return path;
}

file_path outside_file(const char *name) {
    file_path path;
    enter_world();
    snprintf(path.text, sizeof path.text, "%s/outside/%s", root, name);
    return path;
}

static int remove_below_root(const char *path, const struct stat *file, int kind, struct FTW *at) {
    (void)file, (void)kind;
    return at->level == 0 ? 0 : remove(path);
}

void world_remove(void) {
    for (int host = 0; host < HOSTS; host++) {
        go_to_host(host);
        AWAIT(shared_files() == 0); /* a thread frees the slots of a GPU */
    }
    snprintf(host_variable, sizeof host_variable, "WEIGHTCAST_DIR=%s", root);
    CHECK_EQ(nftw(root, remove_below_root, 8, FTW_DEPTH | FTW_PHYS), 0);
}

void pause_or_fail(int64_t *since_ns, const char *file, int line, const char *what) {
    *since_ns = *since_ns ? *since_ns : wc_now_ns();
    int64_t waited_ns = wc_now_ns() - *since_ns;
    if (waited_ns > PATIENCE_NS)
        fail_at(file, line, "waited in vain for %s", what);
    check_children();
    usleep(waited_ns < 5 * MILLISECOND ? 100 : 1000);
}

static uint64_t mix_bytes(uint64_t digest, const char *bytes, size_t size_bytes) {
    uint64_t word;
    for (; size_bytes >= sizeof word; size_bytes -= sizeof word, bytes += sizeof word) {
        memcpy(&word, bytes, sizeof word);
        digest = wc_mix(digest, word);
    }
    while (size_bytes > 0)
        digest = wc_mix(digest, (uint8_t)bytes[--size_bytes]);
    return digest;
}

int64_t digest_of(const wcast_tensor *tensors, size_t count, const char *meta) {
    uint64_t digest = meta ? wc_mix_text(2, meta) : 1;
    for (const wcast_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        digest = wc_mix(wc_mix_text(digest, tensor->name), tensor->dtype);
        digest = mix_bytes(digest, (const char *)tensor->shape, tensor->rank * sizeof(int64_t));
        digest = mix_bytes(digest, tensor->data, wcast_tensor_size(tensor));
    }
    return (int64_t)digest;
}

/* A link is made whole or not at all, so a kill leaves no half of a record. */
void witness(wcast_version version) {
    char name[64], step[32], seen[32] = "";
    snprintf(name, sizeof name, "seen/%" PRIx64 "-%" PRIu64, version.channel_id, version.number);
    snprintf(step, sizeof step, "%" PRId64, version.step);
    enter_world();
    if (symlink(step, below_root(name).text) == 0)
        return;
    CHECK(readlink(below_root(name).text, seen, sizeof seen - 1) > 0);
    if (strcmp(seen, step) != 0)
        FAIL("version %" PRIu64 " of one run has been seen with different bits", version.number);
}

void check_version(wcast_version version, const wcast_tensor *tensors, size_t count,
                   const char *meta) {
    if (digest_of(tensors, count, meta) != version.step)
        FAIL("version %" PRIu64 " has other bits than its learner's", version.number);
    witness(version);
}
