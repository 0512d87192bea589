/* The way back from workers to the learner. Workers in any thread or process contribute tensors,
 * and a fold makes the mean or the sum of what is pending the next version of a channel, which any
 * subscriber can follow under the reducer's name. A worker is one handle, and any of them may fold.
 *
 * A contribution whose call returned (on a GPU: was flushed) goes into exactly one fold, whoever
 * is killed and when; half of one is never counted. A fold waits for no worker. A worker waits only
 * while a fold is reading what it has pending.
 *
 * Floats are summed in float32, or float64 if they are that, in order of the workers' ranks and
 * then of arrival, to the same bits on every CPU and GPU. Integers never pass through a float: a
 * sum wraps round, and a mean takes the largest. Bools are or-ed. Float8 is refused.
 *
 * Caveats:
 * - The tensors of one call may be on the host and on any GPUs. A create or a load takes only one
 *   stream, so with several GPUs that must be NULL.
 * - A replace drops first and adds second: one that fails or is killed may have only dropped.
 * - Device memory ends with its owner, and so does what is pending in it.
 * - Tensors are never tied, and are stored in their own dtypes. */
#ifndef WEIGHTCAST_REDUCER_H
#define WEIGHTCAST_REDUCER_H

#include "subscriber.h"

#define WCAST_MAX_WORKERS 1024
#define WCAST_NO_RANK INT64_C(-1) /* after all who have one */

typedef struct wcast_reducer wcast_reducer;

typedef enum wcast_reduction {
    /* A contribution has every tensor, and a worker has at most one pending. */
    WCAST_MEAN = 0,
    /* A contribution has any of the tensors, and adds to what its worker has pending. */
    WCAST_SUM,
    /* Running statistics, which have their own handle: see mean_std.h. */
    WCAST_MEAN_STD
} wcast_reduction;

typedef struct wcast_reducer_options {
    size_t size;
    wcast_reduction reduction;
    wcast_device memory; /* for slots and contributions; by default the tensors' GPU, or the host */
    int64_t rank;        /* of this handle; at least 0, or WCAST_NO_RANK */
    int64_t timeout_ns;  /* for another process that is creating, removing or folding */
    void *stream;        /* on which load_initial reads */
    /* How many open handles may have contributed; 0 means 8, or as many as fit in 16 MiB up to 256.
     * Each takes the tensors' size: for a sum twice that, with 16-bit floats counted as 32. */
    uint32_t workers;
    uint32_t slots;    /* as for a publisher, but not 1 */
    bool load_initial; /* publish the tensors' values, unless the channel has a version to read */
    bool finite_only;  /* drop, and never publish, a fold whose norm is infinite or NaN */
    bool *resumed;     /* NULL, or is told whether a predecessor's state was kept */
    bool afresh;       /* drop a predecessor's last version and what is pending, and keep nothing */
} wcast_reducer_options;
#define WCAST_REDUCER_OPTIONS_INIT                                                                 \
    {                                                                                              \
        sizeof(wcast_reducer_options), WCAST_MEAN, WCAST_DEVICE_AUTO, WCAST_NO_RANK,               \
            60 * WCAST_SECOND, NULL, 0, 0, false, false, NULL, false                               \
    }

typedef struct wcast_contribute_options {
    size_t size;
    double weight;      /* in a mean, from 1e-30 to 1e30; in a sum, 1 */
    int64_t timeout_ns; /* for a fold, and for this worker's last contribution */
    void *stream;
    bool replace; /* in a sum: drop what any worker has pending of these tensors */
    wcast_streams streams;
} wcast_contribute_options;
#define WCAST_CONTRIBUTE_OPTIONS_INIT                                                              \
    {                                                                                              \
        sizeof(wcast_contribute_options), 1, 60 * WCAST_SECOND, NULL, false, {                     \
            NULL, 0                                                                                \
        }                                                                                          \
    }

typedef struct wcast_fold_options {
    size_t size;
    const wcast_tensor *into; /* any of the tensors, to be filled with the result; may be NULL */
    size_t into_count;
    void *stream;    /* on which they are filled */
    double max_norm; /* above 0: scale the floats down to at most this norm */
    int64_t
        timeout_ns;  /* for another fold, for readers to free a slot, and as for a contribution */
    bool norm;       /* compute it even if nothing else needs it */
    bool if_pending; /* do nothing unless this worker has a contribution pending */
    bool peek;       /* fold only the tensors of `into`; publish and consume nothing */
    wcast_streams streams;
    bool strict; /* fail with WCAST_ERR_MISMATCH if `into` lacks a tensor that was contributed */
} wcast_fold_options;
#define WCAST_FOLD_OPTIONS_INIT                                                                    \
    {                                                                                              \
        sizeof(wcast_fold_options), NULL, 0, NULL, 0, 60 * WCAST_SECOND, false, false, false,      \
            {NULL, 0}, false                                                                       \
    }

