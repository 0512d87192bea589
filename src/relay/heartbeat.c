/* Renews a mirror's deadline, from a thread and from the rank's collectives. */
#include "relay/heartbeat.h"

#include "base/workers.h"

#include <errno.h>

static void renew(wc_heartbeat *heartbeat) {
    if (wc_learner_renew(heartbeat->mirror))
        atomic_store(&heartbeat->has_lapsed, true);
}

/* Nobody but the stop wakes it, so it beats once in each slice of the wait. */
static void *beat(void *argument) {
    wc_heartbeat *heartbeat = argument;
    for (wc_wait wait = wc_wait_firmly(); !atomic_load(&heartbeat->stopping);) {
        if (!atomic_load(&heartbeat->is_waiting))
            renew(heartbeat);
        wc_wait_on(&wait, &heartbeat->futex, "the next beat");
    }
    return NULL;
}

wcast_status wc_heartbeat_start(wc_heartbeat *heartbeat, wc_channel *mirror) {
    if (heartbeat->mirror)
        return WCAST_OK;
    *heartbeat = (wc_heartbeat){.mirror = mirror};
    errno = wc_thread_start(&heartbeat->thread, "wcast-heartbeat", beat, heartbeat);
    if (errno == 0)
        return WCAST_OK;
    heartbeat->mirror = NULL;
    return wc_fail_errno("cannot start the thread for its mirror's heartbeat");
}

void wc_heartbeat_stop(wc_heartbeat *heartbeat) {
    if (!heartbeat->mirror)
        return;
    atomic_store(&heartbeat->stopping, true);
    wc_futex_wake(&heartbeat->futex);
    pthread_join(heartbeat->thread, NULL);
    *heartbeat = (wc_heartbeat){0};
}

void wc_heartbeat_suspend(wc_heartbeat *heartbeat) {
    atomic_store(&heartbeat->is_waiting, true);
}

void wc_heartbeat_resume(wc_heartbeat *heartbeat) {
    atomic_store(&heartbeat->is_waiting, false);
    if (heartbeat->mirror)
        renew(heartbeat);
}

void wc_heartbeat_report(wc_heartbeat *heartbeat, wcast_learner_state state) {
    if (heartbeat->mirror && wc_learner_report(heartbeat->mirror, state))
        atomic_store(&heartbeat->has_lapsed, true);
}
