/* A reducer's life: opening, following a take-over, the writer lock, and closing. */
#include "reducer/reducer.h"

#include <stdio.h>
#include <stdlib.h>

static bool has_owner_finished(const wcast_reducer *reducer) {
    const wc_contributions_header *header = reducer->table.header;
    return header ? atomic_load(&header->finished) != 0 : reducer->owner_finished;
}

wcast_status wc_reducer_report(const wcast_reducer *reducer, wcast_status status) {
    if (reducer && status == WCAST_ERR_PEER_LOST)
        wc_set_peer_finished(has_owner_finished(reducer));
    return reducer ? wc_about(status, "reducer", reducer->name) : status;
}

/* Lets go of all that refers to the arena. */
static wcast_status leave_arena(void *context) {
    wcast_reducer *reducer = context;
    wc_failure failure = {0};
    wc_failure_keep(&failure, wc_copier_close(&reducer->contributor));
    wc_failure_keep(&failure, wc_copier_close(&reducer->loader));
    wc_failure_keep(&failure, wc_copier_close(&reducer->reader));
    wc_fold_runner_close(&reducer->runner);
    if (reducer->entry)
        wc_robust_unlock(&reducer->writer.channel->segment, &reducer->entry->worker);
    reducer->entry = NULL;
    reducer->owner_finished = has_owner_finished(reducer);
    wc_contributions_close(&reducer->table);
    return wc_failure_take(&failure);
}

static wcast_status destroy(wcast_reducer *reducer, bool finished) {
    wc_failure failure = {0};
    if (reducer->is_owner && finished)
        atomic_store(&reducer->table.header->finished, 1);
    wc_failure_keep(&failure, wc_reducer_report(reducer, leave_arena(reducer)));
    wc_mirror_thread_stop(&reducer->mirror_thread);
    wc_writer_close(&reducer->writer, finished);
    wc_layout_free(&reducer->layout);
    free(reducer->marked.at);
    free(reducer->contributed.at);
    free(reducer->selection.at);
    free(reducer);
    return wc_failure_take(&failure);
}

static wcast_status adopt_layout(wcast_reducer *reducer, const wc_layout *layout) {
    wcast_reduction reduction = reducer->table.settings.reduction;
    if (!reducer->layout.table) {
        if ((reduction == WCAST_MEAN_STD) != (reducer->reduction == WCAST_MEAN_STD))
            return wc_fail(WCAST_ERR_REFUSED, "it is a reducer of %s",
                           reduction == WCAST_MEAN  ? "means"
                           : reduction == WCAST_SUM ? "sums"
                                                    : "running statistics");
        reducer->reduction = reduction;
        return wc_layout_decode(&reducer->layout, layout->table, layout->table_size_bytes);
    }
    if (reducer->reduction == reduction && wc_layout_identical(&reducer->layout, layout))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "a new owner has other tensors or another reduction; attach again");
}

static wcast_status add_files(wc_arena *arena, void *context) {
    wcast_reducer *reducer = context;
    return wc_contributions_create(&reducer->table, arena);
}

static wcast_status refuse_take_over(const char *difference) {
    return wc_fail(WCAST_ERR_MISMATCH,
                   "others still hold it from an owner with %s, and starting afresh would lose its "
                   "value and what is pending; use the same options, close them first, "
                   "or ask not to resume",
                   difference);
}

/* Whether the last owner reduced the same tensors in the same way, so that its workers can go on.
 * Otherwise the new owner gets a new arena, and their calls fail. */
static bool is_alike(const wcast_reducer *reducer, const wc_arena *left,
                     wc_contributions_settings *had) {
    return wc_contributions_settings_of(left->info.purpose, had) &&
           had->reduction == reducer->reduction &&
           wc_layout_match(&left->layout, &reducer->layout) == WCAST_OK;
}

static wcast_status keep_order(wcast_reducer *reducer, const wc_arena *left) {
    wc_layout_free(&reducer->layout); /* the arena's config points to it */
    return wc_layout_decode(&reducer->layout, left->layout.table, left->layout.table_size_bytes);
}

/* A new owner that starts afresh takes only the order of the tensors from the last owner's arena.
 */
