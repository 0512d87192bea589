/* Keeps a version whole in a forked child.
 *
 * A child inherits the addresses of a host snapshot or a window, but not the pin on the slot behind
 * them, and it could not take a pin of its own before the publisher reused the slot. So the parent
 * copies the tensors just before the fork, while its pin still holds, and the child puts that copy
 * at the slot's addresses. The parent keeps the copy until it lets go of the version, so all its
 * children share the same pages.
 *
 * A fork cannot be refused. If there is no room for the copy, the child's addresses are made
 * unreadable, because a crash of the child is better than a torn version or a killed parent. */
#ifndef WC_CHANNEL_FORK_COPY_H
#define WC_CHANNEL_FORK_COPY_H

#include "base/status.h"

#include <weightcast/tensor.h>

/* Set the fields above the gap and zero the rest. It must not move while it is held. */
typedef struct wc_fork_copy {
    char *base; /* whole pages that show a slot, in which the tensors lie */
    size_t size_bytes;
    const wcast_tensor *tensors;
    size_t count;
    void (*in_child)(void *context); /* NULL, or called once the pages no longer show the slot */
    void *context;

    size_t holds;
    char *copy;   /* NULL until a fork needs it */
    bool is_lost; /* this process is a child, and its parent had no room for the copy */
    struct wc_fork_copy *next, **link;
} wc_fork_copy;

/* Installs the fork handlers, once for the process. A channel must have been opened before. */
wcast_status wc_fork_copy_start(void);

/* Makes forks on other threads wait. The calls below need this lock. */
void wc_fork_lock(void);
void wc_fork_unlock(void);

/* From the first hold to the last release the slot must be pinned, and forks copy it. */
void wc_fork_copy_hold(wc_fork_copy *pages);
void wc_fork_copy_release(wc_fork_copy *pages);

/* Does in this process what a fork does for a child: puts a private, read-only copy of the tensors
 * at their addresses. The pages must be held. After a failure they are as they were. */
wcast_status wc_fork_copy_install(wc_fork_copy *pages);

#endif
