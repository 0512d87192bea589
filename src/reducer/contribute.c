/* Contributing: steps a to c of the protocol in table.h. */
#include "reducer/reducer.h"

#include "base/trace.h"

#include <string.h>

#define LEAST_WEIGHT 1e-30 /* so that weights and their sum are ordinary float32s */
#define MOST_WEIGHT 1e30

/* One attempt at a contribution. */
typedef struct attempt {
    wcast_reducer *reducer;
    const wcast_contribute_options *options;
    uint64_t state;           /* of the entry, at step a */
    const wc_buffer_ref *old; /* NULL if nothing was pending */
    wc_buffer_ref *refs;      /* of the record that it fills */
} attempt;

/* Step a. If the fold that set the mark has died, taking the writer lock clears the mark. */
static wcast_status await_unmarked(wcast_reducer *reducer, wc_wait *wait, uint64_t *state) {
    const wc_channel *channel = reducer->writer.channel;
    while (wc_state_mark(*state = atomic_load(&reducer->entry->state)) != 0) {
        uint64_t holder = atomic_load(&channel->control->writer_lock);
        if (!wc_roster_alive(&channel->segment, holder)) {
            WC_TRY(wc_reducer_lock(reducer, wait));
            wc_reducer_unlock(reducer);
            continue;
        }
        wcast_status status = wc_wait_on(wait, &channel->control->freed, "a fold to end");
        if (status != WCAST_OK)
            return wc_fail(status, "%s (pid %d)", wcast_last_error(),
                           wc_roster_pid(&channel->segment, holder));
    }
    return WCAST_OK;
}

/* The next change of the state makes the references visible, so they can be relaxed. */
static uint64_t get_ref(const wc_buffer_ref *refs, uint32_t index) {
    return refs ? atomic_load_explicit(&refs[index], memory_order_relaxed) : 0;
}

static void set_ref(wc_buffer_ref *refs, uint32_t index, uint64_t ref) {
    atomic_store_explicit(&refs[index], ref, memory_order_relaxed);
}

/* The buffer, 0 or 1, that does not hold what is pending of a tensor. */
static uint32_t spare_buffer(const attempt *work, uint32_t index) {
    uint64_t ref = get_ref(work->old, index);
    return ref != 0 && ref % 2 == 0;
}

static void fill_record(const attempt *work) {
    wcast_reducer *reducer = work->reducer;
    const wc_contributions *table = &reducer->table;
    *wc_entry_record(reducer->entry, wc_state_next(work->state)) =
        (wc_record){.rank = (uint64_t)reducer->rank,
                    .arrival = work->old ? wc_entry_record(reducer->entry, work->state)->arrival
                                         : atomic_fetch_add(table->arrivals, 1),
                    .weight = work->options->weight};
    for (uint32_t i = 0; i < table->layout.count; i++) {
        bool is_given = reducer->contributor.binding.given.at[i] != WC_NO_TENSOR;
        set_ref(work->refs, i,
                is_given ? wc_ref_of(atomic_load(&table->epochs[i]), spare_buffer(work, i))
                         : get_ref(work->old, i));
    }
}

/* Copies the tensors whose spare buffer is this one. */
static wcast_status copy_to(const attempt *work, uint32_t buffer, wc_completion completion) {
    wcast_reducer *reducer = work->reducer;
    const wc_binding *binding = &reducer->contributor.binding;
    size_t count = 0;
    memset(reducer->selection.at, WC_SKIP, reducer->layout.count);
    for (size_t i = 0; i < binding->count; i++) {
        uint32_t index = binding->bound.at[i].root;
        if (spare_buffer(work, index) == buffer) {
            reducer->selection.at[index] = WC_COPY;
            count++;
        }
    }
    wc_transfer transfer = {.memory = &reducer->table.memory,
                            .offset =
                                wc_contributions_offset(&reducer->table, reducer->entry, buffer),
                            .selection = count == binding->count ? NULL : reducer->selection.at,
                            .stream = work->options->stream,
                            .streams = work->options->streams,
                            .completion = completion};
    return count ? wc_copier_run(&reducer->contributor, &transfer) : WCAST_OK;
}

/* Adds what was pending to the tensors just copied, in their buffers. */
static wcast_status add_pending(const attempt *work) {
    wcast_reducer *reducer = work->reducer;
    const wc_contributions *table = &reducer->table;
    const wc_binding *binding = &reducer->contributor.binding;
    const char *memory = table->memory.base;
    wc_fold_table *terms = &reducer->runner.table;
    wc_fold_table_clear(terms);
    for (size_t i = 0; i < binding->count; i++) {
        uint32_t index = binding->bound.at[i].root;
        uint64_t before = get_ref(work->old, index), now = get_ref(work->refs, index);
        if (before != (now ^ 1)) /* none of it was pending in this epoch */
            continue;
        const wcast_tensor *tensor = &table->layout.tensors[index];
        wc_fold_side from = {table->layout.locations[index].offset, tensor->dtype}, to = from;
        to.offset += wc_contributions_offset(table, reducer->entry, now);
        WC_TRY(wc_fold_table_add_term(
            terms, memory + wc_contributions_offset(table, reducer->entry, before), 1));
        WC_TRY(wc_fold_table_add_term(
            terms, memory + wc_contributions_offset(table, reducer->entry, now), 1));
        WC_TRY(wc_fold_table_add_op(terms, to, from, wc_tensor_elements(tensor)));
    }
    return wc_fold_runner_run(&reducer->runner, memory, 1, false);
}

