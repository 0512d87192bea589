/* Taking a free set, adding and dropping holds, and taking back those of the dead. The protocol is
 * in control.h. */
#ifndef WC_POOL_HOLDS_H
#define WC_POOL_HOLDS_H

#include "pool/control.h"

/* Takes hold 0 of the set if the set is free. */
bool wc_hold_take_if_free(const wc_storage *storage, uint32_t set);

/* For a holder of the set: takes one more of its ordinary holds, and a new generation. */
wcast_status wc_hold_add(const wc_storage *storage, uint32_t set, wc_hold_id *id,
                         uint64_t *generation);

void wc_hold_drop(const wc_storage *storage, wc_hold_id id);

/* Clears the set's holds whose holders have died. `alive` remembers the last one found alive, which
 * saves a scan of many sets most of its system calls. It starts as 0. */
void wc_holds_drop_dead(const wc_storage *storage, uint32_t set, uint64_t *alive);

/* Adds to the message of a timeout what holds the sets, and returns WCAST_ERR_TIMEOUT. */
wcast_status wc_holds_explain_timeout(const wc_storage *storage);

#endif
