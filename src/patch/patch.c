/* Writes and checks a patch's header and table, and shares its pieces among the worker threads. */
#include "patch/patch.h"

#include "base/workers.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "WCPATCH"

enum {
    FORMAT = 1,
    COPIES_PER_CODING = 4 /* coding takes at least as long as this many copies of the same bytes */
};

typedef struct header {
    char magic[sizeof MAGIC];
    uint32_t format, piece_count;
    uint64_t base_run, base_number, result_run, result_number;
} header;

typedef struct entry {
    uint32_t number, code_bytes, crc;
} entry;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");
_Static_assert(sizeof(header) + sizeof(uint32_t) == WC_PATCH_HEADER_BYTES, "as the format says");
_Static_assert(sizeof(entry) == WC_PATCH_ENTRY_BYTES, "as the format says");

/* Where entry `index` lies. The header's checksum takes the place of the one after the last. */
static size_t entry_offset(uint32_t index) {
    return sizeof(header) + index * sizeof(entry);
}

static size_t codes_offset(uint32_t piece_count) {
    return entry_offset(piece_count) + sizeof(uint32_t);
}

wcast_status wc_patcher_reserve(wc_patcher *patcher, uint32_t piece_count, uint64_t size_bytes) {
    patcher->isa = wc_host_isa();
    WC_TRY(wc_reserve(patcher->codings, piece_count));
    unsigned threads = wc_host_threads_for(COPIES_PER_CODING * size_bytes);
    threads = threads < piece_count ? threads : piece_count;
    if (threads <= patcher->space_count)
        return WCAST_OK;
    wc_patch_workspace *spaces = malloc(threads * sizeof *spaces);
    if (!spaces)
        return wc_fail_memory();
    free(patcher->spaces);
    patcher->spaces = spaces;
    patcher->space_count = threads;
    return WCAST_OK;
}

void wc_patcher_free(wc_patcher *patcher) {
    free(patcher->codings.at);
    free(patcher->found.at);
    free(patcher->spaces);
    *patcher = (wc_patcher){0};
}

size_t wc_patch_room(const wc_piece *pieces, uint32_t piece_count) {
    size_t room_bytes = codes_offset(piece_count);
    for (uint32_t i = 0; i < piece_count; i++)
        room_bytes += pieces[i].size_bytes;
    return room_bytes;
}

static wc_piece_coding coding_of(const wc_patch *patch, uint32_t index, size_t code_offset,
                                 size_t code_bytes) {
    const wc_piece *piece = &patch->pieces[index];
    return (wc_piece_coding){.format = wc_value_format_of(piece->dtype),
                             .size_bytes = piece->size_bytes,
                             .base = patch->base ? patch->base + piece->offset : NULL,
                             .result = patch->result + piece->offset,
                             .code = patch->bytes + code_offset,
                             .code_bytes = code_bytes,
                             .stream = patch->stream};
}

typedef struct job {
    const wc_patcher *patcher;
    uint32_t piece_count;
    _Atomic uint32_t next; /* only hands out pieces; wc_parallel_for orders what is done to them */
    _Atomic bool is_malformed;
} job;

static wc_piece_coding *next_coding(job *shared) {
    uint32_t index = atomic_fetch_add_explicit(&shared->next, 1, memory_order_relaxed);
    return index < shared->piece_count ? &shared->patcher->codings.at[index] : NULL;
}

static void encode_pieces(void *context, uint32_t thread) {
    job *shared = context;
    const wc_isa *isa = shared->patcher->isa;
    for (wc_piece_coding *coding; (coding = next_coding(shared));) {
        if (coding->base) {
            isa->encode_piece(coding, &shared->patcher->spaces[thread]);
            continue;
        }
        coding->code_bytes = coding->size_bytes;
        memcpy(coding->code, coding->result, coding->size_bytes);
        coding->crc = isa->crc32c(0, coding->code, coding->size_bytes);
    }
}

static void decode_pieces(void *context, uint32_t thread) {
    job *shared = context;
    for (wc_piece_coding *coding; (coding = next_coding(shared));)
        if (!shared->patcher->isa->decode_piece(coding, &shared->patcher->spaces[thread]))
            atomic_store_explicit(&shared->is_malformed, true, memory_order_relaxed);
}

/* False if the code of any piece is malformed. */
static bool run(const wc_patcher *patcher, const wc_patch *patch, wc_task_function *task) {
    unsigned threads =
        wc_host_threads_for(COPIES_PER_CODING * wc_patch_room(patch->pieces, patch->piece_count));
    threads = threads < patcher->space_count ? threads : patcher->space_count;
    threads = threads < patch->piece_count ? threads : patch->piece_count;
    job shared = {.patcher = patcher, .piece_count = patch->piece_count};
    wc_parallel_for(threads, threads, task, &shared);
    return !atomic_load_explicit(&shared.is_malformed, memory_order_relaxed);
}

static uint32_t header_crc(const wc_patcher *patcher, const wc_patch *patch, uint32_t piece_count) {
    return patcher->isa->crc32c(0, patch->bytes, entry_offset(piece_count));
}