/* Drops what any worker has pending of the given tensors. If two workers replace a tensor at once,
 * the contribution of the one that raises the epoch last remains. */
static void drop_pending(const attempt *work) {
    const wc_binding *binding = &work->reducer->contributor.binding;
    for (size_t i = 0; i < binding->count; i++) {
        uint32_t index = binding->bound.at[i].root;
        uint64_t epoch = atomic_fetch_add(&work->reducer->table.epochs[index], 1) + 1;
        set_ref(work->refs, index, wc_ref_of(epoch, spare_buffer(work, index)));
    }
}

/* Step c for an empty entry. No fold touches one, so this cannot fail and can follow the call. */
static void commit_when_done(void *context, bool ok) {
    wcast_reducer *reducer = context;
    wc_worker_entry *entry = reducer->entry;
    if (ok)
        atomic_store(&entry->state, wc_state_next(atomic_load(&entry->state)));
    wc_contributions_release(&reducer->table);
}

/* Step c. Leaves *done false if a fold has taken what the attempt built on. */
static wcast_status commit(const attempt *work, wc_wait *wait, bool *done) {
    for (uint64_t state = work->state; state == work->state;) {
        *done = atomic_compare_exchange_strong(&work->reducer->entry->state, &state,
                                               wc_state_next(state));
        if (*done)
            break;
        WC_TRY(await_unmarked(work->reducer, wait, &state));
    }
    return WCAST_OK;
}

/* Steps b and c where the contribution adds to what is pending, or replaces it. */
static wcast_status combine_and_commit(const attempt *work, wc_wait *wait, bool *done) {
    wcast_reducer *reducer = work->reducer;
    for (uint32_t buffer = 0; buffer < reducer->table.buffers; buffer++)
        WC_TRY(copy_to(work, buffer, (wc_completion){0}));
    wc_wait firm = wc_wait_firmly();
    WC_TRY(wc_copier_drain(&reducer->contributor, &firm));
    if (work->options->replace)
        drop_pending(work);
    else
        WC_TRY(add_pending(work));
    return commit(work, wait, done);
}

static wcast_status try_contribute(wcast_reducer *reducer, const wcast_contribute_options *options,
                                   wc_wait *wait, bool *done) {
    attempt work = {.reducer = reducer, .options = options};
    WC_TRY(await_unmarked(reducer, wait, &work.state));
    if (work.state & WC_PENDING && reducer->reduction == WCAST_MEAN)
        return wc_reducer_fold(reducer, &(wcast_fold_options){.if_pending = true}, wait);
    if (work.state & WC_PENDING)
        work.old = wc_contributions_refs(&reducer->table, reducer->entry, work.state);
    work.refs = wc_contributions_refs(&reducer->table, reducer->entry, wc_state_next(work.state));
    WC_TRY(wc_contributions_hold(&reducer->table));
    fill_record(&work);
    /* A plain copy into an empty entry may outlast the call. Its completion then ends the hold. */
    bool is_plain = *done = !work.old && !options->replace;
    wcast_status status = is_plain ? copy_to(&work, 0, (wc_completion){commit_when_done, reducer})
                                   : combine_and_commit(&work, wait, done);
    if (!is_plain || status != WCAST_OK)
        wc_contributions_release(&reducer->table);
    return status;
}

static wcast_status check_options(wcast_reduction reduction,
                                  const wcast_contribute_options *options) {
    if (reduction == WCAST_SUM)
        return options->weight == 1 ? WCAST_OK
                                    : wc_fail(WCAST_ERR_INVALID, "a sum takes no weight");
    if (options->replace)
        return wc_fail(WCAST_ERR_INVALID, "only a sum's tensors can be replaced; load a mean");
    if (!(options->weight >= LEAST_WEIGHT && options->weight <= MOST_WEIGHT))
        return wc_fail(WCAST_ERR_INVALID, "a weight must be from %g to %g, not %g", LEAST_WEIGHT,
                       MOST_WEIGHT, options->weight);
    return WCAST_OK;
}

static wcast_status contribute(wcast_reducer *reducer, const wcast_tensor *tensors, size_t count,
                               const wcast_contribute_options *given) {
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    wc_wait wait = wc_wait_for(options.timeout_ns);
    WC_TRY(wc_reducer_await_contribution(reducer, &wait));
    WC_RANGE("contribute", reducer->name, wc_channel_version(reducer->writer.channel) + 1);
    WC_TRY(check_options(reducer->reduction, &options));
    WC_TRY(wc_reducer_bind(reducer, &reducer->contributor, tensors, count,
                           reducer->reduction == WCAST_MEAN));
    if (count > 0 && !reducer->entry)
        WC_TRY(wc_contributions_take_entry(&reducer->table, &reducer->entry));
    /* This runs at most twice: only its worker fills an entry, so once emptied it stays empty. */
    for (bool done = count == 0; !done;)
        WC_TRY(try_contribute(reducer, &options, &wait, &done));
    return WCAST_OK;
}

wcast_status wcast_reducer_contribute(wcast_reducer *reducer, const wcast_tensor *tensors,
                                      size_t count, const wcast_contribute_options *options) {
    wcast_status status;
    do
        status = contribute(reducer, tensors, count, options);
    while (wc_reducer_must_retry(reducer, status));
    return wc_reducer_report(reducer, status);
}
