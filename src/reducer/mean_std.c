/* Running statistics, as the value of a reducer that leaves nothing pending.
 *
 * An update measures its batch in private memory. Then it takes the writer lock, merges the result
 * with the newest version into a slot, and moves the head, which is its one commit. So the newest
 * version has every update that has returned, and a read only pins it. */
#include "kernels/host/moments.h"
#include "reducer/reducer.h"
#include "reducer/staging.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MEAN, VAR, COUNT, RESIDUAL, TENSORS }; /* the channel's, in order */

struct wcast_mean_std {
    wcast_reducer *reducer;
    const wcast_tensor *row; /* the stored mean, which has a row's shape */
    uint64_t columns;        /* the elements of a row */
    wcast_moments own;       /* private memory, for the length of one call */
    wc_staging source, destination;
};

static wcast_status report(const wcast_mean_std *stats, wcast_status status) {
    return wc_reducer_report(stats ? stats->reducer : NULL, status);
}

static wcast_status check(const wcast_mean_std *stats) {
    WC_REQUIRE(stats);
    return wc_reducer_check(stats->reducer);
}

/* Versions. */

static void *tensor_in(const wcast_mean_std *stats, const wc_memory *slot, int tensor) {
    return slot->base + stats->reducer->layout.locations[tensor].offset;
}

/* The arrays of a slot, and a count of 0. */
static wcast_moments arrays_in(const wcast_mean_std *stats, const wc_memory *slot) {
    return (wcast_moments){0, tensor_in(stats, slot, MEAN), tensor_in(stats, slot, VAR),
                           tensor_in(stats, slot, RESIDUAL)};
}

/* Pins the newest version. A new owner may not have published yet, or may have died first. Then
 * there is no slot, and it resets `spare` and gives that. */
static wcast_status pin_newest(wcast_mean_std *stats, wcast_moments spare, wcast_moments *newest,
                               uint32_t *slot) {
    wc_arena *arena = &stats->reducer->writer.arena;
    wc_wait no_wait = wc_wait_for(0);
    WC_TRY(wc_arena_pin(arena, 0, &no_wait, slot));
    if (*slot == WC_NO_SLOT) {
        *newest = spare;
        wc_moments_reset(newest, stats->columns);
    } else {
        *newest = arrays_in(stats, &arena->slots[*slot]);
        newest->count = *(const int64_t *)tensor_in(stats, &arena->slots[*slot], COUNT);
    }
    return WCAST_OK;
}

static void unpin(const wcast_mean_std *stats, uint32_t slot) {
    if (slot != WC_NO_SLOT)
        wc_channel_unpin(stats->reducer->writer.channel, slot);
}

/* Copies the count, and the arrays that both have. */
static void copy_moments(wcast_moments *to, const wcast_moments *from, uint64_t columns) {
    double *const arrays[][2] = {
        {to->mean, from->mean}, {to->var, from->var}, {to->mean_residual, from->mean_residual}};
    to->count = from->count;
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        if (arrays[i][0] && arrays[i][1])
            memmove(arrays[i][0], arrays[i][1], columns * sizeof(double));
}

/* It holds no lock, so the arena may be replaced at any moment. */
static wcast_status read_newest(wcast_mean_std *stats, wcast_moments *moments) {
    wcast_moments newest;
    uint32_t slot;
    do {
        WC_TRY(check(stats));
        WC_TRY(pin_newest(stats, stats->own, &newest, &slot));
    } while (slot == WC_NO_SLOT && !wc_arena_is_current(&stats->reducer->writer.arena));
    copy_moments(moments, &newest, stats->columns);
    unpin(stats, slot);
    return WCAST_OK;
}

static wcast_status merge_with_newest(wcast_mean_std *stats, wcast_moments *next) {
    wcast_moments newest;
    uint32_t slot;
    WC_TRY(pin_newest(stats, *next, &newest, &slot));
    bool fits = newest.count >= 0 && newest.count <= INT64_MAX - stats->own.count;
    if (fits)
        wc_moments_merge(next, &newest, &stats->own, stats->columns);
    unpin(stats, slot);
    if (!fits)
        return wc_fail(WCAST_ERR_LIMIT, "its count would overflow");
    uint64_t column = wc_moments_find_invalid(next, stats->columns);
    if (column == stats->columns)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID,
                   "element %" PRIu64 " of the batch's rows is so far from the mean that the "
                   "variance would overflow; none of the batch was counted",
                   column);
}

