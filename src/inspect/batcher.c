/* A batcher's figures, from the requests in its labels' buffers. */
#include "base/clock.h"
#include "batcher/queue.h"
#include "inspect/report.h"

static void count_request(wcast_label_stats *label, const wc_cursor *at, int64_t now_ns) {
    wc_row_state state = wc_word_state(at->word);
    label->serving += state == WC_TAKEN;
    label->waiting += state == WC_READY || state == WC_RETURNED || state >= WC_WRITING;
    if (state != WC_READY) /* only then is its time of arrival sure to be set */
        return;
    int64_t arrived_ns = atomic_load(&at->row->arrived_ns);
    if (arrived_ns > 0 && now_ns - arrived_ns > label->longest_wait_ns)
        label->longest_wait_ns = now_ns - arrived_ns;
}

static void count_requests(wcast_label_stats *label, const wc_report *report,
                           const wc_buffer_group *group) {
    bool has_request[WCAST_MAX_PARTICIPANTS] = {false};
    int64_t now_ns = wc_now_ns();
    for (uint32_t buffer = 0; buffer < label->buffers + label->spare_buffers; buffer++) {
        for (wc_cursor at = wc_cursor_at(group, buffer, 0); wc_cursor_step(&at);) {
            uint64_t client = wc_word_client(at.word);
            if (wc_word_state(at.word) == WC_DONE || !wc_report_is_live(report, client))
                continue;
            label->clients += !has_request[wc_report_index(client)];
            has_request[wc_report_index(client)] = true;
            count_request(label, &at, now_ns);
        }
    }
}

static wcast_status read_label(wc_report *report, const wc_segment *segment,
                               const wc_buffer_group *group) {
    const wcast_label_stats **link = &report->batcher.labels;
    for (; *link; link = (const wcast_label_stats **)&(*link)->next)
        if (strcmp((*link)->name, group->shape.name) == 0)
            return wc_fail(WCAST_ERR_REFUSED, "%s is damaged: two labels have one name",
                           segment->path.text);
    wcast_label_stats label = {.batch_size = group->shape.rows,
                               .buffers = wc_label_buffers(group),
                               .spare_buffers = wc_buffer_count(group) - wc_label_buffers(group)};
    count_requests(&label, report, group);
    WC_TRY(wc_report_keep(report, group->shape.name, sizeof group->shape.name, &label.name));
    return wc_report_keep(report, &label, sizeof label, link);
}

wcast_status wc_report_batcher(wc_report *report, const wc_segment *segment) {
    wc_storage storage;
    wcast_status status = wc_storage_observe(&storage, &wc_batcher_kind, segment);
    for (uint32_t i = 0; status == WCAST_OK && i < storage.group_count; i++)
        status = read_label(report, segment, &storage.groups[i]);
    wc_storage_close(&storage);
    WC_TRY(status);
    report->batcher.server_pid = report->stats.owner_pid;
    for (size_t i = 0; i < wc_roster_size(segment); i++)
        report->batcher.clients +=
            report->live_ids[i] && atomic_load(&segment->header->roster[i].participant_kind) ==
                                       WC_PARTICIPANT_STORAGE_USER;
    report->stats.batcher = &report->batcher;
    return WCAST_OK;
}
