/* Both ends of the host mirror: the owner's thread that fills it, and a subscriber's request for
 * it. */
#include "channel/mirror/host_mirror.h"

#include "base/workers.h"
#include "channel/protocol/learner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct wc_mirror_thread {
    wc_writer *owner;
    wc_arena *source; /* the owner's */
    const wc_gpu *gpu;
    pthread_t thread;
    _Atomic bool stopping;
    uint64_t answered; /* the count of requests when it last answered */
    uint64_t last;     /* the mirror's newest version, once the thread has ended */
    wc_mirror mirror;
};

static wc_path mirror_path(const wc_arena *source) {
    return wc_path_child_segment(&source->channel->segment.path, WC_HOST_MIRROR);
}

static wcast_status open_mirror(wc_mirror_thread *self) {
    const wc_arena *source = self->source;
    wc_control *control = source->channel->control;
    wc_mirror_config config = {
        .path = mirror_path(source),
        .numbering = wc_numbering_of(source->channel),
        .arena = {.layout = &source->layout, .slot_count = source->info.slot_count},
        .copier = source->device};
    wc_wait wait = wc_wait_for(WCAST_SECOND);
    WC_TRY(self->gpu->adopt_thread(source->device));
    WC_TRY(wc_mirror_open(&self->mirror, &config, &wait));
    wc_learner_report_local(self->mirror.writer.channel);
    atomic_store(&control->mirror_status, WCAST_OK);
    atomic_store(&control->mirrored, source->info.serial);
    return WCAST_OK;
}

static void report_failure(wc_mirror_thread *self, wcast_status status) {
    wc_control *control = self->source->channel->control;
    atomic_store(&control->mirrored, 0);
    /* A subscriber may be reading the last failure's message. Unlike snprintf, strncpy never leaves
     * it empty in between. */
    strncpy(control->mirror_message, wcast_last_error(), sizeof control->mirror_message - 1);
    atomic_store(&control->mirror_status, status);
    atomic_fetch_add(&control->mirror_failures, 1);
    wc_mirror_close(&self->mirror, false);
}

/* The versions that the source keeps, and those that the mirror's readers pin there. */
static wcast_kept list_wanted(const wc_arena *source) {
    uint64_t slots = atomic_load(&source->channel->control->kept);
    slots |= wc_channel_host_mirror_pins(source->channel);
    wcast_kept wanted;
    wanted.count = wc_arena_list(source, slots, wanted.versions);
    return wanted;
}

/* Copies version `number`, or with `or_later` the newest. After a timeout a slot may stay claimed,
 * for the next attempt. */
static wcast_status forward(wc_mirror_thread *self, uint64_t number, bool or_later, wc_wait *wait) {
    wc_arena *source = self->source;
    wc_mirror *mirror = &self->mirror;
    WC_TRY(wc_mirror_claim(mirror, number, wait));
    wc_memory_reach(mirror->claim->memory, source->device); /* pins it, if it can be */
    uint32_t slot;
    WC_TRY(wc_arena_pin(source, or_later ? 0 : number, wait, &slot));
    if (slot == WC_NO_SLOT) /* its single slot may take longer to write than the wait allows */
        return or_later && wc_mirror_upcoming(source) ? WCAST_ERR_TIMEOUT : WCAST_OK;
    wcast_kept wanted = list_wanted(source);
    wcast_status status = wc_mirror_copy(
        mirror, source, slot, wc_kept_has(&wanted, wc_arena_version_in(source, slot).number));
    wc_channel_unpin(source->channel, slot);
    return status;
}

/* The wanted versions are listed after the head is read. So a version that the learner released to
 * make room for that head is not in the list, and the mirror makes the same room. */
static wcast_status catch_up(wc_mirror_thread *self, bool is_wanted) {
    wc_mirror *mirror = &self->mirror;
    wc_wait wait = wc_wait_for(WC_WAIT_SLICE_NS);
    uint64_t upcoming = wc_mirror_upcoming(self->source);
    wcast_kept wanted = list_wanted(self->source);
    WC_TRY(wc_mirror_keep_only(mirror, &wanted, &wait));
    if (!is_wanted)
        return WCAST_OK;
    if (upcoming > wc_mirror_newest(mirror))
        WC_TRY(forward(self, upcoming, true, &wait));
    for (size_t i = 0; i < wanted.count; i++)
        if (!wc_mirror_has(mirror, wanted.versions[i]))
            WC_TRY(forward(self, wanted.versions[i], false, &wait));
    return WCAST_OK;
}

