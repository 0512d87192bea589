/* A channel's figures. */
#include "base/clock.h"
#include "base/json_scanner.h"
#include "channel/protocol/learner.h"
#include "channel/protocol/meta.h"
#include "inspect/report.h"

/* The readers that have been listed, by their index in the roster. */
typedef struct reader_table {
    uint64_t ids[WCAST_MAX_PARTICIPANTS];
    wcast_reader_stats *stats[WCAST_MAX_PARTICIPANTS];
} reader_table;

static void add_pins(wcast_reader_stats *reader, const wc_arena *arena, uint64_t pins) {
    for (uint32_t slot = 0; slot < WCAST_MAX_SLOTS; slot++) {
        uint64_t version = wc_arena_version_in(arena, slot).number;
        if (pins & wc_bit(slot) && (reader->pins++ == 0 || version < reader->oldest_pinned))
            reader->oldest_pinned = version;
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
    const reader_table *readers = context;
    wc_channel mirror = {0};
    wc_arena arena = {0};
    if (!strchr(wc_path_name(path), WC_DATA_FILE_MARK) &&
        wc_segment_observe(&mirror.segment, path) == WCAST_OK &&
        open_arena(&mirror, &arena) == WCAST_OK) {
        for (wc_participant each = {0}; wc_channel_next_participant(&mirror, &each);) {
            size_t index = wc_report_index(each.home_id);
            if (readers->stats[index] && readers->ids[index] == each.home_id)
                add_pins(readers->stats[index], &arena, each.pins);
        }
    }
    wc_arena_close(&arena);
    wc_segment_close(&mirror.segment);
}

static wcast_status read_readers(wc_report *report, const wc_arena *arena) {
    reader_table readers = {0};
    const wcast_reader_stats **link = &report->channel.readers;
    uint64_t newest = report->channel.version;
    for (wc_participant each = {0}; wc_channel_next_participant(arena->channel, &each);) {
        if ((each.kind != WC_PARTICIPANT_READER && !each.pins) ||
            !wc_report_is_live(report, each.id))
            continue;
        wcast_reader_stats reader = {.pid = each.pid,
                                     .route = each.route,
                                     .version = each.seen,
                                     .lag = newest > each.seen ? newest - each.seen : 0};
        memcpy(reader.role, each.role.text, sizeof reader.role);
        add_pins(&reader, arena, each.pins);
        WC_TRY(wc_report_keep(report, &reader, sizeof reader, link));
        readers.ids[wc_report_index(each.id)] = each.id;
        readers.stats[wc_report_index(each.id)] = (wcast_reader_stats *)*link;
        link = (const wcast_reader_stats **)&(*link)->next;
    }
    wc_path mirrors = wc_path_child_segment(&arena->channel->segment.path, "");
    wc_listing_each(report->files, mirrors.text, add_mirror_pins, &readers);
    return WCAST_OK;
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
static bool copy_newest_meta(wc_arena *arena, wc_meta *meta) {
    for (int tries = 0; tries < 8; tries++) {
        uint64_t head = atomic_load(&arena->channel->control->head);
        uint32_t slot = wc_head_slot(head);
        if (slot >= WCAST_MAX_SLOTS || wc_meta_read(arena, slot, meta) != WCAST_OK)
            return false;
        if (wc_arena_version_in(arena, slot).number == wc_head_version(head))
            return meta->text && wc_json_check(meta->text) == WCAST_OK;
    }
    return false;
}

static wcast_status read_meta(wc_report *report, wc_arena *arena) {
    wc_meta meta = {0};
    wcast_status status = WCAST_OK;
    if (copy_newest_meta(arena, &meta))
        status = wc_report_keep(report, meta.text, strlen(meta.text) + 1, &report->channel.meta);
    wc_meta_free(&meta);
    return status;
}

static wcast_status read_arena(wc_report *report, wc_arena *arena) {
    const wc_channel *channel = arena->channel;
    wcast_channel_stats *stats = &report->channel;
    wcast_version newest = wc_arena_newest(arena); /* may be left from the run before */
    uint64_t run = newest.number ? newest.channel_id : atomic_load(&channel->control->id);
    *stats = (wcast_channel_stats){.version = wc_channel_version(channel),
                                   .step = newest.step,
                                   .tensors = arena->layout.count,
                                   .slots = wc_bit_count(wc_arena_slots(arena)),
                                   .slot_bytes = arena->layout.size_bytes,
                                   .run = run,
                                   .learner = wc_learner_state_of(channel)};
    report->stats.channel = stats;
    if (arena->info.on_gpu) {
        WC_TRY(wc_report_keep(report, arena->info.uuid, sizeof arena->info.uuid, &stats->gpu));
        if (!wc_arena_is_orphaned(arena))
            report->stats.device_bytes = stats->slots * stats->slot_bytes;
    }
    stats->kept.count = wc_arena_kept(arena, stats->kept.versions);
    read_counters(stats, channel->control);
    WC_TRY(read_readers(report, arena));
    WC_TRY(read_meta(report, arena));
    WC_TRY(wc_report_hosts(report, channel));
    return wc_report_reducer(report, arena);
}

wcast_status wc_report_channel(wc_report *report, wc_channel *channel) {
    wc_arena arena = {0};
    WC_TRY(open_arena(channel, &arena));
    wcast_status status = read_arena(report, &arena);
    wc_arena_close(&arena);
    return status;
}
