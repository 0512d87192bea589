/* Opening and closing a writer. To create a channel is to take over one that has no arena yet, so
 * a creator may die at any step and the next simply does them all again. */
#include "channel/writer/writer.h"

#include "channel/protocol/learner.h"
#include "channel/protocol/meta.h"
#include "shm/room.h"

#include <inttypes.h>

wcast_status wc_writer_check_slots(uint32_t slot_count) {
    if (slot_count > WCAST_MAX_SLOTS)
        return wc_fail(WCAST_ERR_LIMIT, "it can have 1 to %d slots, not %u", WCAST_MAX_SLOTS,
                       slot_count);
    return WCAST_OK;
}

static wcast_status add_first_slots(wc_arena *arena, const wc_arena_config *config) {
    uint32_t count = config->slot_count ? config->slot_count
                     : config->no_spare ? 1
                                        : WC_SLOTS_AT_REST;
    uint32_t had = wc_bit_count(wc_arena_slots(arena));
    const char *remedy = arena->info.on_gpu ? "use fewer slots, a narrower dtype or host memory"
                                            : "use fewer slots or a narrower dtype";
    if (!arena->info.on_gpu && had < count) /* or it might fill the memory and only then fail */
        WC_TRY(wc_room_check(&arena->channel->segment.path,
                             (count - had) * arena->layout.size_bytes, remedy));
    for (; had < count; had++) {
        wcast_status status =
            wc_arena_add_slot(arena, wc_lowest_bit(~wc_arena_slots(arena)), remedy);
        if (status != WCAST_OK)
            return wc_fail(status, "slot %u of %u: %s", had + 1, count, wcast_last_error());
    }
    return WCAST_OK;
}

/* Host slots outlive their owner. Reusing them keeps their versions readable, and a restart does
 * not need room for two sets of slots. */
static bool reuse_arena(wc_writer *writer, const wc_arena_config *config) {
    wc_arena *arena = &writer->arena;
    if (config->memory != WCAST_HOST || atomic_load(&writer->channel->control->arena) == 0 ||
        wc_arena_open(arena, writer->channel, true) != WCAST_OK)
        return false;
    wc_arena_repair(arena);
    if (!arena->info.on_gpu && arena->info.slot_count == config->slot_count &&
        arena->info.purpose.tag == config->purpose.tag &&
        wc_layout_identical(&arena->layout, config->layout) &&
        wc_arena_map(arena, WCAST_HOST) == WCAST_OK && add_first_slots(arena, config) == WCAST_OK)
        return true;
    wc_arena_close(arena);
    return false;
}

/* Puts a new arena in use. The order of these stores matters: the head never points into an arena
 * that lacks its version, and readers of the old arena never trust a suspect slot. */
static void put_in_use(const wc_arena *arena) {
    wc_control *control = arena->channel->control;
    atomic_store(&control->needs_full_version, 1);
    atomic_store(&control->head, wc_head(wc_channel_version(arena->channel), WC_NO_SLOT));
    atomic_store(&control->kept, 0);
    atomic_store(&control->was_pinned, 0);
    atomic_store(&control->arena, arena->info.serial);
    atomic_store(&control->suspect, 0);
}

/* Removes the files of every arena but the one in use, be it earlier or half made. */
static void remove_other_arenas(const wc_channel *channel) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    wc_segment_keep_data_file(&channel->segment, atomic_load(&channel->control->arena));
    wc_failure_take(&earlier);
}

static wcast_status call_inherit(wc_channel *channel, const wc_writer_config *config,
                                 wc_arena_config *wanted) {
    wc_arena left = {0};
    if (!config->see_previous || atomic_load(&channel->control->arena) == 0 ||
        wc_arena_open(&left, channel, true) != WCAST_OK)
        return WCAST_OK;
    wcast_status status =
        left.info.on_gpu ? WCAST_OK : config->see_previous(&left, wanted, config->context);
    wc_arena_close(&left);
    return status;
}

/* A learner may have died between beginning a run and publishing in it. The head is then still the
 * run's before, and no successor can resume from that. */
