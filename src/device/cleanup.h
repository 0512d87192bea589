/* The process's cleanup thread, which releases device memory that has outlived its use.
 *
 * An exporter may free its memory only after every importer has closed it, and neither side can be
 * counted on to make another call: a learner closes its channel and trains on, and an actor may be
 * idle. Since a process's death sends no signal, the thread looks ten times a second for as long as
 * there is anything to wait for. */
#ifndef WC_DEVICE_CLEANUP_H
#define WC_DEVICE_CLEANUP_H

#include "base/status.h"

/* Must not move while it is added. A zeroed one is not added. */
typedef struct wc_cleanup {
    bool (*run)(void *context); /* releases what it can, and says whether anything is left */
    void *context;
    struct wc_cleanup *next;
} wc_cleanup;

/* Has the thread call run(context) from now on, unless it does already. The first call in a process
 * starts the thread. */
wcast_status wc_cleanup_add(wc_cleanup *cleanup, bool (*run)(void *context), void *context);

/* Waits if that very cleanup is running. Harmless if it is not added. */
void wc_cleanup_remove(wc_cleanup *cleanup);

/* Tells the thread that there may be something to release again. Never waits. */
void wc_cleanup_wake(void);

/* For the end of the process: after this the thread runs nothing more. */
void wc_cleanup_stop(void);

#endif
