/* Plain copies of bytes, listed and then made together: by the host's threads, or by a GPU's copy
 * engine, which leaves its cores to the learner. */
#ifndef WC_COPY_COPY_LIST_H
#define WC_COPY_COPY_LIST_H

#include "copy/executor.h"

/* Set `device` in a zeroed one. A GPU also copies from and to the host. */
typedef struct wc_copy_list {
    wcast_device device;
    wc_executor executor; /* opened when first needed */
    WC_ARRAY(wc_op) ops;
    size_t count;
} wc_copy_list;

/* A failure empties the list. */
wcast_status wc_copy_list_add(wc_copy_list *list, void *to, const void *from, size_t size_bytes);

/* Makes the listed copies, waits for their end, and empties the list. */
wcast_status wc_copy_list_run(wc_copy_list *list);

/* Frees what it holds. It may be used again. */
void wc_copy_list_close(wc_copy_list *list);

#endif
