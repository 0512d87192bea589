/* A walk over the buffer groups of a pool or batcher, through a read-only mapping of the data file
 * that pool/storage.h describes. */
#ifndef WC_INSPECT_GROUPS_H
#define WC_INSPECT_GROUPS_H

#include "inspect/report.h"
#include "pool/storage.h"

/* Neither function gets the group's layout, only its shape. `read` gets its control block too. */
typedef struct wc_group_reader {
    uint32_t max_groups;
    size_t (*control_size)(const wc_buffer_group *group); /* 0 if the shape is impossible */
    wcast_status (*read)(wc_report *report, const wc_segment *segment,
                         const wc_buffer_group *group);
} wc_group_reader;

/* Reads each group in turn. Fails with WCAST_ERR_NOT_FOUND until the data file is complete. */
wcast_status wc_report_groups(wc_report *report, const wc_segment *segment,
                              const wc_group_reader *reader);

#endif