static wcast_status replace_previous(const wc_arena *left, wc_arena_config *config, void *context) {
    (void)config;
    wc_contributions_settings had;
    return is_alike(context, left, &had) ? keep_order(context, left) : WCAST_OK;
}

/* Any other continues in that arena or fails, so that nothing pending is lost. */
static wcast_status resume_previous(const wc_arena *left, wc_arena_config *config, void *context) {
    wc_contributions_settings had, wanted;
    wc_contributions_settings_of(config->purpose, &wanted);
    if (!is_alike(context, left, &had))
        return WCAST_OK;
    char workers[48];
    snprintf(workers, sizeof workers, "workers=%u, not %u", had.workers, wanted.workers);
    if (had.workers < wanted.workers)
        return refuse_take_over(workers);
    if (had.finite_only != wanted.finite_only)
        return refuse_take_over(had.finite_only ? "finite_only" : "no finite_only");
    if (left->info.slot_count != config->slot_count)
        return refuse_take_over("another number of slots");
    if (config->memory != WCAST_HOST)
        return refuse_take_over("host memory");
    config->purpose = left->info.purpose;
    return keep_order(context, left);
}

static wcast_status enter_arena(void *context) {
    wcast_reducer *reducer = context;
    wc_arena *arena = &reducer->writer.arena;
    if (!reducer->table.arena) /* an owner that made the arena has made the table too */
        WC_TRY(wc_contributions_open(&reducer->table, arena));
    WC_TRY(adopt_layout(reducer, &arena->layout));
    WC_TRY(wc_reserve(reducer->marked, reducer->table.settings.workers));
    WC_TRY(wc_reserve(reducer->contributed, arena->layout.count));
    WC_TRY(wc_reserve(reducer->selection, arena->layout.count));
    reducer->contributor = wc_copier_for(&reducer->table.layout, "", WC_INTO_SLOT);
    reducer->loader = wc_copier_for(&arena->layout, "", WC_INTO_SLOT);
    reducer->reader = wc_copier_for(&arena->layout, "", WC_OUT_OF_SLOT);
    reducer->runner.memory = &reducer->table.memory;
    return WCAST_OK;
}

/* No tensors are tied, since contributions under two names may differ. */
static wcast_status lay_out(wc_layout *layout, const wcast_tensor *tensors, size_t count) {
    if (count == 0)
        return wc_fail(WCAST_ERR_INVALID, "there are no tensors to reduce");
    WC_TRY(wc_tensors_check(tensors, count));
    for (size_t i = 0; i < count; i++)
        if (wc_dtype_is_tiny_float(tensors[i].dtype))
            return wc_fail(WCAST_ERR_INVALID,
                           "tensor \"%.200s\" is %s, which cannot be summed; widen it",
                           tensors[i].name, wcast_dtype_name(tensors[i].dtype));
    return wc_layout_create_untied(layout, tensors, count);
}

static wcast_status create(wcast_reducer *reducer, const wc_path *path, const wcast_tensor *tensors,
                           size_t count, wcast_reducer_options options) {
    if (options.workers > WCAST_MAX_WORKERS)
        return wc_fail(WCAST_ERR_LIMIT, "it can have up to %d workers, not %u", WCAST_MAX_WORKERS,
                       options.workers);
    if (options.slots == 1)
        return wc_fail(WCAST_ERR_INVALID,
                       "it needs 2 slots or more, since a fold may make no version");
    reducer->reduction = options.reduction;
    wc_contributions_settings settings = {(uint16_t)options.workers, (uint8_t)options.reduction,
                                          options.finite_only};
    wc_writer_config config = {.arena = {.layout = &reducer->layout,
                                         .memory = options.memory,
                                         .slot_count = options.slots},
                               .resumes = !options.afresh,
                               .afresh = options.afresh,
                               .see_previous = options.afresh ? replace_previous : resume_previous,
                               .add_files = add_files,
                               .context = reducer};
    wc_wait wait = wc_wait_for(options.timeout_ns);
    WC_TRY(lay_out(&reducer->layout, tensors, count));
    WC_TRY(wc_contributions_purpose(&reducer->layout, settings, &config.arena.purpose));
    WC_TRY(wc_memory_choose(tensors, count, &config.arena.memory));
    WC_TRY(wc_gpu_prepare(tensors, count, config.arena.memory));
    WC_TRY(wc_writer_create(&reducer->writer, path, &config, &wait));
    WC_TRY(wc_mirror_thread_start(&reducer->writer, &reducer->mirror_thread));
    if (options.resumed) /* a new arena would have come with a table */
        *options.resumed = !reducer->table.arena;
    WC_TRY(enter_arena(reducer));
    reducer->is_owner = true;
    atomic_store(&reducer->table.header->finished, 0);
    return options.load_initial
               ? wc_reducer_load_initial(reducer, tensors, count, options.stream, &wait)
               : WCAST_OK;
}

