/* The memory of a report. */
#include "inspect/report.h"

#include <stdlib.h>

wcast_status wc_report_keep(wc_report *report, const void *bytes, size_t size_bytes, void *copy) {
    WC_TRY(wc_reserve(report->blocks, report->block_count + 1));
    void *block = malloc(size_bytes);
    if (!block)
        return wc_fail_memory();
    report->blocks.at[report->block_count++] = memcpy(block, bytes, size_bytes);
    memcpy(copy, &block, sizeof block);
    return WCAST_OK;
}

void wcast_stats_free(const wcast_stats *stats) {
    wc_report *report = (wc_report *)stats;
    if (!report)
        return;
    for (size_t i = 0; i < report->block_count; i++)
        free(report->blocks.at[i]);
    free(report->blocks.at);
    free(report);
}
