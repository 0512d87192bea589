/* Telling when a pool's work has ended, from when it only waits for a successor. */
#ifndef WC_POOL_ENDS_H
#define WC_POOL_ENDS_H

#include "pool/control.h"

/* Notes that this handle has the role, one of WC_POOL_OWNER and its kin. Two loads if it has. */
void wc_pool_take_role(const wc_storage *storage, uint64_t role);

/* For a handle that closes: gives up its roles, and returns them. */
uint64_t wc_pool_leave_roles(const wc_storage *storage, bool finished);

/* Whether the owner has finished, and no producer, or no consumer, is left or is expected back. */
bool wc_pool_role_has_ended(const wc_storage *storage, uint64_t role);

void wc_pool_shut_down(const wc_storage *storage);

/* Fails if the pool has been shut down. */
wcast_status wc_pool_check_running(const wc_storage *storage);

#endif
