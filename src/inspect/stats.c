/* Reads an object's figures through a read-only mapping. */
#include "base/clock.h"
#include "base/json_scanner.h"
#include "channel/protocol/learner.h"
#include "channel/protocol/meta.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <weightcast/inspect.h>

/* Everything that one wcast_stats points to. */
typedef struct report {
    wcast_stats stats;
    wcast_channel_stats channel;
    char kind[sizeof(wc_kind){0}.name + 1];
    char uuid[sizeof(wc_arena_info){0}.uuid];
    wc_meta meta;
    size_t reader_count;
    wcast_reader_stats readers[WCAST_MAX_PARTICIPANTS];
    uint64_t participant_ids[WCAST_MAX_PARTICIPANTS]; /* the readers' */
} report;

static void add_pins(wcast_reader_stats *reader, const wc_arena *arena, uint64_t pins) {
    for (uint32_t slot = 0; slot < WCAST_MAX_SLOTS; slot++) {
        uint64_t version = wc_arena_version_in(arena, slot).number;
        if (pins & wc_bit(slot) && (reader->pins++ == 0 || version < reader->oldest_pinned))
            reader->oldest_pinned = version;
    }
}

static void read_readers(report *out, const wc_arena *arena) {
    const wcast_reader_stats **link = &out->channel.readers;
    uint64_t newest = out->channel.version;
    for (wc_participant each = {0}; wc_channel_next_participant(arena->channel, &each);) {
        if ((each.kind != WC_PARTICIPANT_READER && !each.pins) ||
            !wc_roster_alive(&arena->channel->segment, each.id))
            continue;
        out->participant_ids[out->reader_count] = each.id;
        wcast_reader_stats *reader = &out->readers[out->reader_count++];
        *reader = (wcast_reader_stats){.pid = each.pid,
                                       .route = each.route,
                                       .version = each.seen,
                                       .lag = newest > each.seen ? newest - each.seen : 0};
        memcpy(reader->role, each.role.text, sizeof reader->role);
        add_pins(reader, arena, each.pins);
        *link = reader;
        link = (const wcast_reader_stats **)&reader->next;
    }
}

/* `channel` is an observer's, with only its segment open. */
static wcast_status open_arena(wc_channel *channel, wc_arena *arena) {
    WC_TRY(wc_segment_check_kind(&channel->segment, &wc_channel_kind));
    channel->control = channel->segment.body;
    return wc_arena_open(arena, channel, false);
}

/* A subscriber that reads a mirror pins the mirror's slots, through a second entry in the mirror's
 * roster. That entry names the subscriber's id in the channel itself. */
static void add_mirror_pins(const wc_path *path, void *context) {
    report *out = context;
    wc_channel mirror = {0};
    wc_arena arena = {0};
    if (!strchr(wc_path_name(path), WC_DATA_FILE_MARK) &&
        wc_segment_observe(&mirror.segment, path) == WCAST_OK &&
        open_arena(&mirror, &arena) == WCAST_OK) {
        for (wc_participant each = {0}; wc_channel_next_participant(&mirror, &each);)
            for (size_t reader = 0; reader < out->reader_count; reader++)
                if (out->participant_ids[reader] == each.home_id)
                    add_pins(&out->readers[reader], &arena, each.pins);
    }
    wc_arena_close(&arena);
    wc_segment_close(&mirror.segment);
}

static void read_counters(wcast_channel_stats *stats, wc_control *control) {
    stats->publishes = atomic_load(&control->publishes);
    stats->publish_ns = atomic_load(&control->publish_ns);
    stats->slot_wait_ns = atomic_load(&control->slot_wait_ns);
    uint64_t first_ns = (uint64_t)atomic_load(&control->first_commit_ns);
    uint64_t last_ns = (uint64_t)atomic_load(&control->last_commit_ns);
    if (stats->publishes > 1 && last_ns > first_ns)
        stats->publish_rate =
            (double)(stats->publishes - 1) * WCAST_SECOND / (double)(last_ns - first_ns);
    if (last_ns != 0)
        stats->age_ns = (int64_t)((uint64_t)wc_now_ns() - last_ns);
}

/* An observer takes no pin, so the meta that it has read counts only if the slot still holds that
 * version afterwards. */
