/* Lets a store be used within a call of the user's. The calling thread's interrupt check, or a
 * timeout, then stops the requests of every thread that takes part. */
#ifndef WC_REMOTE_CALLER_H
#define WC_REMOTE_CALLER_H

#include "remote/store/store.h"
#include "shm/wait.h"

#include <pthread.h>

typedef struct wc_caller {
    pthread_t thread;
    wc_wait wait;
    _Atomic bool has_stopped;
} wc_caller;

static inline bool wc_caller_is_here(const wc_caller *caller) {
    return pthread_equal(pthread_self(), caller->thread);
}

static inline bool wc_caller_should_stop(void *context) {
    wc_caller *caller = context;
    if (wc_caller_is_here(caller) && !atomic_load(&caller->has_stopped) &&
        wc_wait_check(&caller->wait, "the remote") != WCAST_OK)
        atomic_store(&caller->has_stopped, true);
    return atomic_load(&caller->has_stopped);
}

/* Begins a call on this thread. */
static inline void wc_caller_begin(wc_caller *caller, int64_t timeout_ns) {
    *caller = (wc_caller){.thread = pthread_self(), .wait = wc_wait_for(timeout_ns)};
}

static inline void wc_caller_attach(wc_caller *caller, wc_store_config *config) {
    config->should_stop = wc_caller_should_stop;
    config->context = caller;
}

#endif
