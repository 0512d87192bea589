/* Picks a binding's ops and lays them on the line of work. */
#include "tensor/plan.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static _Atomic uint64_t last_serial;

static uint64_t end_of(const wc_op *op) {
    return op->start + wc_op_work(op);
}

void wc_plan_clear(wc_plan *plan) {
    plan->op_count = plan->together = plan->walk_count = plan->engine_count = 0;
    plan->kind = WC_OP_PLAIN;
    plan->binding_serial = 0;
    plan->serial = atomic_fetch_add_explicit(&last_serial, 1, memory_order_relaxed) + 1;
}

wcast_status wc_plan_add(wc_plan *plan, wc_op op, bool for_engine) {
    if (for_engine) {
        WC_TRY(wc_reserve(plan->engine_ops, plan->engine_count + 1));
        plan->engine_ops.at[plan->engine_count++] = op;
        return WCAST_OK;
    }
    WC_TRY(wc_reserve(plan->ops, plan->op_count + 1));
    op.start = plan->op_count ? end_of(&plan->ops.at[plan->op_count - 1]) : 0;
    plan->ops.at[plan->op_count++] = op;
    plan->together = plan->op_count;
    plan->kind = wc_op_kind_with(plan->kind, &op);
    return WCAST_OK;
}

/* A destination that shares memory with another is written whether it has changed or not. */
static bool is_selected(const wc_bound *bound, const uint8_t *selection) {
    return bound->op.count > 0 &&
           (!selection || bound->overlaps || selection[bound->root] == WC_COPY);
}

static wcast_status add_bound(wc_plan *plan, const wc_binding *binding, const uint8_t *selection,
                              bool followers) {
    bool uses_engine = plan->scope.uses_engine && !followers;
    for (size_t i = 0; i < binding->count; i++) {
        const wc_bound *bound = &binding->bound.at[i];
        if (bound->follows == followers && is_selected(bound, selection) &&
            binding->tensors.at[i].device == plan->scope.device)
            WC_TRY(wc_plan_add(plan, bound->op, uses_engine && wc_op_suits_engine(&bound->op)));
    }
    return WCAST_OK;
}

static int compare_in_slot(const void *left, const void *right) {
    const wc_op *a = left, *b = right;
    uint64_t at_a = a->src_base == WC_BASE_SLOT ? a->src : a->dst;
    uint64_t at_b = b->src_base == WC_BASE_SLOT ? b->src : b->dst;
    return (at_a > at_b) - (at_a < at_b);
}

/* Callers nearly always list their tensors in the order of the slot already. */
static void sort_by_slot(wc_plan *plan) {
    wc_op *ops = plan->ops.at;
    size_t sorted = 1;
    while (sorted < plan->op_count && compare_in_slot(&ops[sorted - 1], &ops[sorted]) <= 0)
        sorted++;
    if (sorted >= plan->op_count)
        return;
    qsort(ops, plan->op_count, sizeof *ops, compare_in_slot);
    for (size_t i = 0; i < plan->op_count; i++)
        ops[i].start = i > 0 ? end_of(&ops[i - 1]) : 0;
}

static wcast_status add_carried(wc_plan *plan, const wc_layout *layout, const uint8_t *selection) {
    for (wc_span span = {0}; wc_layout_next_span(layout, selection, WC_CARRY, &span);) {
        wc_op op = {.count = span.size_bytes,
                    .src = span.offset,
                    .dst = span.offset,
                    .src_base = WC_BASE_PREVIOUS,
                    .dst_base = WC_BASE_SLOT,
                    .src_dtype = WCAST_UINT8,
                    .dst_dtype = WCAST_UINT8,
                    .src_size = 1,
                    .dst_size = 1};
        WC_TRY(wc_plan_add(plan, op, false));
    }
    return WCAST_OK;
}

static bool is_current(const wc_plan *plan, const wc_binding *binding, wc_plan_scope scope,
                       const uint8_t *selection) {
    if (plan->binding_serial != binding->serial || plan->selects != (selection != NULL) ||
        plan->scope.device != scope.device || plan->scope.uses_engine != scope.uses_engine)
        return false;
    return !selection || (plan->scope.carries == scope.carries &&
                          memcmp(plan->selection.at, selection, binding->layout->count) == 0);
}

wcast_status wc_plan_update(wc_plan *plan, const wc_binding *binding, wc_plan_scope scope,
                            const uint8_t *selection) {
    if (is_current(plan, binding, scope, selection))
        return WCAST_OK;
    const wc_layout *layout = binding->layout;
    wc_plan_clear(plan);
    plan->scope = scope;
    WC_TRY(wc_reserve(plan->selection, layout->count));
    /* At once, so that another selection later allocates nothing. */
    WC_TRY(wc_reserve(plan->ops, binding->count > layout->count ? binding->count : layout->count));
    WC_TRY(add_bound(plan, binding, selection, false));
    sort_by_slot(plan);
    if (selection && scope.carries)
        WC_TRY(add_carried(plan, layout, selection));
    size_t together = plan->op_count;
    WC_TRY(add_bound(plan, binding, selection, true));
    plan->together = together;

    plan->walks = binding->walks.at;
    plan->walk_count = binding->walk_count;
    plan->binding_serial = binding->serial;
    plan->selects = selection != NULL;
    if (selection)
        memcpy(plan->selection.at, selection, layout->count);
    return WCAST_OK;
}

bool wc_plan_next_pass(const wc_plan *plan, wc_copy *copy) {
    if (copy->op_count == plan->op_count)
        return false;
    copy->op_count = copy->op_count < plan->together ? plan->together : copy->op_count + 1;
    copy->kind = plan->kind;
    copy->begin = copy->end;
    copy->end = end_of(&plan->ops.at[copy->op_count - 1]);
    return true;
}

void wc_plan_free(wc_plan *plan) {
    free(plan->ops.at);
    free(plan->engine_ops.at);
    free(plan->selection.at);
    *plan = (wc_plan){0};
}
