/* Folding: steps 1 to 4 of the protocol in table.h. */
#include "reducer/reducer.h"

#include "base/trace.h"

#include <math.h>
#include <string.h>

static bool has_work(const wcast_reducer *reducer, const wcast_fold_options *options) {
    if (options->if_pending)
        return reducer->entry && atomic_load(&reducer->entry->state) & WC_PENDING;
    return wc_contributions_any_pending(&reducer->table);
}

/* Adds a term for each marked entry that has the tensor. */
static wcast_status add_terms(wcast_reducer *reducer, uint32_t index) {
    const wc_contributions *table = &reducer->table;
    uint64_t epoch = atomic_load(&table->epochs[index]);
    for (size_t i = 0; i < reducer->fold.workers; i++) {
        const wc_marked *marked = &reducer->marked.at[i];
        uint64_t ref = atomic_load_explicit(&marked->refs[index], memory_order_relaxed);
        if (!wc_ref_is_current(ref, epoch))
            continue;
        reducer->contributed.at[index] = true;
        const char *buffer =
            table->memory.base + wc_contributions_offset(table, marked->entry, ref);
        WC_TRY(wc_fold_table_add_term(&reducer->runner.table, buffer, marked->record.weight));
    }
    return WCAST_OK;
}

/* Gives a version that the slot has held, or 0 if none is known. A fold that makes no version, such
 * as a peek, clears the slot's header, so the handle remembers what that said. The zeros of that
 * version are still there, except in tensors that have been noted as written since. */
static uint64_t find_stale(wcast_reducer *reducer, const wc_claim *claim) {
    if (claim->stale.number != 0) {
        reducer->stale_memory_id = claim->memory->id;
        reducer->stale_version = claim->stale.number;
    }
    return reducer->stale_memory_id == claim->memory->id ? reducer->stale_version : 0;
}

/* Adds the op that sums the tensor's terms. With none it writes zeros, unless the slot has them. */
static wcast_status add_tensor(wcast_reducer *reducer, uint32_t index, uint64_t version,
                               uint64_t stale) {
    const wc_contributions *table = &reducer->table;
    WC_TRY(add_terms(reducer, index));
    if (reducer->contributed.at[index])
        wc_contributions_note_written(table, index, version);
    else if (wc_contributions_is_zero_in(table, index, stale))
        return WCAST_OK;
    const wc_layout *to = &reducer->layout, *from = &table->layout;
    return wc_fold_table_add_op(
        &reducer->runner.table,
        (wc_fold_side){to->locations[index].offset, to->tensors[index].dtype},
        (wc_fold_side){from->locations[index].offset, from->tensors[index].dtype},
        wc_tensor_elements(&to->tensors[index]));
}

static wcast_status build_table(wcast_reducer *reducer, const wcast_fold_options *options,
                                const wc_claim *claim) {
    const wc_binding *into = &reducer->reader.binding;
    uint64_t stale = find_stale(reducer, claim);
    wc_fold_table_clear(&reducer->runner.table);
    for (uint32_t i = 0; i < reducer->layout.count; i++) {
        if (!options->peek || into->given.at[i] != WC_NO_TENSOR)
            WC_TRY(add_tensor(reducer, i, claim->version.number, stale));
        if (options->strict && reducer->contributed.at[i])
            WC_TRY(wc_binding_require(into, i));
    }
    return WCAST_OK;
}

/* Folds into the slot. A result whose norm is above max_norm is folded again with a larger divisor.
 * Scaling it in place would round it twice. */
static wcast_status compute(wcast_reducer *reducer, const wcast_fold_options *options,
                            const char *slot) {
    wcast_fold *fold = &reducer->fold;
    bool is_mean = reducer->reduction == WCAST_MEAN;
    bool checks_finite = reducer->table.settings.finite_only && !options->peek;
    double divisor = is_mean ? fold->weight : 1;
    WC_TRY(wc_fold_runner_run(&reducer->runner, slot, divisor, is_mean));
    if (options->norm || options->max_norm > 0 || checks_finite)
        WC_TRY(wc_fold_runner_norm(&reducer->runner, &fold->norm));
    fold->dropped = checks_finite && !isfinite(fold->norm);
    if (options->max_norm > 0 && isfinite(fold->norm) && fold->norm > options->max_norm)
        return wc_fold_runner_run(&reducer->runner, slot,
                                  divisor * (fold->norm / options->max_norm), is_mean);
    return WCAST_OK;
}

