/* Tells whether part of a slot has changed, without a second copy of it. */
#ifndef WC_COPY_DIGEST_H
#define WC_COPY_DIGEST_H

#include "device/memory.h"

/* The CRC-32C of a box of the tensor that is stored at `offset`, with a higher bit set so that it
 * is never 0. No work on those bytes may be queued. */
wcast_status wc_digest(const wc_memory *memory, uint64_t offset, const wcast_tensor *stored,
                       const wc_box *box, uint64_t *digest);

#endif
