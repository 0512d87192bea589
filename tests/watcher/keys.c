/* Reading a watcher's keys, and seeing it end. */
#include "keys.h"

#include "faults/usage.h"

#include <poll.h>
#include <unistd.h>

uint64_t read_key(const wcast_watcher *watcher) {
    struct pollfd pipe = {.fd = wcast_watcher_fd(watcher), .events = POLLIN};
    uint64_t key = 0;
    CHECK_EQ(poll(&pipe, 1, -1), 1);
    CHECK_EQ(read(pipe.fd, &key, sizeof key), sizeof key);
    return key;
}

void close_and_await(wcast_watcher *watcher) {
    long descriptors = usage_now().descriptors;
    wcast_watcher_close(watcher);
    while (usage_now().descriptors > descriptors - 2)
        usleep(1000);
}
