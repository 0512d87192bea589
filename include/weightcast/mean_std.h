/* The running mean and variance of every row that any process has given, for normalising
 * observations. They are a reducer's value in host memory, so they outlive their owner, and any
 * subscriber can follow them as the tensors "mean", "var", "count" and "mean_residual".
 *
 * A row has the shape given at creation. A batch is a tensor whose last dimensions are that shape,
 * after any number of others, or none. It may have any strides, and any dtype but a complex number
 * or a float of 8 bits or fewer. All arithmetic is in float64.
 *
 * An update counts whole or not at all, whoever is killed and when, and every read after its return
 * includes it. A read waits for nobody. An update waits only while another is being merged.
 *
 * Caveats:
 * - A tensor on a GPU is copied to or from the host, and the call waits for its stream.
 * - The variance is that of the population: the sum of squares is divided by the count. */
#ifndef WEIGHTCAST_MEAN_STD_H
#define WEIGHTCAST_MEAN_STD_H

#include "base.h"
#include "tensor.h"

typedef struct wcast_mean_std wcast_mean_std;

typedef struct wcast_mean_std_options {
    size_t size;
    int64_t timeout_ns; /* for another process that is creating, removing or updating */
    bool *resumed;      /* NULL, or is told whether a predecessor's statistics were kept */
    bool afresh;        /* drop a predecessor's statistics */
} wcast_mean_std_options;
#define WCAST_MEAN_STD_OPTIONS_INIT                                                                \
    { sizeof(wcast_mean_std_options), 60 * WCAST_SECOND, NULL, false }

typedef struct wcast_normalize_options {
    size_t size;
    double epsilon; /* is added to the variance; at least 0 */
    double clip;    /* above 0: limit the results to between -clip and clip */
    void *stream;   /* for the tensors that are on a GPU */
} wcast_normalize_options;
#define WCAST_NORMALIZE_OPTIONS_INIT                                                               \
    { sizeof(wcast_normalize_options), 1e-8, 0, NULL }

/* The statistics at one moment. Each array is the caller's, on the host, and as long as a row. */
typedef struct wcast_moments {
    int64_t count; /* of rows */
    double *mean, *var;
    /* What the mean lost in rounding. A checkpoint that has it restores every bit. May be NULL. */
    double *mean_residual;
} wcast_moments;

/* Creates the statistics, with a count of 0, a mean of 0 and a variance of 1, and owns them. Fails
 * with WCAST_ERR_EXISTS if the name has a live owner. A take-over with the same shape keeps the
 * statistics that others still hold, unless it is `afresh`. Those others go on either way. */
WCAST_API wcast_status wcast_mean_std_create(const char *name, const int64_t *shape, int32_t rank,
                                             const wcast_mean_std_options *options,
                                             wcast_mean_std **stats);

/* Opens a further handle, waiting for the statistics to exist. */
WCAST_API wcast_status wcast_mean_std_attach(const char *name, int64_t timeout_ns,
                                             wcast_mean_std **stats);

/* Adds the batch's rows, of which there may be none. Its name is ignored. A wrong shape or dtype
 * fails with WCAST_ERR_MISMATCH. A NaN, an infinity, or values so far apart that the variance would
 * overflow, fail with WCAST_ERR_INVALID. A failure changes nothing. */
WCAST_API wcast_status wcast_mean_std_update(wcast_mean_std *stats, const wcast_tensor *batch,
                                             int64_t timeout_ns, void *stream);

/* Stores (batch - mean) / sqrt(var + epsilon) in `result`, from one reading. The result has the
 * batch's shape and a floating-point dtype. It may be the batch itself, but must not otherwise
 * overlap it. */
WCAST_API wcast_status wcast_mean_std_normalize(wcast_mean_std *stats, const wcast_tensor *batch,
                                                const wcast_tensor *result,
                                                const wcast_normalize_options *options);

/* Sets the count, and fills those of the arrays that are not NULL, from one reading. */
WCAST_API wcast_status wcast_mean_std_read(wcast_mean_std *stats, wcast_moments *moments);

/* Replaces the statistics, as from a checkpoint. All must be finite, and the count and the variance
 * at least 0. With a count of 0, the mean and variance last only until the next update. */
WCAST_API wcast_status wcast_mean_std_load(wcast_mean_std *stats, const wcast_moments *moments,
                                           int64_t timeout_ns);

/* The shape of a row. Valid until close. */
WCAST_API wcast_status wcast_mean_std_shape(wcast_mean_std *stats, const int64_t **shape,
                                            int32_t *rank);

/* Frees the handle. Its updates stay counted. NULL is allowed. */
WCAST_API wcast_status wcast_mean_std_close(wcast_mean_std *stats);

/* The same, but subscribers take it for lost; see wcast_publisher_abandon. */
WCAST_API wcast_status wcast_mean_std_abandon(wcast_mean_std *stats);

#endif
