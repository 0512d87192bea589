/* Eight workers, whose contributions are the columns of one float32 matrix. */
#ifndef BENCH_FOLD_RIG_H
#define BENCH_FOLD_RIG_H

#include "measure.h"

enum { FOLD_WORKERS = 8 };

/* Must not move. */
typedef struct fold_rig {
    wcast_reducer *workers[FOLD_WORKERS];
    wcast_tensor column;
    int64_t rows;
    char folder[32];
} fold_rig;

/* The rows that the command line asks for: MB in a contribution, 100 by default. */
int64_t fold_rows(int argc, char **argv);

/* Fills a matrix on the host with numbers whose means are exact. */
void fold_fill(float *matrix, int64_t rows);

/* Counts the elements of a result on the host that are not those means. */
size_t fold_count_wrong(const float *means, int64_t rows);

void fold_rig_open(fold_rig *r, float *matrix, int64_t rows, wcast_device device);

/* Contributes every column, and gives the seconds that their fold then takes. */
double fold_rig_time(fold_rig *r);

/* Gives the count of wrong elements in the last fold. */
size_t fold_rig_close(fold_rig *r);

#endif
