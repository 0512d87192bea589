/* Stores a channel's versions in the log: the kept ones that it lacks, and then the newest.
 *
 * A version is a patch against the one before it in the log if that one's slot is still there and
 * the patch is small, and else a keyframe. Once the patches since the last keyframe near their
 * limit, a second thread writes a keyframe of a version that the log has already. */
#include "remote/pusher.h"

#include "base/clock.h"
#include "channel/mirror/mirror.h"

#include <inttypes.h>

enum {
    LONGEST_CHAIN = WC_MAX_PATH_PATCHES / 2, /* even if keyframes are slow, or keep failing */
    SPOILED_BEFORE_WARNING = 8
};

#define RETRY_NS (WCAST_SECOND / 4)

static wc_arena *arena_of(const wc_sender *sender) {
    return wc_relay_source_arena(&sender->source);
}

/* NULL if there is none, or the learner has taken its slot back. */
static const char *base_of(const wc_sender *sender) {
    return wc_relay_source_base(&sender->source, &sender->base);
}

static bool is_intact(void *context) {
    const wc_sender *sender = context;
    return wc_channel_holds_revocable(arena_of(sender)->channel, sender->slot) &&
           (!sender->source.base || base_of(sender));
}

/* Pins the slot and reads its meta. It leaves the sender without a version if the slot has none. */
static wcast_status pin(wc_sender *sender, uint32_t slot) {
    wc_arena *arena = arena_of(sender);
    if (sender->source.base == &arena->slots[slot]) /* a slot has only one revocable pin */
        wc_relay_source_drop_base(&sender->source);
    sender->slot = slot;
    WC_TRY(wc_arena_pin_revocable(arena, slot, &sender->version));
    return sender->version.number != 0 ? wc_meta_read(arena, slot, &sender->meta) : WCAST_OK;
}

static void unpin(wc_sender *sender) {
    if (sender->version.number != 0)
        wc_channel_unpin_revocable(arena_of(sender)->channel, sender->slot);
    sender->version = (wcast_version){0};
}

static wcast_status look(wcast_pusher *pusher, wc_sender *sender) {
    if (!base_of(sender))
        wc_relay_source_drop_base(&sender->source);
    return wc_relay_source_look(&sender->source, &pusher->path, WCAST_HOST, WCAST_SECOND);
}

/* With no version pinned it has only the table. */
static wc_upload upload_of(const wcast_pusher *pusher, wc_sender *sender) {
    wc_upload upload = {.log_id = pusher->log.log_id, .layout = &arena_of(sender)->layout};
    if (sender->version.number == 0)
        return upload;
    upload.base = sender->source.base ? sender->source.base->base : NULL;
    upload.result = arena_of(sender)->slots[sender->slot].base;
    upload.meta = sender->meta.text;
    upload.is_intact = is_intact;
    upload.context = sender;
    return upload;
}

static wc_log_entry entry_of(const wc_sender *sender) {
    const wcast_version *version = &sender->version;
    return (wc_log_entry){.run = version->channel_id,
                          .number = version->number,
                          .step = version->step,
                          .base = sender->source.base ? sender->base.number : 0};
}

/* Stores the sender's selected pieces as an entry, and commits the head. */
static wcast_status store(wcast_pusher *pusher, wc_sender *sender, wc_log_entry entry) {
    wc_log_writer *log = &pusher->log;
    wc_upload upload = upload_of(pusher, sender);
    entry.id = wc_log_writer_new_id(log);
    entry.order = entry.number == 0 ? entry.id : entry.order; /* a table always goes last */
    wcast_status status = wc_parts_upload(&sender->parts, &upload, &entry);
    if (status != WCAST_OK) {
        wc_log_writer_discard(log, &entry);
        return status;
    }
    pthread_mutex_lock(&log->mutex);
    status = wc_log_writer_add(log, entry);
    if (status == WCAST_OK)
        status = wc_pusher_commit(pusher);
    pthread_mutex_unlock(&log->mutex);
    return status;
}

