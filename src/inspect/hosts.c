/* The figures of the other hosts that fetch a channel, from its pusher's table. */
#include "remote/hosts.h"

#include "base/clock.h"
#include "inspect/report.h"

static wcast_host_stats describe(const wc_host_row *row, const wc_host_report *report,
                                 const wcast_channel_stats *channel) {
    bool is_of_run = report->run == channel->run;
    uint64_t changed_ns = (uint64_t)atomic_load(&row->changed_ns);
    wcast_host_stats host = {.version = is_of_run ? report->number : 0,
                             .alive = wc_host_row_is_alive(row),
                             .silent_ns = (int64_t)((uint64_t)wc_now_ns() - changed_ns)};
    memcpy(host.name, report->name, sizeof host.name);
    uint64_t oldest = host.version;
    for (int i = 0; i < WC_MAX_REPORTED_ROLES && report->roles[i].count != 0; i++) {
        host.readers += report->roles[i].count;
        oldest = report->roles[i].oldest < oldest ? report->roles[i].oldest : oldest;
    }
    host.lag = channel->version > oldest ? channel->version - oldest : 0;
    return host;
}

static wcast_status read_table(wc_report *report, const wc_host_table *table) {
    wcast_channel_stats *stats = &report->channel;
    stats->is_pushed = true;
    if (atomic_load(&table->pushed_run) == stats->run)
        stats->pushed_version = atomic_load(&table->pushed_number);
    const wcast_host_stats **link = &stats->hosts;
    for (uint32_t i = 0; i < wc_host_table_size(table); i++) {
        wc_host_report reported;
        if (!wc_host_row_read(&table->rows[i], &reported))
            continue;
        wcast_host_stats host = describe(&table->rows[i], &reported, stats);
        WC_TRY(wc_report_keep(report, &host, sizeof host, link));
        link = (const wcast_host_stats **)&(*link)->next;
    }
    return WCAST_OK;
}

wcast_status wc_report_hosts(wc_report *report, const wc_channel *channel) {
    wc_path path = wc_hosts_path(channel);
    wc_segment hosts;
    if (!atomic_load(&channel->control->was_pushed) ||
        wc_segment_observe(&hosts, &path) != WCAST_OK)
        return WCAST_OK;
    bool counts =
        wc_segment_check_kind(&hosts, &wc_hosts_kind) == WCAST_OK && wc_owner_alive(&hosts);
    wcast_status status = counts ? read_table(report, hosts.body) : WCAST_OK;
    wc_segment_close(&hosts);
    return status;
}
