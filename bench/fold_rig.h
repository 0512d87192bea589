/* Workers whose contributions are the columns of one float32 matrix. */
#ifndef BENCH_FOLD_RIG_H
#define BENCH_FOLD_RIG_H

#include "measure.h"

typedef struct fold_shape {
    int64_t rows;
    int workers;
} fold_shape;

/* Must not move. */
typedef struct fold_rig {
    wcast_reducer *workers[WCAST_MAX_WORKERS];
    wcast_tensor column;
    fold_shape shape;
    char folder[32];
} fold_rig;

/* What the command line asks for: MB in a contribution and workers, 100 and 8 by default. */
fold_shape fold_arguments(int argc, char **argv);

/* Fills a matrix on the host with numbers whose means are exact. */
void fold_fill(float *matrix, fold_shape shape);

/* Counts the elements of a result on the host that are not those means. */
size_t fold_count_wrong(const float *means, fold_shape shape);

void fold_rig_open(fold_rig *r, float *matrix, fold_shape shape, wcast_device device);

/* Contributes every column, and gives the seconds that their fold then takes. */
double fold_rig_time(fold_rig *r);

/* Gives the count of wrong elements in the last fold. */
size_t fold_rig_close(fold_rig *r);

#endif