static wcast_status store_keyframe(wcast_pusher *pusher, wc_sender *sender, wc_log_entry entry) {
    wc_relay_source_drop_base(&sender->source);
    entry.base = 0;
    WC_TRY(wc_parts_select(&sender->parts, &arena_of(sender)->layout, NULL));
    return store(pusher, sender, entry);
}

/* The keyframe beside the patches. */

static void *write_keyframe(void *argument) {
    wcast_pusher *pusher = argument;
    wc_sender *sender = &pusher->keyframes;
    wc_log_entry entry = entry_of(sender);
    entry.order = pusher->keyframe_order;
    wcast_status status = store_keyframe(pusher, sender, entry);
    if (status != WCAST_ERR_MISMATCH && status != WCAST_ERR_EXISTS)
        wc_pusher_note(pusher, status, "it cannot store a keyframe");
    unpin(sender);
    wc_relay_source_close(&sender->source);
    atomic_store(&pusher->keyframe_retry_ns, status == WCAST_OK ? 0 : wc_now_ns() + RETRY_NS);
    atomic_store(&pusher->keyframe_has_ended, true);
    wc_futex_wake(&pusher->channel->control->published);
    return NULL;
}

/* Pins the base through the keyframes' own handle. It does nothing if the base has gone. */
static wcast_status pin_for_keyframe(wcast_pusher *pusher) {
    wc_sender *sender = &pusher->keyframes;
    const wc_sender *versions = &pusher->versions;
    uint32_t slot = (uint32_t)(versions->source.base - arena_of(versions)->slots);
    WC_TRY(wc_channel_open(&pusher->path, WC_PARTICIPANT_RELAY, NULL, &sender->source.home));
    WC_TRY(look(pusher, sender));
    return wc_relay_source_is_readable(&sender->source) ? pin(sender, slot) : WCAST_OK;
}

static wcast_status start_keyframe(wcast_pusher *pusher, uint64_t order) {
    wc_sender *sender = &pusher->keyframes;
    wcast_status status = pin_for_keyframe(pusher);
    pusher->keyframe_order = order;
    atomic_store(&pusher->keyframe_has_ended, false);
    if (status == WCAST_OK && wc_same_version(&sender->version, &pusher->versions.base))
        status = wc_service_start(&sender->service, "wcast-keyframe", write_keyframe, pusher);
    if (!sender->service.is_started) {
        unpin(sender);
        wc_relay_source_close(&sender->source);
    }
    return status;
}

static bool has_entry(const wc_log_path *path, uint64_t id) {
    for (uint32_t i = 0; i < path->patch_count; i++)
        if (path->patches[i]->id == id)
            return true;
    return path->keyframe->id == id;
}

/* What the log says of its newest version. */
typedef struct chain {
    wcast_version newest; /* all zeros if there is none */
    uint64_t order;
    uint32_t patch_count;
    bool needs_keyframe, is_too_long, is_damaged;
} chain;

static chain read_chain(wcast_pusher *pusher) {
    chain found = {0};
    wc_log_path path;
    pthread_mutex_lock(&pusher->log.mutex);
    const wc_log_entry *newest = wc_head_newest(&pusher->log.head);
    if (newest && wc_head_find_path(&pusher->log.head, newest, NULL, &path))
        found = (chain){wc_entry_version(newest),  newest->order,
                        path.patch_count,          wc_path_is_past(&path, 3),
                        wc_path_is_past(&path, 4), has_entry(&path, atomic_load(&pusher->damaged))};
    pthread_mutex_unlock(&pusher->log.mutex);
    return found;
}

/* Starts a keyframe if one is due. *is_awaited says whether a close should wait for it. Damage gets
 * one keyframe for each version, since the fault may be the reporting host's own. */
static wcast_status tend_keyframe(wcast_pusher *pusher, bool *is_awaited) {
    wc_service *service = &pusher->keyframes.service;
    if (service->is_started && atomic_load(&pusher->keyframe_has_ended))
        wc_service_stop(service);
    chain log = read_chain(pusher);
    bool repairs = log.is_damaged && pusher->repaired != log.newest.number;
    if (!service->is_started && (log.needs_keyframe || repairs) && pusher->versions.source.base &&
        wc_same_version(&pusher->versions.base, &log.newest) &&
        wc_now_ns() >= atomic_load(&pusher->keyframe_retry_ns)) {
        pusher->repaired = repairs ? log.newest.number : pusher->repaired;
        WC_TRY(start_keyframe(pusher, log.order));
    }
    *is_awaited = service->is_started && (log.is_too_long || log.is_damaged);
    return WCAST_OK;
}

