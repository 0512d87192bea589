/* Windows: a view mapping that shows a pinned slot, or a private copy where a slot will not do. */
#include "channel/subscriber/subscriber.h"
#include "shm/view_mapping.h"

#include <weightcast/window.h>

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static_assert(WC_MAX_PARKED == WCAST_MAX_SLOTS, "a parked mapping for each slot");

typedef struct wc_window {
    wcast_window visible; /* what the caller sees */
    wc_view_mapping view;
    wc_layout layout;           /* the channel's at the open, which fixes the addresses */
    const wcast_snapshot *held; /* what pins the slot behind the view mapping, if one is */
    wc_fork_copy pages;         /* the view mapping's, held while a slot is behind them */
    char prefix[];
} wc_window;

/* A window changes only under the fork lock, so that no fork meets it between two versions. */
static void hold(wc_window *window, const wcast_snapshot *snapshot) {
    if (snapshot == window->held)
        return;
    if (snapshot)
        wc_snapshot_add_pin(snapshot);
    if (window->held) {
        wc_fork_copy_release(&window->pages);
        wc_snapshot_drop_pin(window->held);
    }
    if (snapshot)
        wc_fork_copy_hold(&window->pages);
    window->held = snapshot;
    window->visible.is_shared = snapshot != NULL;
}

/* Follows when a private copy has taken the slot's place, or a child has lost the version. */
static void forget_slots(void *context) {
    wc_window *window = context;
    wc_view_mapping_drop_all_parked(&window->view);
    if (!window->pages.is_lost)
        hold(window, NULL);
}

static wcast_status make_private(wc_window *window) {
    if (window->held) {
        WC_TRY(wc_fork_copy_install(&window->pages));
        forget_slots(window);
    }
    return WCAST_OK;
}

static wcast_status describe(wc_window *window, const char *const *names, size_t count) {
    const wc_layout *layout = &window->layout;
    wcast_tensor *tensors = calloc((names ? count : layout->count) + 1, sizeof *tensors);
    if (!tensors)
        return wc_fail_memory();
    window->visible = (wcast_window){
        .tensors = tensors, .data = window->view.base, .size_bytes = layout->size_bytes};
    if (!names)
        count = wc_layout_describe(layout, window->prefix, window->view.base, WCAST_HOST, tensors);
    for (size_t i = 0; names && i < count; i++) {
        WC_REQUIRE(names[i]);
        uint32_t index = wc_layout_find(layout, window->prefix, names[i]);
        if (index >= layout->count)
            return wc_fail(WCAST_ERR_MISMATCH, "nothing is stored under \"%.200s\"%s", names[i],
                           wc_layout_nearest(layout, window->prefix, names[i]).text);
        tensors[i] =
            wc_layout_tensor(layout, index, strlen(window->prefix), window->view.base, WCAST_HOST);
    }
    window->visible.count = count;
    return WCAST_OK;
}

static wcast_status build(wc_window *window, const wc_layout *layout, const char *const *names,
                          size_t count) {
    WC_TRY(wc_layout_decode(&window->layout, layout->table, layout->table_size_bytes));
    WC_TRY(wc_view_mapping_open(&window->view, layout->size_bytes));
    WC_TRY(describe(window, names, count));
    window->pages = (wc_fork_copy){.base = window->view.base,
                                   .size_bytes = window->view.size_bytes,
                                   .tensors = window->visible.tensors,
                                   .count = window->visible.count,
                                   .in_child = forget_slots,
                                   .context = window};
    wc_copier trial = wc_copier_for(layout, window->prefix, WC_OUT_OF_SLOT); /* refuses repeats */
    wcast_status status =
        wc_bind_regions(&trial.binding, window->visible.tensors, NULL, window->visible.count);
    wc_copier_close(&trial);
    return status;
}

static void destroy(wc_window *window) {
    wc_fork_lock();
    wc_view_mapping_close(&window->view);
    hold(window, NULL);
    wc_fork_unlock();
    wc_layout_free(&window->layout);
    free((void *)window->visible.tensors);
    free(window);
}

static wcast_status open_window(wcast_subscriber *subscriber, const char *const *names,
                                size_t count, const wcast_window **out) {
    WC_REQUIRE(out);
    *out = NULL;
    WC_TRY(wc_subscriber_usable(subscriber));
    wc_wait wait = wc_wait_for(subscriber->options.timeout_ns);
    WC_TRY(wc_subscriber_refresh(subscriber, false, &wait));
    size_t prefix_bytes = strlen(subscriber->prefix) + 1;
    wc_window *window = calloc(1, sizeof *window + prefix_bytes);
    if (!window)
        return wc_fail_memory();
    memcpy(window->prefix, subscriber->prefix, prefix_bytes);
    wcast_status status = build(window, &subscriber->route.source->arena.layout, names, count);
    if (status != WCAST_OK) {
        destroy(window);
        return status;
    }
    *out = &window->visible;
    return WCAST_OK;
}

