/* Folds within one shared memory, by the CPU or by the GPU for which it is mapped. Every call
 * returns with its work done. A GPU uses a stream of its own, so none waits for the caller's. */
#ifndef WC_COPY_FOLD_RUNNER_H
#define WC_COPY_FOLD_RUNNER_H

#include "copy/executor.h"
#include "copy/fold_table.h"
#include "device/memory.h"

/* Set `memory`, which must outlive it, and zero the rest. */
typedef struct wc_fold_runner {
    const wc_memory *memory;
    wc_fold_table table; /* fill it before each fold */
    wc_fold last;

    wc_executor executor; /* opened when first needed */
    /* For norms on a GPU. */
    wc_fold_table widening;
    WC_ARRAY(struct wc_stretch) stretches;
    WC_ARRAY(union wc_norm) norms;
    size_t stretch_count;
    char *scratch;
    size_t scratch_bytes;
} wc_fold_runner;

wcast_status wc_fold_runner_run(wc_fold_runner *runner, const char *destination, double divisor,
                                bool is_mean);

/* The 2-norm of all the floats that the last fold wrote. A GPU needs cuBLAS for it. */
wcast_status wc_fold_runner_norm(wc_fold_runner *runner, double *norm);

/* Harmless on a zeroed one, and leaves one. */
void wc_fold_runner_close(wc_fold_runner *runner);

#endif
