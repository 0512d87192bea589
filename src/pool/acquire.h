/* Waiting for a free set. */
#ifndef WC_POOL_ACQUIRE_H
#define WC_POOL_ACQUIRE_H

#include "pool/control.h"

wcast_status wc_acquire(const wc_storage *storage, int64_t timeout_ns, wc_hold_id *id);

#endif
