/* What the watcher's tests share. */
#ifndef TESTS_WATCHER_KEYS_H
#define TESTS_WATCHER_KEYS_H

#include "../relay/job.h"

#include <weightcast/watcher.h>

/* Waits for the next key. */
uint64_t read_key(const wcast_watcher *watcher);

/* Closes the watcher, and waits until its last thread has closed the pipe. */
void close_and_await(wcast_watcher *watcher);

#endif
