/* The table of runs that one executor, the CPU or a GPU, works through in one transfer. */
#ifndef WC_TENSOR_PLAN_H
#define WC_TENSOR_PLAN_H

#include "tensor/binding.h"

/* What a plan is to cover. */
typedef struct wc_plan_scope {
    wcast_device device; /* the bound tensors that are there */
    bool carries;        /* and also what is carried over from the previous slot */
    bool uses_engine;    /* whether runs that suit a GPU's copy engine are set apart for it */
} wc_plan_scope;

/* Start from a zeroed one. */
typedef struct wc_plan {
    WC_ARRAY(wc_run) runs; /* for kernels; those of the first pass are in the order of the slot */
    size_t run_count;
    size_t together;  /* the first pass does this many runs; each later run is a pass of its own */
    wc_run_kind kind; /* covers every run */
    const wc_walk *walks;
    size_t walk_count;
    WC_ARRAY(wc_run) engine_runs; /* plain copies, which come before the first pass */
    size_t engine_count;
    uint64_t serial; /* no other plan has had it, nor this one before it was last cleared */
    /* What it was built from. */
    uint64_t binding_serial;
    wc_plan_scope scope;
    bool selects;
    WC_ARRAY(uint8_t) selection;
} wc_plan;

/* A kernel that crosses the bus holds multiprocessors for all that time, and the copy engine does
 * not. But each copy costs a call, which only a long one is worth. */
#define WC_ENGINE_MIN_BYTES ((uint64_t)1 << 20)

static inline bool wc_run_suits_engine(const wc_run *run) {
    return wc_run_kind_with(WC_RUN_PLAIN, run) == WC_RUN_PLAIN &&
           run->count * run->src_size >= WC_ENGINE_MIN_BYTES;
}

static inline bool wc_plan_is_empty(const wc_plan *plan) {
    return plan->run_count == 0 && plan->engine_count == 0;
}

/* Makes the plan cover the tensors in its scope that are selected; with NULL, all of them. Does
 * nothing if it already does. A plan always serves the same binding. */
wcast_status wc_plan_update(wc_plan *plan, const wc_binding *binding, wc_plan_scope scope,
                            const uint8_t *selection);

/* For a plan of one pass that is built by hand, whose maker also sets the walks. */
void wc_plan_clear(wc_plan *plan);
wcast_status wc_plan_add(wc_plan *plan, wc_run run, bool for_engine);

/* Advances *copy, zeroed but for its bases, to the next pass. Passes run one after another. */
bool wc_plan_next_pass(const wc_plan *plan, wc_copy *copy);

void wc_plan_free(wc_plan *plan);

#endif