static void resume_if_possible(const wc_arena *arena, bool resumes) {
    wc_control *control = arena->channel->control;
    wcast_version newest = wc_arena_newest(arena);
    bool is_of_run = newest.channel_id == atomic_load(&control->id);
    if (newest.number != 0 && !is_of_run)
        atomic_store(&control->inherited, newest.number);
    atomic_store(&control->needs_full_version, !resumes || newest.number == 0 || !is_of_run);
}

static wcast_status make_arena(wc_writer *writer, const wc_writer_config *config) {
    wc_arena_config wanted = config->arena;
    WC_TRY(call_inherit(writer->channel, config, &wanted));
    if (!config->afresh && reuse_arena(writer, &wanted)) {
        resume_if_possible(&writer->arena, config->resumes);
        return WCAST_OK;
    }
    remove_other_arenas(writer->channel);
    WC_TRY(wc_arena_create(&writer->arena, writer->channel, &wanted));
    WC_TRY(add_first_slots(&writer->arena, &wanted));
    if (config->add_files)
        WC_TRY(config->add_files(&writer->arena, config->context));
    put_in_use(&writer->arena);
    return WCAST_OK;
}

/* When the run changes, a mirror beside its source forgets the old run's last version. A channel
 * with a name of its own keeps it for its actors until there is a new one. */
void wc_writer_set_numbering(wc_writer *writer, wc_numbering numbering) {
    wc_control *control = writer->channel->control;
    if (atomic_load(&control->id) != numbering.id) {
        atomic_store(&control->needs_full_version, 1);
        atomic_store(&control->kept, 0);
        if (wc_channel_is_child(writer->channel))
            atomic_store(&control->head, wc_head(0, WC_NO_SLOT));
        atomic_store(&control->id, numbering.id);
    }
    atomic_store(&control->inherited, numbering.inherited);
}

/* Gives the numbering that a new owner's versions will have. A mirror may lag, so its source may
 * have used the next numbers already. A learner that takes one over therefore begins a new run. */
static wcast_status choose_numbering(const wc_channel *channel, const wc_writer_config *config,
                                     wc_numbering *numbering) {
    *numbering = config->numbering;
    if (numbering->id)
        return WCAST_OK;
    numbering->id = wc_channel_is_mirror(channel) ? 0 : atomic_load(&channel->control->id);
    return numbering->id ? WCAST_OK : wc_random_id(&numbering->id);
}

/* Makes the next version follow those in the channel's remote. Whatever this host has left is older
 * than they are, so no version may build on it. */
static void continue_remote(const wc_channel *channel) {
    wc_control *control = channel->control;
    uint64_t number = atomic_load(&control->remote_number);
    if (number <= wc_channel_version(channel) || number >= WC_MAX_VERSION)
        return;
    atomic_store(&control->needs_full_version, 1);
    atomic_store(&control->inherited, number);
    atomic_store(&control->head, wc_head(number, WC_NO_SLOT));
}

/* `inherited` is set first. It keeps new subscribers from reading the previous learner's version
 * while the slots are made, which may take seconds.
 *
 * A channel is marked as a mirror before it takes its source's run, and loses the mark only after
 * it has a run of its own. So wherever an owner dies, no learner continues a run that is another
 * channel's. */
static wcast_status install_arena(wc_writer *writer, const wc_writer_config *config) {
    wc_channel *channel = writer->channel;
    wc_control *control = channel->control;
    bool makes_mirror = config->numbering.id != 0;
    wc_numbering numbering;
    WC_TRY(choose_numbering(channel, config, &numbering));
    int64_t upstream = atomic_load(&control->upstream);
    if (makes_mirror)
        wc_learner_report(channel, WCAST_LEARNER_RUNNING);
    if (atomic_load(&control->id) == 0)
        atomic_store(&control->id, numbering.id);
    uint64_t inherited =
        atomic_exchange(&control->inherited, config->resumes ? 0 : wc_channel_version(channel));
    wcast_status status = make_arena(writer, config);
    if (status == WCAST_OK && !makes_mirror)
        continue_remote(channel);
    if (status != WCAST_OK) {
        atomic_store(&control->inherited, inherited);
        if (atomic_load(&control->arena) != 0) /* or else it has taken the source's run above */
            atomic_store(&control->upstream, upstream);
    } else if (makes_mirror) {
        wc_writer_set_numbering(writer, numbering);
        wc_learner_renew(channel);
    } else if (upstream != 0) {
        numbering.inherited = wc_channel_version(channel);
        wc_writer_set_numbering(writer, numbering);
        atomic_store(&control->upstream, 0);
    }
    remove_other_arenas(channel);
    wc_channel_reroute(channel);
    return status;
}

