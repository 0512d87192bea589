/* Reads a log with no job running: its list of versions, and any of them into private memory. */
#include "remote/log/caller.h"
#include "remote/log/parts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

struct wcast_log {
    wc_parts parts;
    wc_log_head head;  /* with its archives' entries */
    wc_failure damage; /* why the last entry that is avoided has failed */
    wcast_log_contents contents;
    wcast_log_entry *entries;

    /* The version that was read last. Its number is 0 if there is none. */
    wcast_snapshot snapshot;
    wc_layout layout;
    char *memory; /* as a slot of that layout */
    WC_ARRAY(wcast_tensor) tensors;
    wc_meta meta;

    /* For the call under way. */
    wc_caller caller;
    void (*on_progress)(const wcast_progress *, void *);
    void *context;
};

static bool should_stop(void *context) {
    wcast_log *log = context;
    if (log->on_progress && wc_caller_is_here(&log->caller)) {
        wcast_progress progress = {0};
        wc_parts_progress(&log->parts, &progress);
        log->on_progress(&progress, log->context);
    }
    return wc_caller_should_stop(&log->caller);
}

static wcast_status list_versions(wcast_log *log) {
    const wc_log_head *head = &log->head;
    log->entries = calloc(head->is.entry_count + 1, sizeof *log->entries);
    if (!log->entries)
        return wc_fail_memory();
    log->contents = (wcast_log_contents){.learner = (wcast_learner_state)head->is.learner,
                                         .keeps_all = head->is.flags & WC_HEAD_KEEPS_ALL};
    wcast_log_entry *last = NULL;
    for (uint32_t i = 0; i < head->is.entry_count; i++) {
        const wc_log_entry *entry = &head->entries.at[i];
        wc_log_path path;
        if (entry->number == 0 || !wc_head_find_path(head, entry, NULL, &path))
            continue;
        if (!last || !wc_entry_is_of(entry, last->version.channel_id, last->version.number)) {
            wcast_log_entry *next = last ? last + 1 : log->entries;
            *(last ? &last->next : &log->contents.entries) = next;
            last = next;
        }
        last->version = wc_entry_version(entry);
        last->is_kept |= (entry->flags & (WC_ENTRY_KEPT | WC_ENTRY_WAS_KEPT)) != 0;
        *(entry->base ? &last->patch_bytes : &last->keyframe_bytes) = entry->size_bytes;
    }
    return WCAST_OK;
}

static wcast_status read_head(wcast_log *log, wc_log_head *head) {
    wc_bytes bytes = {0};
    wcast_status status = wc_head_read(head, wc_parts_store(&log->parts), &bytes, &(wc_tag){""});
    free(bytes.buffer.at);
    return status;
}

static wcast_status open_log(wcast_log *log, const char *name, const char *remote,
                             const wcast_remote_options *given) {
    wcast_remote_options options = WCAST_REMOTE_OPTIONS_INIT;
    wc_store_config config;
    WC_TRY(wc_read_options(&options, given));
    WC_TRY(wc_check_name(name));
    WC_TRY(wc_store_configure(&config, remote, name, options.timeout_ns));
    config.should_stop = should_stop;
    config.context = log;
    wc_caller_begin(&log->caller, WCAST_FOREVER);
    WC_TRY(wc_connections_open(&log->parts.connections, &config));
    wcast_status status = read_head(log, &log->head);
    if (status == WCAST_ERR_NOT_FOUND)
        return wc_fail(status, "there is no log at %s", wc_parts_store(&log->parts)->shown);
    WC_TRY(status);
    status = wc_head_add_archives(&log->head, wc_parts_store(&log->parts), NULL);
    if (status == WCAST_ERR_REFUSED) {
        wc_set_message("older versions cannot be listed: %s", wcast_last_error());
        wc_warn_about("log", name);
    } else {
        WC_TRY(status);
    }
    return list_versions(log);
}

wcast_status wcast_log_open(const char *name, const char *remote,
                            const wcast_remote_options *options, wcast_log **out) {
    WC_REQUIRE(out);
    *out = calloc(1, sizeof **out);
    wcast_status status = *out ? open_log(*out, name, remote, options) : wc_fail_memory();
    if (status != WCAST_OK) {
        wcast_log_close(*out);
        *out = NULL;
    }
    return wc_about(status, "log", name);
}

const wcast_log_contents *wcast_log_list(const wcast_log *log) {
    return log ? &log->contents : NULL;
}

static void drop_version(wcast_log *log) {
    if (log->memory)
        munmap(log->memory, log->layout.size_bytes);
    log->memory = NULL;
    wc_layout_free(&log->layout);
}

