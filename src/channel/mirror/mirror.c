/* Opening a mirror, filling its slots and committing them under the source's numbers. */
#include "channel/mirror/mirror.h"

#include <stdlib.h>
#include <string.h>

bool wc_mirror_fits(const wc_mirror *mirror, const wc_mirror_config *config) {
    const wc_writer *writer = &mirror->writer;
    return wc_mirror_is_open(mirror) &&
           strcmp(writer->channel->segment.path.text, config->path.text) == 0 &&
           atomic_load(&writer->channel->control->id) == config->numbering.id &&
           writer->arena.info.slot_count == config->arena.slot_count &&
           wc_layout_identical(&writer->arena.layout, config->arena.layout);
}

wcast_status wc_mirror_open(wc_mirror *mirror, const wc_mirror_config *config, wc_wait *wait) {
    mirror->copies.device = config->copier;
    WC_TRY(wc_reserve(mirror->selection, config->arena.layout->count));
    return wc_writer_create(&mirror->writer, &config->path,
                            &(wc_writer_config){.arena = config->arena,
                                                .numbering = config->numbering,
                                                .resumes = config->yields,
                                                .yields = config->yields},
                            wait);
}

wcast_status wc_mirror_close(wc_mirror *mirror, bool finished) {
    wc_mirror_abandon(mirror);
    wc_copy_list_close(&mirror->copies);
    wcast_status status = wc_writer_close(&mirror->writer, finished);
    wc_meta_free(&mirror->meta);
    free(mirror->selection.at);
    *mirror = (wc_mirror){0};
    return status;
}

/* A mirror may still hold a version of an earlier job, which has another id. */
static wcast_version own_newest(const wc_arena *arena) {
    wcast_version newest = wc_arena_newest(arena);
    return newest.channel_id == atomic_load(&arena->channel->control->id) ? newest
                                                                          : (wcast_version){0};
}

uint64_t wc_mirror_newest(const wc_mirror *mirror) {
    return own_newest(&mirror->writer.arena).number;
}

static wcast_kept kept_by(const wc_mirror *mirror) {
    wcast_kept kept;
    kept.count = wc_arena_kept(&mirror->writer.arena, kept.versions);
    return kept;
}

bool wc_mirror_has(const wc_mirror *mirror, uint64_t number) {
    wcast_kept kept = kept_by(mirror);
    return number == wc_mirror_newest(mirror) || wc_kept_has(&kept, number);
}

wcast_status wc_mirror_keep_only(wc_mirror *mirror, const wcast_kept *kept, wc_wait *wait) {
    wcast_kept own = kept_by(mirror);
    for (size_t i = 0; i < own.count; i++) {
        if (wc_kept_has(kept, own.versions[i]))
            continue;
        WC_TRY(wc_writer_lock(&mirror->writer, wait));
        wc_writer_release(&mirror->writer, own.versions[i]); /* or it is released already */
        wc_writer_unlock(&mirror->writer);
    }
    return WCAST_OK;
}

wcast_status wc_mirror_claim(wc_mirror *mirror, uint64_t number, wc_wait *wait) {
    wc_writer *writer = &mirror->writer;
    if (mirror->claim)
        return WCAST_OK;
    mirror->head = own_newest(&writer->arena);
    if (writer->arena.info.slot_count == 1 && number < mirror->head.number)
        return wc_fail(WCAST_ERR_LIMIT, "one slot cannot hold a kept version beside the newest");
    WC_TRY(wc_writer_lock(writer, wait));
    wcast_status status = wc_writer_claim(writer, wait, &mirror->claim);
    wc_writer_unlock(writer);
    return status;
}

void wc_mirror_abandon(wc_mirror *mirror) {
    if (mirror->claim)
        wc_claim_finish(mirror->claim, false);
    mirror->claim = NULL;
}

