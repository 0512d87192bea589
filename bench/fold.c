/* A host fold against the best flat copy that reads and writes as many bytes in all.
 * Usage: bench_fold [MB in a contribution [workers]]. fold.py sets it against PyTorch. */
#include "flat.h"
#include "fold_rig.h"
#include "rig.h"

#include <stdio.h>
#include <sys/mman.h>

enum { ROUNDS = 11, FLATS = 4 };

/* The flat copies are memcpy and streaming stores, each on one thread and on `threads`. */
static void race(fold_rig *r, char *copy, size_t copy_bytes, unsigned threads) {
    static series folds, flats[FLATS];
    wcast_set_threads(threads);
    folds.count = 0;
    for (int i = 0; i < FLATS; i++)
        flats[i].count = 0;
    fold_rig_time(r);
    for (int round = 0; round < ROUNDS; round++) {
        series_add(&folds, fold_rig_time(r));
        for (int i = 0; i < FLATS; i++) {
            double start = now_seconds();
            flat_copy(copy, r->column.data, copy_bytes, i % 2, i < 2 ? 1 : threads);
            series_add(&flats[i], now_seconds() - start);
        }
    }
    int best = 0;
    for (int i = 1; i < FLATS; i++)
        best = series_median(&flats[i]) < series_median(&flats[best]) ? i : best;
    double gigabytes = 2e-9 * (double)copy_bytes, seconds = series_median(&folds);
    printf("%7u %8.2f %10.1f %10.1f %-7s %5.2f\n", threads, seconds * 1e3, gigabytes / seconds,
           gigabytes / series_median(&flats[best]), best % 2 ? "stream" : "memcpy",
           median_ratio(&flats[best], &folds));
}

int main(int argc, char **argv) {
    fold_shape shape = fold_arguments(argc, argv);
    size_t column_bytes = shape.rows * sizeof(float),
           copy_bytes = (shape.workers + 1) * column_bytes / 2;
    void *matrix = map_shared(shape.workers * column_bytes), *copy = map_shared(copy_bytes);
    unsigned threads = wcast_threads();
    fold_rig r;
    fold_fill(matrix, shape);
    fold_rig_open(&r, matrix, shape, WCAST_HOST);
    print_hardware();
    printf("The mean of %d contributions of %.1f MB. Rates count bytes read and written.\n",
           shape.workers, (double)column_bytes / 1e6);
    puts("threads  fold ms  fold GB/s  flat GB/s by         of");
    race(&r, copy, copy_bytes, 1);
    if (threads > 1)
        race(&r, copy, copy_bytes, threads);
    size_t wrong = fold_rig_close(&r);
    printf("%zu wrong elements\n", wrong);
    munmap(matrix, shape.workers * column_bytes);
    munmap(copy, copy_bytes);
    return wrong != 0;
}