/* New versions. */

/* Selects what has changed since the base, and sets *is_small if that makes a patch worth having.
 */
static wcast_status select_patch(wcast_pusher *pusher, bool *is_small) {
    wc_sender *sender = &pusher->versions;
    const wc_arena *arena = arena_of(sender);
    const wcast_version *base = &sender->base, *result = &sender->version;
    chain log = read_chain(pusher);
    *is_small = false;
    if (!sender->source.base || !wc_same_version(base, &log.newest) ||
        base->channel_id != result->channel_id || base->number >= result->number ||
        log.patch_count >= LONGEST_CHAIN)
        return WCAST_OK;
    WC_TRY(wc_reserve(pusher->selection, arena->layout.count));
    wc_arena_select_changed(arena, wc_arena_common_ancestor(arena, base, result), WC_COPY,
                            pusher->selection.at);
    WC_TRY(wc_parts_select(&sender->parts, &arena->layout, pusher->selection.at));
    wc_upload upload = upload_of(pusher, sender);
    *is_small = 8 * wc_parts_estimate(&sender->parts, &upload) <=
                3 * (arena->layout.size_bytes + arena->layout.table_size_bytes);
    return WCAST_OK;
}

static wcast_status store_version(wcast_pusher *pusher, bool is_kept) {
    wc_sender *sender = &pusher->versions;
    wc_log_entry entry = entry_of(sender);
    entry.flags = is_kept ? WC_ENTRY_KEPT : 0;
    WC_RANGE("push", wc_path_name(&pusher->path), entry.number);
    bool is_small;
    WC_TRY(select_patch(pusher, &is_small));
    return is_small ? store(pusher, sender, entry) : store_keyframe(pusher, sender, entry);
}

/* Whether the log has the version, or unless that is kept a later one of its run. */
static bool is_stored(wcast_pusher *pusher, uint64_t run, uint64_t number, bool is_kept) {
    const wc_log_head *head = &pusher->log.head;
    bool is_there = false;
    pthread_mutex_lock(&pusher->log.mutex);
    for (uint32_t i = head->is.entry_count; i-- > 0 && !is_there;) {
        const wc_log_entry *entry = &head->entries.at[i];
        is_there =
            entry->run == run && (is_kept ? entry->number == number : entry->number >= number);
    }
    pthread_mutex_unlock(&pusher->log.mutex);
    return is_there;
}

/* The lowest number of a kept version that the log lacks, or 0. */
static uint64_t find_missing_kept(wcast_pusher *pusher, uint64_t run, wcast_kept *kept) {
    *kept = wc_relay_source_kept(&pusher->versions.source);
    for (size_t i = 0; i < kept->count; i++)
        if (!is_stored(pusher, run, kept->versions[i], true))
            return kept->versions[i];
    return 0;
}

/* Several looks during one long publish count once. */
static void note_spoiled(wcast_pusher *pusher) {
    uint64_t number = wc_channel_version(pusher->channel);
    bool is_new = number != pusher->spoiled_at;
    pusher->spoiled_at = number;
    if (!is_new || ++pusher->spoiled % SPOILED_BEFORE_WARNING != 0)
        return;
    wc_set_message("the learner overwrites each version before its remote has it; give the channel "
                   "more slots or more memory, or publish less often");
    wc_notice_post(&pusher->notice, WCAST_ERR_LIMIT, true);
}

/* The kept versions are listed again after the pin, so that the log gets them in their order. A
 * version that the log has already still becomes the base. */