/* Each code is written where it would lie if all before it went whole, and then moved up. */
void wc_patch_make(wc_patcher *patcher, wc_patch *patch) {
    uint32_t count = patch->piece_count;
    size_t at = codes_offset(count);
    for (uint32_t i = 0; i < count; at += patch->pieces[i++].size_bytes)
        patcher->codings.at[i] = coding_of(patch, i, at, 0);
    run(patcher, patch, encode_pieces);

    const wcast_version *base = &patch->base_version, *result = &patch->result_version;
    header head = {MAGIC,         FORMAT, count, base->channel_id, base->number, result->channel_id,
                   result->number};
    memcpy(patch->bytes, &head, sizeof head);
    patch->size_bytes = codes_offset(count);
    for (uint32_t i = 0; i < count; i++) {
        const wc_piece_coding *coding = &patcher->codings.at[i];
        entry row = {patch->pieces[i].number, (uint32_t)coding->code_bytes, coding->crc};
        memcpy(patch->bytes + entry_offset(i), &row, sizeof row);
        memmove(patch->bytes + patch->size_bytes, coding->code, coding->code_bytes);
        patch->size_bytes += coding->code_bytes;
    }
    uint32_t crc = header_crc(patcher, patch, count);
    memcpy(patch->bytes + entry_offset(count), &crc, sizeof crc);
}

static wcast_status fail_truncated(void) {
    return wc_fail(WCAST_ERR_REFUSED, "the patch is truncated");
}

static wcast_status read_header(const wc_patcher *patcher, wc_patch *patch) {
    header head;
    uint32_t crc;
    if (patch->size_bytes < sizeof head)
        return fail_truncated();
    memcpy(&head, patch->bytes, sizeof head);
    if (memcmp(head.magic, MAGIC, sizeof MAGIC) != 0)
        return wc_fail(WCAST_ERR_REFUSED, "this is not a patch");
    if (head.format != FORMAT)
        return wc_fail(WCAST_ERR_REFUSED,
                       "the patch has format %" PRIu32 ", and this release reads format %d",
                       head.format, FORMAT);
    if (patch->size_bytes < codes_offset(head.piece_count))
        return fail_truncated();
    memcpy(&crc, patch->bytes + entry_offset(head.piece_count), sizeof crc);
    if (crc != header_crc(patcher, patch, head.piece_count))
        return wc_fail(WCAST_ERR_REFUSED, "the patch's header is damaged");
    const wcast_version *base = &patch->base_version;
    if (head.base_run != base->channel_id || head.base_number != base->number)
        return wc_fail(WCAST_ERR_MISMATCH,
                       "the patch applies to version %" PRIu64 " of run %" PRIu64
                       ", not to version %" PRIu64 " of run %" PRIu64,
                       head.base_number, head.base_run, base->number, base->channel_id);
    if (head.piece_count != patch->piece_count)
        return wc_fail(WCAST_ERR_MISMATCH, "the patch is for other tensors");
    patch->result_version =
        (wcast_version){.number = head.result_number, .channel_id = head.result_run};
    return WCAST_OK;
}

static entry entry_at(const wc_patch *patch, uint32_t index) {
    entry row;
    memcpy(&row, patch->bytes + entry_offset(index), sizeof row);
    return row;
}

static wcast_status read_table(wc_patcher *patcher, const wc_patch *patch) {
    size_t at = codes_offset(patch->piece_count);
    for (uint32_t i = 0; i < patch->piece_count; i++) {
        entry row = entry_at(patch, i);
        if (row.number != patch->pieces[i].number || row.code_bytes > patch->pieces[i].size_bytes)
            return wc_fail(WCAST_ERR_MISMATCH, "the patch is for other tensors");
        if (!patch->base && row.code_bytes != patch->pieces[i].size_bytes)
            return wc_fail(WCAST_ERR_MISMATCH, "the patch needs a base");
        if (row.code_bytes > patch->size_bytes - at)
            return fail_truncated();
        patcher->codings.at[i] = coding_of(patch, i, at, row.code_bytes);
        at += row.code_bytes;
    }
    return at == patch->size_bytes ? WCAST_OK
                                   : wc_fail(WCAST_ERR_REFUSED, "other bytes follow the patch");
}

wcast_status wc_patch_find_pieces(wc_patcher *patcher, wc_patch *patch, const wc_piece *all,
                                  uint32_t all_count) {
    header head;
    if (patch->size_bytes < sizeof head)
        return fail_truncated();
    memcpy(&head, patch->bytes, sizeof head);
    size_t size_bytes = codes_offset(head.piece_count);
    if (patch->size_bytes < size_bytes)
        return fail_truncated();
    WC_TRY(wc_reserve(patcher->found, head.piece_count));
    for (uint32_t i = 0; i < head.piece_count; i++) {
        entry row = entry_at(patch, i);
        if (row.number >= all_count || (i > 0 && row.number <= patcher->found.at[i - 1].number))
            return wc_fail(WCAST_ERR_MISMATCH, "the patch is for other tensors");
        patcher->found.at[i] = all[row.number];
        size_bytes += row.code_bytes;
    }
    if (patch->size_bytes < size_bytes)
        return fail_truncated();
    patch->pieces = patcher->found.at;
    patch->piece_count = head.piece_count;
    patch->size_bytes = size_bytes;
    return wc_patcher_reserve(patcher, head.piece_count, 0);
}

wcast_status wc_patch_apply(wc_patcher *patcher, wc_patch *patch) {
    WC_TRY(read_header(patcher, patch));
    WC_TRY(read_table(patcher, patch));
    bool is_sound = run(patcher, patch, decode_pieces);
    for (uint32_t i = 0; i < patch->piece_count; i++)
        is_sound &= patcher->codings.at[i].crc == entry_at(patch, i).crc;
    return is_sound ? WCAST_OK
                    : wc_fail(WCAST_ERR_REFUSED, "the patch does not give the weights that it was "
                                                 "made from: either it or its base is damaged");
}
