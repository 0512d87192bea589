/* Tensors that keep their addresses while versions come and go behind them, without a copy.
 *
 *     wcast_subscriber_snapshot(subscriber, WCAST_FOREVER, &snapshot);
 *     wcast_window_show(window, snapshot);
 *     wcast_snapshot_release(snapshot, NULL);
 *     act(window->tensors);
 *
 * Caveats:
 * - It is for host memory: open the subscriber with device WCAST_HOST.
 * - A write through it faults, until it is detached.
 * - Like a snapshot, it keeps the slot that it shows from the publisher.
 * - A thread that reads during a show does not fault, but may see parts of both versions.
 * - It copies the version into private memory, at the same addresses, where it cannot share the
 *   slot: if wcast_snapshot_can_be_kept says no, or a new owner stores the tensors in another
 *   order.
 * - fork() makes such a copy for the child, as it does of a snapshot (see subscriber.h).
 *   Unlike other handles a window lives on in the child, for snapshots of the child's own. */
#ifndef WEIGHTCAST_WINDOW_H
#define WEIGHTCAST_WINDOW_H

#include "subscriber.h"

/* The library allocates it, so it may grow. */
typedef struct wcast_window {
    wcast_version version;       /* the last that it has shown; all zeros before the first */
    const wcast_tensor *tensors; /* as in a snapshot, and the same until the close */
    size_t count;
    const void *data; /* the stretch of addresses in which they lie */
    size_t size_bytes;
    bool is_shared; /* it shows the slot itself, and not a private copy */
    bool is_writable;
} wcast_window;

/* Makes a window for the tensors with these names, in this order, or with NULL for all that the
 * subscriber sees. It stays valid past the subscriber's close. */
WCAST_API wcast_status wcast_window_open(wcast_subscriber *subscriber, const char *const *names,
                                         size_t count, const wcast_window **window);

/* Puts the snapshot's version behind the window, which takes a pin of its own and drops its last.
 * The snapshot is of any subscriber with the same prefix. On an error the window shows what it did.
 * Tensors that were tied in the channel at the open share an address, so a version in which they
 * differ fails with WCAST_ERR_MISMATCH. */
WCAST_API wcast_status wcast_window_show(const wcast_window *window,
                                         const wcast_snapshot *snapshot);

/* Gives the tensors private memory with the values that they have, and drops the pin. They may be
 * written until the next show. */
WCAST_API wcast_status wcast_window_detach(const wcast_window *window);

/* Drops the pin and unmaps the tensors. NULL is allowed. */
WCAST_API void wcast_window_close(const wcast_window *window);

#endif
