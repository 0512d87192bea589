/* Runs the loops behind running statistics, with the instruction set in use. */
#include "kernels/host/moments.h"

#include "kernels/host/float_mode.h"
#include "kernels/host/isa.h"

#include <math.h>

void wc_moments_reset(wcast_moments *moments, uint64_t columns) {
    moments->count = 0;
    for (uint64_t i = 0; i < columns; i++) {
        moments->mean[i] = moments->mean_residual[i] = 0;
        moments->var[i] = 1;
    }
}

void wc_moments_measure(wcast_moments *moments, const wc_matrix *matrix) {
    uint64_t mode = wc_float_mode_enter();
    wc_host_isa()->measure_moments(moments, *matrix);
    wc_float_mode_leave(mode);
}

void wc_moments_merge(wcast_moments *to, const wcast_moments *a, const wcast_moments *b,
                      uint64_t columns) {
    uint64_t mode = wc_float_mode_enter();
    wc_host_isa()->merge_moments(to, a, b, columns);
    wc_float_mode_leave(mode);
}

uint64_t wc_moments_find_invalid(const wcast_moments *moments, uint64_t columns) {
    uint64_t i = 0;
    while (i < columns && isfinite(moments->mean[i]) && isfinite(moments->mean_residual[i]) &&
           isfinite(moments->var[i]) && moments->var[i] >= 0)
        i++;
    return i;
}

void wc_moments_normalize(const wc_matrix *to, const wc_matrix *from, const double *mean,
                          double *var, double epsilon, double clip) {
    uint64_t mode = wc_float_mode_enter();
    wc_host_isa()->normalize_rows(to, from, mean, var, epsilon, clip);
    wc_float_mode_leave(mode);
}