static wcast_status store_pinned(wcast_pusher *pusher, uint64_t run) {
    wc_sender *sender = &pusher->versions;
    wcast_version version = sender->version;
    wcast_kept kept;
    uint64_t missing = find_missing_kept(pusher, run, &kept);
    if (version.channel_id != run || (missing != 0 && missing < version.number))
        return WCAST_OK;
    bool is_kept = wc_kept_has(&kept, version.number);
    wcast_status status =
        is_stored(pusher, run, version.number, is_kept) ? WCAST_OK : store_version(pusher, is_kept);
    if (status == WCAST_ERR_MISMATCH) {
        note_spoiled(pusher);
        return WCAST_OK;
    }
    WC_TRY(status);
    pusher->spoiled = 0;
    wc_channel_raise_seen(pusher->channel, &version);
    wc_relay_source_drop_base(&sender->source);
    sender->source.base = &arena_of(sender)->slots[sender->slot];
    sender->base = version;
    sender->version = (wcast_version){0};
    return WCAST_OK;
}

/* With a `number` of 0 it stores the newest version that the route has. A host mirror may lack a
 * kept version at first, and wakes this thread once it has copied it. */
static wcast_status push(wcast_pusher *pusher, uint64_t run, uint64_t number) {
    wc_sender *sender = &pusher->versions;
    uint32_t slot = wc_arena_find_slot(arena_of(sender), number);
    wcast_status status = slot == WC_NO_SLOT ? WCAST_OK : pin(sender, slot);
    if (status == WCAST_OK && sender->version.number != 0)
        status = store_pinned(pusher, run);
    else if (status == WCAST_OK && number == 0)
        note_spoiled(pusher);
    unpin(sender);
    return status;
}

/* An arena that is replaced or has lost its memory lists no kept versions, though none was
 * released. A replacement first takes the head off its slot, so these checks come after the list.
 */
static void pass_on_kept(wcast_pusher *pusher, uint64_t run) {
    const wc_route *route = &pusher->versions.source.route;
    const wc_arena *arena = route->origin ? &route->origin->arena : &route->source->arena;
    wcast_kept kept;
    kept.count = wc_arena_kept(arena, kept.versions);
    if (wc_head_slot(atomic_load(&arena->channel->control->head)) != WC_NO_SLOT &&
        wc_arena_is_current(arena) && !wc_arena_is_orphaned(arena) &&
        atomic_load(&arena->channel->control->id) == run)
        wc_log_writer_keep(&pusher->log, run, wc_mix(run, arena->info.serial), &kept);
}

static bool ends_in_table(const wc_log_head *head, uint64_t run) {
    const wc_log_entry *last = wc_head_last(head);
    return last && wc_entry_is_of(last, run, 0);
}

/* Stores one thing that the log lacks. Sets *is_current if there is none.
 *
 * A learner with no version of its own gets its table stored. Other hosts' subscribers can then
 * open and be counted, and wait for its first version as those on this host do. */
static wcast_status push_next(wcast_pusher *pusher, bool *is_current) {
    wc_sender *sender = &pusher->versions;
    wc_numbering numbering = wc_numbering_of(pusher->channel);
    uint64_t run = numbering.id;
    bool has_published = wc_learner_newest(pusher->channel) != 0;
    uint64_t newest = wc_mirror_upcoming(wc_route_listing_arena(&sender->source.route));
    wcast_kept kept;
    uint64_t missing = find_missing_kept(pusher, run, &kept);
    pthread_mutex_lock(&pusher->log.mutex);
    pass_on_kept(pusher, run);
    bool has_table = ends_in_table(&pusher->log.head, run);
    pthread_mutex_unlock(&pusher->log.mutex);
    if (missing != 0)
        return push(pusher, run, missing);
    if (!has_published && !has_table)
        return store(pusher, sender, (wc_log_entry){.run = run});
    bool has_newest = newest > numbering.inherited;
    *is_current = !has_newest || is_stored(pusher, run, newest, false);
    return has_newest && !(*is_current && sender->source.base) ? push(pusher, run, 0) : WCAST_OK;
}

