/* A batcher's life: opening, shutting down and closing. */
#include "batcher/batcher.h"

#include <stdlib.h>

static size_t control_size(const wc_buffer_group *group) {
    if (!wc_label_fits(group))
        return 0;
    uint32_t most_buffers = wc_label_buffers(group) + WCAST_MAX_SPARE_BUFFERS;
    return sizeof(wc_request_queue) + most_buffers * wc_buffer_size(group);
}

static_assert(WCAST_MAX_LABELS <= WC_MAX_BUFFER_GROUPS &&
                  WCAST_MAX_LABEL_NAME == WC_MAX_BUFFER_GROUP_NAME,
              "each label is a group");
const wc_storage_kind wc_batcher_kind = {
    {"batcher", sizeof(wc_batcher_body)}, "label", control_size};

static void free_state(wc_label_state *state, uint32_t buffers) {
    for (uint32_t i = 0; state->served && i < buffers; i++)
        wc_served_free(&state->served[i]);
    free(state->served);
    for (uint32_t i = 0; i < WCAST_MAX_SPARE_BUFFERS; i++)
        wc_file_unmap(&state->spares[i]);
}

static void destroy(wcast_batcher *batcher) {
    uint32_t count = batcher->states ? batcher->storage.group_count : 0;
    wc_storage_close(&batcher->storage); /* first, since it waits for copies that answer batches */
    for (uint32_t i = 0; i < count; i++) {
        free((void *)batcher->labels[i].inputs);
        free_state(&batcher->states[i], batcher->labels[i].buffers);
    }
    free(batcher->states);
    free(batcher->labels);
    free(batcher);
}

static wcast_status describe_labels(wcast_batcher *batcher) {
    const wc_storage *storage = &batcher->storage;
    batcher->labels = calloc(storage->group_count, sizeof *batcher->labels);
    if (!batcher->labels)
        return wc_fail_memory();
    batcher->states = calloc(storage->group_count, sizeof *batcher->states);
    if (!batcher->states)
        return wc_fail_memory();
    for (uint32_t i = 0; i < storage->group_count; i++) {
        WC_TRY(wc_label_describe(&storage->groups[i], &batcher->labels[i]));
        batcher->labels[i].deadline_ns =
            atomic_load(&wc_request_queue_of(&storage->groups[i])->deadline_ns);
    }
    return WCAST_OK;
}

static wcast_status prepare_batches(wcast_batcher *batcher) {
    for (uint32_t label = 0; label < batcher->storage.group_count; label++) {
        uint32_t sets = batcher->labels[label].buffers;
        wc_served *served = batcher->states[label].served = calloc(sets, sizeof *served);
        if (!served)
            return wc_fail_memory();
        for (uint32_t set = 0; set < sets; set++)
            WC_TRY(wc_served_init(&served[set], batcher, label, set));
    }
    return WCAST_OK;
}

static wcast_status create_storage(wc_storage *storage, const char *name, const wcast_label *labels,
                                   size_t count, int64_t timeout_ns) {
    wc_buffer_group *groups = calloc(count, sizeof *groups);
    if (!groups)
        return wc_fail_memory();
    wcast_status status = wc_labels_lay_out(labels, count, groups);
    if (status == WCAST_OK)
        status =
            wc_storage_create(storage, &wc_batcher_kind, name, groups, (uint32_t)count, timeout_ns);
    for (size_t i = 0; i < count; i++)
        wc_layout_free(&groups[i].layout);
    free(groups);
    return status;
}

static wcast_status create(wcast_batcher *batcher, const char *name, const wcast_label *labels,
                           size_t count, const wcast_batcher_options *given) {
    wcast_batcher_options options = WCAST_BATCHER_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    if (count == 0 || count > WCAST_MAX_LABELS)
        return wc_fail(count ? WCAST_ERR_LIMIT : WCAST_ERR_INVALID,
                       "it can have 1 to %d labels, not %zu", WCAST_MAX_LABELS, count);
    WC_REQUIRE(labels);
    WC_TRY(create_storage(&batcher->storage, name, labels, count, options.timeout_ns));
    for (size_t i = 0; i < count; i++)
        atomic_store(&wc_request_queue_of(&batcher->storage.groups[i])->deadline_ns,
                     labels[i].deadline_ns);
    WC_TRY(describe_labels(batcher));
    WC_TRY(prepare_batches(batcher));
    batcher->is_server = true;
    atomic_store(&wc_batcher_body_of(batcher)->is_finished, false);
    return wc_storage_announce(&batcher->storage);
}

static wcast_status attach(wcast_batcher *batcher, const char *name, int64_t timeout_ns) {
    WC_TRY(wc_storage_open(&batcher->storage, &wc_batcher_kind, name, timeout_ns));
    return describe_labels(batcher);
}