static wcast_status become_owner(wc_channel *channel, bool yields, wc_wait *wait) {
    wc_segment *segment = &channel->segment;
    wc_channel_set_intent(channel, yields ? WC_INTENT_YIELDS : WC_INTENT_NONE);
    while (wc_robust_trylock(segment, &segment->header->owner) == WC_ROBUST_BUSY) {
        if (yields)
            return wc_segment_fail_owned(segment);
        WC_TRY(wc_channel_check_free(channel));
        wc_channel_set_intent(channel, WC_INTENT_OWNS);
        wc_futex_wake(&channel->control->fetch.asked);
        wcast_status status = wc_wait_poll(wait, "its mirror's fetcher to give way");
        if (status != WCAST_OK)
            return wc_fail(status, "%s (pid %d)", wcast_last_error(),
                           wc_roster_pid(segment, atomic_load(&segment->header->owner)));
    }
    wc_channel_set_intent(channel, yields ? WC_INTENT_YIELDS : WC_INTENT_NONE);
    return WCAST_OK;
}

static wcast_status take_ownership(wc_writer *writer, const wc_writer_config *config,
                                   wc_wait *wait) {
    WC_TRY(wc_writer_lock(writer, wait));
    wcast_status status = install_arena(writer, config);
    wc_writer_unlock(writer);
    WC_TRY(status);
    writer->saves_last_version =
        writer->arena.info.on_gpu && !config->add_files && !wc_channel_is_child(writer->channel);
    return wc_slot_thread_start(writer);
}

/* Ends an opening whose outcome so far is `status`. */
static wcast_status finish_opening(wc_writer *writer, wcast_status status) {
    if (status != WCAST_OK)
        wc_writer_close(writer, false);
    else if (!writer->observes)
        wc_learner_arrive(writer->channel);
    return status;
}

wcast_status wc_writer_create(wc_writer *writer, const wc_path *path,
                              const wc_writer_config *config, wc_wait *wait) {
    *writer = (wc_writer){.mutex = PTHREAD_MUTEX_INITIALIZER};
    WC_TRY(wc_writer_check_slots(config->arena.slot_count));
    WC_TRY(wc_channel_hold(path, WC_PARTICIPANT_PUBLISHER, wait, &writer->channel));
    wcast_status status = become_owner(writer->channel, config->yields, wait);
    if (status != WCAST_OK) {
        wc_channel_release(writer->channel);
        writer->channel = NULL;
        return status;
    }
    return finish_opening(writer, take_ownership(writer, config, wait));
}

/* Closes the arena, after the writer's user has let go of it. */
static wcast_status leave_arena(wc_writer *writer) {
    wcast_status status = writer->hooks.leave(writer->hooks.context);
    wc_slot_thread_stop(writer);
    wc_arena_close(&writer->arena);
    return status;
}

/* After a failure the arena is closed, so that the next call tries again. */
static wcast_status enter_arena(wc_writer *writer) {
    wc_arena *arena = &writer->arena;
    wcast_status status;
    bool was_replaced;
    do {
        WC_TRY(wc_arena_open(arena, writer->channel, true));
        status = writer->hooks.enter(writer->hooks.context);
        if (status == WCAST_OK && !arena->info.on_gpu)
            status = wc_arena_map_near(arena, WCAST_HOST);
        was_replaced = status != WCAST_OK && !wc_arena_is_current(arena);
        if (status != WCAST_OK)
            leave_arena(writer); /* nothing is queued, so it keeps the message */
    } while (was_replaced);
    return status;
}