static wcast_status start_opening(const char *name, int64_t rank, wc_path *path,
                                  wcast_reducer **out) {
    WC_TRY(wc_path_of(name, path));
    if (rank < WCAST_NO_RANK)
        return wc_fail(WCAST_ERR_INVALID, "a rank cannot be negative");
    *out = calloc(1, sizeof **out);
    if (!*out)
        return wc_fail_memory();
    snprintf((*out)->name, sizeof(*out)->name, "%s", name);
    (*out)->rank = rank;
    return WCAST_OK;
}

static wcast_status finish_opening(const char *name, wcast_status status, wcast_reducer **out) {
    wc_failure failure = {0};
    wc_failure_keep(&failure, wc_about(status, "reducer", name));
    if (status != WCAST_OK && *out) {
        destroy(*out, false);
        *out = NULL;
    }
    return wc_failure_take(&failure);
}

wcast_status wc_reducer_create(const char *name, const wcast_tensor *tensors, size_t count,
                               const wcast_reducer_options *options, wcast_reducer **reducer) {
    wc_path path;
    wcast_status status = start_opening(name, options->rank, &path, reducer);
    if (status == WCAST_OK)
        status = create(*reducer, &path, tensors, count, *options);
    return finish_opening(name, status, reducer);
}

wcast_status wcast_reducer_create(const char *name, const wcast_tensor *tensors, size_t count,
                                  const wcast_reducer_options *given, wcast_reducer **reducer) {
    WC_REQUIRE(reducer);
    *reducer = NULL;
    wcast_reducer_options options = WCAST_REDUCER_OPTIONS_INIT;
    wcast_status status = wc_read_options(&options, given);
    if (status == WCAST_OK && options.reduction != WCAST_MEAN && options.reduction != WCAST_SUM)
        status = wc_fail(WCAST_ERR_INVALID, "the reduction must be WCAST_MEAN or WCAST_SUM");
    WC_TRY(wc_about(status, "reducer", name));
    return wc_reducer_create(name, tensors, count, &options, reducer);
}

wcast_status wc_reducer_attach(const char *name, bool is_mean_std, int64_t rank, int64_t timeout_ns,
                               wcast_reducer **reducer) {
    wc_path path;
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status = start_opening(name, rank, &path, reducer);
    if (status == WCAST_OK) {
        (*reducer)->reduction = is_mean_std ? WCAST_MEAN_STD : WCAST_MEAN; /* see adopt_layout */
        status = wc_writer_attach(&(*reducer)->writer, &path,
                                  (wc_client_hooks){enter_arena, leave_arena, *reducer}, &wait);
    }
    return finish_opening(name, status, reducer);
}

wcast_status wcast_reducer_attach(const char *name, int64_t rank, int64_t timeout_ns,
                                  wcast_reducer **reducer) {
    WC_REQUIRE(reducer);
    *reducer = NULL;
    return wc_reducer_attach(name, false, rank, timeout_ns, reducer);
}

wcast_status wc_reducer_usable(const wcast_reducer *reducer) {
    if (!reducer)
        return wc_fail(WCAST_ERR_INVALID, "the reducer is NULL");
    return wc_segment_usable(&reducer->writer.channel->segment);
}

wcast_status wc_reducer_check(wcast_reducer *reducer) {
    WC_TRY(wc_reducer_usable(reducer));
    WC_TRY(wc_writer_follow(&reducer->writer));
    WC_TRY(wc_copier_check(&reducer->contributor));
    return wc_copier_check(&reducer->reader);
}

