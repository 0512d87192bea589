/* The table of runs that one executor, the CPU or a GPU, works through in one transfer. */
#ifndef WC_TENSOR_PLAN_H
#define WC_TENSOR_PLAN_H

#include "tensor/binding.h"

/* Start from a zeroed one. */
typedef struct wc_plan {
    WC_ARRAY(wc_run) runs;
    size_t run_count;
    size_t together;  /* the first pass does this many runs; each later run is a pass of its own */
    wc_run_kind kind; /* covers every run */
    const wc_walk *walks;
    size_t walk_count;
    uint64_t serial; /* rises whenever the plan changes */
    /* What it was built from. */
    uint64_t binding_serial;
    bool selects, carries;
    WC_ARRAY(uint8_t) selection;
} wc_plan;

/* Whether a transfer with this selection, NULL for all, moves the bound tensor. */
static inline bool wc_plan_moves(const wc_bound *bound, const uint8_t *selection) {
    return bound->run.count > 0 &&
           (!selection || bound->overlaps || selection[bound->root] == WC_COPY);
}

/* Makes the plan cover the selected tensors that are on a GPU, or those that are not, and if
 * `carries` also what is carried over. Does nothing if it already does. A plan always serves the
 * same binding and side. */
wcast_status wc_plan_update(wc_plan *plan, const wc_binding *binding, bool on_gpu,
                            const uint8_t *selection, bool carries);

/* Advances *copy, zeroed but for its bases, to the next pass. Passes run one after another. */
bool wc_plan_next_pass(const wc_plan *plan, wc_copy *copy);

void wc_plan_free(wc_plan *plan);

#endif
