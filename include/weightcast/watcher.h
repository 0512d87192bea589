/* Lets an event loop wait for the versions of any number of subscribers, on one file descriptor.
 *
 *     wcast_watcher_arm(watcher, subscriber, &key);
 *     wcast_subscriber_wait(subscriber, NULL, 0, &version);    it may have come already
 *     poll wcast_watcher_fd(watcher), and read keys from it
 *     for each subscriber that has such a key, begin again
 *
 * Caveats:
 * - A key means only that another look is worth it. It comes as soon as a version is published, and
 *   otherwise within a tenth of a second, since nobody announces a learner's death.
 * - One thread sleeps on each channel that is being watched, and ends after a second without use.
 * - A subscriber is not in use while it is watched, so it may pull meanwhile, or close.
 * - A forked child must open a watcher of its own, and must not read its parent's pipe. */
#ifndef WEIGHTCAST_WATCHER_H
#define WEIGHTCAST_WATCHER_H

#include "subscriber.h"

typedef struct wcast_watcher wcast_watcher;

WCAST_API wcast_status wcast_watcher_open(wcast_watcher **watcher);

/* A pipe from which to read keys, of 8 bytes each. It blocks, and the watcher owns it. */
WCAST_API int wcast_watcher_fd(const wcast_watcher *watcher);

/* Asks for *key to be written to the pipe once. Subscribers that read the same copy of a channel
 * have the same key, and one write serves all that have asked before it. */
WCAST_API wcast_status wcast_watcher_arm(wcast_watcher *watcher, const wcast_subscriber *subscriber,
                                         uint64_t *key);

/* Does not wait for the threads, which end within a tenth of a second. NULL is allowed. */
WCAST_API void wcast_watcher_close(wcast_watcher *watcher);

#endif
