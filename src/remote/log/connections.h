/* Several connections to one log, which share the requests of one job on threads of their own. */
#ifndef WC_REMOTE_CONNECTIONS_H
#define WC_REMOTE_CONNECTIONS_H

#include "patch/patch.h"
#include "remote/store/store.h"
#include "shm/wait.h"

#include <pthread.h>

enum { WC_MAX_CONNECTIONS = 8 };

/* One connection, with the memory for one object at a time. */
typedef struct wc_connection {
    struct wc_connections *all;
    wc_store store;
    wc_bytes bytes;
    wc_patcher patcher; /* for one thread, so that the worker pool stays free for publishes */
    pthread_t thread;
} wc_connection;

/* Takes its share of a job until none is left. */
typedef wcast_status wc_connection_task(wc_connection *connection, void *job);

/* Must not move while open. A zeroed one may be closed. */
typedef struct wc_connections {
    wc_store_config config; /* its `should_stop` is asked on each of the threads */
    wc_connection at[WC_MAX_CONNECTIONS];

    wc_connection_task *task;
    void *job;
    _Atomic uint32_t running;
    wc_futex futex;
    _Atomic bool has_failed; /* whoever sets it writes `failure` */
    wc_failure failure;
} wc_connections;

/* Opens the first connection, which the caller may also use between jobs. It sends nothing. */
wcast_status wc_connections_open(wc_connections *connections, const wc_store_config *config);

/* Runs the task on up to `count` connections at once, the first on this thread. The first failure
 * interrupts the others, and is the result. */
wcast_status wc_connections_run(wc_connections *connections, uint64_t count,
                                wc_connection_task *task, void *job);

void wc_connections_close(wc_connections *connections);

#endif