/* Does what is due. Returns the futex to sleep on, or NULL if more is due at once. */
static wc_futex *serve(wc_mirror_thread *self) {
    wc_control *control = self->source->channel->control;
    wc_mirror *mirror = &self->mirror;
    uint64_t requests = atomic_load(&control->mirror_requests);
    bool asked = requests != self->answered;
    if (!wc_mirror_is_open(mirror)) {
        wcast_status status = asked ? open_mirror(self) : WCAST_OK;
        if (status != WCAST_OK) {
            self->answered = requests;
            report_failure(self, status);
        }
        return wc_mirror_is_open(mirror) ? NULL : &control->mirror_futex;
    }
    bool has_readers = wc_roster_any(&mirror->writer.channel->segment, WC_PARTICIPANT_READER);
    wcast_status status = catch_up(self, has_readers || asked);
    if (status == WCAST_ERR_TIMEOUT)
        return NULL;
    self->answered = requests;
    wc_mirror_abandon(mirror);
    /* WCAST_ERR_LIMIT is no failure. The mirror has as many slots as the source, so it can be full
     * only if the list of wanted versions was out of date. */
    if (status != WCAST_OK && status != WCAST_ERR_LIMIT)
        report_failure(self, status);
    return has_readers ? &control->published : &control->mirror_futex;
}

static void *run_thread(void *argument) {
    wc_mirror_thread *self = argument;
    wc_wait wait = wc_wait_firmly();
    while (!atomic_load(&self->stopping)) {
        wc_futex *futex = serve(self);
        if (futex)
            wc_wait_on(&wait, futex, "work");
    }
    if (wc_mirror_is_open(&self->mirror))
        serve(self);
    if (wc_mirror_is_open(&self->mirror))
        self->last = wc_mirror_newest(&self->mirror);
    wc_mirror_close(&self->mirror, false);
    return NULL;
}

wcast_status wc_mirror_thread_start(wc_writer *owner, wc_mirror_thread **thread) {
    wc_arena *source = &owner->arena;
    if (*thread || !source->info.on_gpu || wc_channel_is_child(owner->channel))
        return WCAST_OK;
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(source->device, &gpu));
    wc_mirror_thread *self = calloc(1, sizeof *self);
    if (!self)
        return wc_fail_memory();
    self->owner = owner;
    self->source = source;
    self->gpu = gpu;
    self->answered = atomic_load(&source->channel->control->mirror_requests);
    atomic_store(&source->channel->control->mirror_status, WCAST_OK);
    errno = wc_thread_start(&self->thread, "wcast-mirror", run_thread, self);
    if (errno != 0) {
        wcast_status status = wc_fail_errno("cannot start the host mirror's thread");
        free(self);
        return status;
    }
    *thread = self;
    return WCAST_OK;
}

void wc_mirror_thread_stop(wc_mirror_thread **thread) {
    wc_mirror_thread *self = *thread;
    if (!self)
        return;
    wc_control *control = self->source->channel->control;
    atomic_store(&self->stopping, true);
    wc_futex_wake(&control->mirror_futex);
    wc_futex_wake(&control->published);
    pthread_join(self->thread, NULL);
    self->owner->copied_to_host = self->last;
    free(self);
    *thread = NULL;
}

/* Asks until the mirror is up and holds `wanted` or a later version, or nothing more can come. */
static wcast_status await_mirror(const wc_arena *source, wc_wait *wait, wc_channel **mirror) {
    wc_control *control = source->channel->control;
    uint64_t failures = atomic_load(&control->mirror_failures);
    uint64_t wanted = wc_mirror_upcoming(source);
    wc_path path = mirror_path(source);
    for (;;) {
        bool orphaned = wc_arena_is_orphaned(source);
        if (!*mirror && atomic_load(&control->mirrored) == source->info.serial) {
            wcast_status status = wc_channel_open(&path, WC_PARTICIPANT_READER, NULL, mirror);
            if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND)
                return status;
        }
        if (*mirror &&
            (orphaned || wc_channel_version(*mirror) >= wanted || !wc_mirror_upcoming(source)))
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
        wc_futex_wake(&control->mirror_futex);
        WC_TRY(wc_wait_poll(wait, "its owner to start a host mirror"));
    }
}

wcast_status wc_host_mirror_join(const wc_arena *source, wc_wait *wait, wc_channel **mirror) {
    *mirror = NULL;
    wc_control *control = source->channel->control;
    wcast_status status = await_mirror(source, wait, mirror);
    wc_futex_wake(
        &control->mirror_futex); /* the mirror thread sleeps here while it has no readers */
    if (status == WCAST_ERR_TIMEOUT && atomic_load(&control->mirror_status) != WCAST_OK)
        wc_set_message("%s; its last attempt failed: %.*s", wcast_last_error(),
                       (int)sizeof control->mirror_message, control->mirror_message);
    if (status != WCAST_OK) {
        wc_channel_release(*mirror);
        *mirror = NULL;
    }
    return status;
}
