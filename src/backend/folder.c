/* Hands a fold to its executor, and puts a GPU's norm together from those of its stretches. */
#include "backend/folder.h"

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

static wcast_status run_on_gpu(wc_folder *folder, wcast_status (*enqueue)(wc_queue *, void *)) {
    const wc_gpu *gpu = folder->memory->gpu;
    wc_wait wait = wc_wait_firmly();
    if (!folder->queue)
        WC_TRY(gpu->queue_create(folder->memory->device, &folder->queue));
    WC_TRY(gpu->submit(folder->queue, WC_OWN_STREAM, enqueue, folder, (wc_completion){0}));
    return gpu->drain(folder->queue, &wait);
}

static wcast_status enqueue_fold(wc_queue *queue, void *context) {
    const wc_folder *folder = context;
    return folder->memory->gpu->enqueue_fold(queue, &folder->last, folder->table.term_count);
}

wcast_status wc_folder_run(wc_folder *folder, const char *destination, double divisor,
                           bool is_mean) {
    folder->last = wc_fold_table_sum(&folder->table, destination);
    folder->last.divisor = divisor;
    folder->last.is_mean = is_mean;
    if (folder->memory->device != WCAST_HOST && folder->table.run_count > 0)
        return run_on_gpu(folder, enqueue_fold);
    wc_host_fold(&folder->last);
    return WCAST_OK;
}

static const char *result_of(const wc_folder *folder) {
    return wc_host_address(folder->last.table.bases[WC_BASE_SLOT]);
}

static bool continues(const wc_stretch *next, const wc_stretch *last) {
    return last->in_scratch == next->in_scratch && last->dtype == next->dtype &&
           last->offset + last->count * wcast_dtype_size(last->dtype) == next->offset;
}

static void add_stretch(wc_folder *folder, wc_stretch next) {
    wc_stretch *end = folder->stretches.at + folder->stretch_count;
    if (folder->stretch_count > 0 && continues(&next, end - 1)) {
        end[-1].count += next.count;
    } else {
        *end = next;
        folder->stretch_count++;
    }
}

/* cuBLAS gives the norm of 16-bit floats in 16 bits, where it soon overflows. So those are widened
 * into the scratch memory, behind the room for the norms. Gives how much of it is needed. */
static wcast_status plan_norm(wc_folder *folder, size_t *scratch_bytes) {
    const wc_fold_table *table = &folder->table;
    WC_TRY(wc_reserve(folder->stretches, table->run_count));
    WC_TRY(wc_reserve(folder->norms, table->run_count));
    wc_fold_table_clear(&folder->widening);
    folder->stretch_count = 0;
    *scratch_bytes = wc_round_up(table->run_count * sizeof(wc_norm), 64);
    for (size_t i = 0; i < table->run_count; i++) {
        const wc_run *run = &table->runs.at[i];
        if (run->term_count == 0 || !wc_dtype_casts(run->dst_dtype))
            continue;
        wc_stretch stretch = {false, run->dst_dtype, run->dst, run->count};
        if (run->dst_size < sizeof(float)) {
            stretch = (wc_stretch){true, WCAST_FLOAT32, *scratch_bytes, run->count};
            *scratch_bytes += wc_round_up(run->count * sizeof(float), 64);
            WC_TRY(wc_fold_table_add_term(&folder->widening, result_of(folder), 1));
            WC_TRY(wc_fold_table_add_run(&folder->widening,
                                         (wc_fold_side){stretch.offset, WCAST_FLOAT32},
                                         (wc_fold_side){run->dst, run->dst_dtype}, run->count));
        }
        add_stretch(folder, stretch);
    }
    return WCAST_OK;
}

static void free_scratch(wc_folder *folder) {
    if (folder->scratch)
        folder->memory->gpu->free(folder->memory->device, folder->scratch);
    folder->scratch = NULL;
    folder->scratch_bytes = 0;
}

static wcast_status grow_scratch(wc_folder *folder, size_t size_bytes) {
    void *scratch;
    free_scratch(folder);
    WC_TRY(folder->memory->gpu->alloc(folder->memory->device, size_bytes, "fold without a norm",
                                      &scratch));
    folder->scratch = scratch;
    folder->scratch_bytes = size_bytes;
    return WCAST_OK;
}

static wcast_status enqueue_norms(wc_queue *queue, void *context) {
    const wc_folder *folder = context;
    const wc_gpu *gpu = folder->memory->gpu;
    wc_fold widening = wc_fold_table_sum(&folder->widening, folder->scratch);
    if (widening.table.run_count > 0)
        WC_TRY(gpu->enqueue_fold(queue, &widening, folder->widening.term_count));
    for (size_t i = 0; i < folder->stretch_count; i++) {
        const wc_stretch *stretch = &folder->stretches.at[i];
        const char *base = stretch->in_scratch ? folder->scratch : result_of(folder);
        WC_TRY(gpu->enqueue_norm(queue, base + stretch->offset, stretch->count, stretch->dtype,
                                 folder->scratch + i * sizeof(wc_norm)));
    }
    return gpu->enqueue_copy(queue, folder->norms.at, folder->scratch,
                             folder->stretch_count * sizeof(wc_norm));
}

wcast_status wc_folder_norm(wc_folder *folder, double *norm) {
    *norm = 0;
    if (folder->memory->device == WCAST_HOST) {
        *norm = wc_host_norm(&folder->last);
        return WCAST_OK;
    }
    size_t scratch_bytes;
    WC_TRY(plan_norm(folder, &scratch_bytes));
    if (folder->stretch_count == 0)
        return WCAST_OK;
    if (scratch_bytes > folder->scratch_bytes)
        WC_TRY(grow_scratch(folder, scratch_bytes));
    WC_TRY(run_on_gpu(folder, enqueue_norms));
    for (size_t i = 0; i < folder->stretch_count; i++) {
        const wc_norm *part = &folder->norms.at[i];
        double value =
            folder->stretches.at[i].dtype == WCAST_FLOAT64 ? part->of_doubles : part->of_floats;
        *norm =
            isnan(*norm + value) ? NAN : hypot(*norm, value); /* where infinity would beat NaN */
    }
    return WCAST_OK;
}

void wc_folder_close(wc_folder *folder) {
    if (folder->queue)
        folder->memory->gpu->queue_destroy(folder->queue);
    free_scratch(folder);
    wc_fold_table_free(&folder->table);
    wc_fold_table_free(&folder->widening);
    free(folder->stretches.at);
    free(folder->norms.at);
    *folder = (wc_folder){0};
}
