/* The two ways to make a version: from the caller's tensors, and in place. */
#include "channel/meta.h"
#include "channel/ranks.h"

wcast_status wc_publisher_select(wcast_publisher *publisher, const wcast_publish_options *options,
                                 const wc_binding *source, uint8_t **selection) {
    const wc_layout *layout = &publisher->writer.arena.layout;
    *selection = NULL;
    if (!options->only)
        return WCAST_OK;
    if (wc_averager_is_on(&publisher->averager))
        return wc_fail(WCAST_ERR_INVALID,
                       "with an ema_decay every tensor changes; leave out `only`");
    for (uint32_t i = 0; i < layout->count; i++)
        publisher->selection.at[i] = WC_SKIP;
    for (size_t i = 0; i < options->only_count; i++) {
        const char *name = options->only[i] ? options->only[i] : "";
        uint32_t index = wc_layout_find(layout, "", name);
        if (index == WC_NO_TENSOR)
            return wc_fail(WCAST_ERR_MISMATCH,
                           "`only` names \"%.200s\", which is no tensor of it%s", name,
                           wc_layout_nearest(layout, "", name).text);
        if (source)
            WC_TRY(wc_binding_require(source, index));
        publisher->selection.at[layout->places[index].root] = WC_COPY;
    }
    if (!publisher->writer.full_due)
        *selection = publisher->selection.at;
    return WCAST_OK;
}

wcast_status wc_publisher_claim(wcast_publisher *publisher, const wcast_publish_options *options,
                                wc_wait *wait, uint8_t *selection, wc_claim **out,
                                wc_transfer *transfer) {
    wc_arena *arena = &publisher->writer.arena;
    WC_TRY(wc_meta_check(options->meta));
    WC_TRY(wc_writer_claim(&publisher->writer, wait, out));
    wc_claim *claim = *out;
    wcast_status status = wc_meta_write(arena, claim->slot, options->meta);
    if (status != WCAST_OK) {
        wc_claim_finish(claim, false);
        return status;
    }
    claim->version.step = options->step;
    claim->keep = options->keep;
    *transfer =
        (wc_transfer){.memory = claim->memory, .selection = selection, .stream = options->stream};
    if (selection) {
        transfer->previous = claim->previous;
        wc_arena_select_changed(arena, claim->stale.number, WC_CARRY, publisher->stale.at);
        for (uint32_t i = 0; i < arena->layout.count; i++)
            selection[i] = selection[i] == WC_COPY ? WC_COPY : publisher->stale.at[i];
    }
    wc_arena_stamp(arena, claim->version.number, selection);
    return WCAST_OK;
}

static wcast_status publish_in_turn(wcast_publisher *publisher, const wcast_tensor *tensors,
                                    size_t count, const wcast_publish_options *options,
                                    wc_wait *wait, uint64_t *version) {
    WC_RANGE("publish", publisher->name, wc_head_version(publisher->writer.newest) + 1);
    wc_binding *source = &publisher->copier.binding;
    uint8_t *selection;
    WC_TRY(wc_bind(source, tensors, count));
    WC_TRY(wc_publisher_select(publisher, options, source, &selection));
    if (!selection && wc_binding_require(source, source->first_absent) != WCAST_OK)
        return wc_fail(WCAST_ERR_MISMATCH, "%s%s", wcast_last_error(),
                       options->only ? "; a new owner's first version needs every tensor" : "");
    WC_TRY(wc_arena_map_near(&publisher->writer.arena, source->gpu));

    wc_claim *claim;
    wc_transfer transfer;
    WC_TRY(wc_publisher_claim(publisher, options, wait, selection, &claim, &transfer));
    transfer.completion = wc_claim_committer(claim);
    transfer.averager = wc_averager_for(&publisher->averager, publisher->writer.full_due);
    wc_range flatten = wc_range_begin("flatten", publisher->name, claim->version.number);
    wcast_status status = wc_copier_run(&publisher->copier, &transfer);
    wc_range_end(&flatten);
    if (status != WCAST_OK) {
        wc_claim_finish(claim, false);
        return status;
    }
    wc_writer_advance(&publisher->writer, claim);
    if (version)
        *version = claim->version.number;
    return WCAST_OK;
}

static wcast_status start(wcast_publisher *publisher, const wcast_publish_options *given,
                          wcast_publish_options *options, wc_wait *wait) {
    *options = (wcast_publish_options)WCAST_PUBLISH_OPTIONS_INIT;
    WC_TRY(wc_read_options(options, given));
    WC_TRY(wc_publisher_usable(publisher));
    if (publisher->ranks)
        return wc_fail(WCAST_ERR_INVALID, "a sharded publisher cannot fill a slot in place");
    WC_TRY(wc_publisher_ready(publisher));
    *wait = wc_wait_for(options->timeout_ns);
    return wc_publisher_begin(publisher, wait);
}

