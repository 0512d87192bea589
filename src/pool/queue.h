/* The pool's queue. Its protocol is in control.h. */
#ifndef WC_POOL_QUEUE_H
#define WC_POOL_QUEUE_H

#include "pool/control.h"

/* Queues the set of one of the caller's holds, which stays the caller's. */
wcast_status wc_queue_put(const wc_storage *storage, wc_hold_id id);

wcast_status wc_queue_get(const wc_storage *storage, int64_t timeout_ns, wc_hold_id *id);

bool wc_queue_has_any(const wc_storage *storage);

#endif