static void read_meta(report *out, wc_arena *arena) {
    for (int tries = 0; tries < 8; tries++) {
        uint64_t head = atomic_load(&arena->channel->control->head);
        uint32_t slot = wc_head_slot(head);
        if (slot >= WCAST_MAX_SLOTS || wc_meta_read(arena, slot, &out->meta) != WCAST_OK)
            return;
        if (wc_arena_version_in(arena, slot).number != wc_head_version(head))
            continue;
        if (out->meta.text && wc_json_check(out->meta.text) == WCAST_OK)
            out->channel.meta = out->meta.text;
        return;
    }
}

static wcast_status read_channel(report *out, wc_channel *channel) {
    wc_arena arena = {0};
    wcast_status status = open_arena(channel, &arena);
    if (status != WCAST_OK) /* without an arena it is being made or removed */
        return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
    memcpy(out->uuid, arena.info.uuid, sizeof out->uuid);
    out->channel = (wcast_channel_stats){.version = wc_channel_version(channel),
                                         .step = wc_arena_newest(&arena).step,
                                         .tensors = arena.layout.count,
                                         .slots = wc_bit_count(wc_arena_slots(&arena)),
                                         .slot_bytes = arena.layout.size_bytes,
                                         .gpu = arena.info.on_gpu ? out->uuid : NULL,
                                         .run = atomic_load(&channel->control->id),
                                         .learner = wc_learner_state_of(channel)};
    out->stats.channel = &out->channel;
    if (arena.info.on_gpu && !wc_arena_is_orphaned(&arena))
        out->stats.device_bytes = out->channel.slots * out->channel.slot_bytes;
    read_counters(&out->channel, channel->control);
    read_readers(out, &arena);
    read_meta(out, &arena);
    out->channel.kept.count = wc_arena_kept(&arena, out->channel.kept.versions);
    wc_arena_close(&arena);
    return wc_path_each(wc_path_child_segment(&channel->segment.path, "").text, add_mirror_pins,
                        out);
}

static void add_size(const wc_path *path, void *total) {
    struct stat file;
    if (lstat(path->text, &file) == 0)
        *(size_t *)total += (size_t)file.st_size;
}

static wcast_status read_object(report *out, wc_channel *channel) {
    const wc_segment *segment = &channel->segment;
    memcpy(out->kind, segment->header->kind, sizeof segment->header->kind);
    uint64_t owner = atomic_load(&segment->header->owner);
    out->stats = (wcast_stats){.kind = out->kind,
                               .owner_alive = wc_roster_alive(segment, owner),
                               .host_bytes = segment->mapping.size_bytes};
    if (out->stats.owner_alive)
        out->stats.owner_pid = wc_roster_pid(segment, owner);
    out->stats.participants = wc_roster_count_alive(segment);
    WC_TRY(wc_path_each(wc_path_data_files(&segment->path).text, add_size, &out->stats.host_bytes));
    return strcmp(out->kind, wc_channel_kind.name) == 0 ? read_channel(out, channel) : WCAST_OK;
}

/* As wc_path_of, for NAME or NAME@WHICH. */
static wcast_status find(const char *name, wc_path *path) {
    const char *mark = name ? strchr(name, WC_CHILD_SEGMENT_MARK) : NULL;
    if (!mark)
        return wc_path_of(name, path);
    char object[WCAST_MAX_NAME + 2];
    snprintf(object, sizeof object, "%.*s", (int)(mark - name), name);
    WC_TRY(wc_path_of(object, path));
    if (strpbrk(mark, "/#"))
        return wc_fail(WCAST_ERR_INVALID, "a name may not contain '/' or '#'");
    *path = wc_path_child_segment(path, mark + 1);
    return WCAST_OK;
}

static wcast_status read_named(const char *name, const wcast_stats **stats) {
    WC_REQUIRE(stats);
    *stats = NULL;
    wc_path path;
    wc_channel channel = {0};
    WC_TRY(find(name, &path));
    WC_TRY(wc_segment_observe(&channel.segment, &path));
    report *out = calloc(1, sizeof *out);
    wcast_status status = out ? read_object(out, &channel) : wc_fail_memory();
    wc_segment_close(&channel.segment);
    if (status == WCAST_OK)
        *stats = &out->stats;
    else if (out)
        wcast_stats_free(&out->stats);
    return status;
}

wcast_status wcast_stats_read(const char *name, const wcast_stats **stats) {
    return wc_about(read_named(name, stats), "object", name);
}

void wcast_stats_free(const wcast_stats *stats) {
    report *whole = (report *)stats;
    if (whole)
        wc_meta_free(&whole->meta);
    free(whole);
}
