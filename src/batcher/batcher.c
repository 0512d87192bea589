/* A batcher's life: opening, shutting down and closing. */
#include "batcher/batcher.h"

#include <stdlib.h>

static size_t control_size(const wc_shelf *shelf) {
    return wc_label_fits(shelf) ? sizeof(wc_lane) + shelf->shape.sets * wc_buffer_size(shelf) : 0;
}

static_assert(WCAST_MAX_LABELS <= WC_MAX_SHELVES && WCAST_MAX_LABEL_NAME == WC_MAX_SHELF_NAME,
              "each label is a shelf");
static const wc_store_kind kind = {{"batcher", sizeof(wc_store_body)}, "label", control_size};

static void destroy(wcast_batcher *batcher) {
    for (uint32_t i = 0; batcher->labels && i < batcher->store.shelf_count; i++)
        free((void *)batcher->labels[i].inputs);
    wc_store_close(&batcher->store);
    for (size_t i = 0; i < batcher->served_count; i++)
        wc_served_free(&batcher->served[i]);
    free(batcher->served);
    free(batcher->labels);
    free(batcher);
}

static wcast_status describe_labels(wcast_batcher *batcher) {
    const wc_store *store = &batcher->store;
    batcher->labels = calloc(store->shelf_count, sizeof *batcher->labels);
    if (!batcher->labels)
        return wc_fail_memory();
    for (uint32_t i = 0; i < store->shelf_count; i++) {
        WC_TRY(wc_label_describe(&store->shelves[i], &batcher->labels[i]));
        batcher->labels[i].deadline_ns = atomic_load(&wc_lane_of(&store->shelves[i])->deadline_ns);
    }
    return WCAST_OK;
}

static wcast_status prepare_buffers(wcast_batcher *batcher) {
    size_t count = 0;
    for (uint32_t label = 0; label < batcher->store.shelf_count; label++)
        count += batcher->labels[label].buffers;
    batcher->served = calloc(count + 1, sizeof *batcher->served);
    if (!batcher->served)
        return wc_fail_memory();
    for (uint32_t label = 0; label < batcher->store.shelf_count; label++)
        for (uint32_t i = 0; i < batcher->labels[label].buffers; i++)
            WC_TRY(wc_served_init(&batcher->served[batcher->served_count++], batcher, label, i));
    return WCAST_OK;
}

static wcast_status create_store(wc_store *store, const char *name, const wcast_label *labels,
                                 size_t count, int64_t timeout_ns) {
    wc_shelf *shelves = calloc(count, sizeof *shelves);
    if (!shelves)
        return wc_fail_memory();
    wcast_status status = wc_labels_lay_out(labels, count, shelves);
    if (status == WCAST_OK)
        status = wc_store_create(store, &kind, name, shelves, (uint32_t)count, timeout_ns);
    for (size_t i = 0; i < count; i++)
        wc_layout_free(&shelves[i].layout);
    free(shelves);
    return status;
}

static wcast_status own(wcast_batcher *batcher, const char *name, const wcast_label *labels,
                        size_t count, const wcast_batcher_options *given) {
    wcast_batcher_options options = WCAST_BATCHER_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    if (count == 0 || count > WCAST_MAX_LABELS)
        return wc_fail(count ? WCAST_ERR_LIMIT : WCAST_ERR_INVALID,
                       "it can have 1 to %d labels, not %zu", WCAST_MAX_LABELS, count);
    WC_REQUIRE(labels);
    WC_TRY(create_store(&batcher->store, name, labels, count, options.timeout_ns));
    for (size_t i = 0; i < count; i++)
        atomic_store(&wc_lane_of(&batcher->store.shelves[i])->deadline_ns, labels[i].deadline_ns);
    WC_TRY(describe_labels(batcher));
    WC_TRY(prepare_buffers(batcher));
    return wc_store_announce(&batcher->store);
}

static wcast_status attach(wcast_batcher *batcher, const char *name, int64_t timeout_ns) {
    WC_TRY(wc_store_open(&batcher->store, &kind, name, timeout_ns));
    return describe_labels(batcher);
}

static wcast_status start_opening(wcast_batcher **batcher) {
    WC_REQUIRE(batcher);
    *batcher = malloc(sizeof **batcher);
    if (!*batcher)
        return wc_fail_memory();
    **batcher = (wcast_batcher){.mutex = PTHREAD_MUTEX_INITIALIZER};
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
    return finish_opening(name, own(*batcher, name, labels, count, options), batcher);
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
    *count = batcher->store.shelf_count;
    return WCAST_OK;
}

wcast_status wcast_batcher_pin(wcast_batcher *batcher, wcast_device device) {
    WC_TRY(wc_batcher_usable(batcher));
    return wc_store_report(&batcher->store, wc_store_pin(&batcher->store, device));
}

wcast_status wcast_batcher_buffer(wcast_batcher *batcher, uint32_t label, uint32_t buffer,
                                  wcast_tensor *tensors) {
    WC_TRY(wc_batcher_usable(batcher));
    WC_REQUIRE(tensors);
    const wc_store *store = &batcher->store;
    if (label >= store->shelf_count || buffer >= batcher->labels[label].buffers)
        return wc_store_report(
            store, wc_fail(WCAST_ERR_INVALID, "it has no buffer %u of label %u", buffer, label));
    const wcast_label *rows = &batcher->labels[label];
    const wc_shelf *shelf = &store->shelves[label];
    for (size_t i = 0; i < rows->input_count + rows->reply_count; i++) {
        uint32_t field = wc_layout_find(&shelf->layout, "", rows->inputs[i].name);
        tensors[i] = shelf->layout.tensors[field];
        tensors[i].flags = 0;
        tensors[i].data = wc_store_set(store, shelf, buffer) + shelf->layout.places[field].offset;
    }
    return WCAST_OK;
}

wcast_status wcast_batcher_flush(wcast_batcher *batcher, int64_t timeout_ns) {
    WC_TRY(wc_batcher_usable(batcher));
    return wc_store_report(&batcher->store, wc_store_drain(&batcher->store, timeout_ns));
}

/* Clients see for themselves that the owner is gone, as after a death; this only wakes them. */
static void stop_serving(wcast_batcher *batcher) {
    wc_store *store = &batcher->store;
    wc_baton_drop(&store->segment, &store->segment.header->owner);
    wc_bell_ring(&store->body->bell);
    for (wc_served *at = batcher->served; at < batcher->served + batcher->served_count; at++) {
        wc_bell_ring(&wc_buffer_of(wc_served_shelf(at), at->public.buffer)->answered);
        wc_bell_ring(&wc_lane_of(wc_served_shelf(at))->room);
    }
}

wcast_status wcast_batcher_shutdown(wcast_batcher *batcher) {
    WC_TRY(wc_batcher_usable(batcher));
    if (!batcher->served)
        return wc_store_report(&batcher->store,
                               wc_fail(WCAST_ERR_INVALID, "only its server can shut it down"));
    stop_serving(batcher);
    return WCAST_OK;
}

wcast_status wcast_batcher_close(wcast_batcher *batcher) {
    if (!batcher || !batcher->store.segment.locks.open)
        return WCAST_OK;
    wcast_status status = wcast_batcher_flush(batcher, WCAST_FOREVER);
    if (batcher->served)
        stop_serving(batcher);
    destroy(batcher);
    return status;
}
