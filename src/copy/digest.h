/* Tells whether part of a slot has changed, without a second copy of it. */
#ifndef WC_COPY_DIGEST_H
#define WC_COPY_DIGEST_H

#include "device/memory.h"

/* A number other than 0 for the bytes of a box of the tensor that is stored at `offset`. No work on
 * them may be queued. */
wcast_status wc_digest(const wc_memory *memory, uint64_t offset, const wcast_tensor *stored,
                       const wc_box *box, uint64_t *digest);

#endif
