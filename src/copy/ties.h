/* One destination under two names can hold a version only if that has the same values for both. */
#ifndef WC_BACKEND_TIES_H
#define WC_BACKEND_TIES_H

#include "device/memory.h"

/* WCAST_ERR_MISMATCH if the slot holds different bits for the two names of one of the binding's
 * ties. Leaves out those of which the selection, NULL for all, has neither. For a slot on a GPU it
 * reads both tensors back, and waits for that. */
wcast_status wc_ties_check(const wc_binding *binding, const wc_memory *memory, uint64_t slot_offset,
                           const uint8_t *selection);

#endif
