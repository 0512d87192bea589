/* Checks tied destinations. A reader's tensor that has two names, such as a tied embedding, can
 * hold a version only if the version has the same values under both names. */
#ifndef WC_COPY_TIES_H
#define WC_COPY_TIES_H

#include "device/memory.h"

/* WCAST_ERR_MISMATCH unless these two stored tensors, which lie in `memory`, have the same dtype
 * and bits. On a GPU it reads both back, and waits for that. */
wcast_status wc_tie_check(const wc_memory *memory, const wcast_tensor *first,
                          const wcast_tensor *second);

/* The same for each of the binding's ties in one slot. It leaves out a tie if the selection has
 * neither of its names. A NULL selection has all names. */
wcast_status wc_ties_check(const wc_binding *binding, const wc_memory *memory, uint64_t slot_offset,
                           const uint8_t *selection);

#endif