static wcast_status publish_with_lock(wcast_mean_std *stats, bool merges, wc_wait *wait) {
    wc_writer *writer = &stats->reducer->writer;
    wc_claim *claim;
    WC_TRY(wc_writer_claim(writer, wait, &claim));
    WC_RANGE("fold", stats->reducer->name, claim->version.number);
    wcast_moments next = arrays_in(stats, claim->memory);
    wcast_status status = merges ? merge_with_newest(stats, &next) : WCAST_OK;
    if (!merges)
        copy_moments(&next, &stats->own, stats->columns);
    *(int64_t *)tensor_in(stats, claim->memory, COUNT) = next.count;
    wc_arena_note_modified(&writer->arena, claim->version.number, NULL);
    wc_claim_finish(claim, status == WCAST_OK);
    return status;
}

/* Publishes the handle's own moments, alone or merged with the newest version. */
static wcast_status publish(wcast_mean_std *stats, bool merges, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status;
    do {
        WC_TRY(check(stats));
        status = wc_reducer_lock(stats->reducer, &wait);
    } while (wc_reducer_must_retry(stats->reducer, status));
    WC_TRY(status);
    status = publish_with_lock(stats, merges, &wait);
    wc_reducer_unlock(stats->reducer);
    return status;
}

/* Batches. */

/* Checks a caller's tensor and names it, and describes it as a matrix without data. */
static wcast_status as_matrix(const wcast_mean_std *stats, wcast_tensor *tensor, const char *name,
                              wc_matrix *matrix) {
    tensor->name = name;
    WC_TRY(wc_tensor_check(tensor));
    const wcast_tensor *row = stats->row;
    bool fits = tensor->rank >= row->rank;
    for (int32_t i = 1; fits && i <= row->rank; i++)
        fits = tensor->shape[tensor->rank - i] == row->shape[row->rank - i];
    if (!fits)
        return wc_fail(WCAST_ERR_MISMATCH, "the %s is %s, which does not end in a row's shape, %s",
                       name, wc_tensor_format(tensor).text,
                       strchr(wc_tensor_format(row).text, '['));
    if (wc_dtype_is_tiny_float(tensor->dtype) || tensor->dtype == WCAST_COMPLEX64 ||
        tensor->dtype == WCAST_COMPLEX128)
        return wc_fail(WCAST_ERR_MISMATCH, "the %s is %s; convert it to float32 or float64", name,
                       wcast_dtype_name(tensor->dtype));
    *matrix = (wc_matrix){NULL, tensor->dtype, wc_tensor_elements(tensor) / stats->columns,
                          stats->columns};
    return WCAST_OK;
}

static wcast_status update(wcast_mean_std *stats, const wcast_tensor *given, int64_t timeout_ns,
                           void *stream) {
    WC_TRY(check(stats));
    WC_REQUIRE(given);
    wcast_tensor batch = *given;
    wc_matrix matrix;
    WC_TRY(as_matrix(stats, &batch, "batch", &matrix));
    if (matrix.rows == 0)
        return WCAST_OK;
    WC_TRY(wc_staging_bind(&stats->source, &batch, &matrix.data));
    WC_TRY(wc_staging_copy(&stats->source, stream));
    wc_moments_measure(&stats->own, &matrix);
    uint64_t column = wc_moments_find_invalid(&stats->own, stats->columns);
    if (column < stats->columns)
        return wc_fail(WCAST_ERR_INVALID,
                       "element %" PRIu64 " of one of the batch's rows is NaN, infinite or too "
                       "large to square; none of the batch was counted",
                       column);
    return publish(stats, true, timeout_ns);
}

wcast_status wcast_mean_std_update(wcast_mean_std *stats, const wcast_tensor *batch,
                                   int64_t timeout_ns, void *stream) {
    return report(stats, update(stats, batch, timeout_ns, stream));
}