/* What a fold did. The library allocates it, so it may grow. */
typedef struct wcast_fold {
    uint64_t version; /* the one that it made, or 0 */
    size_t workers;   /* whose contributions it took; with 0, nothing was written */
    double weight;    /* theirs together */
    double norm;      /* the 2-norm of all its floats before any scaling; 0 if not computed */
    const bool *contributed; /* for each tensor in the order of creation; the others are zeros */
    bool dropped;            /* by finite_only; `into` was not written */
} wcast_fold;

/* Creates the reducer and its channel with these tensors' names, shapes and dtypes, and owns them.
 * Fails with WCAST_ERR_EXISTS if the name has a live owner. A take-over of host memory, with the
 * same tensors in any order and the same reduction, keeps the last version, what is pending and the
 * first owner's order. It fails with WCAST_ERR_MISMATCH if it asks for more workers, or for other
 * memory, slots or finite_only. With `afresh` it keeps nothing and may ask for anything. The
 * predecessor's workers then go on with the new state, if its tensors and reduction are the same.
 */
WCAST_API wcast_status wcast_reducer_create(const char *name, const wcast_tensor *tensors,
                                            size_t count, const wcast_reducer_options *options,
                                            wcast_reducer **reducer);

/* Opens a further worker, waiting for the reducer to exist. */
WCAST_API wcast_status wcast_reducer_attach(const char *name, int64_t rank, int64_t timeout_ns,
                                            wcast_reducer **reducer);

/* Copies the tensors, matched by name in any order, to this worker's entry. In a mean, folds first
 * if that holds a contribution. A wrong name, shape or dtype fails with WCAST_ERR_MISMATCH and
 * changes nothing.
 *
 * A handle takes an entry at its first contribution, or fails with WCAST_ERR_LIMIT if open handles
 * hold them all. With no empty one left it takes over that of a worker that has gone, and with it
 * what is pending there.
 *
 * With tensors on a GPU, a contribution to an empty entry is only queued on the stream. One that
 * adds or replaces waits for the stream, as does the handle's next call other than a read. */
WCAST_API wcast_status wcast_reducer_contribute(wcast_reducer *reducer, const wcast_tensor *tensors,
                                                size_t count,
                                                const wcast_contribute_options *options);

/* Folds what is pending, if anything is, and returns when the result is visible. On failure all is
 * still pending. Unless `fold` is NULL, *fold stays valid until the handle's next call. A norm on a
 * GPU needs cuBLAS, and its last digits may differ from the host's. */
WCAST_API wcast_status wcast_reducer_fold(wcast_reducer *reducer, const wcast_fold_options *options,
                                          const wcast_fold **fold);

/* Publishes all the tensors as they are, as from a checkpoint, and in the same step drops what is
 * pending. Returns when they are visible. The timeout is that of a fold. */
WCAST_API wcast_status wcast_reducer_load(wcast_reducer *reducer, const wcast_tensor *tensors,
                                          size_t count, int64_t timeout_ns, void *stream);

/* Copies any of the tensors out of the newest version, as a subscriber's pull does, but never by
 * way of a mirror that may lag. Stores its number in *version unless that is NULL. */
WCAST_API wcast_status wcast_reducer_read(wcast_reducer *reducer, const wcast_tensor *tensors,
                                          size_t count, const wcast_pull_options *options,
                                          uint64_t *version);

/* For each tensor in the order of creation, whether any worker has some of it pending. Valid until
 * the handle's next call. */
WCAST_API wcast_status wcast_reducer_pending(wcast_reducer *reducer, int64_t timeout_ns,
                                             const bool **pending);

/* Waits for this handle's queued contribution and reads, and reports a failure of any. */
WCAST_API wcast_status wcast_reducer_flush(wcast_reducer *reducer, int64_t timeout_ns);

/* The tensors in the order of creation, without data. Valid until close. */
WCAST_API wcast_status wcast_reducer_tensors(wcast_reducer *reducer, const wcast_tensor **tensors,
                                             size_t *count);

/* What it was created to compute. */
WCAST_API wcast_status wcast_reducer_reduction(wcast_reducer *reducer, wcast_reduction *reduction);

/* Flushes, and frees the handle even if that fails. What it has pending stays. NULL is allowed. */
WCAST_API wcast_status wcast_reducer_close(wcast_reducer *reducer);

/* The same, but subscribers take it for lost; see wcast_publisher_abandon. */
WCAST_API wcast_status wcast_reducer_abandon(wcast_reducer *reducer);

#endif
