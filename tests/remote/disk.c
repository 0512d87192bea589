/* The wrappers behind disk.h. */
#include "disk.h"

#include "stored.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LARGE_BYTES = 1 << 20 };

struct disk disk = {.allowed_gets = -1};

__typeof__(wc_store_put) __real_wc_store_put, __wrap_wc_store_put;
__typeof__(wc_store_get) __real_wc_store_get, __wrap_wc_store_get;
__typeof__(wc_store_sync) __real_wc_store_sync, __wrap_wc_store_sync;
__typeof__(pwrite) __real_pwrite, __wrap_pwrite;
__typeof__(renameat) __real_renameat, __wrap_renameat;

long private_bytes(void) {
    char text[4096] = "";
    read_file((file_path){"/proc/self/status"}, text, sizeof text - 1);
    const char *line = strstr(text, "RssAnon:");
    CHECK(line);
    return 1024 * strtol(line + strlen("RssAnon:"), NULL, 10);
}

static void note_memory(size_t size_bytes) {
    long now = size_bytes >= LARGE_BYTES ? private_bytes() : 0;
    for (long most = disk.most_private_bytes; most < now;)
        atomic_compare_exchange_weak(&disk.most_private_bytes, &most, now);
}

static bool holds_put(size_t size_bytes) {
    size_t held_bytes = disk.held_put_bytes;
    return held_bytes != 0 && size_bytes >= held_bytes;
}

wcast_status __wrap_wc_store_put(wc_store *store, const char *key, const void *data,
                                 size_t size_bytes) {
    note_memory(size_bytes);
    if (holds_put(size_bytes)) {
        disk.held_puts++;
        while (holds_put(size_bytes) && !wc_store_should_stop(store))
            usleep(200);
        disk.held_puts--;
    }
    return __real_wc_store_put(store, key, data, size_bytes);
}

static bool allows_get(void) {
    long allowed = disk.allowed_gets;
    while (allowed > 0 &&
           !atomic_compare_exchange_weak(&disk.allowed_gets, &allowed, allowed - 1)) {
    }
    return allowed != 0;
}

/* Only an object that never changes is read without a tag. */
wcast_status __wrap_wc_store_get(wc_store *store, const char *key, size_t limit_bytes,
                                 wc_bytes *bytes, wc_tag *tag) {
    if (!tag && !allows_get()) {
        disk.held_gets++;
        while (!wc_store_should_stop(store) && !allows_get())
            usleep(200);
        disk.held_gets--;
    }
    wcast_status status = __real_wc_store_get(store, key, limit_bytes, bytes, tag);
    if (!tag && status == WCAST_OK) {
        disk.got_parts++;
        disk.got_bytes += (long)bytes->size;
        note_memory(bytes->size);
    }
    return status;
}

wcast_status __wrap_wc_store_sync(wc_store *store, const char *key) {
    if (disk.holds_syncs && strcmp(key, WC_HEAD_KEY) != 0) {
        disk.held_syncs++;
        while (disk.holds_syncs && !wc_store_should_stop(store))
            usleep(200);
        disk.held_syncs--;
    }
    return __real_wc_store_sync(store, key);
}

static bool is_in_remote(int fd) {
    char link[32], path[256] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/remote/" NAME);
}

ssize_t __wrap_pwrite(int fd, const void *data, size_t size_bytes, off_t offset) {
    int error = disk.write_error;
    if (error == 0 || !is_in_remote(fd))
        return __real_pwrite(fd, data, size_bytes, offset);
    errno = error;
    return -1;
}

/* The writer's mutex lets only one thread at a time replace the head. */
int __wrap_renameat(int from, const char *name, int to, const char *key) {
    int result = __real_renameat(from, name, to, key);
    if (result != 0 || strcmp(key, WC_HEAD_KEY) != 0 || disk.lost_replies == 0)
        return result;
    disk.lost_replies--;
    errno = EIO;
    return -1;
}
