/* The mean and variance of the columns of a matrix, and normalising by them, all in float64.
 *
 * No sum is ever taken far from its own terms. A block of rows is measured from its first row, and
 * blocks are then merged by the formula of Chan, Golub and LeVeque. That formula needs the
 * difference of two means, which would lose its digits if they were large, so a mean is kept as two
 * float64s. */
#ifndef WC_KERNELS_HOST_MOMENTS_H
#define WC_KERNELS_HOST_MOMENTS_H

#include <weightcast/mean_std.h>

/* Row-major and without gaps, at any address. The dtype is not complex, and not a tiny float. */
typedef struct wc_matrix {
    char *data;
    wcast_dtype dtype;
    uint64_t rows, columns;
} wc_matrix;

/* In this file a wcast_moments has all three arrays, with an element for each column. */

/* The moments of no rows: a mean of 0 and a variance of 1. */
void wc_moments_reset(wcast_moments *moments, uint64_t columns);

/* A column with a NaN or an infinity gets moments that are not finite. */
void wc_moments_measure(wcast_moments *moments, const wc_matrix *matrix);

/* The moments of the rows of both. If `b` has none, they are a's. `to` may be either of them. */
void wc_moments_merge(wcast_moments *to, const wcast_moments *a, const wcast_moments *b,
                      uint64_t columns);

/* The first column whose moments are not finite or whose variance is negative, or else `columns`.
 */
uint64_t wc_moments_find_invalid(const wcast_moments *moments, uint64_t columns);

/* Stores (x - mean) / sqrt(var + epsilon), between -clip and clip, for each x of `from`. `to` has
 * the same shape and a floating-point dtype, and may be `from`. It overwrites `var`. */
void wc_moments_normalize(const wc_matrix *to, const wc_matrix *from, const double *mean,
                          double *var, double epsilon, double clip);

#endif