static wcast_status fail_on_mirror(void) {
    return wc_fail(WCAST_ERR_INVALID,
                   "this host has only a mirror of it, which a relay or a fetcher fills; attach on "
                   "the learner's host, or stop the relay and create the publisher here");
}

static wcast_status join(wc_writer *writer, const wc_path *path, wc_client_hooks hooks,
                         uint32_t kind, wc_wait *wait) {
    *writer = (wc_writer){.mutex = PTHREAD_MUTEX_INITIALIZER,
                          .hooks = hooks,
                          .observes = kind == WC_PARTICIPANT_OBSERVER};
    WC_TRY(wc_channel_open(path, kind, wait, &writer->channel));
    return finish_opening(writer, wc_channel_is_mirror(writer->channel) ? fail_on_mirror()
                                                                        : enter_arena(writer));
}

wcast_status wc_writer_attach(wc_writer *writer, const wc_path *path, wc_client_hooks hooks,
                              wc_wait *wait) {
    return join(writer, path, hooks, WC_PARTICIPANT_PUBLISHER, wait);
}

wcast_status wc_writer_observe(wc_writer *writer, const wc_path *path, wc_client_hooks hooks,
                               wc_wait *wait) {
    return join(writer, path, hooks, WC_PARTICIPANT_OBSERVER, wait);
}

wcast_status wc_writer_join_learner(wc_writer *writer) {
    if (!writer->observes)
        return WCAST_OK;
    WC_TRY(wc_roster_become(&writer->channel->segment, WC_PARTICIPANT_PUBLISHER));
    wc_learner_arrive(writer->channel);
    writer->observes = false;
    return WCAST_OK;
}

static wcast_status follow_owner(wc_writer *writer) {
    const wc_arena *arena = &writer->arena;
    if (wc_channel_is_mirror(writer->channel)) {
        WC_TRY(leave_arena(writer)); /* a mapping would keep the memory of replaced slots */
        return fail_on_mirror();
    }
    if (!arena->channel || !wc_arena_is_current(arena)) {
        WC_TRY(leave_arena(writer));
        WC_TRY(enter_arena(writer));
    }
    if (!wc_arena_is_orphaned(arena))
        return WCAST_OK;
    WC_TRY(leave_arena(writer)); /* a mapping would keep the memory from a successor */
    return wc_fail(WCAST_ERR_PEER_LOST,
                   "the owner of its device memory is gone; create it again to take it over");
}

wcast_status wc_writer_follow(wc_writer *writer) {
    if (writer->hooks.enter)
        WC_TRY(follow_owner(writer));
    if (wc_arena_has_removed(&writer->arena)) {
        pthread_mutex_lock(&writer->mutex);
        wc_arena_drop_removed(&writer->arena);
        pthread_mutex_unlock(&writer->mutex);
    }
    return WCAST_OK;
}

static wcast_status copy_to_host(wc_arena *arena, uint32_t slot, wc_arena *host_arena,
                                 uint32_t host_slot, wc_meta *meta) {
    const wc_memory *from = &arena->slots[slot];
    WC_TRY(wc_arena_add_slot(host_arena, host_slot, NULL));
    WC_TRY(from->gpu->copy(from->device, host_arena->slots[host_slot].base, from->base,
                           arena->layout.size_bytes));
    WC_TRY(wc_meta_read(arena, slot, meta));
    WC_TRY(wc_meta_write(host_arena, host_slot, meta->text));
    wc_slot_header_write(&host_arena->header->slot_headers[host_slot],
                         wc_arena_version_in(arena, slot));
    return WCAST_OK;
}

/* A pusher that outlives the learner must still store the kept versions. They go after the head's
 * copy in slot 0, and a failure costs only those that are left. Returns the new kept slots. */
