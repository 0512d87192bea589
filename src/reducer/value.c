/* Setting and reading a reducer's newest version. */
#include "reducer/reducer.h"

static wcast_status load_with_lock(wcast_reducer *reducer, void *stream, bool is_initial,
                                   wc_wait *wait) {
    wc_arena *arena = &reducer->writer.arena;
    if (is_initial && wc_arena_newest(arena).number != 0)
        return WCAST_OK;
    wc_claim *claim;
    WC_TRY(wc_writer_claim(&reducer->writer, wait, &claim));
    for (uint32_t i = 0; i < reducer->layout.count; i++)
        wc_contributions_note_written(&reducer->table, i, claim->version.number);
    wc_transfer transfer = {.memory = claim->memory, .stream = stream};
    wcast_status status = wc_copier_run_to_end(&reducer->loader, &transfer);
    if (!is_initial) /* marked entries are emptied once the head has moved */
        wc_contributions_mark(&reducer->table, claim->version.number, reducer->marked.at);
    wc_arena_note_modified(arena, claim->version.number, NULL);
    wc_claim_finish(claim, status == WCAST_OK);
    return status;
}

static wcast_status load_tensors(wcast_reducer *reducer, const wcast_tensor *tensors, size_t count,
                                 void *stream, bool is_initial, wc_wait *wait) {
    WC_TRY(wc_reducer_await_contribution(reducer, wait));
    WC_TRY(wc_reducer_bind(reducer, &reducer->loader, tensors, count, true));
    WC_TRY(wc_reducer_lock(reducer, wait));
    wcast_status status = load_with_lock(reducer, stream, is_initial, wait);
    wc_reducer_unlock(reducer);
    return status;
}

wcast_status wc_reducer_load_initial(wcast_reducer *reducer, const wcast_tensor *tensors,
                                     size_t count, void *stream, wc_wait *wait) {
    return load_tensors(reducer, tensors, count, stream, true, wait);
}

wcast_status wcast_reducer_load(wcast_reducer *reducer, const wcast_tensor *tensors, size_t count,
                                int64_t timeout_ns, void *stream) {
    wc_wait wait = wc_wait_for(timeout_ns);
    wcast_status status;
    do
        status = load_tensors(reducer, tensors, count, stream, false, &wait);
    while (wc_reducer_must_retry(reducer, status));
    return wc_reducer_report(reducer, status);
}

/* Binds the destinations and pins the head, once there is one. */
static wcast_status await_version(wcast_reducer *reducer, const wcast_tensor *tensors, size_t count,
                                  const wcast_pull_options *options, uint32_t *slot) {
    for (wc_wait wait = wc_wait_for(options->timeout_ns);;) {
        WC_TRY(wc_reducer_check(reducer));
        const wc_segment *segment = &reducer->writer.channel->segment;
        bool is_alone = wc_arena_newest(&reducer->writer.arena).number == 0 &&
                        !wc_owner_alive(segment) &&
                        !wc_roster_any(segment, WC_PARTICIPANT_PUBLISHER);
        WC_TRY(wc_bind_regions(&reducer->reader.binding, tensors, options->shards, count));
        WC_TRY(wc_contributions_map(&reducer->table, reducer->reader.binding.gpu));
        WC_TRY(wc_arena_pin(&reducer->writer.arena, 0, &wait, slot));
        if (*slot != WC_NO_SLOT)
            return WCAST_OK;
        if (is_alone)
            return wc_fail(WCAST_ERR_PEER_LOST,
                           "it has no version, and its owner and its other workers have gone");
        WC_TRY(wc_wait_on(&wait, &reducer->writer.channel->control->published, "a first version"));
    }
}

static wcast_status read_newest(wcast_reducer *reducer, const wcast_tensor *tensors, size_t count,
                                const wcast_pull_options *given, uint64_t *version) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    uint32_t slot;
    WC_TRY(wc_read_options(&options, given));
    WC_TRY(await_version(reducer, tensors, count, &options, &slot));
    wc_arena *arena = &reducer->writer.arena;
    if (version)
        *version = wc_arena_version_in(arena, slot).number;
    wc_transfer transfer = {.memory = &arena->slots[slot],
                            .stream = options.stream,
                            .streams = options.streams,
                            .completion = wc_channel_unpinner(arena->channel, slot)};
    wcast_status status = wc_copier_run(&reducer->reader, &transfer);
    if (status != WCAST_OK)
        wc_channel_unpin(arena->channel, slot);
    return status;
}

wcast_status wcast_reducer_read(wcast_reducer *reducer, const wcast_tensor *tensors, size_t count,
                                const wcast_pull_options *options, uint64_t *version) {
    return wc_reducer_report(reducer, read_newest(reducer, tensors, count, options, version));
}
