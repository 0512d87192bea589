/* A relay's mirror, and its private buffers. */
#include "relay/mirror.h"

#include <stdlib.h>
#include <string.h>

wcast_status wc_buffer_reserve(wc_buffer *buffer, wcast_device device, size_t size_bytes) {
    if (buffer->size_bytes == size_bytes)
        return WCAST_OK;
    wc_buffer_free(buffer);
    wc_buffer fresh = {.size_bytes = size_bytes, .device = device};
    if (device == WCAST_HOST) {
        fresh.data = malloc(size_bytes);
        if (!fresh.data)
            return wc_fail(WCAST_ERR_NO_MEMORY, "no memory for a buffer of %zu bytes", size_bytes);
    } else {
        WC_TRY(wc_gpu_for(device, &fresh.gpu));
        WC_TRY(fresh.gpu->alloc(device, size_bytes, NULL, &fresh.data));
    }
    *buffer = fresh;
    return WCAST_OK;
}

void wc_buffer_free(wc_buffer *buffer) {
    if (buffer->gpu)
        buffer->gpu->free(buffer->device, buffer->data);
    else
        free(buffer->data);
    *buffer = (wc_buffer){0};
}

wcast_status wc_copy_through(wcast_device device, void *to, const void *from, size_t size_bytes) {
    if (device == WCAST_HOST) {
        memcpy(to, from, size_bytes);
        return WCAST_OK;
    }
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(device, &gpu));
    return gpu->copy(device, to, from, size_bytes);
}

static bool fits(const wc_mirror *mirror, const wc_mirror_plan *plan) {
    const wc_writer *writer = &mirror->writer;
    return wc_mirror_is_open(mirror) && mirror->has_name == plan->has_name &&
           atomic_load(&writer->channel->control->id) == plan->id &&
           writer->arena.shape.slot_count == plan->slot_count &&
           wc_layout_identical(&writer->arena.layout, plan->layout);
}

static wcast_status replace(wc_mirror *mirror, const wc_mirror_plan *plan, wc_wait *wait) {
    wc_mirror_close(mirror, false);
    wc_path path = *plan->home;
    if (!plan->has_name) {
        wcast_gpu_info gpu;
        WC_TRY(wcast_gpu_describe(plan->device, &gpu));
        path = wc_path_companion(plan->home, gpu.uuid);
    }
    wc_writer_plan wanted = {
        .arena = {.layout = plan->layout, .memory = plan->device, .slot_count = plan->slot_count}};
    wcast_status status = wc_writer_create(&mirror->writer, &path, &wanted, wait);
    if (status == WCAST_ERR_EXISTS)
        return wc_fail(status, "a learner or another relay already has its mirror's place; stop "
                               "that one, or make this rank 0 if the learner is here");
    WC_TRY(status);
    mirror->has_name = plan->has_name;
    atomic_store(&mirror->writer.channel->control->id, plan->id);
    return WCAST_OK;
}

wcast_status wc_mirror_open(wc_mirror *mirror, const wc_mirror_plan *plan, wc_wait *wait) {
    if (!fits(mirror, plan))
        WC_TRY(replace(mirror, plan, wait));
    atomic_store(&mirror->writer.channel->control->inherited, plan->inherited);
    return WCAST_OK;
}

void wc_mirror_announce(const wc_mirror *mirror, const wc_path *home) {
    wc_channel *channel;
    if (!wc_mirror_is_open(mirror) || mirror->has_name ||
        wc_channel_open(home, WC_ROLE_RELAY, NULL, &channel) != WCAST_OK)
        return;
    wc_channel_reroute(channel);
    wc_channel_release(channel);
}

wcast_status wc_mirror_claim(wc_mirror *mirror, wc_wait *wait, void **slot) {
    if (!mirror->claim) {
        WC_TRY(wc_writer_begin(&mirror->writer, wait));
        wcast_status status = wc_writer_claim(&mirror->writer, wait, &mirror->claim);
        wc_writer_end(&mirror->writer);
        WC_TRY(status);
    }
    *slot = mirror->claim->memory->base;
    return WCAST_OK;
}

void wc_mirror_finish(wc_mirror *mirror, const wcast_version *version) {
    if (!mirror->claim)
        return;
    wcast_version held = wc_arena_newest(&mirror->writer.arena);
    bool is_new = version && !wc_same_version(version, &held);
    if (is_new) {
        mirror->claim->version = *version;
        wc_arena_stamp(&mirror->writer.arena, version->number, NULL);
    }
    wc_claim_finish(mirror->claim, is_new);
    mirror->claim = NULL;
}

void wc_mirror_close(wc_mirror *mirror, bool finished) {
    wc_writer_close(&mirror->writer, finished);
}