static wcast_status normalize(wcast_mean_std *stats, wcast_tensor batch, wcast_tensor result,
                              const wcast_normalize_options *given) {
    wcast_normalize_options options = WCAST_NORMALIZE_OPTIONS_INIT;
    WC_TRY(check(stats));
    WC_TRY(wc_read_options(&options, given));
    if (!(options.epsilon >= 0 && isfinite(options.epsilon)))
        return wc_fail(WCAST_ERR_INVALID, "epsilon must be finite and at least 0, not %g",
                       options.epsilon);
    if (!(options.clip >= 0))
        return wc_fail(WCAST_ERR_INVALID, "clip must be above 0, not %g", options.clip);
    wc_matrix from, to;
    WC_TRY(as_matrix(stats, &batch, "batch", &from));
    WC_TRY(as_matrix(stats, &result, "result", &to));
    if (!wc_tensor_same_shape(&batch, &result) || !wc_dtype_casts(result.dtype))
        return wc_fail(WCAST_ERR_MISMATCH,
                       "the result is %s, but must be floats of the shape of %s",
                       wc_tensor_format(&result).text, wc_tensor_format(&batch).text);
    if (from.rows == 0)
        return WCAST_OK;
    WC_TRY(wc_staging_bind(&stats->source, &batch, &from.data));
    WC_TRY(wc_staging_bind(&stats->destination, &result, &to.data));
    WC_TRY(wc_staging_copy(&stats->source, options.stream));
    wcast_moments reading = {0, stats->own.mean, stats->own.var, NULL};
    WC_TRY(read_newest(stats, &reading));
    wc_moments_normalize(&to, &from, reading.mean, reading.var, options.epsilon,
                         options.clip > 0 ? options.clip : INFINITY);
    return wc_staging_copy(&stats->destination, options.stream);
}

wcast_status wcast_mean_std_normalize(wcast_mean_std *stats, const wcast_tensor *batch,
                                      const wcast_tensor *result,
                                      const wcast_normalize_options *options) {
    WC_REQUIRE(batch && result);
    return report(stats, normalize(stats, *batch, *result, options));
}

/* Checkpoints. */

wcast_status wcast_mean_std_read(wcast_mean_std *stats, wcast_moments *moments) {
    WC_REQUIRE(moments);
    return report(stats, read_newest(stats, moments));
}

static wcast_status load(wcast_mean_std *stats, const wcast_moments *moments, int64_t timeout_ns) {
    WC_TRY(check(stats));
    WC_REQUIRE(moments && moments->mean && moments->var);
    if (moments->count < 0)
        return wc_fail(WCAST_ERR_INVALID, "the count cannot be negative");
    wc_moments_reset(&stats->own, stats->columns);
    copy_moments(&stats->own, moments, stats->columns);
    uint64_t column = wc_moments_find_invalid(&stats->own, stats->columns);
    if (column < stats->columns)
        return wc_fail(WCAST_ERR_INVALID,
                       "element %" PRIu64 " has a mean of %g and a variance of %g; both must be "
                       "finite, and the variance at least 0",
                       column, stats->own.mean[column] + stats->own.mean_residual[column],
                       stats->own.var[column]);
    return publish(stats, false, timeout_ns);
}

wcast_status wcast_mean_std_load(wcast_mean_std *stats, const wcast_moments *moments,
                                 int64_t timeout_ns) {
    return report(stats, load(stats, moments, timeout_ns));
}

/* Opening and closing. */

static void describe(wcast_tensor tensors[TENSORS], const int64_t *shape, int32_t rank) {
    wcast_tensor row = {.dtype = WCAST_FLOAT64, .rank = rank, .shape = shape};
    tensors[MEAN] = tensors[VAR] = tensors[RESIDUAL] = row;
    tensors[MEAN].name = "mean";
    tensors[VAR].name = "var";
    tensors[RESIDUAL].name = "mean_residual";
    tensors[COUNT] = (wcast_tensor){.name = "count", .dtype = WCAST_INT64};
}

/* The layout has come from shared memory. */
static bool is_sound(const wcast_reducer *reducer) {
    const wc_layout *layout = &reducer->layout;
    if (layout->count != TENSORS || reducer->writer.arena.info.on_gpu)
        return false;
    wcast_tensor wanted[TENSORS];
    describe(wanted, layout->tensors[MEAN].shape, layout->tensors[MEAN].rank);
    for (int i = 0; i < TENSORS; i++)
        if (layout->tensors[i].dtype != wanted[i].dtype ||
            !wc_tensor_same_shape(&layout->tensors[i], &wanted[i]))
            return false;
    return wc_tensor_elements(&wanted[MEAN]) > 0;
}

static void free_stats(wcast_mean_std *stats) {
    wc_staging_close(&stats->source);
    wc_staging_close(&stats->destination);
    free(stats);
}

/* Makes the handle, with its arrays behind it in one allocation. */
static wcast_status wrap(wcast_reducer *reducer, wcast_mean_std **out) {
    if (!is_sound(reducer))
        return wc_fail(WCAST_ERR_REFUSED, "its tensors are not those of running statistics");
    const wcast_tensor *row = &reducer->layout.tensors[MEAN];
    uint64_t columns = wc_tensor_elements(row);
    wcast_mean_std *stats = *out = malloc(sizeof *stats + 3 * columns * sizeof(double));
    if (!stats)
        return wc_fail_memory();
    double *arrays = (double *)(stats + 1);
    *stats = (wcast_mean_std){.reducer = reducer,
                              .row = row,
                              .columns = columns,
                              .own = {0, arrays, arrays + columns, arrays + 2 * columns}};
    wc_staging_init(&stats->source, WC_INTO_SLOT);
    wc_staging_init(&stats->destination, WC_OUT_OF_SLOT);
    return WCAST_OK;
}

