/* Windows: a view mapping that shows a pinned slot, or a private copy where a slot will not do. */
#include "channel/subscriber/subscriber.h"
#include "shm/view_mapping.h"

#include <weightcast/window.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static_assert(WC_MAX_PARKED == WCAST_MAX_SLOTS, "a parked mapping for each slot");

typedef struct wc_window {
    wcast_window visible; /* what the caller sees */
    wc_view_mapping view;
    wc_layout layout;           /* the channel's at the open, which fixes the addresses */
    const wcast_snapshot *held; /* what pins the slot behind the view mapping, if one is */
    struct wc_window *next;
    char prefix[];
} wc_window;

/* Guards the list, and keeps a fork from meeting a window between two versions. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static wc_window *windows;

static void hold(wc_window *window, const wcast_snapshot *snapshot) {
    if (snapshot)
        wc_snapshot_retain(snapshot);
    wcast_snapshot_release(window->held, NULL);
    window->held = snapshot;
    window->visible.is_shared = snapshot != NULL;
}

static void copy_tensors(char *memory, void *context) {
    const wc_window *window = context;
    for (size_t i = 0; i < window->visible.count; i++) {
        const wcast_tensor *tensor = &window->visible.tensors[i];
        memcpy(memory + ((char *)tensor->data - window->view.base), tensor->data,
               wcast_tensor_size(tensor));
    }
}

static wcast_status make_private(wc_window *window) {
    if (window->held)
        WC_TRY(wc_view_mapping_show_private(&window->view, copy_tensors, window));
    hold(window, NULL);
    return WCAST_OK;
}

/* A child inherits no pin, and could not take one before the publisher came epoch to the slot. */
static void before_fork(void) {
    pthread_mutex_lock(&mutex);
    for (wc_window *window = windows; window; window = window->next)
        make_private(window);
}

static void after_fork_in_parent(void) {
    pthread_mutex_unlock(&mutex);
}

/* Where there was no memory for a copy, a crash is better than a torn version. */
static void after_fork_in_child(void) {
    for (wc_window *window = windows; window; window = window->next) {
        if (window->held) {
            wc_view_mapping_protect(&window->view, PROT_NONE);
            window->view.shown = NULL;
        }
    }
    pthread_mutex_unlock(&mutex);
}

static int handlers_error;

/* After those of shm/locks.c, so that the process lock is still free in before_fork. */
static void install_handlers(void) {
    handlers_error = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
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
        tensors[i] = layout->tensors[index];
        tensors[i].name += strlen(window->prefix);
        tensors[i].data = window->view.base + layout->locations[index].offset;
    }
    window->visible.count = count;
    return WCAST_OK;
}

static wcast_status build(wc_window *window, const wc_layout *layout, const char *const *names,
                          size_t count) {
    WC_TRY(wc_layout_decode(&window->layout, layout->table, layout->table_size_bytes));
    WC_TRY(wc_view_mapping_open(&window->view, layout->size_bytes));
    WC_TRY(describe(window, names, count));
    wc_copier trial = wc_copier_for(layout, window->prefix, WC_OUT_OF_SLOT); /* refuses repeats */
    wcast_status status =
        wc_bind_regions(&trial.binding, window->visible.tensors, NULL, window->visible.count);
    wc_copier_close(&trial);
    return status;
}

static void destroy(wc_window *window) {
    wc_view_mapping_close(&window->view);
    hold(window, NULL);
    wc_layout_free(&window->layout);
    free((void *)window->visible.tensors);
    free(window);
}

static wcast_status open_window(wcast_subscriber *subscriber, const char *const *names,
                                size_t count, const wcast_window **out) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    WC_REQUIRE(out);
    *out = NULL;
    WC_TRY(wc_subscriber_usable(subscriber));
    pthread_once(&once, install_handlers);
    if ((errno = handlers_error) != 0)
        return wc_fail_errno("cannot install the fork handlers of windows");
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
    pthread_mutex_lock(&mutex);
    window->next = windows;
    windows = window;
    pthread_mutex_unlock(&mutex);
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

/* A slot that has a parked mapping passed the comparison when it got that. */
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
    pthread_mutex_lock(&mutex);
    wcast_status status = (can_share(window, snapshot) ? share : copy)(window, snapshot);
    if (status == WCAST_OK)
        window->visible.version = snapshot->version;
    pthread_mutex_unlock(&mutex);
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
    pthread_mutex_lock(&mutex);
    wcast_status status = make_private(window);
    if (status == WCAST_OK)
        status = wc_view_mapping_protect(&window->view, PROT_READ | PROT_WRITE);
    window->visible.is_writable |= status == WCAST_OK;
    pthread_mutex_unlock(&mutex);
    return status;
}

void wcast_window_close(const wcast_window *visible) {
    wc_window *window = (wc_window *)visible;
    if (!window)
        return;
    pthread_mutex_lock(&mutex);
    wc_window **link = &windows;
    while (*link != window)
        link = &(*link)->next;
    *link = window->next;
    pthread_mutex_unlock(&mutex);
    destroy(window);
}
