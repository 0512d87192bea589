/* Hands a fold to its executor, and puts a GPU's norm together from those of its stretches. */
#include "copy/fold_runner.h"

#include "kernels/host/reduce.h"
#include "kernels/host/table.h"
#include "tensor/dtype.h"

#include <math.h>
#include <stdlib.h>

/* Floats of one type without a gap, for which one call to cuBLAS does. */
typedef struct wc_stretch {
    bool in_scratch;
    wcast_dtype dtype;
    uint64_t offset, count;
} wc_stretch;

typedef union wc_norm {
    float of_floats;
    double of_doubles;
} wc_norm;

static wcast_status run_on_gpu(wc_fold_runner *runner,
                               wcast_status (*enqueue)(wc_queue *, void *)) {
    WC_TRY(wc_executor_open(&runner->executor, runner->memory->device));
    return wc_executor_submit_and_drain(&runner->executor, WC_OWN_STREAM, enqueue, runner);
}

static wcast_status enqueue_fold(wc_queue *queue, void *context) {
    const wc_fold_runner *runner = context;
    return runner->memory->gpu->enqueue_fold(queue, &runner->last, runner->table.term_count);
}

wcast_status wc_fold_runner_run(wc_fold_runner *runner, const char *destination, double divisor,
                                bool is_mean) {
    runner->last = wc_fold_table_sum(&runner->table, destination);
    runner->last.divisor = divisor;
    runner->last.is_mean = is_mean;
    if (runner->memory->device != WCAST_HOST && runner->table.op_count > 0)
        return run_on_gpu(runner, enqueue_fold);
    wc_host_fold(&runner->last);
    return WCAST_OK;
}

static const char *result_of(const wc_fold_runner *runner) {
    return wc_host_address(runner->last.table.bases[WC_BASE_SLOT]);
}

static bool continues(const wc_stretch *next, const wc_stretch *last) {
    return last->in_scratch == next->in_scratch && last->dtype == next->dtype &&
           last->offset + last->count * wcast_dtype_size(last->dtype) == next->offset;
}

static void add_stretch(wc_fold_runner *runner, wc_stretch next) {
    wc_stretch *end = runner->stretches.at + runner->stretch_count;
    if (runner->stretch_count > 0 && continues(&next, end - 1)) {
        end[-1].count += next.count;
    } else {
        *end = next;
        runner->stretch_count++;
    }
}

/* cuBLAS gives the norm of 16-bit floats in 16 bits, where it soon overflows. So those are widened
 * into the scratch memory, behind the room for the norms. Gives how much of it is needed. */
static wcast_status list_stretches(wc_fold_runner *runner, size_t *scratch_bytes) {
    const wc_fold_table *table = &runner->table;
    WC_TRY(wc_reserve(runner->stretches, table->op_count));
    WC_TRY(wc_reserve(runner->norms, table->op_count));
    wc_fold_table_clear(&runner->widening);
    runner->stretch_count = 0;
    *scratch_bytes = wc_round_up(table->op_count * sizeof(wc_norm), 64);
    for (size_t i = 0; i < table->op_count; i++) {
        const wc_op *op = &table->ops.at[i];
        if (op->term_count == 0 || !wc_dtype_casts(op->dst_dtype))
            continue;
        wc_stretch stretch = {false, op->dst_dtype, op->dst, op->count};
        if (op->dst_size < sizeof(float)) {
            stretch = (wc_stretch){true, WCAST_FLOAT32, *scratch_bytes, op->count};
            *scratch_bytes += wc_round_up(op->count * sizeof(float), 64);
            WC_TRY(wc_fold_table_add_term(&runner->widening, result_of(runner), 1));
            WC_TRY(wc_fold_table_add_op(&runner->widening,
                                        (wc_fold_side){stretch.offset, WCAST_FLOAT32},
                                        (wc_fold_side){op->dst, op->dst_dtype}, op->count));
        }
        add_stretch(runner, stretch);
    }
    return WCAST_OK;
}

static void free_scratch(wc_fold_runner *runner) {
    if (runner->scratch)
        runner->memory->gpu->free(runner->memory->device, runner->scratch);
    runner->scratch = NULL;
    runner->scratch_bytes = 0;
}

static wcast_status grow_scratch(wc_fold_runner *runner, size_t size_bytes) {
    void *scratch;
    free_scratch(runner);
    WC_TRY(runner->memory->gpu->alloc(runner->memory->device, size_bytes, "fold without a norm",
                                      &scratch));
    runner->scratch = scratch;
    runner->scratch_bytes = size_bytes;
    return WCAST_OK;
}

static wcast_status enqueue_norms(wc_queue *queue, void *context) {
    const wc_fold_runner *runner = context;
    const wc_gpu *gpu = runner->memory->gpu;
    wc_fold widening = wc_fold_table_sum(&runner->widening, runner->scratch);
    if (widening.table.op_count > 0)
        WC_TRY(gpu->enqueue_fold(queue, &widening, runner->widening.term_count));
    for (size_t i = 0; i < runner->stretch_count; i++) {
        const wc_stretch *stretch = &runner->stretches.at[i];
        const char *base = stretch->in_scratch ? runner->scratch : result_of(runner);
        WC_TRY(gpu->enqueue_norm(queue, base + stretch->offset, stretch->count, stretch->dtype,
                                 runner->scratch + i * sizeof(wc_norm)));
    }
    return gpu->enqueue_copy(queue, runner->norms.at, runner->scratch,
                             runner->stretch_count * sizeof(wc_norm));
}

wcast_status wc_fold_runner_norm(wc_fold_runner *runner, double *norm) {
    *norm = 0;
    if (runner->memory->device == WCAST_HOST) {
        *norm = wc_host_norm(&runner->last);
        return WCAST_OK;
    }
    size_t scratch_bytes;
    WC_TRY(list_stretches(runner, &scratch_bytes));
    if (runner->stretch_count == 0)
        return WCAST_OK;
    if (scratch_bytes > runner->scratch_bytes)
        WC_TRY(grow_scratch(runner, scratch_bytes));
    WC_TRY(run_on_gpu(runner, enqueue_norms));
    for (size_t i = 0; i < runner->stretch_count; i++) {
        const wc_norm *part = &runner->norms.at[i];
        double value =
            runner->stretches.at[i].dtype == WCAST_FLOAT64 ? part->of_doubles : part->of_floats;
        *norm =
            isnan(*norm + value) ? NAN : hypot(*norm, value); /* where infinity would beat NaN */
    }
    return WCAST_OK;
}

void wc_fold_runner_close(wc_fold_runner *runner) {
    wc_executor_close(&runner->executor);
    free_scratch(runner);
    wc_fold_table_free(&runner->table);
    wc_fold_table_free(&runner->widening);
    free(runner->stretches.at);
    free(runner->norms.at);
    *runner = (wc_fold_runner){0};
}