/* The pages are given only as the parts arrive. */
static wcast_status adopt_layout(wcast_log *log, wc_layout *layout) {
    if (log->memory && wc_layout_identical(&log->layout, layout))
        return WCAST_OK;
    drop_version(log);
    WC_TRY(wc_reserve(log->tensors, layout->count));
    void *memory =
        mmap(NULL, layout->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return wc_fail_errno("cannot map %" PRIu64 " bytes for a version", layout->size_bytes);
    log->memory = memory;
    log->layout = *layout;
    *layout = (wc_layout){0};
    return WCAST_OK;
}

static wcast_status apply(wcast_log *log, const wc_log_entry *entry) {
    uint64_t log_id = log->head.is.log_id;
    if (entry->base == 0) {
        wc_layout layout;
        wcast_status status = wc_parts_read_layout(&log->parts, log_id, entry, &layout);
        if (status == WCAST_OK)
            status = adopt_layout(log, &layout);
        wc_layout_free(&layout);
        WC_TRY(status);
    }
    wc_download download = {log_id, &log->layout, log->memory, log->memory, NULL, &log->meta};
    return wc_parts_download(&log->parts, &download, entry);
}

/* A missing part is damage, unless a live writer has dropped its entry meanwhile. */
static wcast_status explain_missing(wcast_log *log, const wc_log_entry *entry) {
    wc_failure missing = {0};
    wc_failure_keep(&missing, WCAST_ERR_REFUSED);
    wc_log_head now = {0};
    bool is_pruned = read_head(log, &now) == WCAST_OK && !(now.is.flags & WC_HEAD_KEEPS_ALL) &&
                     !wc_head_has_id(&now, entry->id);
    wc_head_free(&now);
    return is_pruned ? wc_fail(WCAST_ERR_NOT_FOUND, "its writer has pruned it meanwhile")
                     : wc_failure_take(&missing);
}

/* An entry that fails is avoided from then on. */
static wcast_status follow_path(wcast_log *log, const wc_log_path *path) {
    wc_parts_expect(&log->parts, wc_path_bytes(path));
    for (uint32_t i = path->patch_count + !!path->keyframe; i-- > 0;) {
        wc_log_entry *entry = i == path->patch_count ? path->keyframe : path->patches[i];
        log->snapshot.version = (wcast_version){0};
        wcast_status status = apply(log, entry);
        if (status == WCAST_ERR_NOT_FOUND)
            status = explain_missing(log, entry);
        if (status == WCAST_ERR_NOT_FOUND || status == WCAST_ERR_REFUSED) {
            entry->flags |= WC_ENTRY_AVOIDED;
            log->damage.status = WCAST_OK;
            wc_failure_keep(&log->damage, status);
        }
        WC_TRY(status);
        log->snapshot.version = wc_entry_version(entry);
    }
    return WCAST_OK;
}

static wcast_status rebuild(wcast_log *log, const wc_log_entry *target) {
    for (wc_log_path path; wc_head_find_path(&log->head, target, &log->snapshot.version, &path);) {
        wcast_status status = follow_path(log, &path);
        if (status != WCAST_ERR_NOT_FOUND && status != WCAST_ERR_REFUSED)
            return status;
    }
    if (log->damage.status == WCAST_OK)
        return wc_fail(WCAST_ERR_NOT_FOUND, "the log no longer has its base");
    return wc_fail(log->damage.status, "%s", log->damage.message);
}

static wcast_status read_version(wcast_log *log, const wcast_version *wanted) {
    bool is_newest = !wanted || wanted->number == 0;
    const wc_log_entry *newest = wc_head_newest(&log->head);
    const wc_log_entry *target =
        is_newest ? newest : wc_head_find(&log->head, wanted->channel_id, wanted->number);
    if (!newest)
        return wc_fail(WCAST_ERR_NOT_FOUND, "it has no version yet");
    if (!target)
        return wc_fail(
            WCAST_ERR_NOT_FOUND, "it has no version %" PRIu64 "; its newest is %" PRIu64 "%s",
            wanted->number, newest->number,
            wanted->number < newest->number ? ", and that one was skipped or has been pruned" : "");
    wcast_status status = rebuild(log, target);
    if (status != WCAST_OK)
        return wc_fail(status, "version %" PRIu64 ": %s", target->number, wcast_last_error());
    log->snapshot = (wcast_snapshot){
        .version = log->snapshot.version,
        .tensors = log->tensors.at,
        .count = wc_layout_describe(&log->layout, "", log->memory, WCAST_HOST, log->tensors.at),
        .meta = log->meta.text,
        .data = log->memory,
        .size_bytes = log->layout.size_bytes};
    return WCAST_OK;
}

wcast_status wcast_log_read(wcast_log *log, const wcast_version *wanted,
                            void (*on_progress)(const wcast_progress *, void *), void *context,
                            const wcast_snapshot **snapshot) {
    WC_REQUIRE(log && snapshot);
    wc_caller_begin(&log->caller, WCAST_FOREVER);
    log->on_progress = on_progress;
    log->context = context;
    wcast_status status = read_version(log, wanted);
    *snapshot = status == WCAST_OK ? &log->snapshot : NULL;
    return wc_about(status, "log", log->parts.connections.config.name);
}

void wcast_log_close(wcast_log *log) {
    if (!log)
        return;
    drop_version(log);
    wc_parts_close(&log->parts);
    wc_head_free(&log->head);
    wc_meta_free(&log->meta);
    free(log->entries);
    free(log->tensors.at);
    free(log);
}
