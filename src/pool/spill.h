/* Freeing a set whose ticket may have died with its sender, without losing what the set holds. */
#ifndef WC_POOL_SPILL_H
#define WC_POOL_SPILL_H

#include "pool/control.h"

/* For each of the set's tickets whose sender has gone, copies the set to a file and voids the
 * ticket. If there is no room for the file, the ticket stays. */
void wc_spill_set(const wc_storage *storage, uint32_t set);

/* Copies a ticket's file into the tensors, and removes it. WCAST_ERR_NOT_FOUND if there is none. */
wcast_status wc_spill_recover(const wc_storage *storage, uint64_t ticket,
                              const wcast_tensor *tensors, size_t count, void *stream);

#endif