/* Selects the tensors of `arena` in which two of its versions may differ. */
static void select_between(wc_mirror *mirror, const wc_arena *arena, const wcast_version *held,
                           const wcast_version *wanted) {
    wc_arena_select_changed(arena, wc_arena_common_ancestor(arena, held, wanted), WC_COPY,
                            mirror->selection.at);
}

static wcast_status copy_selected(wc_mirror *mirror, const wc_memory *from) {
    const wc_layout *layout = &mirror->writer.arena.layout;
    for (wc_span span = {0}; wc_layout_next_span(layout, mirror->selection.at, WC_COPY, &span);)
        WC_TRY(wc_copy_list_add(&mirror->copies, mirror->claim->memory->base + span.offset,
                                from->base + span.offset, span.size_bytes));
    return wc_copy_list_run(&mirror->copies);
}

wcast_status wc_mirror_carry(wc_mirror *mirror, const uint8_t *changed) {
    const wc_claim *claim = mirror->claim;
    if (claim->previous == claim->memory)
        return WCAST_OK;
    select_between(mirror, &mirror->writer.arena, &claim->stale, &mirror->head);
    for (uint32_t i = 0; i < mirror->writer.arena.layout.count; i++)
        if (changed[i] == WC_COPY)
            mirror->selection.at[i] = WC_SKIP;
    return copy_selected(mirror, claim->previous);
}

wcast_status wc_mirror_start_from(wc_mirror *mirror, uint64_t kept) {
    wc_arena *arena = &mirror->writer.arena;
    wc_wait wait = wc_wait_for(0);
    uint32_t slot;
    WC_TRY(wc_arena_pin(arena, kept, &wait, &slot));
    if (slot == WC_NO_SLOT)
        return wc_fail(WCAST_ERR_INTERRUPTED, "the mirror has lost a kept version");
    memset(mirror->selection.at, WC_COPY, arena->layout.count);
    wcast_status status = copy_selected(mirror, &arena->slots[slot]);
    wc_channel_unpin(arena->channel, slot);
    return status;
}

/* A version that is older than the head modifies nothing. The newer versions have already recorded
 * which tensors differ from it. */
void wc_mirror_commit(wc_mirror *mirror, wcast_version version, bool keep, const uint8_t *changed) {
    wc_claim *claim = mirror->claim;
    claim->version = version;
    claim->keep = keep;
    claim->is_behind = version.number < mirror->head.number;
    if (!claim->is_behind)
        wc_arena_note_modified(&mirror->writer.arena, version.number, changed);
    wc_claim_finish(claim, true);
    mirror->claim = NULL;
}

wcast_status wc_mirror_copy(wc_mirror *mirror, wc_arena *source, uint32_t slot, bool keep) {
    wc_arena *arena = &mirror->writer.arena;
    wcast_version version = wc_arena_version_in(source, slot);
    WC_RANGE("mirror", arena->channel->name, version.number);
    WC_TRY(wc_meta_read(source, slot, &mirror->meta));
    WC_TRY(wc_meta_write(arena, mirror->claim->slot, mirror->meta.text));
    select_between(mirror, source, &mirror->claim->stale, &version);
    WC_TRY(copy_selected(mirror, &source->slots[slot]));
    if (wc_arena_has_lost(source, slot)) {
        wc_mirror_abandon(mirror);
        return WCAST_OK;
    }
    select_between(mirror, source, &mirror->head, &version);
    wc_mirror_commit(mirror, version, keep, mirror->selection.at);
    return WCAST_OK;
}

uint64_t wc_mirror_upcoming(const wc_arena *source) {
    const wc_channel *channel = source->channel;
    for (;;) {
        uint64_t head = atomic_load(&channel->control->head);
        uint64_t writer_lock = atomic_load(&channel->control->writer_lock), number = 0;
        if (wc_head_slot(head) != WC_NO_SLOT)
            number = own_newest(source).number;
        else if (source->info.slot_count == 1 && writer_lock &&
                 wc_roster_alive(&channel->segment, writer_lock))
            number = wc_head_version(head);
        if (atomic_load(&channel->control->head) == head)
            return number;
    }
}