static uint64_t copy_kept_for_pusher(wc_arena *arena, uint32_t head, wc_arena *host_arena,
                                     wc_meta *meta) {
    const wc_channel *channel = arena->channel;
    if (!atomic_load(&channel->control->was_pushed) ||
        !wc_roster_any(&channel->segment, WC_PARTICIPANT_RELAY))
        return 0;
    uint64_t kept = atomic_load(&channel->control->kept), copied = kept >> head & 1;
    uint32_t next = 1;
    for (kept &= ~wc_bit(head); kept; kept &= kept - 1, copied |= wc_bit(next++)) {
        if (copy_to_host(arena, wc_lowest_bit(kept), host_arena, next, meta) != WCAST_OK) {
            wc_set_message("its remote may lack kept versions, which could not be moved to host "
                           "memory: %s",
                           wcast_last_error());
            wc_warn_about("channel", wc_path_name(&channel->segment.path));
            break;
        }
    }
    return copied;
}

/* Replaces the arena by one on the host that has the head's version. The caller holds the writer
 * lock. */
static wcast_status move_to_host(wc_arena *arena, wc_arena *host_arena, wc_meta *meta) {
    wc_channel *channel = arena->channel;
    uint32_t slot = wc_head_slot(atomic_load(&channel->control->head));
    if (slot >= WCAST_MAX_SLOTS)
        return WCAST_OK;
    uint64_t number = wc_arena_version_in(arena, slot).number;
    wc_arena_config config = {.layout = &arena->layout,
                              .slot_count = arena->info.slot_count == 1,
                              .purpose = arena->info.purpose};
    WC_TRY(wc_arena_create(host_arena, channel, &config));
    WC_TRY(copy_to_host(arena, slot, host_arena, 0, meta));
    uint64_t kept = copy_kept_for_pusher(arena, slot, host_arena, meta);
    wc_arena_note_modified(host_arena, number, NULL);
    put_in_use(host_arena);
    atomic_store(&channel->control->kept, kept);
    atomic_store(&channel->control->head, wc_head(number, 0));
    atomic_store(&channel->control->needs_full_version, 0);
    return WCAST_OK;
}

static wcast_status move_last_version(wc_writer *writer) {
    wc_wait wait = {.timeout_ns = WCAST_SECOND, .firm = true};
    WC_TRY(wc_writer_lock(writer, &wait));
    wc_arena host_arena = {0};
    wc_meta meta = {0};
    wcast_status status = move_to_host(&writer->arena, &host_arena, &meta);
    wc_meta_free(&meta);
    wc_arena_close(&host_arena);
    remove_other_arenas(writer->channel);
    /* Only after a success: a reader that chooses its route again lets go of the host mirror, which
     * may have the only other copy. */
    if (status == WCAST_OK)
        wc_channel_reroute(writer->channel);
    wc_writer_unlock(writer);
    return status;
}

/* Device memory ends with its owner, who must not wait for actors. So a finishing owner leaves them
 * its last version in host memory, as if a successor had taken over. If it cannot, its close fails,
 * and so do the loops of the actors that lack that version. */
static wcast_status save_last_version(wc_writer *writer) {
    const wc_channel *channel = writer->channel;
    wcast_status status =
        wc_channel_head_is_needed(channel, false) ? move_last_version(writer) : WCAST_OK;
    if (status == WCAST_OK ||
        !wc_channel_head_is_needed(channel, writer->copied_to_host == wc_channel_version(channel)))
        return WCAST_OK;
    return wc_fail(status,
                   "version %" PRIu64
                   ", which a reader still needs, could not be moved to host memory: %s",
                   wc_channel_version(channel), wcast_last_error());
}

wcast_status wc_writer_close(wc_writer *writer, bool finished) {
    if (!writer->channel)
        return WCAST_OK;
    wc_segment *segment = &writer->channel->segment;
    wc_slot_thread_stop(writer);
    wcast_status status =
        finished && writer->saves_last_version ? save_last_version(writer) : WCAST_OK;
    if (finished && !writer->observes)
        wc_learner_finish(writer->channel);
    wc_robust_unlock(segment, &segment->header->owner); /* before device memory goes */
    wc_roster_retire(segment);
    wc_futex_wake(&writer->channel->control->published);
    wc_arena_close(&writer->arena);
    wc_channel_release(writer->channel);
    writer->channel = NULL;
    return status;
}
