/* A plan is the table of ops that one executor, the CPU or a GPU, works through in one transfer. */
#ifndef WC_TENSOR_PLAN_H
#define WC_TENSOR_PLAN_H

#include "tensor/binding.h"

/* What a plan is to cover. */
typedef struct wc_plan_scope {
    wcast_device device; /* the bound tensors that are there */
    bool carries;        /* and also what is carried over from the previous slot */
    bool uses_engine;    /* whether ops that suit a GPU's copy engine are set apart for it */
} wc_plan_scope;

/* Start from a zeroed one. */
typedef struct wc_plan {
    WC_ARRAY(wc_op) ops; /* for kernels; those of the first pass are in the order of the slot */
    size_t op_count;
    size_t together; /* the first pass does this many ops; each later op is a pass of its own */
    wc_op_kind kind; /* covers every op */
    const wc_walk *walks;
    size_t walk_count;
    WC_ARRAY(wc_op) engine_ops; /* plain copies, which come before the first pass */
    size_t engine_count;
    uint64_t serial; /* unique to these contents, so a GPU knows if it has them already */
    /* What it was built from. */
    uint64_t binding_serial;
    wc_plan_scope scope;
    bool selects;
    WC_ARRAY(uint8_t) selection;
} wc_plan;

/* A kernel that copies between host and GPU occupies multiprocessors for as long as the bus takes,
 * and the GPU's copy engine does not. But the engine needs a CUDA call for each op, so only long
 * ops go to it. */
#define WC_ENGINE_MIN_BYTES ((uint64_t)1 << 20)

static inline bool wc_op_suits_engine(const wc_op *op) {
    return wc_op_kind_with(WC_OP_PLAIN, op) == WC_OP_PLAIN &&
           op->count * op->src_size >= WC_ENGINE_MIN_BYTES;
}

static inline bool wc_plan_is_empty(const wc_plan *plan) {
    return plan->op_count == 0 && plan->engine_count == 0;
}

/* Makes the plan cover the tensors in its scope that are selected; with NULL, all of them. Does
 * nothing if it already does. A plan always serves the same binding. */
wcast_status wc_plan_update(wc_plan *plan, const wc_binding *binding, wc_plan_scope scope,
                            const uint8_t *selection);

/* For a plan of one pass that is built by hand, whose maker also sets the walks. */
void wc_plan_clear(wc_plan *plan);
wcast_status wc_plan_add(wc_plan *plan, wc_op op, bool for_engine);

/* Advances *copy, zeroed but for its bases, to the next pass. Passes run one after another. */
bool wc_plan_next_pass(const wc_plan *plan, wc_copy *copy);

void wc_plan_free(wc_plan *plan);

#endif
