/* Both ends of the host mirror: the owner's keeper thread, and a subscriber's request. */
#include "channel/host_mirror.h"

#include "base/workers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct wc_keeper {
    wc_arena *source;
    const wc_gpu *gpu;
    pthread_t thread;
    _Atomic bool stopping;
    uint64_t answered; /* requests */

    wc_writer mirror;
    wc_queue *queue;
    WC_ARRAY(uint8_t) selection;
    const char *from;
    char *to;
};

static wc_path mirror_path(const wc_arena *source) {
    return wc_path_companion(&source->channel->segment.path, WC_HOST_MIRROR);
}

static bool is_behind(const wc_channel *mirror, const wc_arena *source) {
    wcast_version newest = wc_arena_newest(source);
    return newest.number != 0 && (newest.number != wc_channel_version(mirror) ||
                                  newest.channel_id != atomic_load(&mirror->control->id));
}

static wcast_status open_mirror(wc_keeper *keeper) {
    const wc_arena *source = keeper->source;
    wcast_device device = source->device;
    wc_path path = mirror_path(source);
    wc_wait wait = wc_wait_for(WCAST_SECOND);
    WC_TRY(keeper->gpu->adopt_thread(device));
    WC_TRY(wc_reserve(keeper->selection, source->layout.count));
    WC_TRY(keeper->gpu->queue_create(device, &keeper->queue));
    wc_writer_plan plan = {.arena = {.layout = &source->layout,
                                     .slot_count = wc_mirror_slot_count(source->shape.slot_count)}};
    WC_TRY(wc_writer_create(&keeper->mirror, &path, &plan, &wait));
    /* A snapshot may have kept this mirror from an earlier channel of the same name. */
    wc_control *mirror = keeper->mirror.channel->control;
    if (atomic_load(&mirror->id) != atomic_load(&source->channel->control->id))
        atomic_store(&mirror->head, wc_head(0, WC_NO_SLOT));
    atomic_store(&source->channel->control->mirrored, source->shape.serial);
    return WCAST_OK;
}

static void close_mirror(wc_keeper *keeper) {
    if (keeper->queue)
        keeper->gpu->queue_destroy(keeper->queue);
    keeper->queue = NULL;
    wc_writer_close(&keeper->mirror, false);
}

static void give_up(wc_keeper *keeper, wcast_status status) {
    wc_control *control = keeper->source->channel->control;
    atomic_store(&control->mirrored, 0);
    snprintf(control->mirror_message, sizeof control->mirror_message, "%s", wcast_last_error());
    atomic_store(&control->mirror_status, status);
    atomic_fetch_add(&control->mirror_failures, 1);
    close_mirror(keeper);
}

/* Plain copies run on the GPU's copy engine, and so leave its cores to the learner. */
static wcast_status enqueue_changed(wc_queue *queue, void *context) {
    const wc_keeper *keeper = context;
    for (wc_span span = {0};
         wc_layout_next_span(&keeper->source->layout, keeper->selection.at, WC_COPY, &span);)
        WC_TRY(keeper->gpu->enqueue_copy(queue, keeper->to + span.offset,
                                         keeper->from + span.offset, span.size_bytes));
    return WCAST_OK;
}

/* Selects what the source changed after a version that the mirror has, if it came from there. */
static void select_since(wc_keeper *keeper, wcast_version held, wcast_version wanted) {
    uint64_t since = held.channel_id == wanted.channel_id ? held.number : 0;
    wc_arena_select_changed(keeper->source, since, WC_COPY, keeper->selection.at);
}

static wcast_status fill(wc_keeper *keeper, wc_claim *claim, uint32_t slot) {
    wc_arena *arena = &keeper->mirror.arena;
    claim->version = wc_arena_label(keeper->source, slot);
    WC_RANGE("mirror", arena->channel->name, claim->version.number);
    select_since(keeper, wc_arena_newest(arena), claim->version);
    wc_arena_stamp(arena, claim->version.number, keeper->selection.at);
    select_since(keeper, claim->stale, claim->version);
    keeper->from = keeper->source->slots[slot].base;
    keeper->to = claim->memory->base;
    WC_TRY(keeper->gpu->submit(keeper->queue, WC_OWN_STREAM, enqueue_changed, keeper,
                               (wc_completion){0}));
    wc_wait wait = wc_wait_firmly();
    return keeper->gpu->drain(keeper->queue, &wait);
}

/* Claims before it pins, so that a slow reader of the mirror never holds up the learner. */
static wcast_status forward(wc_keeper *keeper) {
    wc_wait wait = wc_wait_for(WC_WAIT_SLICE_NS);
    wc_claim *claim;
    WC_TRY(wc_writer_begin(&keeper->mirror, &wait));
    wcast_status status = wc_writer_claim(&keeper->mirror, &wait, &claim);
    wc_writer_end(&keeper->mirror);
    WC_TRY(status);
    wc_memory_reach(claim->memory, keeper->source->device); /* pins it, if it can be */
    uint32_t slot;
    status = wc_arena_pin(keeper->source, 0, &wait, &slot);
    if (slot != WC_NO_SLOT) {
        status = fill(keeper, claim, slot);
        wc_channel_unpin(keeper->source->channel, slot);
    }
    wc_claim_finish(claim, slot != WC_NO_SLOT && status == WCAST_OK);
    return status;
}