/* Steps 1 and 2. The caller's tensors are filled before the commit, so a failure loses nothing. */
static wcast_status fill(wcast_reducer *reducer, const wcast_fold_options *options,
                         const wc_claim *claim) {
    wcast_fold *fold = &reducer->fold;
    fold->workers =
        wc_contributions_mark(&reducer->table, claim->version.number, reducer->marked.at);
    for (size_t i = 0; i < fold->workers; i++)
        fold->weight += reducer->marked.at[i].record.weight;
    WC_TRY(build_table(reducer, options, claim));
    WC_TRY(compute(reducer, options, claim->memory->base));
    WC_TRY(wc_memory_check(&reducer->table.memory));
    if (fold->dropped || options->into_count == 0)
        return WCAST_OK;
    wc_transfer transfer = {
        .memory = claim->memory, .stream = options->stream, .streams = options->streams};
    return wc_copier_run_to_end(&reducer->reader, &transfer);
}

/* The slot is claimed before any entry is marked, so that no worker waits for readers. */
static wcast_status fold_with_lock(wcast_reducer *reducer, const wcast_fold_options *options,
                                   wc_wait *wait) {
    if (!has_work(reducer, options))
        return WCAST_OK;
    wc_claim *claim;
    WC_TRY(wc_writer_claim(&reducer->writer, wait, &claim));
    uint64_t version = claim->version.number;
    WC_RANGE("fold", reducer->name, version);
    wcast_status status = fill(reducer, options, claim);
    if (status == WCAST_OK && reducer->fold.dropped) {
        wc_contributions_settle(&reducer->table, version);
    } else if (status == WCAST_OK && !options->peek) {
        wc_arena_note_modified(&reducer->writer.arena, version, NULL);
        reducer->fold.version = version;
    }
    wc_claim_finish(claim, reducer->fold.version != 0);
    return status;
}

wcast_status wc_reducer_fold(wcast_reducer *reducer, const wcast_fold_options *options,
                             wc_wait *wait) {
    reducer->fold = (wcast_fold){.contributed = reducer->contributed.at};
    memset(reducer->contributed.at, 0, reducer->layout.count);
    if (!has_work(reducer, options))
        return WCAST_OK;
    WC_TRY(wc_contributions_map(&reducer->table,
                                options->into_count ? reducer->reader.binding.gpu : WCAST_HOST));
    WC_TRY(wc_reducer_lock(reducer, wait));
    wcast_status status = fold_with_lock(reducer, options, wait);
    wc_reducer_unlock(reducer);
    return status;
}

static wcast_status fold(wcast_reducer *reducer, const wcast_fold_options *given) {
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    if (!(options.max_norm >= 0))
        return wc_fail(WCAST_ERR_INVALID, "max_norm must be above 0, not %g", options.max_norm);
    wc_wait wait = wc_wait_for(options.timeout_ns);
    WC_TRY(wc_reducer_await_contribution(reducer, &wait));
    if (options.into_count > 0 || options.peek || options.strict)
        WC_TRY(wc_bind(&reducer->reader.binding, options.into, options.into_count));
    return wc_reducer_fold(reducer, &options, &wait);
}

wcast_status wcast_reducer_fold(wcast_reducer *reducer, const wcast_fold_options *options,
                                const wcast_fold **out) {
    wcast_status status;
    do
        status = fold(reducer, options);
    while (wc_reducer_must_retry(reducer, status));
    if (out)
        *out = status == WCAST_OK ? &reducer->fold : NULL;
    return wc_reducer_report(reducer, status);
}
