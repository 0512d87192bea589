/* Plain copies of bytes, listed and then made together: by the host's threads, or by a GPU's copy
 * engine, which leaves its cores to the learner. */
#ifndef WC_BACKEND_MOVES_H
#define WC_BACKEND_MOVES_H

#include "copy/executor.h"

/* Set `device` in a zeroed one. A GPU also copies from and to the host. */
typedef struct wc_moves {
    wcast_device device;
    wc_executor executor; /* opened when first needed */
    WC_ARRAY(wc_op) ops;
    size_t count;
} wc_moves;

/* A failure empties the list. */
wcast_status wc_moves_add(wc_moves *moves, void *to, const void *from, size_t size_bytes);

/* Makes the listed copies, waits for their end, and empties the list. */
wcast_status wc_moves_run(wc_moves *moves);

/* Frees what it holds. It may be used again. */
void wc_moves_close(wc_moves *moves);

#endif