/* Ends an opening whose outcome so far is `status`. */
static wcast_status finish_opening(wcast_reducer *reducer, wcast_status status,
                                   wcast_mean_std **stats) {
    wc_failure failure = {0};
    wc_failure_keep(&failure, wc_reducer_report(reducer, status));
    if (status != WCAST_OK) {
        if (*stats)
            free_stats(*stats);
        *stats = NULL;
        wcast_reducer_abandon(reducer);
    }
    return wc_failure_take(&failure);
}

/* Gives subscribers a first version. It merges no rows, since a worker may have come first. */
static wcast_status publish_first(wcast_mean_std *stats, int64_t timeout_ns) {
    if (wc_arena_newest(&stats->reducer->writer.arena).number != 0)
        return WCAST_OK;
    wc_moments_reset(&stats->own, stats->columns);
    return publish(stats, true, timeout_ns);
}

static wcast_status check_shape(const int64_t *shape, int32_t rank) {
    if (rank < 0 || rank > WCAST_MAX_RANK)
        return wc_fail(WCAST_ERR_INVALID, "a row can have 0 to %d dimensions", WCAST_MAX_RANK);
    WC_REQUIRE(shape || rank == 0);
    for (int32_t i = 0; i < rank; i++)
        if (shape[i] < 1)
            return wc_fail(WCAST_ERR_INVALID,
                           "each size in the shape must be at least 1, not %" PRId64, shape[i]);
    return WCAST_OK;
}

wcast_status wcast_mean_std_create(const char *name, const int64_t *shape, int32_t rank,
                                   const wcast_mean_std_options *given, wcast_mean_std **stats) {
    WC_REQUIRE(stats);
    *stats = NULL;
    wcast_mean_std_options options = WCAST_MEAN_STD_OPTIONS_INIT;
    WC_TRY(wc_about(wc_read_options(&options, given), "reducer", name));
    WC_TRY(wc_about(check_shape(shape, rank), "reducer", name));
    wcast_reducer_options reduces = WCAST_REDUCER_OPTIONS_INIT;
    reduces.reduction = WCAST_MEAN_STD;
    reduces.memory = WCAST_HOST;
    reduces.timeout_ns = options.timeout_ns;
    reduces.resumed = options.resumed;
    reduces.afresh = options.afresh;
    wcast_tensor tensors[TENSORS];
    describe(tensors, shape, rank);
    wcast_reducer *reducer = NULL;
    WC_TRY(wc_reducer_create(name, tensors, TENSORS, &reduces, &reducer));
    wcast_status status = wrap(reducer, stats);
    if (status == WCAST_OK)
        status = publish_first(*stats, options.timeout_ns);
    return finish_opening(reducer, status, stats);
}

wcast_status wcast_mean_std_attach(const char *name, int64_t timeout_ns, wcast_mean_std **stats) {
    WC_REQUIRE(stats);
    *stats = NULL;
    wcast_reducer *reducer = NULL;
    WC_TRY(wc_reducer_attach(name, true, WCAST_NO_RANK, timeout_ns, &reducer));
    return finish_opening(reducer, wrap(reducer, stats), stats);
}

wcast_status wcast_mean_std_shape(wcast_mean_std *stats, const int64_t **shape, int32_t *rank) {
    WC_REQUIRE(stats && shape && rank);
    WC_TRY(report(stats, wc_reducer_usable(stats->reducer)));
    *shape = stats->row->shape;
    *rank = stats->row->rank;
    return WCAST_OK;
}

static wcast_status destroy(wcast_mean_std *stats, bool finished) {
    if (!stats || wc_reducer_usable(stats->reducer) != WCAST_OK)
        return WCAST_OK;
    wcast_reducer *reducer = stats->reducer;
    free_stats(stats);
    return finished ? wcast_reducer_close(reducer) : wcast_reducer_abandon(reducer);
}

wcast_status wcast_mean_std_close(wcast_mean_std *stats) {
    return destroy(stats, true);
}

wcast_status wcast_mean_std_abandon(wcast_mean_std *stats) {
    return destroy(stats, false);
}