wcast_status wcast_window_open(wcast_subscriber *subscriber, const char *const *names, size_t count,
                               const wcast_window **window) {
    return wc_subscriber_report(subscriber, open_window(subscriber, names, count, window));
}

static bool has_same_offsets(const wc_window *window, const wc_layout *layout) {
    for (size_t i = 0; i < window->visible.count; i++) {
        const wcast_tensor *own = &window->visible.tensors[i];
        uint32_t index = wc_layout_find(layout, window->prefix, own->name);
        if (index == WC_NO_TENSOR || own->dtype != layout->tensors[index].dtype ||
            !wc_tensor_same_shape(own, &layout->tensors[index]) ||
            own->data != window->view.base + layout->locations[index].offset)
            return false;
    }
    return true;
}

/* A slot that has a parked mapping was shown before, so its layout need not be compared again. */
static bool can_share(const wc_window *window, const wcast_snapshot *snapshot) {
    const wc_arena *arena = wc_snapshot_arena(snapshot);
    uint32_t slot = wc_snapshot_slot(snapshot);
    if (snapshot == window->held)
        return true;
    return wcast_snapshot_can_be_kept(snapshot) &&
           (window->view.parked[slot].id == arena->slots[slot].id ||
            wc_layout_identical(&window->layout, &arena->layout) ||
            has_same_offsets(window, &arena->layout));
}

static wcast_status share(wc_window *window, const wcast_snapshot *snapshot) {
    const wc_arena *arena = wc_snapshot_arena(snapshot);
    uint32_t slot = wc_snapshot_slot(snapshot);
    wc_view_mapping *view = &window->view;
    if (snapshot != window->held)
        WC_TRY(wc_view_mapping_show(view, arena->slots[slot].base, arena->slots[slot].id, slot));
    hold(window, snapshot);
    window->visible.is_writable = false;
    /* Parked mappings of slots that have been given back, or of an earlier arena, would keep their
     * memory. */
    for (uint32_t index = 0; index < WC_MAX_PARKED; index++)
        if (view->parked[index].id &&
            view->parked[index].id != atomic_load(&arena->header->descriptors[index].id))
            wc_view_mapping_drop_parked(view, index);
    return WCAST_OK;
}

/* The copier makes its checks before it writes, and after them nothing fails on the host. */
static wcast_status copy_in(wc_window *window, wc_copier *copier, wc_memory *slot) {
    wcast_window *visible = &window->visible;
    WC_TRY(wc_bind_regions(&copier->binding, visible->tensors, NULL, visible->count));
    WC_TRY(make_private(window));
    WC_TRY(wc_view_mapping_protect(&window->view, PROT_READ | PROT_WRITE));
    wcast_status status = wc_copier_run(copier, &(wc_transfer){.memory = slot});
    if (status == WCAST_OK || !visible->is_writable)
        visible->is_writable = wc_view_mapping_protect(&window->view, PROT_READ) != WCAST_OK;
    return status;
}

static wcast_status copy(wc_window *window, const wcast_snapshot *snapshot) {
    if (!window->held && !window->visible.is_writable &&
        wc_same_version(&window->visible.version, &snapshot->version))
        return WCAST_OK;
    wc_arena *arena = wc_snapshot_arena(snapshot);
    WC_TRY(wc_layout_match(&window->layout, &arena->layout));
    wc_copier copier = wc_copier_for(&arena->layout, window->prefix, WC_OUT_OF_SLOT);
    wcast_status status = copy_in(window, &copier, &arena->slots[wc_snapshot_slot(snapshot)]);
    wc_copier_close(&copier);
    return status;
}

static wcast_status show(wc_window *window, const wcast_snapshot *snapshot) {
    const wc_arena *arena = wc_snapshot_arena(snapshot);
    WC_TRY(wc_segment_usable(&arena->channel->segment));
    if (arena->device != WCAST_HOST)
        return wc_fail(WCAST_ERR_INVALID,
                       "a window cannot show a GPU's memory; subscribe with device WCAST_HOST");
    wc_fork_lock();
    wcast_status status = (can_share(window, snapshot) ? share : copy)(window, snapshot);
    if (status == WCAST_OK)
        window->visible.version = snapshot->version;
    wc_fork_unlock();
    return status;
}

wcast_status wcast_window_show(const wcast_window *window, const wcast_snapshot *snapshot) {
    WC_REQUIRE(window && snapshot);
    const char *name = wc_snapshot_arena(snapshot)->channel->name;
    WC_RANGE("show", name, snapshot->version.number);
    return wc_about(show((wc_window *)window, snapshot), "channel", name);
}

wcast_status wcast_window_detach(const wcast_window *visible) {
    WC_REQUIRE(visible);
    wc_window *window = (wc_window *)visible;
    wc_fork_lock();
    wcast_status status = make_private(window);
    if (status == WCAST_OK)
        status = wc_view_mapping_protect(&window->view, PROT_READ | PROT_WRITE);
    window->visible.is_writable |= status == WCAST_OK;
    wc_fork_unlock();
    return status;
}

void wcast_window_close(const wcast_window *visible) {
    if (visible)
        destroy((wc_window *)visible);
}
