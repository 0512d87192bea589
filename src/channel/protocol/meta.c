/* Writing and reading a slot's meta. */
#include "channel/protocol/meta.h"

#include "base/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wcast_status wc_meta_check(const char *text) {
    if (text && strnlen(text, WCAST_MAX_META + 1) > WCAST_MAX_META)
        return wc_fail(WCAST_ERR_LIMIT, "meta is past the limit of %d bytes", WCAST_MAX_META);
    if (text && wc_json_check(text) != WCAST_OK)
        return wc_fail(WCAST_ERR_INVALID, "meta: %s", wcast_last_error());
    return WCAST_OK;
}

/* A file is never replaced once its bit is set, so a mapping of it stays good. */
static wcast_status map(wc_arena *arena, uint32_t slot, bool may_create) {
    wc_mapping *mapping = &arena->metas[slot];
    if (mapping->base)
        return WCAST_OK;
    char suffix[20];
    snprintf(suffix, sizeof suffix, "%u.meta", slot);
    wc_path path = wc_arena_path(arena, suffix);
    if (may_create && !(atomic_load(&arena->header->meta_files) & wc_bit(slot))) {
        WC_TRY(wc_file_create(&path, WCAST_MAX_META, NULL, mapping));
        atomic_fetch_or(&arena->header->meta_files, wc_bit(slot));
        return WCAST_OK;
    }
    WC_TRY(wc_file_map(&path, arena->writable, mapping));
    if (mapping->size_bytes >= WCAST_MAX_META)
        return WCAST_OK;
    wc_file_unmap(mapping);
    return wc_fail(WCAST_ERR_REFUSED, "%s is truncated", path.text);
}

wcast_status wc_meta_write(wc_arena *arena, uint32_t slot, const char *text) {
    if (!text)
        return WCAST_OK;
    size_t size_bytes = strnlen(text, WCAST_MAX_META);
    WC_TRY(map(arena, slot, true));
    memcpy(arena->metas[slot].base, text, size_bytes);
    atomic_store(&arena->header->slot_headers[slot].meta_bytes, size_bytes);
    return WCAST_OK;
}

wcast_status wc_meta_map(wc_arena *arena, uint32_t slot) {
    return atomic_load(&arena->header->slot_headers[slot].meta_bytes) ? map(arena, slot, false)
                                                                      : WCAST_OK;
}

wcast_status wc_meta_read(wc_arena *arena, uint32_t slot, wc_meta *meta) {
    uint64_t size_bytes = atomic_load(&arena->header->slot_headers[slot].meta_bytes);
    if (size_bytes > WCAST_MAX_META)
        return wc_fail(WCAST_ERR_REFUSED, "a version's meta is damaged");
    if (size_bytes == 0) {
        meta->text = NULL;
        return WCAST_OK;
    }
    WC_TRY(map(arena, slot, false));
    WC_TRY(wc_reserve(meta->buffer, size_bytes + 1));
    memcpy(meta->buffer.at, arena->metas[slot].base, size_bytes);
    meta->buffer.at[size_bytes] = '\0';
    meta->text = meta->buffer.at;
    return WCAST_OK;
}

void wc_meta_free(wc_meta *meta) {
    free(meta->buffer.at);
    *meta = (wc_meta){0};
}