static wcast_status start_opening(wcast_batcher **batcher) {
    WC_REQUIRE(batcher);
    *batcher = malloc(sizeof **batcher);
    if (!*batcher)
        return wc_fail_memory();
    **batcher = (wcast_batcher){.spares_mutex = PTHREAD_MUTEX_INITIALIZER,
                                .mutex = PTHREAD_MUTEX_INITIALIZER};
    return WCAST_OK;
}

static wcast_status finish_opening(const char *name, wcast_status status, wcast_batcher **batcher) {
    if (status != WCAST_OK) {
        destroy(*batcher);
        *batcher = NULL;
    }
    return wc_about(status, "batcher", name);
}

wcast_status wcast_batcher_create(const char *name, const wcast_label *labels, size_t count,
                                  const wcast_batcher_options *options, wcast_batcher **batcher) {
    WC_TRY(start_opening(batcher));
    return finish_opening(name, create(*batcher, name, labels, count, options), batcher);
}

wcast_status wcast_batcher_attach(const char *name, int64_t timeout_ns, wcast_batcher **batcher) {
    WC_TRY(start_opening(batcher));
    return finish_opening(name, attach(*batcher, name, timeout_ns), batcher);
}

wcast_status wcast_batcher_labels(wcast_batcher *batcher, const wcast_label **labels,
                                  size_t *count) {
    WC_TRY(wc_batcher_usable(batcher));
    WC_REQUIRE(labels && count);
    *labels = batcher->labels;
    *count = batcher->storage.group_count;
    return WCAST_OK;
}

wcast_status wcast_batcher_pin(wcast_batcher *batcher, wcast_device device) {
    WC_TRY(wc_batcher_usable(batcher));
    return wc_storage_report(&batcher->storage, wc_storage_pin(&batcher->storage, device));
}

wcast_status wcast_batcher_buffer(wcast_batcher *batcher, uint32_t label, uint32_t buffer,
                                  wcast_tensor *tensors) {
    WC_TRY(wc_batcher_usable(batcher));
    WC_REQUIRE(tensors);
    const wc_storage *storage = &batcher->storage;
    if (label >= storage->group_count || buffer >= batcher->labels[label].buffers)
        return wc_storage_report(
            storage, wc_fail(WCAST_ERR_INVALID, "it has no buffer %u of label %u", buffer, label));
    const wcast_label *rows = &batcher->labels[label];
    const wc_buffer_group *group = &storage->groups[label];
    for (size_t i = 0; i < rows->input_count + rows->reply_count; i++) {
        uint32_t field = wc_layout_find(&group->layout, "", rows->inputs[i].name);
        tensors[i] = wc_layout_tensor(&group->layout, field, 0,
                                      wc_storage_set(storage, group, buffer), WCAST_HOST);
        tensors[i].flags = 0;
    }
    return WCAST_OK;
}

wcast_status wcast_batcher_flush(wcast_batcher *batcher, int64_t timeout_ns) {
    WC_TRY(wc_batcher_usable(batcher));
    return wc_storage_report(&batcher->storage, wc_storage_drain(&batcher->storage, timeout_ns));
}

/* Clients see for themselves that the owner is gone, as after a death; this only wakes them. */
static void stop_serving(wcast_batcher *batcher, bool is_finished) {
    wc_storage *storage = &batcher->storage;
    if (is_finished && wc_owned_by(&storage->segment, storage->segment.participant_id))
        atomic_store(&wc_batcher_body_of(batcher)->is_finished, true);
    wc_robust_unlock(&storage->segment, &storage->segment.header->owner);
    wc_futex_wake(&storage->body->futex);
    for (uint32_t label = 0; label < storage->group_count; label++) {
        const wc_buffer_group *group = &storage->groups[label];
        for (uint32_t buffer = 0; buffer < wc_buffer_count(group); buffer++)
            wc_futex_wake(&wc_buffer_of(group, buffer)->answered);
        wc_futex_wake(&wc_request_queue_of(group)->room);
    }
}

static wcast_status shut_down(wcast_batcher *batcher, bool is_finished) {
    WC_TRY(wc_batcher_usable(batcher));
    if (!batcher->is_server)
        return wc_storage_report(&batcher->storage,
                                 wc_fail(WCAST_ERR_INVALID, "only its server can shut it down"));
    stop_serving(batcher, is_finished);
    return WCAST_OK;
}

wcast_status wcast_batcher_shutdown(wcast_batcher *batcher) {
    return shut_down(batcher, true);
}

wcast_status wcast_batcher_abandon(wcast_batcher *batcher) {
    return shut_down(batcher, false);
}

wcast_status wcast_batcher_close(wcast_batcher *batcher) {
    if (!batcher || !batcher->storage.segment.locks.open)
        return WCAST_OK;
    wcast_status status = wcast_batcher_flush(batcher, WCAST_FOREVER);
    if (batcher->is_server)
        stop_serving(batcher, true);
    destroy(batcher);
    return status;
}
