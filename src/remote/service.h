/* What the threads of a pusher or a fetcher have in common: how they stop, and how they pace their
 * looks at a remote. */
#ifndef WC_REMOTE_SERVICE_H
#define WC_REMOTE_SERVICE_H

#include "shm/file.h"
#include "shm/wait.h"

#include <pthread.h>

/* A zeroed one is not running. */
typedef struct wc_service {
    pthread_t thread;
    bool is_started;
    _Atomic bool is_stopping;
    wc_futex futex; /* woken by the stop */
} wc_service;

wcast_status wc_service_start(wc_service *service, const char *name, void *(*run)(void *),
                              void *argument);

/* A store's `should_stop`, for a context that is a service. */
bool wc_service_should_stop(void *service);

/* Asks it to stop, which it hears within a tenth of a second even if it sleeps on another futex. */
void wc_service_ask_stop(wc_service *service);

/* The same, and waits until it has. Afterwards it may be started again. */
void wc_service_stop(wc_service *service);

/* Sleeps for that long. It returns false, and early, if the service is to stop. */
bool wc_service_sleep(wc_service *service, int64_t time_ns);

/* How long to sleep between two polls: the wanted time or twice what the last poll took, whichever
 * is longer, but within fixed bounds. */
int64_t wc_poll_pause_ns(int64_t wanted_ns, int64_t request_ns);

/* The id of this host as the channel's, which also tells apart machines that are copies. */
wcast_status wc_remote_host_id(const wc_path *path, uint64_t *id);

#endif
