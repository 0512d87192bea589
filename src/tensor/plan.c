/* Picks a binding's runs and lays them on the line of work. */
#include "tensor/plan.h"

#include <stdlib.h>
#include <string.h>

static uint64_t end_of(const wc_run *run) {
    return run->start + wc_run_work(run);
}

static void append(wc_plan *plan, wc_run run) {
    run.start = plan->run_count ? end_of(&plan->runs.at[plan->run_count - 1]) : 0;
    plan->runs.at[plan->run_count++] = run;
    plan->kind = wc_run_kind_with(plan->kind, &run);
}

static void append_bound(wc_plan *plan, const wc_binding *binding, bool on_gpu,
                         const uint8_t *selection, bool followers) {
    for (size_t i = 0; i < binding->count; i++) {
        const wc_bound *bound = &binding->bound.at[i];
        if (bound->follows == followers && wc_plan_moves(bound, selection) &&
            (binding->tensors.at[i].device != WCAST_HOST) == on_gpu)
            append(plan, bound->run);
    }
}

static void append_carried(wc_plan *plan, const wc_layout *layout, const uint8_t *selection) {
    for (wc_span span = {0}; wc_layout_next_span(layout, selection, WC_CARRY, &span);)
        append(plan, (wc_run){.count = span.size_bytes,
                              .src = span.offset,
                              .dst = span.offset,
                              .src_base = WC_BASE_PREVIOUS,
                              .dst_base = WC_BASE_SLOT,
                              .src_dtype = WCAST_UINT8,
                              .dst_dtype = WCAST_UINT8,
                              .src_size = 1,
                              .dst_size = 1});
}

static bool is_current(const wc_plan *plan, const wc_binding *binding, const uint8_t *selection,
                       bool carries) {
    if (plan->binding_serial != binding->serial || plan->selects != (selection != NULL))
        return false;
    return !selection || (plan->carries == carries &&
                          memcmp(plan->selection.at, selection, binding->layout->count) == 0);
}

wcast_status wc_plan_update(wc_plan *plan, const wc_binding *binding, bool on_gpu,
                            const uint8_t *selection, bool carries) {
    if (is_current(plan, binding, selection, carries))
        return WCAST_OK;
    const wc_layout *layout = binding->layout;
    WC_TRY(wc_reserve(plan->runs, binding->count + (carries ? layout->count : 0)));
    WC_TRY(wc_reserve(plan->selection, layout->count));
    plan->run_count = 0;
    plan->kind = WC_RUN_PLAIN;
    append_bound(plan, binding, on_gpu, selection, false);
    if (selection && carries)
        append_carried(plan, layout, selection);
    plan->together = plan->run_count;
    append_bound(plan, binding, on_gpu, selection, true);

    plan->walks = binding->walks.at;
    plan->walk_count = binding->walk_count;
    plan->serial++;
    plan->binding_serial = binding->serial;
    plan->selects = selection != NULL;
    plan->carries = carries;
    if (selection)
        memcpy(plan->selection.at, selection, layout->count);
    return WCAST_OK;
}

bool wc_plan_next_pass(const wc_plan *plan, wc_copy *copy) {
    if (copy->run_count == plan->run_count)
        return false;
    copy->run_count = copy->run_count < plan->together ? plan->together : copy->run_count + 1;
    copy->kind = plan->kind;
    copy->begin = copy->end;
    copy->end = end_of(&plan->runs.at[copy->run_count - 1]);
    return true;
}

void wc_plan_free(wc_plan *plan) {
    free(plan->runs.at);
    free(plan->selection.at);
    *plan = (wc_plan){0};
}