/* Does one thing that is due. Returns the bell to sleep on if there was none, and else NULL. */
static wc_bell *serve(wc_keeper *keeper) {
    wc_control *control = keeper->source->channel->control;
    const wc_channel *mirror = keeper->mirror.channel;
    uint64_t requests = atomic_load(&control->mirror_requests);
    bool asked = requests != keeper->answered;
    keeper->answered = requests;
    if (!(mirror ? wc_roster_any(&mirror->segment, WC_ROLE_READER) : asked))
        return &control->mirror_bell;
    if (mirror && !is_behind(mirror, keeper->source))
        return &control->published;
    wcast_status status = mirror ? forward(keeper) : open_mirror(keeper);
    if (status != WCAST_OK && !(mirror && status == WCAST_ERR_TIMEOUT))
        give_up(keeper, status);
    return NULL;
}

static void *keep(void *argument) {
    wc_keeper *keeper = argument;
    wc_wait wait = wc_wait_firmly();
    while (!atomic_load(&keeper->stopping)) {
        wc_bell *bell = serve(keeper);
        if (bell)
            wc_wait_on(&wait, bell, "work");
    }
    if (keeper->mirror.channel)
        serve(keeper);
    close_mirror(keeper);
    return NULL;
}

wcast_status wc_keeper_start(wc_arena *source, wc_keeper **out) {
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(source->device, &gpu));
    wc_keeper *keeper = calloc(1, sizeof *keeper);
    if (!keeper)
        return wc_fail_memory();
    keeper->source = source;
    keeper->gpu = gpu;
    keeper->answered = atomic_load(&source->channel->control->mirror_requests);
    errno = wc_thread_start(&keeper->thread, "wcast-mirror", keep, keeper);
    if (errno != 0) {
        wcast_status status = wc_fail_errno("cannot start the host mirror's thread");
        free(keeper);
        return status;
    }
    *out = keeper;
    return WCAST_OK;
}

void wc_keeper_stop(wc_keeper *keeper) {
    if (!keeper)
        return;
    wc_control *control = keeper->source->channel->control;
    atomic_store(&keeper->stopping, true);
    wc_bell_ring(&control->mirror_bell);
    wc_bell_ring(&control->published);
    pthread_join(keeper->thread, NULL);
    free(keeper->selection.at);
    free(keeper);
}

/* Asks until the mirror is up and holds `wanted` or a later version, or nothing more can come. */
static wcast_status await_mirror(const wc_arena *source, wc_wait *wait, wc_channel **mirror) {
    wc_control *control = source->channel->control;
    uint64_t failures = atomic_load(&control->mirror_failures);
    wcast_version wanted = wc_arena_newest(source);
    wc_path path = mirror_path(source);
    for (;;) {
        bool orphaned = wc_arena_is_orphaned(source);
        if (!*mirror && atomic_load(&control->mirrored) == source->shape.serial) {
            wcast_status status = wc_channel_open(&path, WC_ROLE_READER, NULL, mirror);
            if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND)
                return status;
        }
        if (*mirror && (orphaned || !is_behind(*mirror, source) ||
                        (atomic_load(&(*mirror)->control->id) == wanted.channel_id &&
                         wc_channel_version(*mirror) >= wanted.number)))
            return WCAST_OK;
        if (orphaned)
            return wc_fail(WCAST_ERR_PEER_LOST, "the owner of its device memory is gone");
        if (atomic_load(&control->mirror_failures) != failures)
            return wc_fail(atomic_load(&control->mirror_status) == WCAST_ERR_NO_MEMORY
                               ? WCAST_ERR_NO_MEMORY
                               : WCAST_ERR_UNAVAILABLE,
                           "its owner cannot keep a host mirror: %.*s",
                           (int)sizeof control->mirror_message, control->mirror_message);
        atomic_fetch_add(&control->mirror_requests, 1);
        wc_bell_ring(&control->mirror_bell);
        WC_TRY(wc_wait_poll(wait, "its owner to start a host mirror"));
    }
}

wcast_status wc_host_mirror_join(const wc_arena *source, wc_wait *wait, wc_channel **mirror) {
    *mirror = NULL;
    wcast_status status = await_mirror(source, wait, mirror);
    wc_bell_ring(&source->channel->control->mirror_bell); /* a keeper without readers sleeps here */
    if (status != WCAST_OK) {
        wc_channel_release(*mirror);
        *mirror = NULL;
    }
    return status;
}