wcast_status wc_reducer_await_contribution(wcast_reducer *reducer, wc_wait *wait) {
    WC_TRY(wc_reducer_check(reducer));
    return wc_copier_drain(&reducer->contributor, wait);
}

wcast_status wc_reducer_bind(wcast_reducer *reducer, wc_copier *copier, const wcast_tensor *tensors,
                             size_t count, bool all) {
    wc_binding *binding = &copier->binding;
    WC_TRY(wc_bind(binding, tensors, count));
    for (size_t i = 0; i < count; i++) {
        const wcast_tensor *stored = &reducer->layout.tensors[binding->bound.at[i].root];
        if (tensors[i].dtype != stored->dtype)
            return wc_fail(WCAST_ERR_MISMATCH,
                           "tensor \"%.200s\": it is %s here, but is stored as %s", stored->name,
                           wc_tensor_format(&tensors[i]).text, wc_tensor_format(stored).text);
    }
    if (all)
        WC_TRY(wc_binding_require(binding, binding->first_absent));
    return wc_contributions_map(&reducer->table, binding->gpu);
}

wcast_status wc_reducer_lock(wcast_reducer *reducer, wc_wait *wait) {
    wc_writer *writer = &reducer->writer;
    WC_TRY(wc_writer_lock(writer, wait));
    if (!wc_arena_is_current(&writer->arena) || wc_arena_is_orphaned(&writer->arena)) {
        wc_writer_unlock(writer);
        return wc_fail(WCAST_ERR_PEER_LOST, "its owner went during the call, and its memory too");
    }
    wc_contributions_settle(&reducer->table, wc_channel_version(writer->channel));
    return WCAST_OK;
}

bool wc_reducer_must_retry(const wcast_reducer *reducer, wcast_status status) {
    if (status != WCAST_ERR_PEER_LOST)
        return false;
    const wc_arena *arena = &reducer->writer.arena;
    return arena->channel && !arena->info.on_gpu && !wc_arena_is_current(arena);
}

void wc_reducer_unlock(wcast_reducer *reducer) {
    wc_contributions_settle(&reducer->table, wc_channel_version(reducer->writer.channel));
    wc_writer_unlock(&reducer->writer);
}

static wcast_status flush(wcast_reducer *reducer, wc_wait *wait) {
    WC_TRY(wc_reducer_await_contribution(reducer, wait));
    return wc_copier_drain(&reducer->reader, wait);
}

wcast_status wcast_reducer_flush(wcast_reducer *reducer, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    return wc_reducer_report(reducer, flush(reducer, &wait));
}

wcast_status wcast_reducer_pending(wcast_reducer *reducer, int64_t timeout_ns,
                                   const bool **pending) {
    WC_REQUIRE(pending);
    wc_wait wait = wc_wait_for(timeout_ns);
    WC_TRY(wc_reducer_report(reducer, wc_reducer_await_contribution(reducer, &wait)));
    wc_contributions_find_pending(&reducer->table, reducer->contributed.at);
    *pending = reducer->contributed.at;
    return WCAST_OK;
}

wcast_status wcast_reducer_tensors(wcast_reducer *reducer, const wcast_tensor **tensors,
                                   size_t *count) {
    WC_TRY(wc_reducer_report(reducer, wc_reducer_usable(reducer)));
    WC_REQUIRE(tensors && count);
    *tensors = reducer->layout.tensors;
    *count = reducer->layout.count;
    return WCAST_OK;
}

wcast_status wcast_reducer_reduction(wcast_reducer *reducer, wcast_reduction *reduction) {
    WC_TRY(wc_reducer_report(reducer, wc_reducer_usable(reducer)));
    WC_REQUIRE(reduction);
    *reduction = reducer->reduction;
    return WCAST_OK;
}

wcast_status wcast_reducer_close(wcast_reducer *reducer) {
    return wc_reducer_usable(reducer) == WCAST_OK ? destroy(reducer, true) : WCAST_OK;
}

wcast_status wcast_reducer_abandon(wcast_reducer *reducer) {
    return wc_reducer_usable(reducer) == WCAST_OK ? destroy(reducer, false) : WCAST_OK;
}
