/* Opening and closing a writer. To create a channel is to take over one that has no arena yet, so
 * a creator may die at any step and the next simply does them all again. */
#include "channel/writer.h"

#include "channel/learner.h"

#include <string.h>

#define SMALL_ARENA_BYTES ((uint64_t)16 << 20)

static uint32_t default_slot_count(const wc_layout *layout) {
    uint64_t fitting = SMALL_ARENA_BYTES / layout->size_bytes;
    return fitting < 3 ? 3 : fitting > 16 ? 16 : (uint32_t)fitting;
}

/* Host slots outlive their owner. Using them again keeps the last version readable, and a restart
 * from needing the space twice. */
static bool reuse_arena(wc_writer *writer, const wc_layout *layout, uint32_t slot_count,
                        wc_arena_use use) {
    wc_arena *arena = &writer->arena;
    if (atomic_load(&writer->channel->control->arena) == 0 ||
        wc_arena_open(arena, writer->channel, true) != WCAST_OK)
        return false;
    if (!arena->shape.on_gpu && arena->shape.slot_count == slot_count &&
        memcmp(&arena->shape.use, &use, sizeof use) == 0 &&
        wc_layout_identical(&arena->layout, layout))
        return true;
    wc_arena_close(arena);
    return false;
}

static wcast_status install_arena(wc_writer *writer, const wc_layout *layout, wcast_device memory,
                                  uint32_t slot_count, wc_arena_use use, bool resumes) {
    wc_control *control = writer->channel->control;
    if (atomic_load(&control->id) == 0) {
        uint64_t id;
        WC_TRY(wc_random_id(&id));
        atomic_store(&control->id, id);
    }
    atomic_store(&control->inherited, resumes ? 0 : wc_channel_version(writer->channel));
    if (memory == WCAST_HOST && reuse_arena(writer, layout, slot_count, use)) {
        atomic_store(&control->full_due, !resumes || wc_arena_newest(&writer->arena).number == 0);
    } else {
        WC_TRY(wc_arena_create(&writer->arena, writer->channel, layout, memory, slot_count, use));
        atomic_store(&control->full_due, 1);
        /* In this order, the head never points into an arena that lacks its version. */
        atomic_store(&control->head, wc_head(wc_channel_version(writer->channel), WC_NO_SLOT));
        atomic_store(&control->suspect, 0);
        atomic_store(&control->arena, writer->arena.shape.serial);
    }
    wc_part_keep_only(&writer->channel->segment, writer->arena.shape.serial);
    wc_channel_reroute(writer->channel);
    return WCAST_OK;
}

/* Ends an opening whose outcome so far is `status`. */
static wcast_status arrive(wc_writer *writer, wcast_status status) {
    if (status == WCAST_OK)
        wc_learner_arrive(writer->channel);
    else
        wc_writer_close(writer, false);
    return status;
}

wcast_status wc_writer_check_slots(uint32_t slot_count) {
    if (slot_count == 1 || slot_count > WCAST_MAX_SLOTS)
        return wc_fail(slot_count == 1 ? WCAST_ERR_INVALID : WCAST_ERR_LIMIT,
                       "it can have 2 to %d slots, not %u", WCAST_MAX_SLOTS, slot_count);
    return WCAST_OK;
}

wcast_status wc_writer_create(wc_writer *writer, const wc_path *path, const wc_layout *layout,
                              wcast_device memory, uint32_t slot_count, wc_wait *wait) {
    return wc_writer_create_for(writer, path, layout, memory, slot_count, (wc_arena_use){0}, false,
                                wait);
}

wcast_status wc_writer_create_for(wc_writer *writer, const wc_path *path, const wc_layout *layout,
                                  wcast_device memory, uint32_t slot_count, wc_arena_use use,
                                  bool resumes, wc_wait *wait) {
    *writer = (wc_writer){.mutex = PTHREAD_MUTEX_INITIALIZER};
    WC_TRY(wc_writer_check_slots(slot_count));
    WC_TRY(wc_channel_create(path, wait, &writer->channel));
    wcast_status status = wc_writer_begin(writer, wait);
    if (status == WCAST_OK) {
        status = install_arena(writer, layout, memory,
                               slot_count ? slot_count : default_slot_count(layout), use, resumes);
        wc_writer_end(writer);
    }
    return arrive(writer, status);
}

wcast_status wc_writer_attach(wc_writer *writer, const wc_path *path, wc_wait *wait) {
    *writer = (wc_writer){.mutex = PTHREAD_MUTEX_INITIALIZER};
    WC_TRY(wc_channel_open(path, WC_ROLE_PUBLISHER, wait, &writer->channel));
    return arrive(writer, wc_arena_open(&writer->arena, writer->channel, true));
}

void wc_writer_close(wc_writer *writer, bool finished) {
    if (!writer->channel)
        return;
    if (finished)
        wc_learner_finish(writer->channel);
    wc_segment *segment = &writer->channel->segment;
    wc_baton_drop(segment, &segment->header->owner); /* before device memory goes */
    wc_roster_retire(segment);
    wc_bell_ring(&writer->channel->control->published);
    wc_arena_close(&writer->arena);
    wc_channel_release(writer->channel);
    writer->channel = NULL;
}
