/* Opens a fetcher's mirror, and makes one version in it from a keyframe or from a version that it
 * has. The first patch reads the newest version's slot, and all others work in place. */
#include "remote/fetcher.h"

#include "base/clock.h"

#include <string.h>

#define FIRST_RETRY_NS (WCAST_SECOND / 10)
#define LONGEST_RETRY_NS (600 * WCAST_SECOND)

void wc_fetcher_close_mirror(wcast_fetcher *fetcher) {
    wc_service_stop(&fetcher->reporting);
    if (!wc_mirror_is_open(&fetcher->mirror))
        return;
    atomic_store(&fetcher->has_mirror, false);
    wc_mirror_close(&fetcher->mirror, false);
}

wcast_status wc_fetcher_fit_mirror(wcast_fetcher *fetcher, uint64_t run, const wc_layout *layout) {
    wc_mirror *mirror = &fetcher->mirror;
    wc_mirror_config config = {.path = fetcher->path,
                               .numbering = {.id = run},
                               .arena = {.layout = layout, .no_spare = true},
                               .yields = true};
    WC_TRY(wc_reserve(fetcher->changed, layout->count));
    WC_TRY(wc_reserve(fetcher->all_changed, layout->count));
    if (wc_mirror_is_open(mirror) && wc_layout_identical(&mirror->writer.arena.layout, layout)) {
        wc_writer_set_numbering(&mirror->writer, config.numbering);
        return WCAST_OK;
    }
    wc_fetcher_close_mirror(fetcher);
    atomic_store(&fetcher->channel->control->fetch.has_version, 0);
    wc_wait wait = wc_wait_for(WCAST_SECOND);
    wcast_status status = wc_mirror_open(mirror, &config, &wait);
    if (status == WCAST_OK && wc_store_can_write(&fetcher->report_store.config))
        status = wc_service_start(&fetcher->reporting, "wcast-report", wc_report_host, fetcher);
    if (status != WCAST_OK) {
        wc_mirror_close(mirror, false);
        /* A learner has come first, or the name's files are someone else's. No entry is at fault.
         */
        return status == WCAST_ERR_EXISTS    ? WCAST_ERR_INTERRUPTED
               : status == WCAST_ERR_REFUSED ? WCAST_ERR_INVALID
                                             : status;
    }
    fetcher->has_spare_slot = false;
    atomic_store(&fetcher->has_mirror, true);
    return WCAST_OK;
}

typedef struct table {
    wcast_fetcher *fetcher;
    uint64_t run;
    wc_layout layout;
} table;

static wcast_status fit_to_table(void *context) {
    const table *found = context;
    return wc_fetcher_fit_mirror(found->fetcher, found->run, &found->layout);
}

static wcast_status adopt_table(wcast_fetcher *fetcher, const wc_log_entry *keyframe) {
    uint64_t log_id = fetcher->head.is.log_id;
    table found = {.fetcher = fetcher, .run = keyframe->run};
    wcast_status status = wc_parts_read_layout(&fetcher->parts, log_id, keyframe, &found.layout);
    if (status == WCAST_OK)
        status = wc_parts_read_ahead(&fetcher->parts, log_id, keyframe, fit_to_table, &found);
    wc_layout_free(&found.layout);
    return status;
}

/* With no room to remember another entry, it forgets the one that is due first. */
static wcast_status avoid_if_bad(wcast_fetcher *fetcher, wc_log_entry *entry, wcast_status status) {
    if (status != WCAST_ERR_REFUSED && status != WCAST_ERR_NOT_FOUND)
        return status;
    wc_bad_entry *bad = fetcher->bad;
    for (wc_bad_entry *each = bad; each < fetcher->bad + WC_MAX_BAD_ENTRIES; each++)
        if (each->id == entry->id || (bad->id != entry->id && each->retry_ns < bad->retry_ns))
            bad = each;
    int64_t pause_ns = bad->id == entry->id ? 2 * bad->pause_ns : FIRST_RETRY_NS;
    pause_ns = pause_ns < LONGEST_RETRY_NS ? pause_ns : LONGEST_RETRY_NS;
    *bad = (wc_bad_entry){entry->id, wc_now_ns() + pause_ns, pause_ns};
    entry->flags |= WC_ENTRY_AVOIDED;
    fetcher->failed_id = entry->id;
    fetcher->is_damage_sure = pause_ns >= 8 * FIRST_RETRY_NS;
    fetcher->damage.status = WCAST_OK;
    wc_failure_keep(&fetcher->damage, WCAST_ERR_REFUSED);
    return status;
}

