/* Tells the readers of a rank's mirror that versions can still reach it; see learner.h.
 *
 * Each collective that ends renews the mirror's deadline. Between collectives a thread does, since
 * the caller may step as seldom as it likes. So the deadline passes only if the rank waits that
 * long for the others, or if its process is stopped. */
#ifndef WC_RELAY_HEARTBEAT_H
#define WC_RELAY_HEARTBEAT_H

#include "channel/protocol/learner.h"

/* Must not move while it runs. A zeroed one is stopped, and then every call but the start does
 * nothing to any mirror. */
typedef struct wc_heartbeat {
    wc_channel *mirror; /* borrowed; NULL while it is stopped */
    pthread_t thread;
    wc_futex futex;
    _Atomic bool stopping;
    _Atomic bool is_waiting; /* the rank is in a collective, or its last one has failed */
    _Atomic bool has_lapsed; /* readers may have seen the mirror silent */
} wc_heartbeat;

/* Does nothing if it runs already. */
wcast_status wc_heartbeat_start(wc_heartbeat *heartbeat, wc_channel *mirror);
void wc_heartbeat_stop(wc_heartbeat *heartbeat);

/* Called before a collective, and after one that has succeeded. */
void wc_heartbeat_suspend(wc_heartbeat *heartbeat);
void wc_heartbeat_resume(wc_heartbeat *heartbeat);

/* Passes on what the rank has learnt of the learner. */
void wc_heartbeat_report(wc_heartbeat *heartbeat, wcast_learner_state state);

/* Whether the mirror is heard again after a silence. Each silence is told once. */
static inline bool wc_heartbeat_has_recovered(wc_heartbeat *heartbeat) {
    return atomic_exchange(&heartbeat->has_lapsed, false);
}

#endif
