/* Finds an object, reads the figures that every object has, and hands it to its kind's reader. */
#include "inspect/report.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static void add_size(const wc_path *path, void *total) {
    struct stat file;
    if (lstat(path->text, &file) == 0)
        *(size_t *)total += (size_t)file.st_size;
}

static void read_roster(wc_report *report, const wc_segment *segment) {
    for (size_t i = 0; i < wc_roster_size(segment); i++) {
        uint64_t id = atomic_load(&segment->header->roster[i].participant_id);
        if (wc_roster_alive(segment, id)) {
            report->live_ids[i] = id;
            report->stats.participants++;
        }
    }
    uint64_t owner = atomic_load(&segment->header->owner);
    report->stats.owner_alive = wc_roster_alive(segment, owner);
    if (report->stats.owner_alive)
        report->stats.owner_pid = wc_roster_pid(segment, owner);
}

static wcast_status read_kind(wc_report *report, wc_channel *channel) {
    if (strcmp(report->kind, wc_channel_kind.name) == 0)
        return wc_report_channel(report, channel);
    if (strcmp(report->kind, "pool") == 0)
        return wc_report_pool(report, &channel->segment);
    if (strcmp(report->kind, "batcher") == 0)
        return wc_report_batcher(report, &channel->segment);
    return WCAST_OK;
}

/* `channel` has only its segment open, which may be of any kind. */
static wcast_status read_object(wc_report *report, const wc_listing *files, wc_channel *channel) {
    const wc_segment *segment = &channel->segment;
    report->files = files;
    memcpy(report->kind, segment->header->kind, sizeof segment->header->kind);
    report->stats = (wcast_stats){.kind = report->kind, .host_bytes = segment->mapping.size_bytes};
    read_roster(report, segment);
    wc_listing_each(files, wc_path_data_files(&segment->path).text, add_size,
                    &report->stats.host_bytes);
    wcast_status status = read_kind(report, channel);
    WC_TRY(wc_segment_check_linked(segment));
    return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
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

static wcast_status read_named(const wc_listing *files, const char *name,
                               const wcast_stats **stats) {
    wc_path path;
    wc_channel channel = {0};
    WC_TRY(find(name, &path));
    WC_TRY(wc_segment_observe(&channel.segment, &path));
    wc_report *report = calloc(1, sizeof *report);
    wcast_status status = report ? read_object(report, files, &channel) : wc_fail_memory();
    wc_segment_close(&channel.segment);
    if (status == WCAST_OK)
        *stats = &report->stats;
    else if (report)
        wcast_stats_free(&report->stats);
    return status;
}

wcast_status wc_stats_read(const wc_listing *files, const char *name, const wcast_stats **stats) {
    *stats = NULL;
    return wc_about(read_named(files, name, stats), "object", name);
}

static wcast_status list_and_read(wc_listing *files, const char *name, const wcast_stats **stats) {
    WC_REQUIRE(stats);
    *stats = NULL;
    wc_path path;
    WC_TRY(find(name, &path));
    WC_TRY(wc_listing_read(files, path.text));
    return read_named(files, name, stats);
}

wcast_status wcast_stats_read(const char *name, const wcast_stats **stats) {
    wc_listing files = {0};
    wcast_status status = list_and_read(&files, name, stats);
    wc_listing_free(&files);
    return wc_about(status, "object", name);
}
