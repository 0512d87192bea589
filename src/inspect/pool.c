/* A pool's figures, from the holds on its sets. */
#include "inspect/report.h"
#include "pool/control.h"

/* A set may have several holders, and one handle may have several of its holds. */
static wcast_status read_holders(wc_report *report, const wc_segment *segment,
                                 wc_pool_control *control) {
    struct {
        uint32_t sets, next_set; /* the sets below `next_set` have been counted */
    } held[WCAST_MAX_PARTICIPANTS] = {0};
    for (wc_hold_id id = {0}; id.set < report->pool.sets; id.set++) {
        for (id.hold = 0; id.hold < WC_HOLD_COUNT; id.hold++) {
            uint64_t word = atomic_load(wc_hold_word(control, report->pool.sets, id));
            size_t index = wc_report_index(word);
            if (wc_report_is_live(report, word) && id.set >= held[index].next_set) {
                held[index].sets++;
                held[index].next_set = id.set + 1;
            }
        }
    }
    const wcast_holder_stats **link = &report->pool.holders;
    for (size_t index = 0; index < WCAST_MAX_PARTICIPANTS; index++) {
        if (held[index].sets == 0)
            continue;
        wcast_holder_stats holder = {.pid = wc_roster_pid(segment, report->live_ids[index]),
                                     .sets = held[index].sets};
        WC_TRY(wc_report_keep(report, &holder, sizeof holder, link));
        link = (const wcast_holder_stats **)&(*link)->next;
    }
    return WCAST_OK;
}

static wcast_status read_sets(wc_report *report, const wc_segment *segment,
                              const wc_buffer_group *group) {
    wc_pool_control *control = group->control;
    uint32_t sets = group->shape.sets, counts[WC_SET_QUEUED + 1] = {0};
    uint64_t holder;
    for (uint32_t set = 0; set < sets; set++)
        counts[wc_set_state_of(segment, control, sets, set, &holder)]++;
    report->pool = (wcast_pool_stats){.sets = sets,
                                      .free = counts[WC_SET_FREE],
                                      .held = counts[WC_SET_HELD],
                                      .sent = counts[WC_SET_SENT],
                                      .queued = counts[WC_SET_QUEUED],
                                      .shut_down = atomic_load(&control->is_shut_down) != 0};
    report->stats.pool = &report->pool;
    return read_holders(report, segment, control);
}

wcast_status wc_report_pool(wc_report *report, const wc_segment *segment) {
    wc_storage storage;
    wcast_status status = wc_storage_observe(&storage, &wc_pool_kind, segment);
    if (status == WCAST_OK)
        status = read_sets(report, segment, storage.groups);
    wc_storage_close(&storage);
    return status;
}
