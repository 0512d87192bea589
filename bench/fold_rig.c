/* See fold_rig.h. */
#include "fold_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int64_t fold_rows(int argc, char **argv) {
    double megabytes = argc > 1 ? strtod(argv[1], NULL) : 100;
    if (argc > 2 || !(megabytes >= 0.001 && megabytes <= 1e6)) {
        fprintf(stderr, "usage: %s [MB in a contribution]\n", argv[0]);
        exit(2);
    }
    return (int64_t)(megabytes * 1e6 / sizeof(float));
}

void fold_fill(float *matrix, int64_t rows) {
    for (int64_t column = 0; column < FOLD_WORKERS; column++)
        for (int64_t row = 0; row < rows; row++)
            matrix[column * rows + row] = (float)(row % 1021 + 2 * column);
}

size_t fold_count_wrong(const float *means, int64_t rows) {
    size_t wrong = 0;
    for (int64_t row = 0; row < rows; row++)
        wrong += means[row] != (float)(row % 1021 + FOLD_WORKERS - 1);
    return wrong;
}

void fold_rig_open(fold_rig *r, float *matrix, int64_t rows, wcast_device device) {
    *r = (fold_rig){.column = {"x", NULL, WCAST_FLOAT32, 1, &r->rows, NULL, device, 0},
                    .rows = rows,
                    .folder = "/dev/shm/wcast-bench-XXXXXX"};
    r->column.data = matrix;
    must_system(mkdtemp(r->folder), r->folder);
    setenv("WEIGHTCAST_DIR", r->folder, 1);
    wcast_reducer_options options = WCAST_REDUCER_OPTIONS_INIT;
    options.workers = FOLD_WORKERS;
    must(wcast_reducer_create("bench", &r->column, 1, &options, &r->workers[0]));
    for (int i = 1; i < FOLD_WORKERS; i++)
        must(wcast_reducer_attach("bench", i, 0, &r->workers[i]));
}

double fold_rig_time(fold_rig *r) {
    for (int i = 0; i < FOLD_WORKERS; i++) {
        wcast_tensor column = r->column;
        column.data = (float *)column.data + i * r->rows;
        must(wcast_reducer_contribute(r->workers[i], &column, 1, NULL));
        must(wcast_reducer_flush(r->workers[i], WCAST_FOREVER));
    }
    double start = now_seconds();
    must(wcast_reducer_fold(r->workers[0], NULL, NULL));
    return now_seconds() - start;
}

size_t fold_rig_close(fold_rig *r) {
    wcast_tensor means = r->column;
    means.device = WCAST_HOST;
    must_system(means.data = calloc(r->rows, sizeof(float)), "calloc");
    must(wcast_reducer_read(r->workers[0], &means, 1, NULL, NULL));
    size_t wrong = fold_count_wrong(means.data, r->rows);
    free(means.data);
    for (int i = FOLD_WORKERS; i-- > 0;)
        must(wcast_reducer_close(r->workers[i]));
    rmdir(r->folder);
    return wrong;
}
