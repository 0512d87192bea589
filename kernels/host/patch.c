/* Shares the pieces of a patch among the worker threads. */
#include "kernels/host/patch.h"

#include "base/workers.h"
#include "kernels/host/vectors.h"

#include <stdatomic.h>

enum { SAMPLES = 32, SAMPLE_UNITS = WC_LINE / WC_PATCH_UNIT_BYTES };

bool wc_patch_looks_short(const char *now, const char *base, size_t size_bytes) {
    size_t lines = size_bytes / WC_LINE, changed = 0, seen = 0;
    /* An odd stride does not fall on the same column of every row. */
    for (size_t line = 0; line < lines; line += lines / SAMPLES | 1, seen += SAMPLE_UNITS) {
        const wc_unaligned_half *a = (const void *)(now + line * WC_LINE);
        const wc_unaligned_half *b = (const void *)(base + line * WC_LINE);
        for (size_t i = 0; i < SAMPLE_UNITS; i++)
            changed += a[i] != b[i];
    }
    return changed * WC_PATCH_ENTRY_BYTES * 2 < seen * WC_PATCH_UNIT_BYTES;
}

static void for_each_piece(const wc_patch *patch, wc_task_function *task, void *context) {
    uint64_t covered_bytes = 0;
    for (uint32_t i = 0; i < patch->piece_count; i++)
        covered_bytes += patch->pieces[i].size_bytes;
    wc_parallel_for(patch->piece_count, wc_host_threads_for(covered_bytes), task, context);
}

static void make_piece(void *context, uint32_t index) {
    const wc_patch *patch = context;
    wc_patch_piece *piece = &patch->pieces[index];
    piece->patch_bytes =
        patch->isa->make_patch(patch->bytes + piece->patch_offset, patch->now + piece->offset,
                               patch->base + piece->offset, piece->size_bytes);
}

/* Each piece is written where it would lie if none before it were short, and then moved up. */
void wc_patch_make(wc_patch *patch) {
    size_t table_bytes = patch->piece_count * sizeof(uint32_t), at = table_bytes;
    for (uint32_t i = 0; i < patch->piece_count; i++) {
        patch->pieces[i].patch_offset = at;
        at += wc_patch_room(patch->pieces[i].size_bytes, 1) - sizeof(uint32_t);
    }
    for_each_piece(patch, make_piece, patch);
    patch->size_bytes = table_bytes;
    for (uint32_t i = 0; i < patch->piece_count; i++) {
        uint32_t length = (uint32_t)patch->pieces[i].patch_bytes;
        memcpy(patch->bytes + i * sizeof length, &length, sizeof length);
        memmove(patch->bytes + patch->size_bytes, patch->bytes + patch->pieces[i].patch_offset,
                length);
        patch->size_bytes += length;
    }
}

typedef struct apply_state {
    const wc_patch *patch;
    _Atomic bool is_damaged;
} apply_state;

static void apply_piece(void *context, uint32_t index) {
    apply_state *shared = context;
    const wc_patch *patch = shared->patch;
    const wc_patch_piece *piece = &patch->pieces[index];
    if (!patch->isa->apply_patch(patch->now + piece->offset, patch->base + piece->offset,
                                 piece->size_bytes, patch->bytes + piece->patch_offset,
                                 piece->patch_bytes, patch->stream))
        atomic_store(&shared->is_damaged, true);
}

bool wc_patch_apply(const wc_patch *patch) {
    uint64_t at = patch->piece_count * sizeof(uint32_t);
    if (at > patch->size_bytes)
        return false;
    for (uint32_t i = 0; i < patch->piece_count; i++) {
        uint32_t length;
        memcpy(&length, patch->bytes + i * sizeof length, sizeof length);
        patch->pieces[i].patch_offset = at;
        patch->pieces[i].patch_bytes = length;
        at += length;
    }
    if (at != patch->size_bytes)
        return false;
    apply_state shared = {.patch = patch};
    for_each_piece(patch, apply_piece, &shared);
    return !atomic_load(&shared.is_damaged);
}
