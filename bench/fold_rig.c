/* See fold_rig.h. */
#include "fold_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

fold_shape fold_arguments(int argc, char **argv) {
    double megabytes = argc > 1 ? strtod(argv[1], NULL) : 100;
    long workers = argc > 2 ? strtol(argv[2], NULL, 10) : 8;
    if (argc > 3 || !(megabytes >= 0.001 && megabytes <= 1e6) || workers < 1 ||
        workers > WCAST_MAX_WORKERS) {
        fprintf(stderr, "usage: %s [MB in a contribution [workers]]\n", argv[0]);
        exit(2);
    }
    return (fold_shape){(int64_t)(megabytes * 1e6 / sizeof(float)), (int)workers};
}

void fold_fill(float *matrix, fold_shape shape) {
    for (int64_t column = 0; column < shape.workers; column++)
        for (int64_t row = 0; row < shape.rows; row++)
            matrix[column * shape.rows + row] = (float)(row % 1021 + 2 * column);
}

size_t fold_count_wrong(const float *means, fold_shape shape) {
    size_t wrong = 0;
    for (int64_t row = 0; row < shape.rows; row++)
        wrong += means[row] != (float)(row % 1021 + shape.workers - 1);
    return wrong;
}

void fold_rig_open(fold_rig *r, float *matrix, fold_shape shape, wcast_device device) {
    *r = (fold_rig){.column = {"x", NULL, WCAST_FLOAT32, 1, &r->shape.rows, NULL, device, 0},
                    .shape = shape,
                    .folder = "/dev/shm/wcast-bench-XXXXXX"};
    r->column.data = matrix;
    must_system(mkdtemp(r->folder), r->folder);
    setenv("WEIGHTCAST_DIR", r->folder, 1);
    wcast_reducer_options options = WCAST_REDUCER_OPTIONS_INIT;
    options.workers = r->shape.workers;
    must(wcast_reducer_create("bench", &r->column, 1, &options, &r->workers[0]));
    for (int i = 1; i < r->shape.workers; i++)
        must(wcast_reducer_attach("bench", i, 0, &r->workers[i]));
}

double fold_rig_time(fold_rig *r) {
    for (int i = 0; i < r->shape.workers; i++) {
        wcast_tensor column = r->column;
        column.data = (float *)column.data + i * r->shape.rows;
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
    must_system(means.data = calloc(r->shape.rows, sizeof(float)), "calloc");
    must(wcast_reducer_read(r->workers[0], &means, 1, NULL, NULL));
    size_t wrong = fold_count_wrong(means.data, r->shape);
    free(means.data);
    for (int i = r->shape.workers; i-- > 0;)
        must(wcast_reducer_close(r->workers[i]));
    rmdir(r->folder);
    return wrong;
}