/* What an earlier job has left on this host is not pushed if the log has gone on without it. */
static bool meet_learner(wcast_pusher *pusher) {
    const wc_channel *channel = pusher->channel;
    if (atomic_load(&pusher->has_met_learner))
        return true;
    uint64_t last = atomic_load(&channel->control->remote_number);
    bool is_behind = wc_channel_version(channel) <= last && last != 0 &&
                     read_chain(pusher).newest.channel_id != atomic_load(&channel->control->id);
    if (is_behind && wc_learner_arrivals(channel) == pusher->earlier_arrivals) {
        if (pusher->versions.source.has_ended)
            return false;
        wc_set_message("its learner started before the push, so its numbers do not follow the "
                       "remote's last, which is %" PRIu64 "; start the push first",
                       last);
        wc_notice_post(&pusher->notice, WCAST_ERR_INVALID, true);
    }
    atomic_store(&pusher->has_met_learner, true);
    return true;
}

/* The learner's state was read before its versions, so the log that is current has its last. */
static wcast_status pass_on_learner(wcast_pusher *pusher, bool is_current) {
    const wc_relay_source *source = &pusher->versions.source;
    wcast_learner_state learner = is_current ? source->learner : WCAST_LEARNER_RUNNING;
    uint64_t last = wc_learner_newest(source->home);
    if (learner == WCAST_LEARNER_FINISHED && last != 0 &&
        !is_stored(pusher, atomic_load(&source->home->control->id), last, false))
        return wc_fail(WCAST_ERR_PEER_LOST, "version %" PRIu64 " can no longer be read", last);
    pthread_mutex_lock(&pusher->log.mutex);
    wc_log_writer_set_learner(&pusher->log, learner);
    wcast_status status = pusher->log.is_dirty ? wc_pusher_commit(pusher) : WCAST_OK;
    pthread_mutex_unlock(&pusher->log.mutex);
    atomic_store(&pusher->has_finished, status == WCAST_OK && learner == WCAST_LEARNER_FINISHED);
    return status;
}

/* A new owner changes the run and the numbers in several steps, and arrives only after the last. */
static bool is_being_taken_over(const wcast_pusher *pusher) {
    return wc_owner_alive(&pusher->channel->segment) &&
           !wc_channel_has_unfinished_publisher(pusher->channel);
}

/* Sets *is_current if nothing is left to do until the channel changes. */
static wcast_status step(wcast_pusher *pusher, bool *is_current) {
    wc_relay_source *source = &pusher->versions.source;
    *is_current = false;
    if (atomic_load(&pusher->channel->control->arena) == 0 || is_being_taken_over(pusher))
        return WCAST_OK;
    WC_TRY(look(pusher, &pusher->versions));
    if (!meet_learner(pusher))
        return WCAST_OK;
    bool awaits_keyframe;
    if (wc_relay_source_is_readable(source))
        WC_TRY(push_next(pusher, is_current));
    else
        *is_current = source->has_ended;
    WC_TRY(tend_keyframe(pusher, &awaits_keyframe));
    *is_current &= !awaits_keyframe;
    return pass_on_learner(pusher, *is_current);
}

/* The wait arms its futex before every other step, and sleeps only if nothing has woken it since.
 * A step that has stored something is followed by another at once. */
void *wc_push_versions(void *argument) {
    wcast_pusher *pusher = argument;
    wc_sender *sender = &pusher->versions;
    wc_wait wait = wc_wait_firmly();
    while (!wc_service_should_stop(&sender->service) && !atomic_load(&pusher->log.is_replaced)) {
        uint64_t request = atomic_load(&pusher->requests), id = atomic_load(&pusher->log.next_id);
        bool is_current;
        wcast_status status = step(pusher, &is_current);
        if (status != WCAST_OK) {
            wc_notice_post(&pusher->refusal, status, false);
            atomic_store(&pusher->refused, request);
        } else if (is_current) {
            atomic_store(&pusher->answered, request);
        }
        wc_futex_wake(&pusher->progressed);
        if (status != WCAST_OK) {
            if (status != WCAST_ERR_EXISTS)
                wc_pusher_note(pusher, status, "it cannot store a version");
            wc_service_sleep(&sender->service, RETRY_NS);
        } else if (atomic_load(&pusher->log.next_id) == id) {
            wc_relay_source_sleep(&sender->source, &wait);
        }
    }
    wc_service_stop(&pusher->keyframes.service);
    wc_relay_source_drop_base(&sender->source);
    return NULL;
}
