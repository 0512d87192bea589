/* A reducer's figures, from the entries of its contribution table. */
#include "inspect/report.h"
#include "reducer/table.h"

static const char *const reduction_names[] = {
    [WCAST_MEAN] = "mean", [WCAST_SUM] = "sum", [WCAST_MEAN_STD] = "mean_std"};

static wcast_status read_workers(wc_report *report, const wc_channel *channel,
                                 const wc_worker_entry *entries) {
    bool has_pending[WCAST_MAX_PARTICIPANTS] = {false};
    for (uint32_t i = 0; i < report->reducer.max_workers; i++) {
        if (!wc_state_is_pending(atomic_load(&entries[i].state), wc_channel_version(channel)))
            continue;
        uint64_t worker = atomic_load(&entries[i].worker);
        report->reducer.pending++;
        has_pending[wc_report_index(worker)] |= wc_report_is_live(report, worker);
    }
    const wcast_worker_stats **link = &report->reducer.workers;
    for (wc_participant each = {0}; wc_channel_next_participant(channel, &each);) {
        if (each.kind != WC_PARTICIPANT_PUBLISHER || !wc_report_is_live(report, each.id))
            continue;
        wcast_worker_stats worker = {.pid = each.pid,
                                     .pending = has_pending[wc_report_index(each.id)]};
        WC_TRY(wc_report_keep(report, &worker, sizeof worker, link));
        link = (const wcast_worker_stats **)&(*link)->next;
    }
    return WCAST_OK;
}

static wcast_status read_table(wc_report *report, const wc_channel *channel,
                               wc_contributions_settings settings, const wc_mapping *table) {
    const wc_contributions_header *header = (const void *)table->base;
    if (settings.reduction > WCAST_MEAN_STD ||
        table->size_bytes < sizeof *header + settings.workers * sizeof(wc_worker_entry))
        return wc_fail(WCAST_ERR_REFUSED, "its contribution table is damaged");
    report->reducer = (wcast_reducer_stats){.reduction = reduction_names[settings.reduction],
                                            .max_workers = settings.workers,
                                            .folds = report->channel.publishes};
    report->stats.reducer = &report->reducer;
    return read_workers(report, channel, (const wc_worker_entry *)(header + 1));
}

wcast_status wc_report_reducer(wc_report *report, const wc_arena *arena) {
    wc_contributions_settings settings;
    if (!wc_contributions_settings_of(arena->info.purpose, &settings))
        return WCAST_OK;
    report->stats.kind = "reducer";
    wc_path path = wc_contributions_path(arena);
    wc_mapping table;
    WC_TRY(wc_file_map(&path, false, &table));
    wcast_status status = read_table(report, arena->channel, settings, &table);
    wc_file_unmap(&table);
    return status;
}