/* `base` is NULL for a keyframe. */
static wcast_status apply(wcast_fetcher *fetcher, wc_log_entry *entry, const wc_memory *base) {
    wc_mirror *mirror = &fetcher->mirror;
    const wc_layout *layout = &mirror->writer.arena.layout;
    wc_download download = {.log_id = fetcher->head.is.log_id,
                            .layout = layout,
                            .base = base ? base->base : NULL,
                            .result = mirror->claim->memory->base,
                            .changed = fetcher->changed.at,
                            .meta = &fetcher->meta};
    WC_TRY(avoid_if_bad(fetcher, entry, wc_parts_download(&fetcher->parts, &download, entry)));
    for (uint32_t i = 0; i < layout->count; i++)
        if (fetcher->changed.at[i] == WC_COPY)
            fetcher->all_changed.at[i] = WC_COPY;
    return base && base != mirror->claim->memory ? wc_mirror_carry(mirror, fetcher->changed.at)
                                                 : WCAST_OK;
}

static wcast_status fill_and_commit(wcast_fetcher *fetcher, const wc_log_path *path,
                                    const wc_log_entry *target) {
    wc_mirror *mirror = &fetcher->mirror;
    wc_claim *claim = mirror->claim;
    memset(fetcher->all_changed.at, WC_SKIP, mirror->writer.arena.layout.count);
    uint64_t start = path->keyframe ? 0 : path->patches[path->patch_count - 1]->base;
    const wc_memory *base =
        start != 0 && start == mirror->head.number ? claim->previous : claim->memory;
    if (!base)
        return wc_fail(WCAST_ERR_INTERRUPTED, "the mirror has lost its version");
    if (path->keyframe)
        WC_TRY(apply(fetcher, path->keyframe, NULL));
    else if (base == claim->memory)
        WC_TRY(wc_mirror_start_from(mirror, start));
    for (uint32_t i = path->patch_count; i-- > 0; base = claim->memory)
        WC_TRY(apply(fetcher, path->patches[i], base));
    WC_TRY(wc_meta_write(&mirror->writer.arena, claim->slot, fetcher->meta.text));
    bool changes_all = !memchr(fetcher->all_changed.at, WC_SKIP, mirror->writer.arena.layout.count);
    wc_mirror_commit(mirror, wc_entry_version(target), target->flags & WC_ENTRY_KEPT,
                     path->keyframe || changes_all ? NULL : fetcher->all_changed.at);
    return WCAST_OK;
}

static wcast_status rebuild(wcast_fetcher *fetcher, const wc_log_path *path) {
    const wc_log_entry *target = path->patch_count ? path->patches[0] : path->keyframe;
    WC_RANGE("fetch", wc_path_name(&fetcher->path), target->number);
    if (wc_mirror_is_open(&fetcher->mirror) &&
        atomic_load(&fetcher->channel->control->fetch.outcome) != WC_FETCH_FAILED)
        wc_learner_report(fetcher->channel, WCAST_LEARNER_RUNNING); /* more is coming */
    if (path->keyframe)
        WC_TRY(avoid_if_bad(fetcher, path->keyframe, adopt_table(fetcher, path->keyframe)));
    if (target->number == 0)
        return WCAST_OK;
    wc_wait wait = wc_wait_for(WC_WAIT_SLICE_NS);
    wcast_status status = wc_mirror_claim(&fetcher->mirror, target->number, &wait);
    WC_TRY(status == WCAST_ERR_REFUSED || status == WCAST_ERR_NOT_FOUND ? WCAST_ERR_SYSTEM
                                                                        : status);
    return fill_and_commit(fetcher, path, target);
}

wcast_status wc_fetcher_rebuild(wcast_fetcher *fetcher, const wc_log_path *path) {
    wc_parts_expect(&fetcher->parts, wc_path_bytes(path));
    wcast_status status = rebuild(fetcher, path);
    wc_mirror_abandon(&fetcher->mirror);
    wc_parts_expect(&fetcher->parts, 0);
    return status;
}
