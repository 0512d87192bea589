/* A row-major copy in host memory, which stands in for a caller's tensor that has gaps or is on a
 * GPU. Loops that use it need know nothing of strides or devices. */
#ifndef WC_REDUCER_STAGING_H
#define WC_REDUCER_STAGING_H

#include "copy/copier.h"

/* Must not move once it has been set up. */
typedef struct wc_staging {
    wc_layout layout; /* of the last tensor that needed the copy */
    wc_copier copier;
    wc_memory memory; /* only grows */
    bool is_needed;   /* by the tensor that is bound now */
} wc_staging;

/* WC_INTO_SLOT is for tensors that are read, and WC_OUT_OF_SLOT for those that are written. */
void wc_staging_init(wc_staging *staging, wc_direction direction);

/* Gives the address at which to read or write a checked tensor with elements. That is the tensor's
 * own if it is row-major on the host. */
wcast_status wc_staging_bind(wc_staging *staging, const wcast_tensor *tensor, char **data);

/* Call this before reading at that address, or after writing there. It waits for the stream. */
wcast_status wc_staging_copy(wc_staging *staging, void *stream);

void wc_staging_close(wc_staging *staging);

#endif