wcast_status wcast_publisher_publish(wcast_publisher *publisher, const wcast_tensor *tensors,
                                     size_t count, const wcast_publish_options *given,
                                     uint64_t *version) {
    if (publisher && publisher->ranks)
        return wc_publisher_report(publisher,
                                   wc_ranks_publish(publisher, tensors, count, given, version));
    wcast_publish_options options;
    wc_wait wait;
    wcast_status status = start(publisher, given, &options, &wait);
    if (status == WCAST_OK) {
        status = publish_in_turn(publisher, tensors, count, &options, &wait, version);
        wc_writer_end(&publisher->writer);
    }
    return wc_publisher_report(publisher, status);
}

static wcast_status claim_in_turn(wcast_publisher *publisher, const wcast_publish_options *options,
                                  wc_wait *wait) {
    wc_arena *arena = &publisher->writer.arena;
    uint8_t *selection;
    if (wc_averager_is_on(&publisher->averager))
        return wc_fail(WCAST_ERR_INVALID, "with an ema_decay no slot can be filled in place");
    WC_TRY(wc_publisher_select(publisher, options, NULL, &selection));
    if (options->only && !selection)
        return wc_fail(WCAST_ERR_INVALID,
                       "a new owner's first version needs every tensor, not `only` some");
    WC_TRY(wc_reserve(publisher->claimed, arena->layout.count));
    WC_TRY(wc_bind(&publisher->copier.binding, NULL, 0));
    WC_TRY(wc_arena_map_near(arena, WCAST_HOST));

    wc_claim *claim;
    wc_transfer transfer;
    WC_TRY(wc_publisher_claim(publisher, options, wait, selection, &claim, &transfer));
    wcast_status status = selection ? wc_copier_run(&publisher->copier, &transfer) : WCAST_OK;
    if (status != WCAST_OK) {
        wc_claim_finish(claim, false);
        return status;
    }
    publisher->claim = claim;
    publisher->claim_stream = options->stream;
    wc_layout_describe(&arena->layout, "", claim->memory->base, arena->device,
                       publisher->claimed.at);
    return WCAST_OK;
}

wcast_status wcast_publisher_claim(wcast_publisher *publisher, const wcast_publish_options *given,
                                   const wcast_tensor **tensors, size_t *count) {
    WC_REQUIRE(tensors && count);
    wcast_publish_options options;
    wc_wait wait;
    wcast_status status = start(publisher, given, &options, &wait);
    if (status == WCAST_OK) {
        status = claim_in_turn(publisher, &options, &wait);
        wc_writer_end(&publisher->writer); /* the claim keeps the turn */
        *tensors = publisher->claimed.at;
        *count = status == WCAST_OK ? publisher->layout.count : 0;
    }
    return wc_publisher_report(publisher, status);
}

static void give_back(void *claim, bool ok) {
    (void)ok;
    wc_claim_finish(claim, false);
}

/* Even a cancelled slot is kept until the caller's stream has stopped writing it. */
static wcast_status end_claim(wcast_publisher *publisher, bool commit, uint64_t *version) {
    WC_TRY(wc_publisher_usable(publisher));
    wc_claim *claim = publisher->claim;
    if (!claim)
        return wc_fail(WCAST_ERR_INVALID, "no slot is claimed");
    wcast_status status =
        wc_copier_after(&publisher->copier, claim->memory->device, publisher->claim_stream,
                        commit ? wc_claim_committer(claim) : (wc_completion){give_back, claim});
    if (status == WCAST_ERR_INVALID || status == WCAST_ERR_INTERRUPTED)
        return status; /* nothing has waited for that stream */
    publisher->claim = NULL;
    if (status != WCAST_OK) {
        wc_claim_finish(claim, false);
        return status;
    }
    if (commit)
        wc_writer_advance(&publisher->writer, claim);
    if (version)
        *version = claim->version.number;
    return WCAST_OK;
}

wcast_status wcast_publisher_commit(wcast_publisher *publisher, uint64_t *version) {
    return wc_publisher_report(publisher, end_claim(publisher, true, version));
}

wcast_status wcast_publisher_cancel(wcast_publisher *publisher) {
    return wc_publisher_report(publisher, end_claim(publisher, false, NULL));
}
